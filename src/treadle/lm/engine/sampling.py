"""From logits to tokens."""

import torch

from treadle.errors import RunFailed
from treadle.lm.engine.requests import Sampling


def sample(logits: torch.Tensor, sampling: Sampling, draws: list[float]) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each row of [rows, vocabulary], from a uniform draw in [0, 1) each."""
    logits = logits.float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    logprobs = _truncated(logits, sampling).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(-1)
        # The first token whose cumulative probability reaches a point in (0, total] cannot have probability zero.
        points = torch.tensor([1 - draw for draw in draws], device=logits.device)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points).clamp(max=logits.shape[1] - 1)
    chosen = logprobs.gather(1, tokens)[:, 0].cpu()
    if chosen.isnan().any():
        raise RunFailed("The model's logits are not finite. Lower lr, or try --dtype float32.")
    return tokens[:, 0].tolist(), chosen.tolist()


def _truncated(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits
