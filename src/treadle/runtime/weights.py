"""Weights pass from learner to workers as immutable versions."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch


@dataclass(frozen=True)
class Version:
    step: int
    tensors: Mapping[str, torch.Tensor]  # the trainable tensors by name; nobody writes to them


class Weights:
    """The in-memory transport: a version is a private copy in the sampler's dtype, visible only once whole."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._latest: Version | None = None

    def publish(self, step: int, tensors: Mapping[str, torch.Tensor]) -> None:
        copies = {name: tensor.detach().to(self._dtype, copy=True) for name, tensor in tensors.items()}
        self._latest = Version(step, MappingProxyType(copies))

    def load(self) -> Version:
        if self._latest is None:
            raise LookupError("no version has been published yet")
        return self._latest
