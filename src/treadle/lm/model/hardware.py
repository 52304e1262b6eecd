"""The device that a model computes on, and the dtype that it computes in."""

from dataclasses import dataclass
from typing import Any

import torch

from treadle.lm.model.kernels import onednn
from treadle.lm.settings import ModelSettings
from treadle.runtime.system.machine import find_device, main_memory

# What CUDA itself takes of a GPU, before any tensor.
CUDA_CONTEXT_BYTES = 600_000_000
# These families' activations exceed the range of float16.
TOO_LARGE_FOR_FLOAT16 = {"gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "glm4", "gpt_oss"}


@dataclass(frozen=True)
class Hardware:
    """A device and a dtype."""

    device: torch.device
    dtype: torch.dtype
    float32_head: bool = True  # in 16 bits, the logits are not rounded to those
    memory_limit: int | None = None  # the bytes that the user says the device has
    is_imagined: bool = False  # it is a GPU that this machine does not have

    @classmethod
    def choose(
        cls, settings: ModelSettings, config: Any = None, *, may_imagine: bool = False
    ) -> "Hardware":
        """Follow the settings for a model with that config. A dtype of "auto" is the smallest.

        With `may_imagine`, `device_memory` describes a recent GPU, whatever this machine has.
        """
        limit = settings.device_memory_bytes
        is_imagined = may_imagine and limit is not None and settings.device in ("auto", "cuda")
        device = torch.device("cuda") if is_imagined else find_device(settings.device)
        hardware = cls(device, torch.float32, settings.float32_head, limit, is_imagined)
        if settings.dtype != "auto":
            dtype = getattr(torch, settings.dtype)
        else:
            dtype = small_dtype(hardware, config) or torch.float32
        return cls(device, dtype, settings.float32_head, limit, is_imagined)

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"

    def why_not_bfloat16(self) -> str | None:
        """Return why the dtype is not bfloat16, or None if it is."""
        if self.dtype == torch.bfloat16:
            return None
        if has_bfloat16(self.device):
            return f"the settings or the model ask for {str(self.dtype).removeprefix('torch.')}"
        return "the hardware lacks it"

    def why_not_float16(self, config: Any) -> str | None:
        """Return what speaks against float16 for a model with that config, if that is the dtype."""
        if self.dtype != torch.float16:
            return None
        if config.get_text_config().model_type in TOO_LARGE_FOR_FLOAT16:
            return "this family overflows it, and needs float32 on a GPU without bfloat16"
        if self.device.type == "cpu":
            return "a CPU is many times slower in it"
        return None

    @property
    def context_bytes(self) -> int:
        """Return how much of the device's memory is never free."""
        return CUDA_CONTEXT_BYTES if self.device.type == "cuda" else 0

    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes on the device, as far as the run may use it."""
        limit = self.memory_limit
        if limit is None:
            return self._real_memory()
        if self.is_imagined:
            return limit - self.context_bytes, limit
        free, total = self._real_memory()
        return min(free, limit - self.context_bytes), min(total, limit)

    def whole_memory(self) -> int:
        """Return the device's size, whatever part of it the run may use."""
        _, total = self.memory() if self.is_imagined else self._real_memory()
        return total

    def _real_memory(self) -> tuple[int, int]:
        if self.device.type == "cpu":
            return main_memory()
        if self.device.type == "mps":
            # It shares main memory, of which the system grants it only a part.
            granted = torch.mps.recommended_max_memory()
            return min(main_memory().free, granted - torch.mps.current_allocated_memory()), granted
        free, total = torch.cuda.mem_get_info(self.device)
        # What PyTorch has reserved and does not use is free for this process.
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return free + unused, total


def small_dtype(hardware: Hardware, config: Any) -> torch.dtype | None:
    """Return the dtype of 16 bits in which the hardware can compute a model, if there is one."""
    if hardware.is_imagined or has_bfloat16(hardware.device):
        return torch.bfloat16
    may_overflow = config is None or config.get_text_config().model_type in TOO_LARGE_FOR_FLOAT16
    if hardware.device.type == "cpu" or may_overflow:
        return None
    return torch.float16


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return major >= 8
    if device.type == "mps":
        return True
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in ("avx512_bf16", "amx_tile"))
    return has_instructions and onednn.has_bfloat16_kernels()
