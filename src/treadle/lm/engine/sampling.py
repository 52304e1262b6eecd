"""From logits to tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from treadle.errors import RunFailed
from treadle.lm.engine.requests import Sampling
from treadle.runtime.machine import to_device


def sample(logits: torch.Tensor, samplings: Sequence[Sampling], draws: Sequence[float]) -> list[tuple[int, float]]:
    """A token and its log-probability for each row of [rows, vocabulary], from a uniform draw in [0, 1) each."""
    tokens, probabilities = draw(logits, samplings, draws).tolist()  # the one wait for the device in a step
    if not all(probability > 0 for probability in probabilities):
        raise RunFailed("The model's logits are not finite. Lower lr, or try --dtype float32.")
    return [(int(token), math.log(probability)) for token, probability in zip(tokens, probabilities, strict=True)]


def draw(logits: torch.Tensor, samplings: Sequence[Sampling], draws: Sequence[float]) -> torch.Tensor:
    """float32 [2, rows]: tokens and their probabilities."""
    points = to_device((1 - np.array(draws)).astype(np.float32), logits.device)[:, None]
    if len(kinds := dict.fromkeys(samplings)) == 1:
        return _draw_alike(logits, samplings[0], points)
    drawn = points.new_empty(2, len(logits))
    for kind in kinds:
        rows = to_device(np.flatnonzero([sampling == kind for sampling in samplings]), logits.device)
        drawn.index_copy_(1, rows, _draw_alike(logits.index_select(0, rows), kind, points.index_select(0, rows)))
    return drawn


def _draw_alike(logits: torch.Tensor, sampling: Sampling, points: torch.Tensor) -> torch.Tensor:
    logits = logits.float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probabilities = _truncated(logits, sampling).softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = probabilities.cumsum(-1)
        # The first token whose cumulative probability reaches a point in (0, total] cannot have probability zero.
        tokens = torch.searchsorted(cumulative, points * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
    return torch.cat([tokens.float(), probabilities.gather(1, tokens)], 1).T


def _truncated(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits
