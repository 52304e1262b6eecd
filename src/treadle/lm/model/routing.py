"""Routing replay (R3): the learner sends each token to the experts that the sampler chose for it.

A router's choice is a `topk`, which rounding or a small update can flip. Sampler and learner would
then be two different networks, so that call is intercepted. The gates still come from the router's
own scores, by the model's own formula.
"""

import base64
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from treadle.errors import RunFailed
from treadle.lm.trajectory import Call
from treadle.runtime.system.machine import to_device

FREE = -1  # in place of an expert: the router decides
EXPERT_ID = np.dtype("<i2")
TOKEN_BITS = 31


def encode_routes(routes: np.ndarray) -> str:
    """Return routes [tokens read, layers, experts per token] as little-endian int16 in base64."""
    return base64.b64encode(routes.astype(EXPERT_ID).tobytes()).decode()


def identities(tokens: list[int], routes: np.ndarray) -> list[int]:
    """Return numbers that are equal only for tokens whose computation may be shared.

    The first tokens may have routes. The hash of each route goes into its token's high bits.
    """
    if not len(routes):
        return tokens
    routed = [
        token ^ (zlib.crc32(route.tobytes()) << TOKEN_BITS)
        for token, route in zip(tokens, routes, strict=False)
    ]
    return routed + tokens[len(routed) :]


def routed_inputs(call: Call) -> list[int]:
    """Return the `identities` of the tokens that the model read in a call with routes."""
    tokens = call.context + call.tokens[:-1]
    data = np.frombuffer(base64.b64decode(call.routes), np.uint8)
    bytes_per_token = len(data) // len(tokens)
    return identities(tokens, np.resize(data, (len(tokens), bytes_per_token)))


@dataclass(frozen=True)
class Experts:
    """The shape of a model's routing."""

    layers: int
    count: int  # of experts in a layer
    per_token: int
    # Which of a layer's calls of `topk` chooses the experts. Grouped routers choose groups first.
    deciding_topk: int

    def routes_of(self, call: Call) -> np.ndarray:
        """Return a call's routes [tokens read, layers, experts per token], or none."""
        if not call.routes:
            return np.empty(0, EXPERT_ID)
        shape = (len(call.context) + len(call.tokens) - 1, self.layers, self.per_token)
        data = base64.b64decode(call.routes)
        if len(data) == np.prod(shape) * EXPERT_ID.itemsize:
            routes = np.frombuffer(data, EXPERT_ID).reshape(shape)
            if routes.min() >= 0 and routes.max() < self.count:
                return routes
        raise RunFailed(
            "A sample's expert routes do not fit this model, "
            f"which needs {shape} ids below {self.count}."
        )


class _Topk(NamedTuple):
    """One call of `topk` within a layer of experts."""

    layer: int
    number: int  # among that layer's calls
    choices: int
    indices: torch.Tensor


# It is given each call of `topk`, and returns the indices to use.
Chooser = Callable[[_Topk], torch.Tensor]


class Routing:
    """Records a model's choices of experts, and overrules them with those that it replays."""

    def __init__(self, model: nn.Module, experts: Experts) -> None:
        self.experts = experts
        # [tokens, layers, experts per token]. It must outlast the backward pass.
        self.replayed: torch.Tensor | None = None
        self._taken: dict[int, torch.Tensor] = {}  # by layer
        _intercept_topk(model, self._choose)

    def replay(self, stretches: Sequence[tuple[np.ndarray, int]], device: torch.device) -> None:
        """Set the routes of the next pass, from each stretch's recorded routes and its length.

        The router decides for the tokens that have no record.
        """
        self.replayed = None
        if not any(len(recorded) for recorded, _ in stretches):
            return
        parts = []
        for recorded, length in stretches:
            routes = np.full((length, self.experts.layers, self.experts.per_token), FREE)
            if len(recorded):
                routes[: len(recorded)] = recorded[:length]
            parts.append(routes)
        self.replayed = to_device(np.concatenate(parts), device)

    def taken(self) -> torch.Tensor:
        """Return the routes of the last forward pass: int16 [tokens, layers, experts per token]."""
        by_layer = [self._taken[layer] for layer in range(self.experts.layers)]
        return torch.stack(by_layer, dim=1).short()

    def _choose(self, topk: _Topk) -> torch.Tensor:
        indices = topk.indices
        if topk.number != self.experts.deciding_topk:
            return indices
        if self.replayed is not None:
            replayed = self.replayed[:, topk.layer].reshape(indices.shape)
            indices = torch.where(replayed == FREE, indices, replayed)
        self._taken[topk.layer] = indices.flatten(0, -2)
        return indices


def has_experts(model: nn.Module) -> bool:
    """Return whether a model is a mixture of experts."""
    return bool(_expert_blocks(model))


def find_experts(model: nn.Module, run: Callable[[], Any]) -> Experts | None:
    """Watch a forward pass, which `run` makes, and return the shape of the model's routing.

    Return None unless the experts of every layer are given the result of the same `topk`. This
    alters the model.
    """
    blocks = _expert_blocks(model)
    last_topks: dict[int, _Topk] = {}  # by layer
    shapes: list[Experts | None] = [None] * len(blocks)

    def record(topk: _Topk) -> torch.Tensor:
        last_topks[topk.layer] = topk
        return topk.indices

    def compare(layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        topk = last_topks.get(layer)
        if topk is None:
            return
        if any(_is_same_tensor(argument, topk.indices) for argument in (*args, *kwargs.values())):
            shapes[layer] = Experts(len(blocks), topk.choices, topk.indices.shape[-1], topk.number)

    _intercept_topk(model, record)
    with ExitStack() as hooks:
        for layer, block in enumerate(blocks):
            hook = partial(compare, layer)
            hooks.enter_context(block.experts.register_forward_pre_hook(hook, with_kwargs=True))
        run()
    if len(set(shapes)) != 1:
        return None
    return shapes[0]


def _is_same_tensor(argument: object, indices: torch.Tensor) -> bool:
    if not isinstance(argument, torch.Tensor) or argument.dtype != indices.dtype:
        return False
    return torch.equal(argument.flatten(), indices.flatten())


def _expert_blocks(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if isinstance(getattr(module, "experts", None), nn.Module)
    ]


def _intercept_topk(model: nn.Module, choose: Chooser) -> None:
    def forward(layer: int, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _TopkInterceptor(layer, choose):
            return type(block).forward(block, *args, **kwargs)

    for layer, block in enumerate(_expert_blocks(model)):
        block.forward = partial(forward, layer, block)


class _TopkInterceptor(TorchFunctionMode):
    """Lets a `Chooser` replace the result of each `topk` in one call of a layer."""

    def __init__(self, layer: int, choose: Chooser) -> None:
        super().__init__()
        self._layer = layer
        self._choose = choose
        self._calls = 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0]
        indices = self._choose(_Topk(self._layer, self._calls, scores.shape[-1], result.indices))
        self._calls += 1
        if indices is result.indices:
            return result
        return type(result)((scores.gather(-1, indices), indices))
