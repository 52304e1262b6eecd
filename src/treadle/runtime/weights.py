"""Weights pass from the learner to the workers as numbered versions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch


@dataclass(frozen=True, eq=False)
class Version:
    """The trainable tensors by name, as they were after one step. Nobody writes to one in use."""

    step: int
    tensors: Mapping[str, torch.Tensor]


class Weights:
    """The versions that one process can sample with. Each is visible only once it is whole."""

    def __init__(self, dtype: torch.dtype, keep: int = 1) -> None:
        self._dtype = dtype
        self._keep = keep
        self._versions: dict[int, Version] = {}

    @classmethod
    def as_loaded(cls, dtype: torch.dtype) -> "Weights":
        """Return one version with no trained tensors, so a model is sampled as it was loaded."""
        weights = cls(dtype)
        weights.publish(0, {})
        return weights

    def publish(self, step: int, tensors: Mapping[str, torch.Tensor]) -> None:
        """Add a version from a learner in this process, as a copy in the sampler's dtype."""
        copies = {
            name: tensor.detach().to(self._dtype, copy=True) for name, tensor in tensors.items()
        }
        versions = [*self._versions.values(), Version(step, MappingProxyType(copies))]
        self.hold(versions[-self._keep :])

    def share(self, step: int, tensors: Mapping[str, torch.Tensor]) -> None:
        """Make a learner's own tensors the only version, without a copy.

        Its next update changes them. So nothing may sample from then until they are shared again.
        """
        self.hold([Version(step, MappingProxyType(dict(tensors)))])

    def hold(self, versions: Iterable[Version]) -> None:
        """Keep these versions and no others. They are given with the oldest first."""
        self._versions = {version.step: version for version in versions}

    @property
    def oldest(self) -> int:
        """Return the step of the oldest version that is held."""
        return min(self._versions)

    def get(self, step: int | None = None) -> Version:
        """Return the version of that step, or the newest."""
        # Another thread may call `hold` meanwhile, so the attribute is read only once.
        versions = self._versions
        if step is None:
            step = max(versions)
        return versions[step]
