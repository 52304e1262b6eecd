"""An engine's own copy of a model, whose trainable tensors are those of one version."""

import torch
from torch import nn

from treadle.lm.model.loading import Model, clone, trainable
from treadle.runtime.weights import Version


class VersionedModel:
    """Shares a model's structure and frozen tensors. The others have no memory until `load`."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        def placeholder_if_trainable(parameter: nn.Parameter) -> torch.Tensor:
            if parameter.requires_grad:
                return parameter.new_empty((), dtype=dtype).expand(parameter.shape)
            return parameter

        self.model = clone(model, placeholder_if_trainable)
        self._parameters = {name: self.model.get_parameter(name) for name in trainable(model)}
        # The parameters that hold a copy of their own. Only these may be written to.
        self._copied: set[str] = set()
        # This number changes whenever a tensor moves, which makes CUDA graphs invalid.
        self.allocation = 0

    def load(self, version: Version) -> None:
        """Take a version's tensors, all of them or none."""
        differing = version.tensors.keys() ^ self._parameters.keys()
        if differing:
            raise KeyError(
                f"version {version.step} and the model differ in these tensors: {sorted(differing)}"
            )
        for name, parameter in self._parameters.items():
            tensor = version.tensors[name]
            if tensor.device == parameter.device and tensor.dtype == parameter.dtype:
                # Nobody writes to a version in use, so sharing it is safe, and saves a copy.
                if not parameter.is_set_to(tensor):
                    self.allocation += 1
                parameter.data = tensor
                self._copied.discard(name)
            elif name in self._copied:
                # As on a GPU that gets its versions from main memory: the address stays the same.
                parameter.data.copy_(tensor)
            else:
                parameter.data = tensor.to(parameter)
                self._copied.add(name)
                self.allocation += 1
