"""Computes a layer of experts whose weights are quantised, or that a CUDA graph has to hold.

transformers keeps a layer's experts as two stacks of matrices. Its own forward needs those
unquantised, and on most GPUs it either waits for the device or copies an expert for each token.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from treadle.lm.model.kernels.quantised import BLOCK_SIZE, QuantisedWeights, quantise

STACKS = ("gate_up_proj", "down_proj")
# With more tokens than these, the kernel would read each expert's weights too often.
MAX_KERNEL_TOKENS = 2048
PROBE_TOLERANCE = 0.03  # as a share of the right result's norm

# Takes rows that are sorted by expert, a stack, and where each expert's rows start.
GroupedProduct = Callable[[torch.Tensor, Any, torch.Tensor], torch.Tensor]


def is_stack_of_experts(module: nn.Module) -> bool:
    """Return whether a module holds gated experts in transformers' usual layout."""
    has_stacks = all(isinstance(getattr(module, name, None), nn.Parameter) for name in STACKS)
    is_gated = getattr(module, "has_gate", False)
    return has_stacks and is_gated and not getattr(module, "has_post_expert_norm", False)


def use_quantised_experts(experts: nn.Module) -> None:
    """Replace the forward of a layer whose stacks are quantised."""
    experts.forward = partial(_forward, experts, _product_by_expert)


def use_grouped_kernel(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """Let a sampler's experts use Triton's kernel for short passes, or return why they cannot."""
    for module in filter(is_stack_of_experts, model.modules()):
        why_not = why_no_kernel(device, dtype, getattr(module, "bits", None))
        if why_not:
            return why_not
        module.forward = partial(_forward_by_length, module, module.forward)
    return None


@cache
@torch.no_grad()
def why_no_kernel(device: torch.device, dtype: torch.dtype, bits: int | None) -> str | None:
    """Compare the kernel with PyTorch on three small experts, and return what is wrong with it."""
    from treadle.lm.model.kernels.triton_experts import grouped_product

    numbers = torch.randn(4, 20, BLOCK_SIZE, generator=torch.Generator().manual_seed(0))
    x = numbers[0].to(device, dtype)
    plain = numbers[1:].to(device, dtype)
    stack: torch.Tensor | QuantisedWeights = plain
    if bits:
        stack = QuantisedWeights.of(quantise(plain, bits), plain.shape, bits)
        plain = stack.dequantised(dtype)
    expected = torch.cat([x[:18] @ plain[0].T, x[18:] @ plain[2].T]).float()
    try:
        result = grouped_product(x, stack, torch.tensor([0, 18, 18, 20], device=device))
    except Exception as error:  # Triton's compiler and its launcher share no base class
        return f"their kernel does not run here: {error!r:.200}"
    if not (result - expected).norm() < PROBE_TOLERANCE * expected.norm():
        return "their kernel failed a probe on this GPU"
    return None


def _forward_by_length(
    experts: Any, usual: Callable[..., torch.Tensor], x: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    from treadle.lm.model.kernels.triton_experts import grouped_product

    if len(x) > MAX_KERNEL_TOKENS or kwargs:
        return usual(x, *args, **kwargs)
    return _forward(experts, grouped_product, x, *args)


def _forward(
    experts: Any,
    product: GroupedProduct,
    hidden_states: torch.Tensor,  # [tokens, width]
    top_k_index: torch.Tensor,  # [tokens, experts per token]
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """Return the weighted sum of each token's experts. The arguments are named by transformers."""
    tokens, per_token = top_k_index.shape
    ids, order = top_k_index.flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(experts.num_experts + 1, device=ids.device))

    def apply_stack(name: str, x: torch.Tensor) -> torch.Tensor:
        result = product(x, _stack_of(experts, name), starts)
        if experts.has_bias:
            return result + getattr(experts, f"{name}_bias").index_select(0, ids)
        return result

    rows = hidden_states.index_select(0, order // per_token)
    rows = experts._apply_gate(apply_stack("gate_up_proj", rows))
    rows = apply_stack("down_proj", rows).index_select(0, order.argsort())
    by_token = rows.view(tokens, per_token, -1)
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _stack_of(experts: Any, name: str) -> torch.Tensor | QuantisedWeights:
    """Return a stack as [experts, outputs, inputs]."""
    stack = getattr(experts, name)
    if hasattr(experts, "bits"):
        return QuantisedWeights.of(stack, experts.quantised_shapes[name], experts.bits)
    return stack.mT if experts.is_transposed else stack


def _product_by_expert(
    x: torch.Tensor, stack: QuantisedWeights, starts: torch.Tensor
) -> torch.Tensor:
    """Dequantise only the experts that have rows, and one at a time."""
    counts = [stop - start for start, stop in pairwise(starts.tolist())]
    parts = enumerate(x.split(counts))
    return torch.cat([stack[expert].linear(rows) for expert, rows in parts if len(rows)])
