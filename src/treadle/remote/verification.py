"""Checks that tokens were honestly sampled from the version of the weights that they name.

One forward pass at that version recomputes the scores that decided each token, as
`lm/engine/gumbel.py` describes. An honest worker differs from those only by rounding.
"""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.candidates import CANDIDATE_TOKENS
from treadle.lm.engine.gumbel import GumbelMaxSampler
from treadle.lm.engine.versioned import VersionedModel
from treadle.lm.learner.candidates import candidate_tables
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.packing import Pack, by_call, pack_calls
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.head import LEAST_LOGPROB, NO_TOKEN
from treadle.lm.model.loading import Model
from treadle.lm.model.parity import Parity
from treadle.lm.rollout.extras import CHECK_LOGPROBS
from treadle.lm.trajectory import Call
from treadle.runtime.system.machine import to_device
from treadle.runtime.weights import Version

# The most logits that are held at once.
CHUNK_LOGITS = 2**22
# What a difference that is not finite counts as.
HUGE = 1e9


class Finding(NamedTuple):
    """The strongest evidence against a group."""

    distance: float  # as a share of its limit
    why: str  # continues "its answer ..."


class Distances(NamedTuple):
    """How far a group is from the verifier's own computation, in logits."""

    # The most by which a token's score fell short of the best one.
    deficit: float
    # Without a limit on the mean, a cheat could use the allowance for rounding at every token.
    mean_deficit: float
    # The largest and the mean difference of the tokens' log-probabilities.
    logprob: float
    mean_logprob: float
    # The mean difference of the further values that a worker reports for each token: those that
    # are there to be checked or, if they differ more, its candidates' log-probabilities.
    check_logprobs: float

    def worst(self, limits: "Distances | None" = None) -> Finding:
        """Return the distance that is largest for its limit, by default a single group's."""
        if limits is None:
            limits = LIMITS
        rows = zip(self, limits, MEANINGS, strict=True)
        return max(Finding(distance / limit, why) for distance, limit, why in rows)


# These lie above bfloat16's rounding. See benchmarks/verification.py.
LIMITS = Distances(
    deficit=1.5, mean_deficit=0.04, logprob=1.5, mean_logprob=0.2, check_logprobs=0.55
)
# Rounding varies between groups, and a cheat does not. So a worker's running means, over about
# RECENT_GROUPS, are held to tighter limits.
RUNNING_LIMITS = Distances(
    deficit=math.inf, mean_deficit=0.012, logprob=math.inf, mean_logprob=0.08, check_logprobs=0.22
)
RECENT_GROUPS = 10
# A mean over few tokens is rough, so it is taken as if there were this many more perfect ones.
PRIOR_TOKENS = Distances(deficit=0, mean_deficit=40, logprob=0, mean_logprob=4, check_logprobs=4)
# What each of the distances means when it is too large.
MEANINGS = (
    "has a token that the model would not have drawn",
    "has many tokens that the model would not have drawn",
    "has a log-probability that is not the model's",
    "has log-probabilities that are not the model's",
    "comes from other weights than it says",
)


class RunningDistances:
    """Keeps a running mean of each worker's distances, to catch a small but steady cheat."""

    def __init__(self) -> None:
        self._means: dict[str, np.ndarray] = {}

    def judge(self, worker: str, group: Distances) -> Finding:
        """Add a group, and return the worse of its own finding and that of the worker's means."""
        means = self._means.setdefault(worker, np.zeros(len(group)))
        means += (group - means) / RECENT_GROUPS
        distance, why = Distances(*means.tolist()).worst(RUNNING_LIMITS)
        return max(group.worst(), Finding(distance, f"{why}, as did its earlier ones"))

    def forget(self, worker: str) -> None:
        """Let a worker start again with a clean record."""
        del self._means[worker]


