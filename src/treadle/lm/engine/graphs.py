"""CUDA graphs: a decoding pass whose shape recurs is replayed in one launch, without Python."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treadle.runtime.system.machine import WHOLE_DEVICE_LOCK

NO_GRAPHS = "This model decodes without CUDA graphs, more slowly, because {why}."
# Operators that give Python a value, or whose result's shape follows from values.
READING_OPERATORS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "unique_dim"}
READING_OPERATORS |= {"_unique2", "masked_select", "bincount"}

Outputs = tuple[torch.Tensor, ...]


class _Graph(NamedTuple):
    """A captured pass, with the tensor that it reads and those that it writes."""

    replay: Callable[[], None]
    inputs: torch.Tensor
    outputs: Outputs


class GraphCache:
    """Keeps one graph for each shape of a pass's inputs."""

    def __init__(self, device: torch.device) -> None:
        self._capturer = Capturer(device)
        self._are_possible = True
        self._notices: list[str] = []
        self.clear()

    def clear(self) -> None:
        """Drop all graphs. A graph holds addresses, so call this when one of its tensors moves."""
        self._graphs: dict[torch.Size, _Graph] = {}
        self._warmed_up: set[torch.Size] = set()
        self._capturer.first_graph = None

    def run(self, forward: Callable[[torch.Tensor], Outputs], inputs: torch.Tensor) -> Outputs:
        """Return `forward(inputs)`, which is valid until the next call.

        A shape runs eagerly the first time, which compiles its kernels, and is captured the second.
        """
        shape = inputs.shape
        if self._are_possible and shape not in self._warmed_up:
            self._warmed_up.add(shape)
            with WaitCounter() as counter:
                outputs = forward(inputs)
            if counter.waits:
                self._give_up(f"its forward pass waits for the GPU, in {counter.waits[0]}")
            return outputs

        if self._are_possible and shape not in self._graphs:
            self._capture(forward, inputs.clone())
        if not self._are_possible:
            return forward(inputs)
        graph = self._graphs[shape]
        graph.inputs.copy_(inputs)
        graph.replay()
        return graph.outputs

    def take_notices(self) -> list[str]:
        """Return what the user should be told, once."""
        notices = self._notices
        self._notices = []
        return notices

    def _capture(self, forward: Callable[[torch.Tensor], Outputs], inputs: torch.Tensor) -> None:
        try:
            replay, outputs = self._capturer.capture(lambda: forward(inputs))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._give_up(f"a pass could not be captured ({error!s:.200})")
        else:
            self._graphs[inputs.shape] = _Graph(replay, inputs, outputs)

    def _give_up(self, why: str) -> None:
        self.clear()
        self._are_possible = False
        self._notices.append(NO_GRAPHS.format(why=why))


class WaitCounter(TorchDispatchMode):
    """Notes the operators of this thread for which the host waits for the device.

    Some routers and position encodings have them, and no graph can hold those.
    """

    def __init__(self) -> None:
        super().__init__()
        self.waits: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        # A single number on the host is passed to a kernel as an argument.
        is_transfer = len({tensor.device for tensor in tensors if tensor.ndim}) > 1
        if name in READING_OPERATORS or is_transfer or _has_data_dependent_shape(name, args):
            self.waits.append(name)
        return result


def _has_data_dependent_shape(name: str, args: tuple[Any, ...]) -> bool:
    """Return whether an operator is used in the one of its forms that has to count elements."""
    if name in ("index", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return len(args) == 1 or isinstance(args[1], torch.Tensor)
    return name == "where" and len(args) == 1


class Capturer:
    """Does all that needs a real GPU. Its graphs run one at a time, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.first_graph: torch.cuda.CUDAGraph | None = None  # whose memory the others share

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """cuBLAS has a workspace for each stream, which goes with any graph of that stream.

        So the graphs that are dropped together have a stream of their own.
        """
        return torch.cuda.Stream(self._device)

    def capture(self, forward: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """Return a function that replays `forward`, and the tensors that it writes."""
        graph = torch.cuda.CUDAGraph()
        pool = None
        if self.first_graph is not None:
            pool = self.first_graph.pool()
        with (
            WHOLE_DEVICE_LOCK,
            torch.cuda.device(self._device),
            # A capture that fails does not put the thread's stream back by itself.
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            outputs = forward()
        if self.first_graph is None:
            self.first_graph = graph
        return graph.replay, outputs
