"""Forward passes on a tree for the recurrent modules of transformers, which call them mixers.

Each takes the module for its weights and its parts, and x [tokens, width]. The parity check
compares the result with the module's own forward.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN

from treadle.lm.model.recurrent.recurrence import Recurrence
from treadle.lm.model.recurrent.scan import ScanInputs

Mixer = Callable[[Any, torch.Tensor, Recurrence], torch.Tensor]

UNIT_LENGTH_EPSILON = 1e-6


def _short_convolution(module: Any, x: torch.Tensor, recurrence: Recurrence) -> torch.Tensor:
    """Compute LFM2's convolution, which has a gate on each side."""
    input_gate, output_gate, values = module.in_proj(x).chunk(3, dim=1)
    return module.out_proj(output_gate * recurrence.convolve(module.conv, input_gate * values))


def _gated_delta_net(module: Any, x: torch.Tensor, recurrence: Recurrence) -> torch.Tensor:
    """Compute Qwen3.5's linear attention."""
    mixed = ACT2FN[module.activation](recurrence.convolve(module.conv1d, module.in_proj_qkv(x)))
    queries, keys, values = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=1)

    def unit_heads(vectors: torch.Tensor) -> torch.Tensor:
        heads = vectors.unflatten(1, (-1, module.head_k_dim)).float()
        heads = heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + UNIT_LENGTH_EPSILON)
        return heads.repeat_interleave(module.num_v_heads // module.num_k_heads, dim=1)

    time_steps = F.softplus(module.in_proj_a(x).float() + module.dt_bias)
    inputs = ScanInputs(
        queries=unit_heads(queries) * module.head_k_dim**-0.5,
        keys=unit_heads(keys),
        values=values.unflatten(1, (-1, module.head_v_dim)),
        log_decays=-module.A_log.float().exp() * time_steps,
        strengths=module.in_proj_b(x).sigmoid(),
    )
    outputs = recurrence.scan(module, inputs).flatten(0, 1)
    gated = module.norm(outputs, module.in_proj_z(x).reshape(outputs.shape))
    return module.out_proj(gated.reshape(len(x), -1))


def _mamba2(module: Any, x: torch.Tensor, recurrence: Recurrence) -> torch.Tensor:
    """Compute a state-space layer. Its paper calls the keys B, and the queries C."""
    widths = [module.intermediate_size, module.conv_dim, module.num_heads]
    gate, mixed, time_steps = module.in_proj(x).split(widths, dim=1)
    mixed = ACT2FN[module.activation](recurrence.convolve(module.conv1d, mixed))
    key_width = module.n_groups * module.ssm_state_size
    values, keys, queries = mixed.split([module.intermediate_size, key_width, key_width], dim=1)

    def by_head(vectors: torch.Tensor) -> torch.Tensor:
        groups = vectors.unflatten(1, (module.n_groups, -1))
        return groups.repeat_interleave(module.num_heads // module.n_groups, dim=1)

    time_steps = F.softplus(time_steps.float() + module.dt_bias).clamp(*module.time_step_limit)
    values = values.unflatten(1, (module.num_heads, -1)).float()
    inputs = ScanInputs(
        queries=by_head(queries),
        keys=by_head(keys),
        values=values * time_steps[..., None],
        log_decays=-module.A_log.float().exp() * time_steps,
    )
    outputs = recurrence.scan(module, inputs) + values * module.D[:, None]
    return module.out_proj(module.norm(outputs.flatten(1), gate).to(x.dtype))


# By the name of the module's class.
MIXERS: dict[str, Mixer] = {
    "Lfm2ShortConv": _short_convolution,
    "Lfm2MoeShortConv": _short_convolution,
    "Qwen3_5GatedDeltaNet": _gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": _gated_delta_net,
    "GraniteMoeHybridMambaLayer": _mamba2,
    "BambaMixer": _mamba2,
}


def known_mixers(model: nn.Module) -> list[Any]:
    """Return the model's recurrent modules that can run on a tree."""
    return [module for module in model.modules() if type(module).__name__ in MIXERS]


def state_size(mixer: Any) -> int:
    """Return how many numbers a module carries from one token to the next."""
    convolutions = [part for part in mixer.modules() if isinstance(part, nn.Conv1d)]
    size = sum(conv.weight.numel() for conv in convolutions)
    if MIXERS[type(mixer).__name__] is _gated_delta_net:
        return size + mixer.value_dim * mixer.head_k_dim
    if MIXERS[type(mixer).__name__] is _mamba2:
        return size + mixer.intermediate_size * mixer.ssm_state_size
    return size


def use_tree_mixers(model: nn.Module) -> None:
    """Replace those modules' forwards. The model's forward then needs `AttentionPlan.inputs`."""
    for module in known_mixers(model):
        module.forward = partial(_forward, module)


def _forward(
    module: nn.Module,
    hidden_states: torch.Tensor,  # [1, tokens, width]
    *args: Any,
    tree_recurrence: Callable[[], Recurrence],
    **kwargs: Any,
) -> torch.Tensor:
    mixer = MIXERS[type(module).__name__]
    return mixer(module, hidden_states.squeeze(0), tree_recurrence())[None]
