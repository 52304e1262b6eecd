"""Ranks that each hold a shard of every tensor."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.errors import UserError
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, clone, vision_modules
from treadle.runtime.ranks import Ranks

M = TypeVar("M", bound=nn.Module)


class ShardingRanks(Ranks):
    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self._device, self._dtype = hardware.device, hardware.dtype

    def shard(self, root: M) -> M:
        """With FSDP2, in place, onto the device. Each layer is gathered, and rounded, only while it computes."""
        if self.size == 1:
            return root
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        mesh = dist.device_mesh.init_device_mesh(self._device.type, (self.size,))
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        # A vision tower runs once for each image, which ranks have unequally many of. So it is gathered with the root.
        seeing = {module for child in root.children() for module in vision_modules(child).values()}
        layers = [
            own
            for own in root.modules()
            if isinstance(own, GradientCheckpointingLayer) and own not in seeing
        ]
        for module in (*reversed(layers), root):
            unit: Any = fully_shard(
                module, mesh=mesh, reshard_after_forward=True, mp_policy=precision
            )
            # A sum, not a mean: the loss is divided by the whole batch's size, however it fell to the ranks.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if hasattr(unit, "set_reduce_scatter_unused_params"):  # older versions of torch lack it
                unit.set_reduce_scatter_unused_params(
                    True
                )  # an expert that one rank's tokens never reach
            elif any(parameter.requires_grad for own in seeing for parameter in own.parameters()):
                # A rank without an image would have no gradient for the tower, and hang.
                raise UserError(
                    "train_vision with several learners needs torch 2.13. Upgrade it, or use one learner."
                )
        return root

    def gatherer(self, model: Model) -> Callable[[], Model | None]:
        """Call this before sharding. Every rank calls the result, which gives the first a plain model."""
        if self.size == 1:
            return lambda: model
        empty = clone(model, lambda parameter: parameter.new_empty(0))

        def gather() -> Model | None:
            whole = clone(empty)
            for name, parameter in model.named_parameters():
                tensor = parameter.detach().full_tensor()
                if self.rank == 0:
                    whole.get_parameter(name).data = tensor.cpu()
            return whole if self.rank == 0 else None

        return gather
