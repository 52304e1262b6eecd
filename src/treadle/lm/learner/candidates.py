"""Lays the candidates of a pack's tokens out as tables. See `treadle.lm.candidates`.

A table has a row for each sampled token. A row with fewer entries than others is padded, with
`NO_TOKEN` for an id and `LEAST_LOGPROB` for a log-probability, which is a probability of 0.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.candidates import RENORMALISED, Candidates, recorded_candidates
from treadle.lm.model.head import LEAST_LOGPROB, NO_TOKEN
from treadle.lm.trajectory import Call
from treadle.runtime.system.machine import to_device

# Given pairs of a pack's row and a token id, returns their scores as `chunked_logprobs` does.
ScorePairs = Callable[[np.ndarray, np.ndarray], torch.Tensor]


class CandidateTables(NamedTuple):
    """What the sampler recorded beside some calls' tokens."""

    tokens: np.ndarray  # [tokens, candidates]
    logprobs: np.ndarray  # float32 [tokens, candidates]
    # [tokens]: true if the token was drawn from its candidates alone.
    is_renormalised: np.ndarray


def candidate_tables(calls: Sequence[Call]) -> CandidateTables:
    """Return the calls' candidates, end to end. A call without any has rows of padding."""
    rows: list[Candidates] = []
    is_renormalised: list[bool] = []
    for call in calls:
        recorded = recorded_candidates(call.extras)
        if not recorded:
            recorded = [Candidates([], [])] * len(call.tokens)
        rows += recorded
        for token, candidates in zip(call.tokens, recorded, strict=True):
            # A constraint can force a token that the sampler had not kept.
            is_renormalised.append(_is_renormalised(call) and token in candidates.tokens)

    width = max(1, *(len(candidates.tokens) for candidates in rows))
    tokens = np.full((len(rows), width), NO_TOKEN)
    logprobs = np.full((len(rows), width), LEAST_LOGPROB, np.float32)
    for index, candidates in enumerate(rows):
        tokens[index, : len(candidates.tokens)] = candidates.tokens
        logprobs[index, : len(candidates.tokens)] = candidates.logprobs
    return CandidateTables(tokens, logprobs, np.array(is_renormalised))


def kept_tokens(calls: Sequence[Call]) -> np.ndarray | None:
    """Return the table of the tokens that top-k and top-p kept, or None if they were not used."""
    if not any(_is_renormalised(call) for call in calls):
        return None
    tables = candidate_tables(calls)
    return np.where(tables.is_renormalised[:, None], tables.tokens, NO_TOKEN)


def score_with_table(
    score_pairs: ScorePairs, rows: np.ndarray, targets: np.ndarray, table: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the targets' scores, and the log-probabilities of a table of ids [targets, width].

    All go through the head together, so each row's logits are computed once.
    """
    places = np.flatnonzero(table != NO_TOKEN)
    table_rows = rows[places // table.shape[1]]
    scores = score_pairs(np.r_[rows, table_rows], np.r_[targets, table.ravel()[places]])
    present = scores[len(targets) :, 0].clamp(min=LEAST_LOGPROB)
    padding = present.new_full((table.size,), LEAST_LOGPROB)
    logprobs = padding.index_copy(0, to_device(places, scores.device), present)
    return scores[: len(targets)], logprobs.view(table.shape)


def log_masses(logprobs: torch.Tensor, is_renormalised: np.ndarray) -> torch.Tensor:
    """Return what to subtract to renormalise over each row of a table: [tokens, 1].

    It is 0 for the rows that are not to be renormalised.
    """
    mask = to_device(is_renormalised, logprobs.device)[:, None]
    return torch.where(mask, logprobs.logsumexp(1, keepdim=True), 0.0)


def _is_renormalised(call: Call) -> bool:
    return call.extras.get(RENORMALISED, False)
