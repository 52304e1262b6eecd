"""The device that a model computes on, and the dtype that it computes in."""

from dataclasses import dataclass

import torch

from treadle.lm.model.kernels import onednn
from treadle.lm.settings import ModelSettings
from treadle.runtime.system.machine import find_device, main_memory


@dataclass(frozen=True)
class Hardware:
    """A device and a dtype."""

    device: torch.device
    dtype: torch.dtype
    float32_head: bool = True  # in bfloat16, the logits are not rounded to it

    @classmethod
    def choose(cls, settings: ModelSettings) -> "Hardware":
        """Follow the settings. A dtype of "auto" means bfloat16 where the hardware has it."""
        device = find_device(settings.device)
        if settings.dtype != "auto":
            dtype = getattr(torch, settings.dtype)
        elif has_bfloat16(device):
            dtype = torch.bfloat16
        else:
            dtype = torch.float32
        return cls(device, dtype, settings.float32_head)

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"

    def why_not_bfloat16(self) -> str | None:
        """Return why the dtype is not bfloat16, or None if it is."""
        if self.dtype == torch.bfloat16:
            return None
        if has_bfloat16(self.device):
            return "the settings or the model ask for float32"
        return "the hardware lacks it"

    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes on the device."""
        if self.device.type != "cuda":
            return main_memory()
        free, total = torch.cuda.mem_get_info(self.device)
        # What PyTorch has reserved and does not use is free for this process.
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return free + unused, total


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return major >= 8
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in ("avx512_bf16", "amx_tile"))
    return has_instructions and onednn.has_bfloat16_kernels()
