"""Shards a model over several learner processes with FSDP2, and gathers it again."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.errors import UserError
from treadle.lm.learner.tensor_parallel import split_layer, split_styles
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, clone, vision_modules
from treadle.runtime.system.ranks import Ranks

ModuleType = TypeVar("ModuleType", bound=nn.Module)
# Changes some parameters in place, just before they are sharded.
Prepare = Callable[[list[nn.Parameter]], None]


class ShardingRanks(Ranks):
    """Ranks that each hold a shard of every tensor. A single rank leaves models as they are.

    Neighbouring ranks may also split each layer's work between them. They then run the same packs,
    so packs are dealt to only `data_size` groups of ranks.
    """

    def __init__(self, hardware: Hardware, tensor_parallel: int = 1) -> None:
        super().__init__()
        self._device = hardware.device
        self._dtype = hardware.dtype
        self._tensor_parallel = tensor_parallel
        self.data_size = self.size // tensor_parallel
        self.data_rank = self.rank // tensor_parallel
        self._mesh: Any = None
        if self.size > 1:
            self._mesh = dist.device_mesh.init_device_mesh(
                self._device.type,
                (self.data_size, tensor_parallel),
                mesh_dim_names=("data", "tensor"),
            )

    def sum_over_packs(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor in place over the ranks that run different packs, and return it."""
        if self.data_size > 1:
            dist.all_reduce(tensor, group=self._mesh.get_group("data"))
        return tensor

    def shard(self, root: ModuleType, prepare: Prepare = lambda parameters: None) -> ModuleType:
        """Shard a `LogprobModel` in place, onto the device, and return it.

        Only one layer at a time is prepared, which may make it larger, and is whole on the device.
        Later, each is gathered and rounded to the dtype of the computation only while it runs.
        """
        if self.size == 1:
            return root
        # It is slow to import.
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        # A vision tower runs once for each image, and ranks have unequal numbers of images. So its
        # layers are not gathered one by one, but once, with the root.
        vision = set(vision_modules(root.model).values())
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

        styles = {}
        if self._tensor_parallel > 1:
            styles = split_styles(root.model, self._tensor_parallel)
        precision = MixedPrecisionPolicy(
            param_dtype=self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        for module in (*reversed(layers), root):
            prepare(
                [weight for weight in module.parameters() if not hasattr(weight, "device_mesh")]
            )
            if styles and module is not root:
                split_layer(module, styles, self._mesh["tensor"])
            unit: Any = fully_shard(
                module, mesh=self._mesh["data"], reshard_after_forward=True, mp_policy=precision
            )
            # Gradients are summed, not averaged: the loss is divided by the size of the whole
            # batch, however that fell to the ranks.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if reduces_unused:
                # One rank's tokens may never reach some expert.
                unit.set_reduce_scatter_unused_params(True)
        return root

    def norm(self, tensors: list[Any]) -> float:
        """Return the norm of some tensors together, whose shards may be on several ranks."""
        by_copies: dict[int, list[torch.Tensor]] = {}
        for tensor in tensors:
            if self.size == 1:
                by_copies.setdefault(1, []).append(tensor)
            else:
                # What tensor parallelism does not split is held by several ranks.
                copies = self.size // tensor.device_mesh.size()
                copies *= self._tensor_parallel if _is_replicated(tensor) else 1
                by_copies.setdefault(copies, []).append(tensor.to_local())
        squares = [
            nn.utils.get_total_norm(parts).square() / copies for copies, parts in by_copies.items()
        ]
        return self.all_reduce_sum(torch.stack(squares).sum()).sqrt().item()

    def gatherer(self, model: Model, dtype: torch.dtype | None) -> Callable[[], Model | None]:
        """Return a function that gives the first rank the whole model, and the others None.

        Call this before sharding. Later, every rank must call the function. With a `dtype`, the
        weights may be rounded to it.
        """
        if self.size == 1:
            return lambda: model
        skeleton = clone(model, lambda parameter: parameter.new_empty(0))
        return partial(self._gather, model, skeleton, dtype)

    def _gather(self, sharded: Model, skeleton: Model, dtype: torch.dtype | None) -> Model | None:
        whole = clone(skeleton)
        for name, parameter in sharded.named_parameters():
            tensor = parameter.detach().full_tensor()
            if self.rank == 0:
                whole.get_parameter(name).data = tensor.to("cpu", dtype)
        return whole if self.rank == 0 else None


def _is_replicated(tensor: Any) -> bool:
    return any(placement.is_replicate() for placement in tensor.placements)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
