"""Checks that tokens were honestly sampled from the version that they name, in one forward pass at that version."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.engine.gumbel import GumbelMaxSampler
from treadle.lm.engine.versioned import VersionedModel
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.packing import Pack, by_call, pack_calls
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model
from treadle.lm.model.parity import Parity
from treadle.lm.trajectory import Call
from treadle.runtime.machine import to_device
from treadle.runtime.weights import Version

CHUNK_LOGITS = 2**22


class Distances(NamedTuple):
    """Between a group and the verifier's own computation, in logits."""

    deficit: float  # the most by which a token lost its race
    mean_deficit: float  # or a cheat could take what rounding is allowed at every token
    logprob: float  # the largest difference
    mean_logprob: float
    witnesses: float  # their mean difference

    def worst(self, limits: "Distances | None" = None) -> tuple[float, str]:
        """As a share of its limit, and what it would mean."""
        return max(
            (own / limit, why)
            for own, limit, why in zip(self, limits or LIMITS, FINDINGS, strict=True)
        )


LIMITS = Distances(
    1.5, 0.04, 1.5, 0.2, 0.55
)  # above bfloat16's rounding; see benchmarks/verification.py
FEW = Distances(
    0, 40, 0, 4, 4
)  # a mean over few tokens is rough, so it is taken as if over so many more
# Rounding varies between groups, and a cheat does not. So a worker's running means are held to tighter limits.
USUAL_LIMITS, RECENT_GROUPS = Distances(math.inf, 0.012, math.inf, 0.08, 0.22), 10
FINDINGS = (
    "has a token that the model would not have drawn",
    "has many tokens that the model would not have drawn",
    "has a log-probability that is not the model's",
    "has log-probabilities that are not the model's",
    "comes from other weights than it says",
)


class Records:
    """Of each worker."""

    def __init__(self) -> None:
        self._usual = defaultdict[str, np.ndarray](lambda: np.zeros(len(Distances._fields)))

    def judge(self, worker: str, group: Distances) -> tuple[float, str]:
        """The worse of this group and the worker's recent ones together."""
        self._usual[worker] += (group - self._usual[worker]) / RECENT_GROUPS
        usual, why = Distances(*self._usual[worker].tolist()).worst(USUAL_LIMITS)
        return max(group.worst(), (usual, f"{why}, as did its earlier ones"))

    def forget(self, worker: str) -> None:
        del self._usual[worker]


class Verifier:
    def __init__(self, model: Model, parity: Parity, hardware: Hardware, pack_tokens: int) -> None:
        self._weights, self._pack_tokens = VersionedModel(model, hardware.dtype), pack_tokens
        self._scorer = LogprobModel(self._weights.model, parity, hardware)
        self._rows_at_once = max(1, CHUNK_LOGITS // model.config.get_text_config().vocab_size)

    @torch.no_grad()
    def distances(
        self, groups: Sequence[Sequence[Call]], versions: Mapping[int, Version]
    ) -> list[Distances]:
        """An engine computes a running reply afresh under new weights, so each stretch needs only its own version."""
        by_version, found = (
            defaultdict[int, list[Call]](list),
            defaultdict[Call, list[np.ndarray]](list),
        )
        for call in (call for calls in groups for call in calls):
            for version in dict(call.versions).values():
                by_version[version].append(call)
        for version, calls in by_version.items():
            self._weights.load(versions[version])
            for pack in pack_calls(calls, self._pack_tokens, branching=self._scorer.parity.tree):
                for call, own in by_call(self._differences(pack), pack.calls).items():
                    found[call].append(own[np.array(call.token_versions) == version])
        return [
            _summary(np.concatenate([part for call in calls for part in found[call]]))
            for calls in groups
        ]

    def _differences(self, pack: Pack) -> np.ndarray:
        """[targets, 2 + witnesses]: each token's deficit, and what the worker's figures exceed ours by."""
        streams = {call: random.Random(call.seed) for call in pack.calls}
        draws = np.array([streams[call].random() for call in pack.calls for _ in call.tokens])
        claims = [
            [0, own, *more]
            for c in pack.calls
            for own, more in zip(c.logprobs, c.witnesses, strict=True)
        ]
        rows, targets, order = np.array(pack.rows), np.array(pack.targets), np.argsort(pack.rows)
        chunks = np.split(order, range(self._rows_at_once, len(order), self._rows_at_once))
        distinct, ours = (
            [np.unique(rows[chunk], return_inverse=True) for chunk in chunks],
            np.zeros_like(claims),
        )
        each_logits = self._scorer.logits(pack, (own for own, _ in distinct))
        for chunk, (_, at), logits in zip(chunks, distinct, each_logits, strict=True):
            races = GumbelMaxSampler(logits, pack.temperature, draws[chunk].tolist(), at)
            tokens = to_device(targets[chunk], logits.device)
            ours[chunk] = torch.column_stack(
                [-races.deficits(tokens), races.logprobs(tokens), races.check_logprobs()]
            ).cpu()
        return np.nan_to_num(
            (claims - ours) * (pack.temperature or 1), nan=1e9, posinf=1e9, neginf=-1e9
        )


def _summary(differences: np.ndarray) -> Distances:
    deficits, logprobs, witnesses = np.split(abs(differences), [1, 2], axis=1)
    plain = deficits.max(), deficits.mean(), logprobs.max(), logprobs.mean(), witnesses.mean()
    return Distances(
        *(float(own / (1 + few / len(differences))) for own, few in zip(plain, FEW, strict=True))
    )
