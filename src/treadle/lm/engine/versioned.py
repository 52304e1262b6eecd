"""An engine's own copy of a model, whose trainable tensors are those of one version."""

import torch

from treadle.lm.model.loading import Model, clone, trainable
from treadle.runtime.weights import Version


class VersionedModel:
    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        """Takes the model's structure and shares its frozen tensors. The others have no memory until `load`."""
        self.model = clone(
            model, lambda p: p.new_empty((), dtype=dtype).expand(p.shape) if p.requires_grad else p
        )
        self._loaded = {name: self.model.get_parameter(name) for name in trainable(model)}

    def load(self, version: Version) -> None:
        if differing := version.tensors.keys() ^ self._loaded.keys():
            raise KeyError(
                f"version {version.step} and the model differ in these tensors: {sorted(differing)}"
            )
        for name, parameter in self._loaded.items():
            parameter.data = version.tensors[name].to(
                parameter
            )  # versions are immutable, so this need not copy
