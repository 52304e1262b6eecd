"""The output head, run only where it is needed: its logits are by far a model's largest tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from treadle.lm.models import Model

CHUNK_LOGITS = 2**24  # 64 MB in float32
KEPT_CHUNKS = 6  # for the backward pass; any more are computed again there


def _forward(model: Model, inputs: dict[str, Any], select: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: (select(args[0]),)):
        return model(**inputs)


def logits_at(model: Model, inputs: dict[str, Any], rows: list[int]) -> torch.Tensor:
    """The model's own logits [rows, vocabulary] at some positions of its single row."""
    return _forward(model, inputs, lambda hidden: hidden[:, rows]).logits[0]


def hidden_states(model: Model, inputs: dict[str, Any]) -> torch.Tensor:
    """What the model hands to its head: [tokens, width]."""
    seen = []

    def keep(hidden: torch.Tensor) -> torch.Tensor:
        seen.append(hidden[0])
        return hidden[:, :0]

    _forward(model, inputs, keep)
    return seen[0]


def head_logits(model: Model, hidden: torch.Tensor) -> torch.Tensor:
    """The head, and what models are known to do after it. The parity check catches any that do something else."""
    logits, config = model.get_output_embeddings()(hidden), model.config.get_text_config()
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def chunked_logprobs(
    to_logits: Callable[[torch.Tensor], torch.Tensor],
    states: torch.Tensor,  # [tokens, width]
    rows: torch.Tensor,  # [targets], on the CPU: the token that predicts each target
    targets: torch.Tensor,  # [targets], on the CPU
    temperature: float,
    vocabulary: int,
) -> torch.Tensor:
    """Log-probabilities [targets]. The memory for logits is bounded, in the backward pass too."""

    def score(chunk: torch.Tensor, at: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        logits = to_logits(chunk).float()
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)[at, tokens]

    distinct, place = rows.unique(return_inverse=True)  # a branching token predicts several targets
    size, device = max(1, CHUNK_LOGITS // vocabulary), states.device
    chunks = states.index_select(0, distinct.to(device)).split(size)
    parts, order = [], []
    for index, chunk in enumerate(chunks):
        chosen = (place // size == index).nonzero()[:, 0]
        arguments = (chunk, (place[chosen] % size).to(device), targets[chosen].to(device))
        is_kept = index >= len(chunks) - KEPT_CHUNKS  # the last, whose backward passes come first
        parts.append(score(*arguments) if is_kept else checkpoint(score, *arguments, use_reentrant=False))
        order.append(chosen)
    return torch.cat(parts)[torch.cat(order).argsort().to(device)]
