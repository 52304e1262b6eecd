"""Decides from the estimates whether a policy is better than the logging controller, or worse."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from treadle.algorithms.statistics import student_t

# The share of the logged actions that must not follow from the state. Controllers without noise
# measure up to 0.4%, from the errors of their clones.
LEAST_VARIETY = 0.006
# The share of the plant's changes, and of its rewards or terminations, that a model must predict.
LEAST_EXPLAINED = 0.5
# The share of a policy's steps that may be unlike any in the log.
MOST_UNFAMILIAR = 0.2
# The share of the variance of the steps' durations that may follow from the actions.
MOST_TIMING_FROM_ACTIONS = 0.05
# The members share a log and a design, so they differ less than they err. A policy is better only
# if it stays so when they differ this many times as much.
STRESS = 3.0

TRY_IT = "Only a trial, or a log in which such actions occur, can settle it."


class Answer(StrEnum):
    """How a policy compares with the logging controller."""

    BETTER = "better"
    WORSE = "worse"
    CANNOT_TELL = "cannot tell"


class Judgement(NamedTuple):
    """An answer, why it is given, and what to do next."""

    answer: Answer
    reason: str
    remedy: str = ""


FRAGILE = Judgement(
    Answer.CANNOT_TELL,
    "it earns more in the model, but not surely so if the model is a little wrong",
    TRY_IT,
)


@dataclass(frozen=True)
class Estimate:
    """One estimator's figures for a policy."""

    value: float
    gain: float  # over the logging controller
    interval: tuple[float, float]  # of the gain

    @classmethod
    def of(cls, values: np.ndarray, baseline: np.ndarray, independent: int) -> "Estimate":
        """Compare two policies' values, each [members, trials], of which so many are independent.

        The 95% interval allows for the luck of the trials and for the members' disagreement.
        """
        gains = values.astype(float) - baseline
        by_trial = gains.mean(axis=0)
        by_member = gains.mean(axis=1)
        luck = student_t(max(1, independent - 1)) * by_trial.std(ddof=1) / math.sqrt(independent)
        # A member is one plant that the log allows, so their spread does not shrink with more.
        disagreement = 2 * by_member.std(ddof=1)
        half_width = math.hypot(luck, disagreement)
        gain = float(gains.mean())
        return cls(float(values.mean()), gain, (gain - half_width, gain + half_width))

    def widened(self, downwards: float, upwards: float) -> "Estimate":
        """Return it with room for errors that all members may share."""
        low, high = self.interval
        return replace(self, interval=(low - downwards, high + upwards))

    @property
    def answer(self) -> Answer:
        """Return what this estimator alone would say."""
        low, high = self.interval
        if low > 0:
            return Answer.BETTER
        if high < 0:
            return Answer.WORSE
        return Answer.CANNOT_TELL


def judge_log(
    *, variety: float, dynamics: float | None, rewards: float | None, timing_from_actions: float
) -> Judgement | None:
    """Say why this log cannot judge any policy, if that is so.

    `dynamics` and `rewards` are the shares of them that the model predicts.
    """
    if variety < LEAST_VARIETY:
        return Judgement(
            Answer.CANNOT_TELL,
            "the logging controller all but always did the same in the same state, so the log "
            "does not show what other actions do",
            "Log some stretches with noise on the actions, or with steps made by hand.",
        )
    if timing_from_actions > MOST_TIMING_FROM_ACTIONS:
        return Judgement(
            Answer.CANNOT_TELL,
            "how long a step lasts depends on its action, and the model does not predict that",
            "Fitted Q does allow for it, but is too weak to judge by alone.",
        )
    remedy = "Log for longer, or add the readings that the observation lacks."
    if dynamics is None and rewards is None:
        reason = "the model predicts nothing of the held-out stretches"
        return Judgement(Answer.CANNOT_TELL, reason, remedy)
    for what, share in {"changes": dynamics, "rewards": rewards}.items():
        if share is not None and share < LEAST_EXPLAINED:
            reason = f"the model predicts only {max(0, share):.0%} of the held-out {what}"
            return Judgement(Answer.CANNOT_TELL, reason, remedy)
    return None


def judge_policy(rollouts: Estimate, second_opinion: Answer, unfamiliar: float) -> Judgement:
    """Answer by the rollouts, as far as the log covers them and fitted Q does not object."""
    answer = rollouts.answer
    if {answer, second_opinion} == {Answer.BETTER, Answer.WORSE}:
        reason = f"it is {answer} in the model, and {second_opinion} by fitted Q"
        return Judgement(Answer.CANNOT_TELL, reason, TRY_IT)
    agreement = ", and fitted Q agrees" if second_opinion == answer else ""

    if unfamiliar > MOST_UNFAMILIAR:
        beyond_log = f"{unfamiliar:.0%} of its steps in the model are unlike any in the log"
        # Beyond the log the model only guesses. That may speak against a policy, and never for it.
        _, high = rollouts.interval
        is_far_worse = high < rollouts.gain / 2
        if answer == Answer.WORSE and (is_far_worse or agreement):
            return Judgement(answer, f"it earns less in the model{agreement}; {beyond_log}")
        return Judgement(Answer.CANNOT_TELL, beyond_log, TRY_IT)

    if answer == Answer.CANNOT_TELL:
        reason = "it differs from the logging controller by less than the estimate's error"
        return Judgement(answer, reason)
    more_or_less = "more" if answer == Answer.BETTER else "less"
    reason = f"it earns {more_or_less} in the model, in steps like those of the log{agreement}"
    if answer == Answer.WORSE:
        return Judgement(answer, reason)
    return Judgement(
        answer, reason, "This is an estimate, so watch its first hours on the machine."
    )
