"""Routing replay (R3): the learner sends each token to the experts that the sampler chose for it.

A router's choice is a `topk`, which rounding or a small update can flip, and then sampler and learner are two different
networks. So that call is intercepted. The gates still come from the router's own scores, by the model's own formula.
"""

import base64
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from treadle.errors import RunFailed
from treadle.lm.trajectory import Call
from treadle.runtime.machine import to_device

FREE = -1  # in place of an expert: the router decides
ID = np.dtype("<i2")


def encode_routes(routes: np.ndarray) -> str:
    """Little-endian int16 [tokens that the model read, layers, experts per token], in base64."""
    return base64.b64encode(routes.astype(ID).tobytes()).decode()


def identities(tokens: list[int], routes: np.ndarray) -> list[int]:
    """Above the 31 bits of each token that has a route is that route's hash: only equal routes may be shared."""
    if not len(routes):
        return tokens
    routed = [
        token ^ zlib.crc32(route.tobytes()) << 31
        for token, route in zip(tokens, routes, strict=False)
    ]
    return routed + tokens[len(routed) :]


def routed_inputs(call: Call) -> list[int]:
    """The identities of what the model read."""
    tokens, data = (
        call.context + call.tokens[:-1],
        np.frombuffer(base64.b64decode(call.routes), np.uint8),
    )
    return (
        identities(tokens, np.resize(data, (len(tokens), len(data) // len(tokens))))
        if len(data)
        else tokens
    )


@dataclass(frozen=True)
class Experts:
    """The shape of a model's routing."""

    layers: int
    count: int
    per_token: int
    deciding_topk: int  # its place among a layer's; grouped routers choose groups first

    def routes_of(self, call: Call) -> np.ndarray:
        """[tokens that the model read, layers, experts per token]; empty if the call has no record."""
        shape = (len(call.context) + len(call.tokens) - 1, self.layers, self.per_token)
        if not call.routes:
            return np.empty(0, ID)
        if len(data := base64.b64decode(call.routes)) == np.prod(shape) * ID.itemsize:
            routes = np.frombuffer(data, ID).reshape(shape)
            if routes.min() >= 0 and routes.max() < self.count:
                return routes
        raise RunFailed(
            f"A sample's expert routes do not fit this model, which needs {shape} ids below {self.count}."
        )


class _OnTopk(TorchFunctionMode):
    """`choose` gets each `topk`'s place, scores and indices, and returns the indices to use."""

    def __init__(self, choose: Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._choose, self._seen = choose, 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        indices, self._seen = self._choose(self._seen, args[0], result.indices), self._seen + 1
        return (
            result
            if indices is result.indices
            else type(result)((args[0].gather(-1, indices), indices))
        )


def _blocks(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if isinstance(getattr(module, "experts", None), nn.Module)
    ]


def has_experts(model: nn.Module) -> bool:
    return bool(_blocks(model))


def _intercept(
    model: nn.Module, choose: Callable[[int, int, torch.Tensor, torch.Tensor], torch.Tensor]
) -> None:
    def forward(layer: int, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _OnTopk(partial(choose, layer)):
            return type(block).forward(block, *args, **kwargs)

    for layer, block in enumerate(_blocks(model)):
        block.forward = partial(forward, layer, block)


class Routing:
    """Records the model's choices, and overrules them where `replayed` says so."""

    def __init__(self, model: nn.Module, experts: Experts) -> None:
        self.experts = experts
        self._taken: dict[int, torch.Tensor] = {}  # by layer
        self.replayed: torch.Tensor | None = (
            None  # [tokens, layers, per token]; it must outlast the backward pass
        )
        _intercept(model, self._choose)

    def _choose(
        self, layer: int, place: int, scores: torch.Tensor, indices: torch.Tensor
    ) -> torch.Tensor:
        if place != self.experts.deciding_topk:
            return indices
        if self.replayed is not None:
            given = self.replayed[:, layer].reshape(indices.shape)
            indices = torch.where(given == FREE, indices, given)
        self._taken[layer] = indices.flatten(0, -2)
        return indices

    def replay(self, stretches: list[tuple[np.ndarray, int]], device: torch.device) -> None:
        """For the next pass: each stretch's recorded routes and its number of tokens. The rest are free."""
        self.replayed = None
        if any(len(recorded) for recorded, _ in stretches):
            routes = [
                np.full((count, self.experts.layers, self.experts.per_token), FREE)
                for _, count in stretches
            ]
            for own, (recorded, count) in zip(routes, stretches, strict=True):
                if len(recorded):
                    own[: len(recorded)] = recorded[:count]
            self.replayed = to_device(np.concatenate(routes), device)

    def taken(self) -> torch.Tensor:
        """In the last forward pass: int16 [tokens, layers, per token]."""
        return torch.stack([self._taken[layer] for layer in range(self.experts.layers)], 1).short()


def find_experts(model: nn.Module, run: Callable[[], Any]) -> Experts | None:
    """None unless in every layer the experts are handed the result of the same `topk`. This alters the model."""
    last: dict[int, tuple[int, int, torch.Tensor]] = {}
    found: dict[int, Experts | None] = dict.fromkeys(range(len(_blocks(model))))

    def note(layer: int, place: int, scores: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        last[layer] = place, scores.shape[-1], indices
        return indices

    def compare(layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer in last:
            place, count, indices = last[layer]
            handed = [
                x
                for x in (*args, *kwargs.values())
                if isinstance(x, torch.Tensor) and x.dtype == indices.dtype
            ]
            if any(torch.equal(x.flatten(), indices.flatten()) for x in handed):
                found[layer] = Experts(len(found), count, indices.shape[-1], place)

    _intercept(model, note)
    with ExitStack() as hooks:
        for layer, block in enumerate(_blocks(model)):
            hooks.enter_context(
                block.experts.register_forward_pre_hook(partial(compare, layer), with_kwargs=True)
            )
        run()
    return found[0] if len(set(found.values())) == 1 else None
