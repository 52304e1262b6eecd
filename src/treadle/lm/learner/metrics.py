"""A step's metrics, from what the learner saw of each token."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from treadle.lm.learner.logprob_model import LOGPROB
from treadle.lm.learner.loss import LossInputs, TokenStats
from treadle.lm.learner.packing import ByToken
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import UNNAMED, Call, kept
from treadle.runtime.groups import Group, Metrics


class MetricsAccumulator:
    """Keeps running means over one step, whose groups may come in several parts."""

    def __init__(self, settings: LearnerSettings, *, has_kl: bool) -> None:
        self._settings = settings
        self._has_kl = has_kl
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        # For each role, the size of the loss's gradient at its tokens' logits.
        self._gradient_sizes: dict[str, float] = {}

    def observe_advantages(self, groups: Iterable[Group], advantages: ByToken) -> None:
        """Count the groups that have something to learn from. Each must have a single role."""
        # Such a run learns from its teacher, on every call.
        ignores_advantages = self._settings.advantage == "none"
        for group in groups:
            calls = []
            for episode in kept(group):
                self._gradient_sizes.setdefault(episode.calls[0].role, 0.0)
                calls += [call for call in episode.calls if call in advantages]
            is_informative = any(ignores_advantages or advantages[call].any() for call in calls)
            self._add("informative_groups", np.array([is_informative]))

    def observe_losses(self, inputs: Mapping[Call, LossInputs], token_stats: ByToken) -> None:
        """Take in the `TokenStats` of calls that went through the loss."""
        for call, call_inputs in inputs.items():
            chosen = call.chosen
            stats = TokenStats(*token_stats[call][chosen].T)
            if call_inputs.is_supervised:
                self._add("supervised_loss", -stats.logprob)
                continue
            # The gradient of log p at the token's own logit is 1 - p, and expm1 gives p - 1.
            gradients = (
                call_inputs.weight * call_inputs.advantages[chosen] * np.expm1(stats.logprob)
            )
            self._gradient_sizes[call.role] += float(abs(gradients).sum())
            self._add("capped_tokens", stats.is_capped)
            self._add("clipped_tokens", stats.is_clipped)
            if self._has_kl:
                self._add("kl", stats.kl)

    def compare(self, calls: Iterable[Call], scores: ByToken, *, version: int) -> None:
        """Compare the sampler's log-probabilities with the learner's `scores` at that version.

        For tokens of the same version the two should agree, and their distance is `logprob_gap`.
        For older ones it is `logprob_drift`. Calls that have no scores are skipped.
        """
        for call in calls:
            if call not in scores:
                continue
            distances = abs(scores[call][:, LOGPROB] - call.logprobs)
            is_fresh = np.array(call.token_versions) == version
            chosen = call.chosen
            self._add("logprob_gap", distances[is_fresh & chosen])
            self._add("logprob_drift", distances[~is_fresh & chosen])

    def summary(self) -> Metrics:
        """Return the step's means, and each role's share of the gradient if there are several."""
        means = {key: self._sums[key] / count for key, count in self._counts.items() if count}
        if self._settings.algorithm == "sft":
            return {"loss": means.get("supervised_loss", 0.0)}

        metrics: Metrics = {"informative_groups": 0.0, "logprob_gap": None, "capped_tokens": 0.0}
        metrics |= means
        total = sum(self._gradient_sizes.values())
        if len(self._gradient_sizes) > 1 and total:
            for role, size in self._gradient_sizes.items():
                metrics[f"role/{role or UNNAMED}/gradient_share"] = size / total
        return metrics

    def _add(self, key: str, values: np.ndarray) -> None:
        self._sums[key] += float(np.sum(values, dtype=np.float64))
        self._counts[key] += len(values)
