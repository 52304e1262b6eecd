"""Linear layers, RMSNorm and gated MLPs by compiled kernels, forward and backward."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from treadle.lm.model.compiled.library import DTYPES, kernels_for
from treadle.lm.model.kernels.norm import is_plain_norm
from treadle.native.products import as_left, multiply, transposed
from treadle.native.program import as_rows

# The tokens are divided into so many blocks for a norm's gradient. It bounds the threads in use.
NORM_BLOCKS = 32
GATED_MLP_LAYERS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class Activation(NamedTuple):
    """The function x * sigmoid(linear * x + cubic * x^3)."""

    linear: float
    cubic: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Compute it in PyTorch."""
        return x * torch.sigmoid(self.linear * x + self.cubic * x**3)


SILU = Activation(linear=1.0, cubic=0.0)
GELU_TANH = Activation(linear=1.5957691216, cubic=1.5957691216 * 0.044715)


def find_activation(function: Callable[[torch.Tensor], torch.Tensor]) -> Activation | None:
    """Return the activation that gives the same values as a function, if the kernels have it."""
    x = torch.linspace(-30, 30, 241)
    for activation in (SILU, GELU_TANH):
        if torch.allclose(function(x.clone()), activation(x), atol=1e-5):
            return activation
    return None


def use_compiled_layers(model: nn.Module, float32_layers: Collection[nn.Module]) -> None:
    """Replace the forward of every layer that has a kernel. No weight is copied.

    The results of the linear `float32_layers` are not rounded to the dtype of their weights.
    """
    for module in model.modules():
        forward: Callable[..., torch.Tensor]
        if type(module) is nn.Linear:
            forward = partial(_linear_forward, module, module in float32_layers)
        elif is_plain_norm(module):
            forward = partial(_norm_forward, module)
        else:
            activation = _gated_mlp_activation(module)
            if activation is None:
                continue
            forward = partial(_mlp_forward, module, activation)
        module.forward = forward


def _has_kernel(x: torch.Tensor, other: torch.Tensor) -> bool:
    """Some models compute single layers in another dtype, and an expert may get no token."""
    return x.dtype == other.dtype and x.dtype in DTYPES and x.numel() > 0


def _linear_forward(layer: nn.Linear, gives_float32: bool, x: torch.Tensor) -> torch.Tensor:
    if not _has_kernel(x, layer.weight):
        return F.linear(x, layer.weight, layer.bias)
    dtype = torch.float32 if gives_float32 else x.dtype
    return _Linear.apply(x, layer.weight, layer.bias, dtype)


class _Linear(torch.autograd.Function):
    """`F.linear`, with a choice of the result's dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """Return the layer's output. Only a trainable weight needs the input to be kept."""
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        result = x.new_empty(*x.shape[:-1], len(weight), dtype=dtype)
        multiply(kernels_for(x.dtype), as_left(x), as_rows(weight).T, as_rows(result), bias=bias)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of the input, the weight and the bias."""
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        kernels = kernels_for(weight.dtype)
        grad_rows = as_left(grad_output.to(weight.dtype))  # [tokens, outputs]
        grad_x = grad_weight = grad_bias = None
        if needs_x:
            grad_x = weight.new_empty(*grad_output.shape[:-1], weight.shape[1])
            multiply(kernels, grad_rows, as_rows(weight), as_rows(grad_x))
        if needs_weight:
            grad_weight = weight.new_empty(weight.shape)
            multiply(kernels, transposed(kernels, grad_rows), as_rows(x), grad_weight)
        if needs_bias:
            grad_bias = grad_rows.sum(0)
        return grad_x, grad_weight, grad_bias, None


def _norm_forward(norm: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    # The probe says nothing about further arguments, such as an optional gate.
    if args or kwargs or not _has_kernel(x, norm.weight) or x.shape[-1] != len(norm.weight):
        return type(norm).forward(norm, x, *args, **kwargs)
    return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    """RMSNorm in one pass over memory."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        """Return the norm's output."""
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        result = x.new_empty(x.shape)
        kernels_for(x.dtype).call("rms_norm", as_rows(x), weight, 0.0, epsilon, as_rows(result))
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        """Return the gradients of the input and the weight."""
        x, weight = ctx.saved_tensors
        grad_x = x.new_empty(x.shape)
        grad_weights = torch.zeros(NORM_BLOCKS, len(weight))
        inputs = (as_rows(x), weight, ctx.epsilon, as_rows(grad_output))
        kernels_for(x.dtype).call("rms_norm_backward", *inputs, as_rows(grad_x), grad_weights)
        return grad_x, grad_weights.sum(0).to(weight.dtype), None


class _Stretch(nn.Module):
    """Stands in for a linear layer while an MLP is probed."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return a multiple of the input."""
        return x * self._factor


def _gated_mlp_activation(module: Any) -> Activation | None:
    """Return the activation if a module computes down(activation(gate(x)) * up(x)), and no more.

    It is probed with stand-ins for its linear layers. Some such modules also clamp or scale.
    """
    layers = dict(module.named_children())
    if layers.keys() != GATED_MLP_LAYERS or any(True for _ in module.act_fn.parameters()):
        return None
    activation = find_activation(module.act_fn)
    if activation is None:
        return None
    x = torch.linspace(-1000, 1000, 2001).view(1, 1, -1)
    try:
        module.gate_proj = _Stretch(2)
        module.up_proj = _Stretch(3)
        module.down_proj = _Stretch(5)
        is_plain = torch.allclose(module(x), 5 * activation(2 * x) * 3 * x, atol=1e-3)
    except (AttributeError, RuntimeError, TypeError):
        is_plain = False
    finally:
        for name, layer in layers.items():
            setattr(module, name, layer)
    return activation if is_plain else None


def _mlp_forward(
    mlp: Any, activation: Activation, x: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    if args or kwargs or not _has_kernel(x, x):
        return type(mlp).forward(mlp, x, *args, **kwargs)
    return mlp.down_proj(_GatedActivation.apply(mlp.gate_proj(x), mlp.up_proj(x), activation))


class _GatedActivation(torch.autograd.Function):
    """activation(gate) * up, in one pass over memory, and without keeping the activation."""

    @staticmethod
    def forward(
        ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: Activation
    ) -> torch.Tensor:
        """Return the product."""
        assert (gate.shape, gate.dtype) == (up.shape, up.dtype)
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        result = gate.new_empty(gate.shape)
        inputs = (as_rows(gate), as_rows(up), *activation)
        kernels_for(gate.dtype).call("gated_activation", *inputs, as_rows(result))
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        """Return the gradients of the gate and of the other factor."""
        gate, up = ctx.saved_tensors
        grad_gate = gate.new_empty(gate.shape)
        grad_up = up.new_empty(up.shape)
        inputs = (as_rows(gate), as_rows(up), *ctx.activation, as_rows(grad_output))
        results = (as_rows(grad_gate), as_rows(grad_up))
        kernels_for(gate.dtype).call("gated_activation_backward", *inputs, *results)
        return grad_gate, grad_up, None
