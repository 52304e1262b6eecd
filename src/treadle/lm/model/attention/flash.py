"""Tree attention through PyTorch's variable-length flash kernel.

To the kernel, each span is a sequence of its own, whose keys are a copy of those on its path.
"""

import inspect
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from treadle.lm.model.attention.spans import AttentionKind, TokenSpan
from treadle.lm.model.attention.tiles import TiledAttention
from treadle.runtime.system.machine import to_device

# One call gathers at most so many keys for each token of its pass, or else `LEAST_CALL_KEYS`.
CALL_KEYS_PER_TOKEN = 2
LEAST_CALL_KEYS = 2**14
# Up to this many gathered keys are kept for the backward pass. More are gathered again there.
KEPT_KEYS_PER_TOKEN = 4
PROBE_TOLERANCE = 0.03  # as a share of the right result's norm
UNLIMITED = -1  # as the size of a window

# The kernel lets several query heads share a key head. torch 2.13 has to be asked for that, and
# 2.11 has no such argument.
GROUPED_QUERIES: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    GROUPED_QUERIES["enable_gqa"] = True


class _KernelCall(NamedTuple):
    """The layout of some consecutive spans, for one call of the kernel."""

    slots: torch.Tensor  # the paths end to end
    query_starts: torch.Tensor  # int32 [spans + 1]
    key_starts: torch.Tensor  # int32 [spans + 1]
    queries: int
    max_queries: int
    max_keys: int


class FlashAttention:
    """The layout of one forward pass for the flash kernel."""

    def __init__(self, spans: Sequence[TokenSpan], device: torch.device) -> None:
        self._calls = [_lay_out(part, device) for part in _split(spans)]

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [slots, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        """Return one layer's output: [tokens, heads, dim]."""
        # The kernel puts a span's last query at its last key. No query looks ahead of itself.
        keys_back = window - 1 if window else UNLIMITED
        is_training = torch.is_grad_enabled()
        if is_training:
            # The gradients of a key's many copies then add up in float32.
            keys = keys.float()
            values = values.float()

        def run_kernel(call: _KernelCall, call_queries: torch.Tensor) -> torch.Tensor:
            # Only without any limit does the kernel divide a single query's keys over the GPU.
            sees_all = call.max_queries == 1 and not window
            output = varlen_attn(
                call_queries,
                keys.index_select(0, call.slots).to(call_queries.dtype),
                values.index_select(0, call.slots).to(call_queries.dtype),
                call.query_starts,
                call.key_starts,
                call.max_queries,
                call.max_keys,
                scale=scale,
                window_size=(keys_back, UNLIMITED if sees_all else 0),
                **GROUPED_QUERIES,
            )
            assert isinstance(output, torch.Tensor)
            return output

        gathered_keys = sum(len(call.slots) for call in self._calls)
        recomputes = is_training and gathered_keys > KEPT_KEYS_PER_TOKEN * len(queries)
        queries_by_call = queries.contiguous().split([call.queries for call in self._calls])
        outputs = []
        for call, call_queries in zip(self._calls, queries_by_call, strict=True):
            if recomputes:
                outputs.append(checkpoint(run_kernel, call, call_queries, use_reentrant=False))
            else:
                outputs.append(run_kernel(call, call_queries))
        return torch.cat(outputs)


def _split(spans: Sequence[TokenSpan]) -> Iterator[Sequence[TokenSpan]]:
    """Yield runs of spans with a bounded number of keys, unless one span alone has more."""
    most_keys = max(LEAST_CALL_KEYS, CALL_KEYS_PER_TOKEN * sum(span.new for span in spans))
    start = 0
    keys = 0
    for index, span in enumerate(spans):
        if keys and keys + len(span.path) > most_keys:
            yield spans[start:index]
            start = index
            keys = 0
        keys += len(span.path)
    yield spans[start:]


def _lay_out(spans: Sequence[TokenSpan], device: torch.device) -> _KernelCall:
    query_counts = [span.new for span in spans]
    key_counts = [len(span.path) for span in spans]
    slots = np.concatenate([span.path for span in spans])
    return _KernelCall(
        slots=to_device(slots, device),
        query_starts=to_device(np.cumsum([0, *query_counts], dtype=np.int32), device),
        key_starts=to_device(np.cumsum([0, *key_counts], dtype=np.int32), device),
        queries=sum(query_counts),
        max_queries=max(query_counts),
        max_keys=max(key_counts),
    )


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether PyTorch offers the kernel for this kind of device and this dtype."""
    return device.type == "cuda" and dtype != torch.float32


def why_unusable(
    kinds: Collection[AttentionKind], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Return why the kernel cannot compute these attention layers, or None if it can."""
    if not has_kernel(device, dtype):
        return "it needs a GPU and 16 bits"
    if any(kind.softcap for kind in kinds):
        return "the model caps its attention scores"
    if any(kind.has_sinks for kind in kinds):
        return "the model has attention sinks"
    if any(kind.key_dim != kind.value_dim for kind in kinds):
        return "the model's keys and values differ in size"
    if not all(agrees_with_tiles(device, dtype, kind.key_dim) for kind in kinds):
        return "it failed a probe on this GPU"
    return None


@cache
def agrees_with_tiles(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    """Return whether the kernel gives the outputs and gradients that tiles do, on a small tree.

    Not every GPU, build and head size has the kernel, and its causal alignment is undocumented.
    """
    spans = [TokenSpan(np.arange(9), 9), TokenSpan(np.r_[:5, 9:12], 3), TokenSpan(np.r_[:7, 12], 1)]
    last_tokens = [TokenSpan(span.path, 1) for span in spans]
    with torch.inference_mode(False), torch.enable_grad():
        training = FlashAttention(spans, device)
        decoding = FlashAttention(last_tokens, device)
        try:
            results = _probe(training, decoding, device, dtype, dim)
        except RuntimeError:
            return False
        references = _probe(
            TiledAttention(spans, device), TiledAttention(last_tokens, device), device, dtype, dim
        )
    return all(
        (result - reference).norm() < PROBE_TOLERANCE * reference.norm()
        for result, reference in zip(results, references, strict=True)
    )


def _probe(
    training: FlashAttention | TiledAttention,
    decoding: FlashAttention | TiledAttention,
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
) -> list[torch.Tensor]:
    """Return outputs and gradients for 13 fixed random tokens, with and without a window."""
    numbers = torch.randn(13, 12, dim, generator=torch.Generator().manual_seed(0))
    numbers = numbers.to(device, dtype).requires_grad_()
    queries, keys, values, grad_output = numbers.split([4, 2, 2, 4], dim=1)
    scale = dim**-0.5

    results = []
    for window in (None, 3):
        output = training.attend(queries, keys, values, scale, window)
        (gradient,) = torch.autograd.grad(output, numbers, grad_output.detach())
        results.append(torch.cat([output.detach(), gradient], dim=1).float())
        with torch.no_grad():
            results.append(decoding.attend(queries[:3], keys, values, scale, window).float())
    return results
