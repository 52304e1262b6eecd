"""Shards a model over several learner processes with FSDP2, and gathers it again."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.errors import UserError
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, clone, vision_modules
from treadle.runtime.system.ranks import Ranks

ModuleType = TypeVar("ModuleType", bound=nn.Module)


class ShardingRanks(Ranks):
    """Ranks that each hold a shard of every tensor. A single rank leaves models as they are."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self._device = hardware.device
        self._dtype = hardware.dtype

    def shard(self, root: ModuleType) -> ModuleType:
        """Shard a module in place, onto the device, and return it.

        Each layer is gathered, and rounded to the dtype of the computation, only while it runs.
        """
        if self.size == 1:
            return root
        # It is slow to import.
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        # A vision tower runs once for each image, and ranks have unequal numbers of images. So its
        # layers are not gathered one by one, but once, with the root.
        vision: set[nn.Module] = set()
        for child in root.children():
            vision.update(vision_modules(child).values())
        layers = [
            module
            for module in root.modules()
            if isinstance(module, GradientCheckpointingLayer) and module not in vision
        ]

        # Before version 2.13, torch hangs if only some ranks have a gradient for a parameter, as
        # happens to a vision tower when a rank has no image.
        reduces_unused = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
        if not reduces_unused and any(map(_is_trained, vision)):
            raise UserError(
                "train_vision with several learners needs torch 2.13. "
                "Upgrade it, or use one learner."
            )

        mesh = dist.device_mesh.init_device_mesh(self._device.type, (self.size,))
        precision = MixedPrecisionPolicy(
            param_dtype=self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        for module in (*reversed(layers), root):
            unit: Any = fully_shard(
                module, mesh=mesh, reshard_after_forward=True, mp_policy=precision
            )
            # Gradients are summed, not averaged: the loss is divided by the size of the whole
            # batch, however that fell to the ranks.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if reduces_unused:
                # One rank's tokens may never reach some expert.
                unit.set_reduce_scatter_unused_params(True)
        return root

    def gatherer(self, model: Model) -> Callable[[], Model | None]:
        """Return a function that gives the first rank the whole model, and the others None.

        Call this before sharding. Later, every rank must call the function.
        """
        if self.size == 1:
            return lambda: model
        skeleton = clone(model, lambda parameter: parameter.new_empty(0))
        return partial(self._gather, model, skeleton)

    def _gather(self, sharded: Model, skeleton: Model) -> Model | None:
        whole = clone(skeleton)
        for name, parameter in sharded.named_parameters():
            tensor = parameter.detach().full_tensor()
            if self.rank == 0:
                whole.get_parameter(name).data = tensor.cpu()
        return whole if self.rank == 0 else None


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
