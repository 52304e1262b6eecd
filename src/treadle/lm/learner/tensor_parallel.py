"""Splits each attention block and MLP over several ranks, which then compute the same tokens.

A block's first layers are split by their outputs, so a rank has some of the heads. Its last layer
is split by its inputs, and the ranks add up their results (Shoeybi et al., 2019). Which layer is
which comes from the plan in the model's config.
"""

import logging
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from treadle.errors import UserError

BY_OUTPUTS = "colwise"
BY_INPUTS = "rowwise"
# Every rank has such a module whole, as a norm for each head, and sees a part of its gradient.
WHOLE = "replicated_with_grad_allreduce"
# Of the layers in peft's wrapper, these are split as the layer that it wraps.
SPLIT_LORA_LAYERS = {BY_OUTPUTS: "lora_B", BY_INPUTS: "lora_A"}


def split_styles(model: Any, ranks: int) -> dict[nn.Module, str]:
    """Return how each module of a transformers model is split, or refuse a model that cannot be.

    Blocks that are planned in any other way, such as experts, stay whole.
    """
    config = model.config.get_text_config()
    key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if key_heads % ranks:
        raise UserError(
            f"tensor_parallel is {ranks}, which does not divide the model's {key_heads} key heads."
        )
    plan = config.base_model_tp_plan or {}
    styles: dict[nn.Module, str] = {}
    for name, block in model.get_decoder().named_modules():
        prefix = re.sub(r"\.\d+\.", ".*.", f"{name}.")
        planned = {
            child: plan.get(prefix + child_name)
            for child_name, child in block.named_children()
            if any(True for _ in child.parameters())
        }
        is_known = set(planned.values()) <= {BY_OUTPUTS, BY_INPUTS, WHOLE}
        has_own_parameters = any(True for _ in block.parameters(recurse=False))
        if is_known and BY_INPUTS in planned.values() and not has_own_parameters:
            for child, style in planned.items():
                styles.update(_leaves(child, str(style)))
    if not styles:
        raise UserError(f"tensor_parallel: no layer of a {config.model_type} model can be split.")
    return styles


def _leaves(module: Any, style: str) -> Iterator[tuple[nn.Module, str]]:
    if not hasattr(module, "base_layer"):
        yield module, style
        return
    if getattr(module, "lora_variant", True):
        raise UserError(
            "tensor_parallel works with a plain LoRA, and this adapter is another kind."
        )
    yield module.base_layer, style
    for layer in getattr(module, SPLIT_LORA_LAYERS[style]).values():
        yield layer, style


def split_layer(layer: nn.Module, styles: dict[nn.Module, str], mesh: Any) -> None:
    """Split the planned modules within a layer, in place. Each rank keeps its own part."""
    # It is slow to import.
    from torch.distributed.tensor import parallel

    # It warns that gathering over two axes takes two steps, which no user can help.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    classes = {BY_OUTPUTS: parallel.ColwiseParallel, BY_INPUTS: parallel.RowwiseParallel}
    for module in list(layer.modules()):
        if mesh.device_type == "cpu" and isinstance(getattr(module, "weight", None), nn.Parameter):
            # The CPU's faster layers cannot read tensors that are split, or are still on their way.
            vars(module).pop("forward", None)
        style = styles.get(module)
        if style == WHOLE:
            module.forward = partial(_forward_whole, module, mesh.get_group())
        elif style is not None:
            parallel.parallelize_module(module, mesh, classes[style](), src_data_rank=None)


def _forward_whole(module: nn.Module, group: Any, x: torch.Tensor) -> torch.Tensor:
    """Run a module on this rank's heads, so that its weights get the gradient of all heads."""
    own = dict(module._parameters)
    for name, weight in module.named_parameters(recurse=False):
        module._parameters[name] = _SumGradient.apply(weight, group)
    try:
        return type(module).forward(module, x)
    finally:
        module._parameters.update(own)


class _SumGradient(torch.autograd.Function):
    """Passes a tensor on, and adds up its gradient over some ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        """Return the tensor as it is."""
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Return the sum of the ranks' gradients."""
        total = grad_output.clone()
        dist.all_reduce(total, group=ctx.group)
        return total, None
