"""CUDA graphs: a decoding pass whose shape recurs is replayed in one launch, without Python."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import torch

NO_GRAPHS = (
    "This model waits for the GPU within its forward pass, so it decodes without CUDA graphs, "
    "more slowly."
)

Forward = Callable[[], torch.Tensor]


class _Graph(NamedTuple):
    """A captured pass, with the tensors that it reads and the one that it writes."""

    replay: Callable[[], None]
    inputs: Sequence[torch.Tensor]
    output: torch.Tensor


class GraphCache:
    """Keeps one graph for each shape of pass.

    A graph holds the addresses of the weights and of the KV cache, so it is dropped when they move.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.are_possible = True
        self._notices: list[str] = []
        self._allocation = 0
        self.clear()

    def clear(self) -> None:
        """Drop all graphs."""
        self._graphs: dict[Hashable, _Graph] = {}
        self._warmed_up: set[Hashable] = set()
        self._capturer = Capturer(self._device)

    def follow(self, allocation: int) -> None:
        """Drop all graphs if the KV cache has moved, which a new value of `allocation` says."""
        if allocation != self._allocation:
            self._allocation = allocation
            self.clear()

    def run(
        self, forward: Forward, inputs: Sequence[torch.Tensor], constants: Hashable
    ) -> torch.Tensor:
        """Return the result of `forward`, which is valid until the next call.

        `forward` must depend on nothing that varies but `inputs` and `constants`. A shape runs
        eagerly the first time, which warms its kernels up, and is captured the second time.
        """
        key = (constants, *(tensor.shape for tensor in inputs))
        if key not in self._warmed_up:
            self._warmed_up.add(key)
            return self._warm_up(forward)
        if key not in self._graphs:
            replay, output = self._capturer.capture(forward)
            self._graphs[key] = _Graph(replay, inputs, output)

        graph = self._graphs[key]
        for captured, current in zip(graph.inputs, inputs, strict=True):
            captured.copy_(current)
        graph.replay()
        return graph.output

    def take_notices(self) -> list[str]:
        """Return what the user should be told, once."""
        notices = self._notices
        self._notices = []
        return notices

    def _warm_up(self, forward: Forward) -> torch.Tensor:
        output = self._capturer.run_without_syncing(forward)
        if output is not None:
            return output
        self.are_possible = False
        self._notices.append(NO_GRAPHS)
        return forward()


class Capturer:
    """Does all that needs a real GPU. Its graphs run one at a time, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._first_graph: torch.cuda.CUDAGraph | None = None

    def run_without_syncing(self, forward: Forward) -> torch.Tensor | None:
        """Return the result of `forward`, or None if it waits for the device.

        Some routers and position encodings do, and no graph can hold that.
        """
        previous_mode = torch.cuda.get_sync_debug_mode()
        try:
            # PyTorch warns that this mode is a prototype.
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
            return forward()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)

    def capture(self, forward: Forward) -> tuple[Callable[[], None], torch.Tensor]:
        """Return a function that replays `forward`, and the tensor that it writes its result to."""
        graph = torch.cuda.CUDAGraph()
        pool = None
        if self._first_graph is not None:
            pool = self._first_graph.pool()
        stream = _capture_stream(self._device)
        with (
            torch.cuda.device(self._device),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            output = forward()
        if self._first_graph is None:
            self._first_graph = graph
        return graph.replay, output


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the same stream every time, since cuBLAS gives each stream a workspace of its own."""
    return torch.cuda.Stream(device)
