"""What this machine can do. Every speed-up is probed, and its absence changes no result."""

from dataclasses import dataclass

import torch

from treadle.lm.settings import ModelSettings
from treadle.runtime.machine import find_device, main_memory


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, settings: ModelSettings) -> "Hardware":
        device = find_device(settings.device)
        if settings.dtype != "auto":
            return cls(device, getattr(torch, settings.dtype))
        return cls(device, torch.bfloat16 if _has_bfloat16(device) else torch.float32)

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"

    def memory(self) -> tuple[int, int]:
        """Free and total bytes on the device."""
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.device)
            return free + torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(
                self.device
            ), total
        return main_memory()


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()
