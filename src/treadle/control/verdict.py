"""Says in plain words what a control run has achieved, and what to do if that is too little."""

from dataclasses import dataclass
from enum import StrEnum

from treadle.algorithms.estimates import Estimate
from treadle.control.costs import CostEvidence


class Kind(StrEnum):
    """How the delivered policy compares with the one that the run began with."""

    IMPROVED = "improved"
    BELOW_THRESHOLD = "below_threshold"  # it has improved, but not to the threshold
    OVER_LIMIT = "over_limit"
    NO_GAIN = "no_gain"
    WORSE = "worse"


class Standing(StrEnum):
    """Whether more training is likely to help."""

    SOLVED = "solved"
    RISING = "rising"
    STALLED = "stalled"
    UNKNOWN = "unknown"  # the run was too short to tell


@dataclass(frozen=True)
class Evidence:
    """What a finished run has measured."""

    before: Estimate
    after: Estimate
    gain: Estimate
    threshold: float | None
    is_rising: bool | None  # at the run's end. None if there were too few returns to tell
    cost: CostEvidence | None
    cost_before: CostEvidence | None = None

    @property
    def is_over_limit(self) -> bool:
        """Say whether the delivered policy breaks a cost limit."""
        return self.cost is not None and not self.cost.is_within_limit

    @property
    def has_come_within_limit(self) -> bool:
        """Say whether it keeps a limit that the first policy broke, which may well cost return."""
        if self.cost_before is None or self.is_over_limit:
            return False
        return not self.cost_before.is_within_limit

    @property
    def reaches_threshold(self) -> bool:
        """Say whether the mean return is one that counts as solving the task."""
        return self.threshold is not None and self.after.mean >= self.threshold

    @property
    def standing(self) -> Standing:
        """Return whether the run has solved its task, and if not, whether it still gained."""
        if self.reaches_threshold and not self.is_over_limit:
            return Standing.SOLVED
        if self.is_rising is None:
            return Standing.UNKNOWN
        return Standing.RISING if self.is_rising else Standing.STALLED

    @property
    def kind(self) -> Kind:
        """Return the most important thing to know about the delivered policy."""
        if self.is_over_limit:
            return Kind.OVER_LIMIT
        if not (self.gain.is_clearly_positive or self.has_come_within_limit):
            return Kind.WORSE if self.gain.is_clearly_negative else Kind.NO_GAIN
        if self.threshold is not None and self.standing != Standing.SOLVED:
            return Kind.BELOW_THRESHOLD
        return Kind.IMPROVED


def message(evidence: Evidence) -> str:
    """Return the verdict. A broken limit comes first."""
    sentences = [_of_return(evidence), _of_standing(evidence)]
    if evidence.cost and evidence.cost.is_within_limit:
        sentences.append(evidence.cost.in_words())
    elif evidence.cost:
        sentences.insert(0, evidence.cost.in_words())
    if evidence.cost_before and evidence.has_come_within_limit:
        sentences.append(f"At the start the mean cost was {evidence.cost_before.mean:.3g}.")
    return " ".join(filter(None, sentences))


def _of_return(evidence: Evidence) -> str:
    before = f"{evidence.before.mean:,.4g}"
    after = f"{evidence.after.mean:,.4g}"
    if evidence.gain.is_clearly_positive:
        return f"The return rose from {before} to {after}."
    if evidence.gain.is_clearly_negative:
        return f"The return fell from {before} to {after}."
    if evidence.has_come_within_limit:
        return f"The return went from {before} to {after}."
    return f"The run shows no clear gain: the return went from {before} to {after}."


def _of_standing(evidence: Evidence) -> str:
    threshold = evidence.threshold
    if threshold is None:
        return {
            Standing.RISING: "It was still rising when the run ended.",
            Standing.STALLED: "It had stopped rising.",
        }.get(evidence.standing, "")

    if evidence.standing == Standing.SOLVED:
        interval = evidence.after.interval
        if interval and interval[0] >= threshold:
            return f"That reaches the threshold of {threshold:,g}, so the task is solved."
        return f"That reaches the threshold of {threshold:,g}, but by less than the noise."
    if evidence.reaches_threshold:
        return f"That reaches the threshold of {threshold:,g}, but not within the limit."
    missed = f"The task is not solved: that takes {threshold:,g}"
    return {
        Standing.RISING: f"{missed}, and the return was still rising when the run ended.",
        Standing.STALLED: f"{missed}, and the run has stalled.",
    }.get(evidence.standing, f"{missed}.")


def remedy(evidence: Evidence, *, steps: int, env_steps: int = 0) -> str:
    """Return what to try next, or nothing. `env_steps` is 0 for a run that collected none."""
    train_on = f"resume it with --steps {2 * steps}"
    if env_steps:
        train_on = f"resume it with --env-steps {2 * env_steps}"
    if evidence.kind == Kind.OVER_LIMIT:
        return (
            f"Do not deploy it. To train for longer, {train_on}. Check that some policy can keep "
            "the limit, and that the observations show what causes the cost."
        )
    if evidence.standing == Standing.SOLVED:
        return ""
    if evidence.standing == Standing.RISING:
        return f"To train for longer, {train_on}."
    if evidence.kind == Kind.IMPROVED:
        return ""
    if evidence.standing == Standing.UNKNOWN:
        return f"The run was too short to show a trend. To train for longer, {train_on}."
    return (
        "Try another --seed or --algorithm, or search the settings with `treadle tune`. If one "
        "observation does not tell the state, add --frame-stack 4."
    )
