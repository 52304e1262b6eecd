"""From logits to tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from treadle.errors import RunFailed
from treadle.lm.engine.gumbel import WITNESSES, GumbelMaxSampler
from treadle.lm.engine.requests import Sampling
from treadle.runtime.machine import to_device


class Drawn(NamedTuple):
    token: int
    logprob: float
    witnesses: list[float]  # only checkable sampling has any


def sample(
    logits: torch.Tensor, samplings: Sequence[Sampling], draws: Sequence[float]
) -> list[Drawn]:
    """For each row of [rows, vocabulary], from a uniform draw in [0, 1) each."""
    rows = draw(logits, samplings, draws).T.tolist()  # the one wait for the device in a step
    if not all(probability > 0 for _, probability, *_ in rows):
        raise RunFailed("The model's logits are not finite. Lower lr, or try --dtype float32.")
    return [
        Drawn(int(token), math.log(probability), witnesses if sampling.is_checkable else [])
        for (token, probability, *witnesses), sampling in zip(rows, samplings, strict=True)
    ]


def draw(
    logits: torch.Tensor, samplings: Sequence[Sampling], draws: Sequence[float]
) -> torch.Tensor:
    """float32 [2 or more, rows]: tokens, their probabilities and any witnesses."""
    if len(kinds := dict.fromkeys(samplings)) == 1:
        return _draw_alike(logits, samplings[0], np.array(draws))
    drawn = logits.new_zeros(2 + WITNESSES, len(logits), dtype=torch.float32)
    for kind in kinds:
        rows = to_device(
            places := np.flatnonzero([sampling == kind for sampling in samplings]), logits.device
        )
        own = _draw_alike(logits.index_select(0, rows), kind, np.array(draws)[places])
        drawn[: len(own)].index_copy_(1, rows, own)
    return drawn


def _draw_alike(logits: torch.Tensor, sampling: Sampling, draws: np.ndarray) -> torch.Tensor:
    if sampling.is_checkable:
        winners = (
            races := GumbelMaxSampler(logits, sampling.temperature, draws.tolist())
        ).winners()
        return torch.cat(
            [winners.float()[None], races.logprobs(winners).exp()[None], races.witnesses().T]
        )
    logits, points = (
        logits.float(),
        to_device((1 - draws).astype(np.float32), logits.device)[:, None],
    )
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probabilities = _truncated(logits, sampling).softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = probabilities.cumsum(-1)
        # The first token whose cumulative probability reaches a point in (0, total] cannot have probability zero.
        tokens = torch.searchsorted(cumulative, points * cumulative[:, -1:]).clamp(
            max=logits.shape[1] - 1
        )
    return torch.cat([tokens.float(), probabilities.gather(1, tokens)], 1).T


def _truncated(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits
