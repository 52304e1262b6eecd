"""Weights pass from learner to workers as immutable versions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch


@dataclass(frozen=True, eq=False)
class Version:
    step: int
    tensors: Mapping[str, torch.Tensor]  # the trainable tensors by name; nobody writes to them


class Weights:
    """The versions that one process can sample with. Each is visible only once it is whole."""

    def __init__(self, dtype: torch.dtype, keep: int = 1) -> None:
        self._dtype, self._keep = dtype, keep
        self._versions: dict[int, Version] = {}

    def publish(self, step: int, tensors: Mapping[str, torch.Tensor]) -> None:
        """From a learner in this process: a private copy in the sampler's dtype."""
        copies = {
            name: tensor.detach().to(self._dtype, copy=True) for name, tensor in tensors.items()
        }
        self.hold(
            [*self._versions.values(), Version(step, MappingProxyType(copies))][-self._keep :]
        )

    def hold(self, versions: Iterable[Version]) -> None:
        """These and no others, oldest first."""
        self._versions = {version.step: version for version in versions}

    @property
    def oldest(self) -> int:
        return min(self._versions)

    def load(self, step: int | None = None) -> Version:
        """By default the newest."""
        versions = self._versions  # a server's thread may ask while they are replaced
        return versions[max(versions) if step is None else step]
