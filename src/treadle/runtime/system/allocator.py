"""Tunes glibc's memory allocator for large tensors on the CPU. Results do not depend on it.

By default glibc hands each large tensor's memory back to the kernel when it is freed, and the next
tensor pays for the page faults again. Python has no interface to the allocator, and the equivalent
environment variables are read only when a process starts. So this module calls the C library's
documented functions through ctypes.

The price is that the process keeps the most memory that it has ever used, until it ends.
"""

import ctypes
import mmap
import platform

# These are the numbers of two options in glibc's malloc.h, and of one in Linux's mman.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
MADV_HUGEPAGE = 14


def tune_allocator(expected_bytes: int) -> None:
    """Spare the process page faults and TLB misses. Without glibc this does nothing."""
    library, _ = platform.libc_ver()
    if library != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Take large blocks from the heap too, and never shrink it, so that freed pages are used again.
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    _grow_heap_with_huge_pages(libc, expected_bytes)


def _grow_heap_with_huge_pages(libc: ctypes.CDLL, size_bytes: int) -> None:
    """Reserve addresses that ask for huge pages. They cost nothing until they are touched."""
    size = ctypes.c_size_t(size_bytes)
    libc.malloc.restype = ctypes.c_void_p
    address = libc.malloc(size)
    if not address:
        return
    page_start = address - address % mmap.PAGESIZE
    # The kernel may refuse, which does no harm.
    libc.madvise(ctypes.c_void_p(page_start), size, MADV_HUGEPAGE)
    libc.free(ctypes.c_void_p(address))
