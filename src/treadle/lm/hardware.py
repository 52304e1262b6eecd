"""What this machine can do. Every speed-up is probed, and its absence changes no result."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from treadle.errors import UserError
from treadle.lm.settings import ModelSettings

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's malloc.h
MADV_HUGEPAGE = 14
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, settings: ModelSettings) -> "Hardware":
        automatic = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(automatic if settings.device == "auto" else settings.device)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"device: PyTorch sees no {device} on this machine. Use --device auto.")
        if settings.dtype != "auto":
            return cls(device, getattr(torch, settings.dtype))
        return cls(device, torch.bfloat16 if _has_bfloat16(device) else torch.float32)

    def __str__(self) -> str:
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes on the device."""
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.device)
            return free + torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device), total
        host = psutil.virtual_memory()
        texts = [Path(path).read_text().strip() for path in CONTAINER_LIMITS if Path(path).exists()]
        total = min([host.total, *(int(text) for text in texts if text.isdigit())])
        return min(host.available, total - psutil.Process().memory_info().rss), total


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@contextmanager
def computing(threads: int | None, *, deterministic: bool) -> Iterator[None]:
    """PyTorch's settings for a run. They are global, so the caller gets its own back."""
    old_threads, was_deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads or old_threads)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats itself only with a fixed one
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_num_threads(old_threads)
        if deterministic:
            torch.use_deterministic_algorithms(was_deterministic)


def tune_allocator(expected_bytes: int) -> None:
    """Spare the process page faults and TLB misses, where the C library is glibc.

    By default it hands each large tensor back to the kernel, and the next one pays for its pages again. So the heap
    is told to keep them, and is grown in advance over addresses that ask for huge pages. Untouched, those cost nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(expected_bytes)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.malloc.restype = ctypes.c_void_p
    if address := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(address - address % mmap.PAGESIZE), size, MADV_HUGEPAGE)  # a refusal is harmless
        libc.free(ctypes.c_void_p(address))
