"""Tree attention by the kernels of `cpp/attention.h`. It gathers no keys and builds no mask."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.lm.model.attention.spans import TokenSpan
from treadle.lm.model.compiled.library import DTYPES, kernels_for
from treadle.native.program import as_rows

# These two are the sizes of the kernels' buffers.
MAX_HEAD_DIM = 256
MAX_HEADS_PER_KEY = 192
# The keys' gradients are summed in this many copies. Each key head can use so many threads.
GRADIENT_COPIES = 4


class AttentionOptions(NamedTuple):
    """What a layer asks of the kernel, in the order of its parameters."""

    key_heads: int
    scale: float
    window: int  # 0 for none
    softcap: float  # 0 for none

    @classmethod
    def of(
        cls, key_heads: int, scale: float, window: int | None, softcap: float | None
    ) -> "AttentionOptions":
        """Take the options as transformers gives them."""
        return cls(key_heads, float(scale), int(window or 0), float(softcap or 0))


def token_paths(spans: Sequence[TokenSpan]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return all paths' slots end to end, and [tokens, 2]: each token's start there, and length."""
    lengths = np.array([len(span.path) for span in spans])
    new = np.array([span.new for span in spans])
    starts = np.cumsum(lengths) - lengths
    # A span's last token sees its whole path, and each token before it one slot less.
    tokens_after = np.repeat(np.cumsum(new), new) - np.arange(1, new.sum() + 1)
    paths = np.stack([np.repeat(starts, new), np.repeat(lengths, new) - tokens_after], axis=1)
    slots = np.concatenate([span.path for span in spans], dtype=np.int64)
    return torch.from_numpy(slots), torch.from_numpy(paths)


def has_kernel(heads_per_key: int, *dims: int) -> bool:
    """Return whether the kernels take heads of these sizes."""
    fit = all(dim <= MAX_HEAD_DIM and dim % 2 == 0 for dim in dims)
    return fit and heads_per_key <= MAX_HEADS_PER_KEY


class CompiledAttention:
    """The layout of one forward pass for the compiled kernels."""

    def __init__(self, spans: Sequence[TokenSpan]) -> None:
        self._slots, self._paths = token_paths(spans)

    @staticmethod
    def takes(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> bool:
        """Return whether `attend` can compute this layer."""
        heads_per_key = queries.shape[1] // keys.shape[1]
        return values.dtype in DTYPES and has_kernel(heads_per_key, keys.shape[2], values.shape[2])

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [slots, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: torch.Tensor | None = None,  # [heads]
    ) -> torch.Tensor:
        """Return one layer's output: [tokens, heads, dim]."""
        # A layer that attends to anything but this pass's tokens would make the kernel read astray.
        assert len(queries) == len(self._paths)
        assert len(keys) == len(values) > self._slots.max()
        options = AttentionOptions.of(keys.shape[1], scale, window, softcap)
        matrices = [as_rows(tensor.flatten(1)) for tensor in (queries, keys, values)]
        layout = (self._slots, self._paths, options, queries.shape[1])
        output = _Attention.apply(*matrices, sinks, *layout)
        return output.view(*queries.shape[:2], -1)


class _Attention(torch.autograd.Function):
    """Attention on matrices [tokens or slots, heads * dim]. It keeps no scores."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        sinks: torch.Tensor | None,
        slots: torch.Tensor,
        paths: torch.Tensor,
        options: AttentionOptions,
        heads: int,
    ) -> torch.Tensor:
        """Return the output."""
        value_dim = values.shape[1] // options.key_heads
        output = queries.new_empty(len(queries), heads * value_dim)
        log_sums = torch.empty(len(queries), heads)
        inputs = (queries, keys, values, slots, paths)
        kernels_for(queries.dtype).call("attention", *inputs, *options, output, log_sums)
        if sinks is not None:
            # A sink adds to the softmax's denominator, and so shrinks all weights alike.
            with_sinks = torch.logaddexp(log_sums, sinks.float())
            output.view(len(queries), heads, -1).mul_((log_sums - with_sinks).exp()[..., None])
            log_sums = with_sinks
        ctx.save_for_backward(*inputs, output, log_sums, sinks)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of the queries, the keys, the values and the sinks."""
        queries, keys, values, slots, paths, output, log_sums, sinks = ctx.saved_tensors
        widths = [keys.shape[1], values.shape[1]]
        grad_queries = queries.new_empty(queries.shape)
        copies = torch.zeros(GRADIENT_COPIES, len(keys), sum(widths))
        kernels_for(queries.dtype).call(
            "attention_backward",
            *(queries, keys, values, slots, paths, *ctx.options),
            *(output, log_sums, as_rows(grad_output), grad_queries, as_rows(copies)),
        )
        grad_keys, grad_values = copies.sum(0).to(keys.dtype).split(widths, dim=1)
        grad_sinks = None
        if sinks is not None:
            grad_shrinkage = (grad_output.float() * output).view(*log_sums.shape, -1).sum(2)
            grad_sinks = -(grad_shrinkage * (sinks - log_sums).exp()).sum(0).to(sinks.dtype)
        return grad_queries, grad_keys, grad_values, grad_sinks, None, None, None, None
