"""Compiles a C++ source file for this processor, with the Clang that comes in the ziglang wheel.

That takes about a second, and the result is kept in the user's cache folder.
"""

import ctypes
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import platformdirs
import torch

from treadle.runtime.storage.atomic import flush

SHARED_HEADERS = Path(__file__).with_name("cpp")
CHECKSUM_BYTES = 32
FLAGS = (
    *("-x", "c++", "-std=c++20", "-O2", "-g0", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-mprefer-vector-width=512", "-fno-strict-aliasing", "-fno-math-errno"),
    # Kernels use no C++ library, which the compiler would take a minute to build.
    *("-nostdlib", "-fno-exceptions", "-fno-rtti", "-fno-stack-protector"),
    "-fno-sanitize=undefined",
)


class CannotCompile(Exception):
    """Kernels cannot be built or loaded here. The message says why, as part of a sentence."""


def instruction_set() -> str:
    """Return the compiler's name for the instructions to use. It follows `ATEN_CPU_CAPABILITY`."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise CannotCompile("they are for Linux on x86-64")
    widest = torch.backends.cpu.get_cpu_capability()
    if widest == "AVX2":
        return "x86_64_v3"
    if widest != "AVX512":
        raise CannotCompile("the processor lacks AVX2")
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        return "x86_64_v4+avx512bf16"
    return "x86_64_v4"


def compile_and_load(source: Path, dtype: torch.dtype, instructions: str) -> ctypes.CDLL:
    """Return the library of a source file, whose tensors are float32 or bfloat16."""
    flags = [*FLAGS, f"-mcpu={instructions}"]
    if dtype == torch.bfloat16:
        flags.append("-DUSES_BFLOAT16")
    cached = platformdirs.user_cache_path("treadle") / "kernels" / _file_name(source, flags)
    # A library that is missing or damaged is compiled again.
    with suppress(OSError):
        if _is_whole(cached):
            return ctypes.CDLL(str(cached))

    try:
        with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
            built = Path(folder) / cached.name
            _compile(source, flags, built)
            # Without a cache that can be written to, each process compiles for itself.
            with suppress(OSError):
                _keep(built, cached)
                return ctypes.CDLL(str(cached))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise CannotCompile(f"they could not be loaded: {error}") from None


def _keep(built: Path, cached: Path) -> None:
    """Put a library into the cache whole, even if other processes do the same at once."""
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
        draft = Path(folder) / cached.name
        # The loader ignores what follows a library, so its checksum can stand there.
        library = built.read_bytes()
        draft.write_bytes(library + hashlib.sha256(library).digest())
        flush(draft)
        draft.replace(cached)


def _is_whole(cached: Path) -> bool:
    """Check a cached library. Loading one that was cut short would crash the process."""
    data = cached.read_bytes()
    return hashlib.sha256(data[:-CHECKSUM_BYTES]).digest() == data[-CHECKSUM_BYTES:]


def _file_name(source: Path, flags: list[str]) -> str:
    """Return a name that changes with anything that changes the library."""
    try:
        compiler = version("ziglang")
    except PackageNotFoundError:
        raise CannotCompile("the package ziglang is not installed") from None
    digest = hashlib.sha256(repr([compiler, flags]).encode())
    for path in sorted({source, *source.parent.glob("*.h"), *SHARED_HEADERS.glob("*.h")}):
        digest.update(path.read_bytes())
    return f"{source.stem}-{digest.hexdigest()[:24]}.so"


def _compile(source: Path, flags: list[str], target: Path) -> None:
    # With -P, a folder named ziglang in the user's own working folder is not run instead.
    compiler = [sys.executable, "-P", "-m", "ziglang", "cc"]
    command = [*compiler, *flags, f"-I{SHARED_HEADERS}", str(source), "-o", str(target)]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(target.parent))
    done = subprocess.run(
        command, env=os.environ | caches, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode != 0:
        first_line = done.stderr.strip().partition("\n")[0]
        raise CannotCompile(f"the compiler failed: {first_line}")