class Verifier:
    """Measures how far groups are from what its own copy of the model gives."""

    def __init__(
        self,
        model: Model,
        parity: Parity,
        hardware: Hardware,
        pack_tokens: int,
        *,
        chunk_logits: int = CHUNK_LOGITS,
    ) -> None:
        self._weights = VersionedModel(model, hardware.dtype)
        self._model = LogprobModel(self._weights.model, parity, hardware)
        self._pack_tokens = pack_tokens
        self._chunk_tokens = max(1, chunk_logits // model.config.get_text_config().vocab_size)

    @torch.no_grad()
    def distances(
        self, groups: Sequence[Sequence[Call]], versions: Mapping[int, Version]
    ) -> list[Distances]:
        """Return each group's distances.

        An engine computes a running reply afresh under new weights. So each stretch of a reply
        depends only on its own version.
        """
        differences: dict[Call, list[np.ndarray]] = defaultdict(list)
        for version, calls in _calls_by_version(groups).items():
            self._weights.load(versions[version])
            for pack in pack_calls(calls, self._pack_tokens, branching=self._model.parity.tree):
                for call, by_token in by_call(self._differences(pack), pack.calls).items():
                    is_of_version = np.array(call.token_versions) == version
                    differences[call].append(by_token[is_of_version])

        distances = []
        for group in groups:
            stretches = [stretch for call in group for stretch in differences[call]]
            distances.append(_summarise(np.concatenate(stretches)))
        return distances

    def _differences(self, pack: Pack) -> np.ndarray:
        """Return [tokens, 3 + checks]: the worker's values minus the verifier's, in logits.

        The columns are a token's deficit, its log-probability, its candidates' mean difference, and
        its `check_logprobs`.
        """
        claimed = _claimed_values(pack.calls)
        differences = claimed - self._true_values(pack, claimed.shape)
        if pack.temperature:
            differences *= pack.temperature
        return np.nan_to_num(differences, nan=HUGE, posinf=HUGE, neginf=-HUGE)

    def _true_values(self, pack: Pack, shape: tuple[int, ...]) -> np.ndarray:
        """Return the verifier's own values for the pack's tokens, with the deficit negated."""
        draws = _draws(pack.calls)
        rows = np.array(pack.rows)
        targets = np.array(pack.targets)

        # Tokens that follow the same prefix share a row of logits, so they go into the same chunk.
        order = np.argsort(rows)
        chunks = np.split(order, range(self._chunk_tokens, len(order), self._chunk_tokens))
        rows_of_chunks = [np.unique(rows[chunk]) for chunk in chunks]
        logits_of_chunks = self._model.logits(pack, rows_of_chunks)

        has_candidates = any(CANDIDATE_TOKENS in call.extras for call in pack.calls)
        candidates = candidate_tables(pack.calls) if has_candidates else None

        values = np.zeros(shape)
        for chunk, chunk_rows, logits in zip(chunks, rows_of_chunks, logits_of_chunks, strict=True):
            row_in_chunk = np.searchsorted(chunk_rows, rows[chunk])
            sampler = GumbelMaxSampler(
                logits, pack.temperature, draws[chunk].tolist(), row_in_chunk
            )
            tokens = to_device(targets[chunk], logits.device)
            candidate_errors = torch.zeros(len(chunk), device=logits.device)
            if candidates is not None:
                candidate_errors = _candidate_errors(
                    sampler, candidates.tokens[chunk], candidates.logprobs[chunk]
                )
            columns = [
                -sampler.deficits(tokens),
                sampler.logprobs(tokens),
                candidate_errors,
                sampler.check_logprobs(),
            ]
            values[chunk] = torch.column_stack(columns).cpu()
        return values


def _candidate_errors(
    sampler: GumbelMaxSampler, tokens: np.ndarray, claimed: np.ndarray
) -> torch.Tensor:
    """Return [draws]: the mean error of the log-probabilities `claimed` [draws, candidates]."""
    device = sampler.block_scores.device
    ids = to_device(tokens, device)
    is_present = ids != NO_TOKEN
    # With the candidates first, each of their rows has one token for each draw.
    true = sampler.logprobs(ids.clamp(min=0).T).T.clamp(min=LEAST_LOGPROB)
    errors = (true - to_device(claimed, device)).abs() * is_present
    return errors.sum(1) / is_present.sum(1).clamp(min=1)


def _calls_by_version(groups: Sequence[Sequence[Call]]) -> dict[int, list[Call]]:
    calls_by_version = defaultdict(list)
    for group in groups:
        for call in group:
            for _, version in call.versions:
                calls_by_version[version].append(call)
    return calls_by_version


def _claimed_values(calls: Sequence[Call]) -> np.ndarray:
    """Return [tokens, 3 + checks]. By sending a token, a worker claims that its deficit is 0.

    It claims the same of its candidates' mean difference.
    """
    values = []
    for call in calls:
        for logprob, checks in zip(call.logprobs, call.extras[CHECK_LOGPROBS], strict=True):
            values.append([0.0, logprob, 0.0, *checks])
    return np.array(values, dtype=np.float64)


def _draws(calls: Sequence[Call]) -> np.ndarray:
    """Return the uniform number that decided each token, which follows from its call's seed."""
    draws = []
    for call in calls:
        rng = random.Random(call.seed)
        draws += [rng.random() for _ in call.tokens]
    return np.array(draws)


def _summarise(differences: np.ndarray) -> Distances:
    deficits, logprobs, candidates, checks = np.split(abs(differences), [1, 2, 3], axis=1)
    measured = Distances(
        deficit=deficits.max(),
        mean_deficit=deficits.mean(),
        logprob=logprobs.max(),
        mean_logprob=logprobs.mean(),
        check_logprobs=max(checks.mean(), candidates.mean()),
    )
    shrunk = np.array(measured) / (1 + np.array(PRIOR_TOKENS) / len(differences))
    return Distances(*shrunk.tolist())
