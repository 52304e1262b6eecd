"""A step's figures, from what the learner saw of each token."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from treadle.lm.learner.loss import LossInputs, TokenStats
from treadle.lm.learner.packing import ByToken
from treadle.lm.trajectory import UNNAMED, Call
from treadle.runtime.groups import Metrics


class MetricsAccumulator:
    def __init__(self) -> None:
        self._sums: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._pulls: dict[
            str, float
        ] = {}  # by role: the size of the loss's gradient at its tokens' logits

    def count_in(self, role: str) -> None:
        self._pulls.setdefault(role, 0.0)

    def add(self, key: str, values: np.ndarray | list[bool]) -> None:
        self._sums.update({key: float(np.sum(values, dtype=np.float64))})
        self._counts[key] += len(values)

    def means(self) -> Metrics:
        metrics = {key: self._sums[key] / count for key, count in self._counts.items() if count}
        if len(self._pulls) > 1 and (total := sum(self._pulls.values())):
            metrics |= {
                f"role/{role or UNNAMED}/gradient_share": own / total
                for role, own in self._pulls.items()
            }
        return metrics

    def compare(self, scores: ByToken, version: int) -> None:
        """Sampled calls' log-probabilities, with the learner's at that version."""
        for call, own in ((call, own) for call, own in scores.items() if not call.is_foreign):
            distances, is_fresh = (
                abs(own[:, 0] - call.logprobs),
                np.array(call.token_versions) == version,
            )
            self.add("logprob_gap", distances[is_fresh & call.chosen])
            self.add("logprob_drift", distances[~is_fresh & call.chosen])

    def observe(
        self, results: ByToken, lessons: Mapping[Call, LossInputs], *, has_kl: bool
    ) -> None:
        for call, own in results.items():
            seen = TokenStats(*own[call.chosen].T)
            if lessons[call].is_supervised:
                self.add("supervised_loss", -seen.logprob)
                continue
            pulls = abs(
                lessons[call].weight
                * lessons[call].advantages[call.chosen]
                * np.expm1(seen.logprob)
            )
            self._pulls[call.role] += float(pulls.sum())
            self.add("capped_tokens", seen.is_capped)
            self.add("clipped_tokens", seen.is_clipped)
            self.add("kl", seen.kl if has_kl else [])
