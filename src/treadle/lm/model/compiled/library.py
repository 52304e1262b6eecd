"""Loads the kernels, and says whether they can be used on this machine."""

from functools import cache
from pathlib import Path

import torch

from treadle.native.compiler import CannotCompile
from treadle.native.products import multiply
from treadle.native.program import Library, library_of

SOURCE = Path(__file__).parent / "cpp" / "language.cpp"
DTYPES = (torch.float32, torch.bfloat16)


def kernels_for(dtype: torch.dtype) -> Library:
    """Return the kernels whose tensors have this dtype."""
    assert dtype in DTYPES
    return library_of(SOURCE, dtype)


def why_unusable(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the kernels are not used for such tensors, or None if they are."""
    if device.type != "cpu":
        return "they are for the CPU"
    if dtype not in DTYPES:
        return "they are for float32 and bfloat16"
    if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"):
        return "they do not use this processor's AMX"
    return _why_not_working(dtype)


@cache
def _why_not_working(dtype: torch.dtype) -> str | None:
    """Compile the kernels, and try a product that is large enough for several threads."""
    try:
        kernels = kernels_for(dtype)
    except CannotCompile as error:
        return str(error)
    # Sums of a few small integers are exact.
    weight = (torch.arange(512 * 64) % 7).view(512, 64).float()
    x = weight[:5]
    result = multiply(kernels, x.to(dtype), weight.to(dtype).T, torch.empty(5, 512))
    if not torch.equal(result, x @ weight.T):
        return "they failed a probe"
    return None
