"""Tree attention through PyTorch's variable-length flash kernel: each span is a sequence whose keys are its path."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from treadle.lm.model.attention.spans import TokenSpan, round_up
from treadle.lm.model.attention.tiles import Tiles
from treadle.runtime.machine import to_device

MAX_CALL_KEYS = 2**19  # gathered at once
KEPT_KEYS_PER_TOKEN = 4  # for the backward pass; more are gathered again there


class _Call(NamedTuple):
    slots: torch.Tensor  # the paths end to end, then any padding that no span reaches
    query_starts: torch.Tensor  # int32 [spans + 1]
    key_starts: torch.Tensor
    queries: int
    max_queries: int
    max_keys: int

    @classmethod
    def of(cls, spans: Sequence[TokenSpan], device: torch.device, padded: bool) -> "_Call":
        queries, keys = [span.new for span in spans], [len(span.path) for span in spans]
        slots = np.concatenate([span.path for span in spans])
        if padded:
            slots = np.pad(slots, (0, round_up(len(slots), 2) - len(slots)), "edge")
        query_starts, key_starts = (
            to_device(np.cumsum([0, *n], dtype=np.int32), device) for n in (queries, keys)
        )
        longest = round_up(max(keys), 1)
        return cls(
            to_device(slots, device), query_starts, key_starts, sum(queries), max(queries), longest
        )


def _runs(spans: Sequence[TokenSpan]) -> Iterator[Sequence[TokenSpan]]:
    start = keys = 0
    for index, span in enumerate(spans):
        if keys and keys + len(span.path) > MAX_CALL_KEYS:
            yield spans[start:index]
            start, keys = index, 0
        keys += len(span.path)
    yield spans[start:]


class Paths:
    def __init__(
        self, spans: Sequence[TokenSpan], device: torch.device, *, padded: bool = False
    ) -> None:
        """Padding makes shapes repeat. It is for sampling only: the kernel leaves its gradient uninitialised."""
        self.calls = [_Call.of(run, device, padded) for run in _runs(spans)]

    def attend(
        self,
        queries: torch.Tensor,  # [tokens, heads, dim]
        keys: torch.Tensor,  # [slots, key heads, dim]
        values: torch.Tensor,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        reach = (
            window - 1 if window else -1,
            0,
        )  # back and ahead; a span's last query stands at its last key

        if (
            torch.is_grad_enabled()
        ):  # so that the gradients of a key's many copies add up in float32
            keys, values = keys.float(), values.float()

        def attend_run(call: _Call, q: torch.Tensor) -> torch.Tensor:
            k, v = (x.index_select(0, call.slots).to(q.dtype) for x in (keys, values))
            layout = (call.query_starts, call.key_starts, call.max_queries, call.max_keys)
            out = varlen_attn(q, k, v, *layout, scale=scale, window_size=reach, enable_gqa=True)
            assert isinstance(out, torch.Tensor)
            return out

        parts = zip(
            self.calls,
            queries.contiguous().split([call.queries for call in self.calls]),
            strict=True,
        )
        if torch.is_grad_enabled() and sum(
            len(call.slots) for call in self.calls
        ) > KEPT_KEYS_PER_TOKEN * len(queries):
            return torch.cat([checkpoint(attend_run, *part, use_reentrant=False) for part in parts])
        return torch.cat([attend_run(*part) for part in parts])


def suits(keys: torch.Tensor, values: torch.Tensor) -> bool:
    is_for_flash = (
        keys.is_cuda and keys.dtype == torch.bfloat16 and keys.shape[2] == values.shape[2]
    )
    return is_for_flash and agrees_with_tiles(keys.device, keys.shape[2])


@cache
def agrees_with_tiles(device: torch.device, dim: int) -> bool:
    """Gradients too. Not every GPU, build and head size has the kernel, and its causal alignment is undocumented."""
    spans = [TokenSpan(np.arange(9), 9), TokenSpan(np.r_[:5, 9:12], 3), TokenSpan(np.r_[:7, 12], 1)]
    last_tokens = [TokenSpan(span.path, 1) for span in spans]
    # The first call may come from inside a checkpointed layer, whose count of saved tensors must not change.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(_same, _same),
    ):
        numbers = torch.randn(13, 12, dim, generator=torch.Generator().manual_seed(0)).to(
            device, torch.bfloat16
        )
        q, k, v, upstream = numbers.requires_grad_().split([4, 2, 2, 4], 1)

        def with_gradient(out: torch.Tensor) -> torch.Tensor:
            return torch.cat(
                [out, *torch.autograd.grad(out, numbers, upstream.detach())], 1
            ).float()

        def results(training: Paths | Tiles, decoding: Paths | Tiles) -> Iterator[torch.Tensor]:
            for window in (None, 3):
                yield with_gradient(training.attend(q, k, v, dim**-0.5, window))
                with torch.no_grad():
                    decoded = decoding.attend(q[:3], k, v, dim**-0.5, window)
                yield decoded.float()

        try:
            got = list(results(Paths(spans, device), Paths(last_tokens, device, padded=True)))
        except (RuntimeError, TypeError):
            return False
        expected = results(Tiles(spans, device), Tiles(last_tokens, device))
        return all(
            (own - right).norm() < 0.03 * right.norm()
            for own, right in zip(got, expected, strict=True)
        )


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
