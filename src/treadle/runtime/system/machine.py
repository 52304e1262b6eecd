"""One process's share of a machine: its role, its device, its cores and its memory."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from treadle.errors import UserError

KEPT_KERNELS = 128  # room for the shapes of one layer, which the next layer uses again
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# While one thread captures a CUDA graph, no other may wait for the whole device or free its memory.
WHOLE_DEVICE_LOCK = threading.Lock()


@dataclass(frozen=True)
class ProcessRole:
    """What one process does in a run, which decides what it loads and how much memory it needs."""

    samples: bool = True
    learns: bool = True
    # It samples and learns at the same time, in two threads. Otherwise the two take turns.
    is_concurrent: bool = False
    # Its worker samples with the very tensors that its learner computes with.
    shares_weights: bool = False
    ranks: int = 1  # the number that the learner is sharded over
    tensor_parallel: int = 1  # so many of those ranks compute each layer together
    neighbours: int = 1  # processes that draw on the same memory, this one included
    versions: int = 1  # how many versions of the weights it holds at once
    deterministic: bool = False


class MainMemory(NamedTuple):
    """The main memory that this process can use, in bytes."""

    free: int
    total: int


def find_device(name: str) -> torch.device:
    """Return the device that the `device` setting names, or refuse one that is not there."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    index = device.index or 0
    lacks_cuda = device.type == "cuda" and index >= torch.cuda.device_count()
    lacks_mps = device.type == "mps" and not torch.backends.mps.is_available()
    if lacks_cuda or lacks_mps:
        raise UserError(f"device: PyTorch sees no {device} on this machine. Use --device auto.")
    return device


def device_kind(device: torch.device) -> str:
    """Return "cpu", or "gpu" for any other device."""
    return "cpu" if device.type == "cpu" else "gpu"


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to a device. With CUDA, that does not wait for the work that is queued."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_copy_to_host(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queue a copy, and return a function that waits for it, but not for any later work."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy = tensor.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> torch.Tensor:
        arrival.synchronize()
        return copy

    return wait


def release_gpu_memory() -> None:
    """Give the driver the memory that PyTorch has reserved and does not use."""
    with WHOLE_DEVICE_LOCK:
        torch.cuda.empty_cache()


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    process: Any = psutil.Process()
    # macOS cannot bind a process to cores.
    if hasattr(process, "cpu_affinity"):
        return len(process.cpu_affinity())
    return psutil.cpu_count() or 1


def main_memory() -> MainMemory:
    """Return the machine's free and total memory, or a container's if that has a lower limit."""
    host = psutil.virtual_memory()
    total = host.total
    for path in map(Path, CONTAINER_LIMITS):
        if not path.exists():
            continue
        # A container without a limit has the word "max" here.
        limit = path.read_text().strip()
        if limit.isdigit():
            total = min(total, int(limit))
    used_here = psutil.Process().memory_info().rss
    return MainMemory(free=min(host.available, total - used_here), total=total)


@contextmanager
def torch_settings(threads: int | None, *, deterministic: bool) -> Iterator[None]:
    """Set PyTorch's global threads and determinism for a block, and put them back after it."""
    old_threads = torch.get_num_threads()
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads or old_threads)
    if deterministic:
        # cuBLAS repeats its results only with a workspace of a fixed size.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_num_threads(old_threads)
        if deterministic:
            torch.use_deterministic_algorithms(was_deterministic)


def bound_kernel_caches() -> None:
    """Limit the memory that compiled CPU kernels take. Call it before the first matrix product.

    oneDNN compiles half a megabyte for each shape of product, and every new length of text is a new
    shape. It and PyTorch each keep 1,024 of them unless these variables say otherwise.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))
