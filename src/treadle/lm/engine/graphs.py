"""CUDA graphs: a decoding pass of a shape that comes again is replayed in one launch, without Python."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import torch

Forward = Callable[[], torch.Tensor]


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: Sequence[torch.Tensor]
    output: torch.Tensor


class Graphs:
    """A graph holds the addresses of the weights and of the cache, so it must be cleared when those move."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.are_possible = device, True
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[
            Hashable, _Graph | None
        ] = {}  # None: seen once, which warmed its kernels up
        self._capturer = Capturer(self._device)

    def run(
        self, forward: Forward, inputs: Sequence[torch.Tensor], constants: Hashable
    ) -> torch.Tensor:
        """`forward` depends on nothing that varies but these. Its result is valid until the next call."""
        kind = (constants, *(tensor.shape for tensor in inputs))
        if kind not in self._graphs:
            self._graphs[kind] = None
            if (output := self._capturer.rehearse(forward)) is not None:
                return output
            self.are_possible = False
            return forward()
        if (graph := self._graphs[kind]) is None:
            replay, output = self._capturer.capture(forward)
            graph = self._graphs[kind] = _Graph(replay, inputs, output)
        for captured, current in zip(graph.inputs, inputs, strict=True):
            captured.copy_(current)
        graph.replay()
        return graph.output


class Capturer:
    """All that needs a real GPU. Its graphs run one at a time, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._first: torch.cuda.CUDAGraph | None = None

    def rehearse(self, forward: Forward) -> torch.Tensor | None:
        """None if the model waits for the device, as some routers and position encodings do. No graph can hold that."""
        mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            return forward()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def capture(self, forward: Forward) -> tuple[Callable[[], None], torch.Tensor]:
        graph, pool = torch.cuda.CUDAGraph(), self._first.pool() if self._first else None
        with (
            torch.cuda.device(self._device),
            torch.cuda.graph(graph, pool, _stream(self._device), "thread_local"),
        ):
            output = forward()
        self._first = self._first or graph
        return graph.replay, output


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since each gets a workspace of its own from cuBLAS."""
    return torch.cuda.Stream(device)
