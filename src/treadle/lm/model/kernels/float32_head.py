"""An output head that takes operands of 16 bits, and does not round its logits to 16 bits.

Logits are large, and only their differences matter. Between 16 and 32, bfloat16 has steps of 1/8,
which is 13% of a probability. Sampler and learner would also often round to different neighbours.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from treadle.lm.model.kernels import onednn

CPU_BLOCK_WEIGHTS = 2**19  # in float32 at once, so that they stay in the processor's cache


def vocabulary_layers(model: Any) -> list[nn.Linear]:
    """Return the layers whose outputs are added up to the logits: the head, and its adapter's."""
    head = model.get_output_embeddings()
    # An adapter on the head wraps the layer that holds the weight.
    base = getattr(head, "base_layer", head)
    if type(base) is not nn.Linear:
        return []
    layers = [layer for layer in head.modules() if type(layer) is nn.Linear]
    return [layer for layer in layers if layer.out_features == base.out_features]


def use_float32_head(model: Any) -> None:
    """Make the model's head give float32 logits. It copies no weight, so ties stay as they are."""
    for layer in vocabulary_layers(model):
        layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def gives_float32(module: nn.Module) -> bool:
    """Return whether `use_float32_head` has replaced a module's forward."""
    return isinstance(module.forward, partial) and module.forward.func is _forward


@cache
def works(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the device has a product of such operands with a float32 result."""
    operand = torch.zeros(8, 8, dtype=dtype, device=device)
    try:
        _product(operand, operand)
    except RuntimeError:
        return False
    return True


def _forward(layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if not x.numel() or x.dtype == torch.float32:
        return F.linear(x, layer.weight, layer.bias)
    logits = _Float32Product.apply(x.reshape(-1, x.shape[-1]), layer.weight)
    if layer.bias is not None:
        logits = logits + layer.bias
    return logits.view(*x.shape[:-1], -1)


class _Float32Product(torch.autograd.Function):
    """`x @ weight.T` with a float32 result. Its backward pass is that of any other layer."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return the logits. Only a trainable weight needs the input to be kept."""
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of the input and the weight."""
        x, weight = ctx.saved_tensors
        needs_x, needs_weight = ctx.needs_input_grad
        grad_output = grad_output.to(weight.dtype)
        grad_x = grad_weight = None
        if needs_x:
            grad_x = grad_output @ weight
        if needs_weight:
            grad_weight = grad_output.T @ x
        return grad_x, grad_weight


def _product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return float32 [rows, vocabulary] for x [rows, width] and weight [vocabulary, width]."""
    if not x.is_cpu:
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    # PyTorch has no such product on the CPU, so the weight is widened, a block at a time.
    linear = onednn.product if onednn.works(torch.float32) else F.linear
    x = x.float()
    logits = x.new_empty(len(x), len(weight))
    block_rows = max(1, CPU_BLOCK_WEIGHTS // weight.shape[1])
    for block, place in zip(weight.split(block_rows), logits.split(block_rows, 1), strict=True):
        place.copy_(linear(x, block.float()))
    return logits
