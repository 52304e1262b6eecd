"""Says whether a run has made its model better, and if it has not, what to do about it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from treadle.algorithms.estimates import (
    TOLERANCE,
    Estimate,
    RewardsBySet,
    differences,
    estimate,
    paired_estimate,
)

# A model has collapsed if this share of the rows get one reply, and that does not serve them.
COLLAPSED_SHARE = 0.95


class Kind(StrEnum):
    """What a run has achieved."""

    IMPROVED = "improved"
    ALREADY_SOLVED = "already_solved"
    NO_GAIN = "no_gain"
    WORSE = "worse"
    COLLAPSED = "collapsed"
    NO_BETTER_THAN_GUESSING = "no_better_than_guessing"
    UNCLEAR = "unclear"


@dataclass(frozen=True)
class Evidence:
    """What is known of a finished run that has test rows."""

    # The test rows' rewards at the start, and under the model that is delivered.
    before: RewardsBySet
    after: RewardsBySet
    # What the delivered model gains on each row over any commonest training answer.
    over_baseline: RewardsBySet
    # For each set, the share of its rows that got the delivered model's commonest reply.
    same_reply: Mapping[str, float]
    full_marks: float
    # False if all training rows have the same answer, or none.
    has_several_answers: bool = False
    # If the start is delivered: what the last step gained over it, on the rows that chose.
    last_gain: Estimate | None = None
    # For each set, the rows that got no reward before or after. They count as the lowest reward.
    excluded: Mapping[str, Collection[int]] = field(default_factory=dict)
    # The delivered step, if it is neither the first nor the last.
    kept_step: int | None = None


class Circumstances(NamedTuple):
    """What decides which remedy makes sense."""

    algorithm: str
    has_answers: bool
    has_fixed_rate: bool
    stopped_by_itself: bool
    # False if no step had anything to learn from.
    had_signal: bool
    # True if most replies of the last step were cut off, and a right one may need more room.
    is_cut_off: bool
    # True if most rows have one answer, so that few rows show anything.
    has_rare_answers: bool


def judge(evidence: Evidence) -> tuple[Kind, str]:
    """Return what the run has achieved, and a sentence that says so."""
    before = estimate(evidence.before).mean
    after = estimate(evidence.after).mean
    gain = paired_estimate(differences(evidence.before, evidence.after))
    scores = f"{before:.3f} before and {after:.3f} after"
    if evidence.kept_step is not None:
        scores += f" step {evidence.kept_step}, which was kept"

    last_gain = evidence.last_gain
    if last_gain is not None and last_gain.is_clearly_negative:
        return Kind.WORSE, (
            f"Training made the model worse, by {-last_gain.mean:.3f}, so the run delivers the "
            "model that it started with."
        )
    if all(_has_full_marks(evidence, rows) for rows in evidence.before.values()) and not gain.mean:
        return Kind.ALREADY_SOLVED, (
            "The run had nothing to learn: the model got full marks on every scored row before it."
        )
    if last_gain is not None:
        return Kind.NO_GAIN, (
            "The run learned nothing: no trained step scored as well as the start, so the run "
            "delivers the model that it started with."
        )
    collapsed_set = _collapsed_set(evidence)
    if collapsed_set is not None:
        rows = "the scored rows"
        if len(evidence.after) > 1:
            rows = f"the rows of {collapsed_set}"
        share = evidence.same_reply[collapsed_set]
        return Kind.COLLAPSED, (
            f"The model has collapsed to one answer: {share:.0%} of {rows} get the same reply. "
            f"Its score ({scores}) does not show that it has learned the task."
        )
    if gain.is_clearly_negative:
        return Kind.WORSE, f"Training made the model worse: it scored {scores}."
    if not gain.is_clearly_positive:
        return Kind.NO_GAIN, (
            f"The run learned nothing that shows: the model scored {scores}, which is within noise."
        )
    if not _gains_where_scored(evidence):
        return Kind.UNCLEAR, (
            f"The model scored {scores}, but no gain shows on the rows that got a reward both "
            "times. The others count as the lowest reward."
        )
    if evidence.over_baseline and not _beats_baseline(evidence, evidence.over_baseline):
        return Kind.NO_BETTER_THAN_GUESSING, (
            "The model is not clearly better than always giving the commonest answer, although it "
            f"scored {scores}."
        )
    return Kind.IMPROVED, f"The model has improved: it scored {scores}."


def _has_full_marks(evidence: Evidence, rewards: Sequence[float]) -> bool:
    """Say whether all rows have just the full marks. Rewards beyond those have no known best."""
    return all(abs(reward - evidence.full_marks) <= TOLERANCE for reward in rewards)


def _gains_where_scored(evidence: Evidence) -> bool:
    """Say whether a gain remains without the rows whose reward is missing."""
    gains = {}
    for name, changes in differences(evidence.before, evidence.after).items():
        excluded = evidence.excluded.get(name, ())
        gains[name] = [change for row, change in enumerate(changes) if row not in excluded]
    return all(gains.values()) and paired_estimate(gains).is_clearly_positive


def _beats_baseline(evidence: Evidence, gains: RewardsBySet) -> bool:
    if all(_has_full_marks(evidence, evidence.after[name]) for name in gains):
        # A perfect model cannot do better, however common the answer is. But rows that all have
        # that answer cannot show whether it ever gives the others.
        return any(map(any, gains.values())) or not evidence.has_several_answers
    return paired_estimate(gains).is_clearly_positive


def _collapsed_set(evidence: Evidence) -> str | None:
    """Return the name of a set whose rows get one reply, although that is not right for all."""
    for name, rewards in evidence.after.items():
        share = evidence.same_reply.get(name, 0.0)
        if share < COLLAPSED_SHARE or len(rewards) < 2 or _has_full_marks(evidence, rewards):
            continue
        # Where one answer is very common, a good model gives it nearly always too.
        if share < 1 and fmean(evidence.over_baseline.get(name, [0.0])) > TOLERANCE:
            continue
        # On another scale, a reply that has raised every row to one reward may be right for all.
        is_uniform = max(rewards) - min(rewards) <= TOLERANCE
        has_risen = fmean(rewards) > fmean(evidence.before[name]) + TOLERANCE
        needs_several_replies = evidence.has_several_answers and name in evidence.over_baseline
        if needs_several_replies or not (is_uniform and has_risen):
            return name
    return None


def remedy(kind: Kind, run: Circumstances) -> str:
    """Return what to try next, which is nothing after a run that went well."""
    if kind == Kind.IMPROVED:
        return ""
    if kind == Kind.ALREADY_SOLVED:
        return "Use harder rows, or see with `treadle check` that the reward refuses wrong replies."
    if kind == Kind.UNCLEAR:
        return "Make the reward return a number for every reply, and compare with `treadle eval`."

    advice = []
    if run.is_cut_off:
        advice.append("Most replies were cut off: raise --max-tokens.")
    if not run.had_signal:
        advice.append(
            "No reply scored better than another on its row, so there was nothing to learn from: "
            "try the reward with `treadle check`, give partial credit (such as f1), or say in "
            "--system what a reply should look like."
        )
    elif kind in (Kind.COLLAPSED, Kind.NO_BETTER_THAN_GUESSING) and run.has_rare_answers:
        advice.append(
            "Most rows have the same answer. Add rows with the other answers, or leave out some "
            "with the commonest, and give --eval-data that has enough of each."
        )
    elif kind in (Kind.WORSE, Kind.COLLAPSED) and run.has_fixed_rate:
        advice.append("Lower --lr.")
    elif kind != Kind.WORSE and not run.stopped_by_itself:
        advice.append("Train for longer: `treadle resume` with a higher --steps.")
    else:
        advice.append(
            "Read the replies with `treadle ui`: see that the prompt holds all that an answer "
            "needs, and that the reward pays for what you want. If so, try a larger model."
        )
    if run.algorithm not in ("auto", "sft"):
        advice.append("--algorithm auto sets its own rate, and keeps exploring.")
        if run.has_answers:
            advice.append("It also learns from the rows' answers, as --algorithm sft does.")
    return " ".join(advice)
