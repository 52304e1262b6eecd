"""Runs the policy and its reference on a pack, and gives a loss the other tokens that it asks for.

Such a loss knows more of a position than the token that was sampled there. Each of these inputs is
[tokens, width], and is padded with log-probabilities so low that their probability is 0.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.learner.candidates import candidate_tables, log_masses
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.packing import Pack
from treadle.lm.model.head import LEAST_LOGPROB, NO_TOKEN
from treadle.runtime.system.machine import to_device

# The learner's and the sampler's log-probabilities of the sampler's likeliest tokens.
CANDIDATE_INPUTS = ("candidate_logprobs", "sampler_candidate_logprobs")
# The learner's and the reference's log-probabilities of the reference's `ANCHORS` likeliest tokens,
# without the sampled one.
ANCHOR_INPUTS = ("anchor_logprobs", "reference_anchor_logprobs")
ANCHORS = 8


class PackScores(NamedTuple):
    """What the models make of a pack. `backend.ForwardOutput` describes the fields."""

    scores: torch.Tensor
    reference_scores: torch.Tensor | None
    other_tokens: dict[str, torch.Tensor]


class _Anchors(NamedTuple):
    """The reference's likeliest tokens. Both fields are [tokens, anchors]."""

    tokens: np.ndarray
    logprobs: torch.Tensor


def score_pack(
    pack: Pack,
    policy: LogprobModel,
    reference: LogprobModel | None,
    *,
    entropies: bool,
    loss_inputs: Collection[str],
) -> PackScores:
    """Run each model once. `loss_inputs` are the names of all inputs that the loss asks for."""
    # The policy scores these tables of ids too. Each is named after the input that it becomes.
    tables: dict[str, np.ndarray] = {}
    other_tokens: dict[str, torch.Tensor] = {}

    reference_scores = None
    if not set(ANCHOR_INPUTS).isdisjoint(loss_inputs):
        assert reference is not None
        reference_scores, anchors = _anchors(pack, reference, policy.vocabulary)
        tables["anchor_logprobs"] = anchors.tokens
        other_tokens["reference_anchor_logprobs"] = anchors.logprobs
    elif reference is not None:
        with torch.no_grad():
            reference_scores = reference(pack)

    candidates = None
    if not set(CANDIDATE_INPUTS).isdisjoint(loss_inputs):
        candidates = candidate_tables(pack.calls)
        tables["candidate_logprobs"] = candidates.tokens
        other_tokens["sampler_candidate_logprobs"] = to_device(candidates.logprobs, policy.device)

    if not tables:
        return PackScores(policy(pack, entropies=entropies), reference_scores, other_tokens)

    columns = policy(pack, entropies=entropies, others=np.hstack(list(tables.values())))
    widths = [table.shape[1] for table in tables.values()]
    scores, *logprobs = columns.split([columns.shape[1] - sum(widths), *widths], dim=1)
    other_tokens.update(zip(tables, logprobs, strict=True))
    if candidates is not None:
        whole = other_tokens["candidate_logprobs"]
        other_tokens["candidate_logprobs"] = whole - log_masses(whole, candidates.is_renormalised)
    return PackScores(scores, reference_scores, other_tokens)


@torch.no_grad()
def _anchors(pack: Pack, reference: LogprobModel, vocabulary: int) -> tuple[torch.Tensor, _Anchors]:
    """Return the reference's scores and its anchors. `vocabulary` is the size of the policy's."""
    columns = reference(pack, others=ANCHORS)
    ids, logprobs = columns[:, 1:].chunk(2, dim=1)
    tokens = ids.long().cpu().numpy()
    # A teacher may have more token ids than the policy.
    is_left_out = (tokens == np.array(pack.targets)[:, None]) | (tokens >= vocabulary)
    logprobs = logprobs.masked_fill(to_device(is_left_out, logprobs.device), LEAST_LOGPROB)
    return columns[:, :1], _Anchors(np.where(is_left_out, NO_TOKEN, tokens), logprobs)
