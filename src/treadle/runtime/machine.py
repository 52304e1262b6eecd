"""One process's share of a machine."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from treadle.errors import UserError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's malloc.h
MADV_HUGEPAGE = 14
KEPT_KERNELS = 128  # room for the shapes of one layer, which the next layer uses again
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class ProcessRole:
    """One process's place in a run."""

    samples: bool = True
    learns: bool = True
    ranks: int = 1  # that the learner is sharded over
    neighbours: int = 1  # processes that draw on the same memory, this one included
    versions: int = 1  # of the weights, that it holds at once
    deterministic: bool = False


def find_device(name: str) -> torch.device:
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(automatic if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device: PyTorch sees no {device} on this machine. Use --device auto.")
    return device


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the work that is queued on the device."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def usable_cores() -> int:
    own: Any = psutil.Process()
    return (
        len(own.cpu_affinity()) if hasattr(own, "cpu_affinity") else psutil.cpu_count() or 1
    )  # macOS has none


def main_memory() -> tuple[int, int]:
    """Free and total bytes."""
    host = psutil.virtual_memory()
    texts = [Path(path).read_text().strip() for path in CONTAINER_LIMITS if Path(path).exists()]
    total = min([host.total, *(int(text) for text in texts if text.isdigit())])
    return min(host.available, total - psutil.Process().memory_info().rss), total


@contextmanager
def computing(threads: int | None, *, deterministic: bool) -> Iterator[None]:
    """PyTorch's settings for a run. They are global, so the caller gets its own back."""
    old_threads, was_deterministic = (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
    )
    torch.set_num_threads(threads or old_threads)
    if deterministic:
        os.environ.setdefault(
            "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
        )  # cuBLAS repeats itself only with a fixed one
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
        libc.madvise(
            ctypes.c_void_p(address - address % mmap.PAGESIZE), size, MADV_HUGEPAGE
        )  # a refusal is harmless
        libc.free(ctypes.c_void_p(address))


def bound_kernel_caches() -> None:
    """oneDNN compiles half a megabyte for each shape of product, and every new length of text is a new shape.

    It and PyTorch each keep 1,024 of them, unless told otherwise before the process's first product.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))
