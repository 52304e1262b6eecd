"""What a reward or a task returned, made uniform, and several rewards made one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Failure:
    """Why an episode has no reward. It is then excluded and counted, never scored as zero."""

    reason: str  # a short name for the metrics
    detail: str  # for people: a sentence or a traceback


class Turn(NamedTuple):
    """What is known of one model call's consequences."""

    reward: float | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Score:
    value: float | None  # None: this reward does not apply
    parts: dict[str, float] = field(default_factory=dict)  # logged as reward/NAME
    logged: dict[str, Any] = field(
        default_factory=dict
    )  # diagnostics; the numbers among them as log/NAME
    turns: dict[int, Turn] = field(default_factory=dict)  # by call
    roles: dict[str, float] = field(
        default_factory=dict
    )  # the rewards of those that have their own


def number(value: Any) -> float | None:
    """Python's, NumPy's and PyTorch's scalars as a float; None for anything else."""
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def plain(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Finite numbers and text only, so that they can cross to another process and into JSON."""
    return {
        str(key): as_float
        if (as_float := number(value)) is not None and math.isfinite(as_float)
        else str(value)
        for key, value in values.items()
        if value is not None
    }


def to_score(returned: Any, logged: Mapping[str, Any]) -> Score | Failure:
    named = returned if isinstance(returned, Mapping) else {"score": returned}
    counted = [
        item
        for item in ([named["score"]] if "score" in named else named.values())
        if item is not None
    ]
    terms = [term for term in map(number, counted) if term is not None]
    if len(terms) < len(counted):
        return Failure(
            "not_a_number",
            f"it returned {repr(returned)[:200]}, not a number, None or a dict of numbers",
        )
    if not math.isfinite(sum(terms)):
        return Failure("not_finite", f"it returned {repr(returned)[:200]}")
    others = plain({key: item for key, item in named.items() if key != "score"})
    parts = {key: item for key, item in others.items() if isinstance(item, float)}
    notes = {key: item for key, item in others.items() if key not in parts}
    return Score(sum(terms) if terms else None, parts, notes | plain(logged))


def with_credit(
    score: Score | Failure, turns: Mapping[int, Turn], roles: Mapping[str, Any]
) -> Score | Failure:
    """With the rewards that the task gave to single replies and to roles."""
    if isinstance(score, Failure):
        return score
    given = [
        *(("a reply", turn.reward) for turn in turns.values()),
        *((f"the role {n}", r) for n, r in roles.items()),
    ]
    for owner, reward in given:
        if reward is not None and ((value := number(reward)) is None or not math.isfinite(value)):
            return Failure(
                "not_a_number" if value is None else "not_finite",
                f"{owner}'s reward is {reward!r:.200}",
            )
    turns = {index: Turn(number(turn.reward), turn.seconds) for index, turn in turns.items()}
    return replace(score, turns=turns, roles=plain(roles))


def combine(
    names: Sequence[str], weights: Sequence[float], results: Sequence[Score | Failure]
) -> Score | Failure:
    """The weighted sum of the rewards that apply. One with weight 0 cannot change the outcome, even by failing."""
    terms: list[float] = []
    parts: dict[str, float] = {}
    logged: dict[str, Any] = {}
    for name, weight, result in zip(names, weights, results, strict=True):
        if isinstance(result, Failure):
            if weight:
                return Failure(result.reason, f"{name}() failed: {result.detail}")
            logged |= {f"{name}_failed": 1.0, f"{name}_error": result.detail}
            continue
        for key, value in result.parts.items():
            parts[f"{name}/{key}" if key in parts or key in names else key] = value
        logged |= result.logged
        if result.value is not None:
            parts[name] = result.value
            terms += [weight * result.value] if weight else []
    return Score(math.fsum(terms) if terms else None, parts, logged)
