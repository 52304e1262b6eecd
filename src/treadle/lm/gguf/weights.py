"""Turns float32 tensors into the bytes of GGUF's types, and back."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, LlamaFileType

from treadle.errors import UserError
from treadle.lm.model.rounding import ELEMENTS_AT_ONCE, StochasticRounding

# By the value of `dtype`: the type of the matrices, and what the file as a whole is called.
TYPES = {
    "float32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "float16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
Q8_BLOCK = 32  # neighbours in a row that share a scale
Q8_LARGEST = 127


class Encoder:
    """Rounds a model's tensors. The same tensors in the same order give the same bytes."""

    def __init__(self, dtype: str) -> None:
        self._type, self.file_type = TYPES[dtype]
        self._rounding = StochasticRounding()
        self._has_quantised = False

    @property
    def has_changed_a_weight(self) -> bool:
        """True if any tensor so far had to be rounded."""
        return self._has_quantised or self._rounding.has_changed_a_weight

    def __call__(self, tensor: torch.Tensor) -> tuple[np.ndarray, GGMLQuantizationType]:
        """Return a float32 tensor's bytes, with a row of bytes for each row, and their type."""
        stored_type = self._type_for(tensor)
        if stored_type == GGMLQuantizationType.Q8_0:
            self._has_quantised = True
            rows_at_once = max(1, ELEMENTS_AT_ONCE // tensor.shape[1])
            stored = torch.cat([quantise(rows) for rows in tensor.split(rows_at_once)])
        elif stored_type == GGMLQuantizationType.F16:
            stored = self._rounding(tensor, torch.float16)
        elif stored_type == GGMLQuantizationType.BF16:
            stored = self._rounding(tensor, torch.bfloat16)
        else:
            stored = tensor
        return stored.contiguous().view(torch.uint8).numpy(), stored_type

    def _type_for(self, tensor: torch.Tensor) -> GGMLQuantizationType:
        # llama.cpp takes norms and biases only in float32.
        if tensor.ndim == 1:
            return GGMLQuantizationType.F32
        if self._type == GGMLQuantizationType.Q8_0 and tensor.shape[1] % Q8_BLOCK:
            return GGMLQuantizationType.F16
        return self._type


def quantise(rows: torch.Tensor) -> torch.Tensor:
    """Return rows in Q8_0: for each block, a float16 scale and then a signed byte for each weight.

    It rounds to nearest. A model starts from weights that lie anywhere between this grid's points,
    so a small update carries the right share of them over to the next point, and is kept on
    average. Stochastic rounding would only double the variance of the error.
    """
    blocks = rows.unflatten(1, (-1, Q8_BLOCK))
    scales = (blocks.abs().amax(-1, keepdim=True) / Q8_LARGEST).half()
    if not scales.isfinite().all():
        raise UserError("This model has weights that are too large for q8_0. Choose another dtype.")
    # A block of zeros has the scale 0.
    codes = (blocks / scales.float()).nan_to_num().round().clamp(-Q8_LARGEST, Q8_LARGEST)
    parts = [scales.view(torch.uint8), codes.to(torch.int8).view(torch.uint8)]
    return torch.cat(parts, dim=-1).flatten(1)


def decode(tensor: gguf.ReaderTensor) -> torch.Tensor:
    """Return the float32 numbers that a tensor in a file stands for."""
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
