"""Turns what a reward or a task returned into a `Score`, and several rewards' scores into one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

# One of an episode's events, as JSON. See `tasks.events.storing`.
StoredEvent = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    """Why an episode has no reward. It is then excluded and counted, never scored as zero."""

    reason: str  # a short name for the metrics
    detail: str  # for people: a sentence or a traceback
    # What a task did until it failed. The recorder moves them to the episode.
    events: list[StoredEvent] = field(default_factory=list, compare=False, repr=False)


class Turn(NamedTuple):
    """The reward of one model call, and the time that its action took until the next call."""

    reward: float | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class Score:
    """An episode's reward, and what is logged beside it."""

    # None means that the reward does not apply to this episode.
    value: float | None
    # These are logged as reward/NAME.
    parts: dict[str, float] = field(default_factory=dict)
    # These are diagnostics. The numbers among them are logged as log/NAME.
    logged: dict[str, Any] = field(default_factory=dict)
    # The keys are the indices of the episode's model calls.
    turns: dict[int, Turn] = field(default_factory=dict)
    # These are the rewards of the roles that have their own.
    roles: dict[str, float] = field(default_factory=dict)
    # Only a task has these.
    events: list[StoredEvent] = field(default_factory=list)
    # Messages for the user, who is told each once.
    notices: tuple[str, ...] = ()


def to_score(returned: Any, logged: Mapping[str, Any]) -> Score | Failure:
    """Read what a reward returned: a number, None, or a dictionary.

    A dictionary's value is its "score", or without that key the sum of its entries.
    """
    if isinstance(returned, Mapping):
        entries = dict(returned)
    else:
        entries = {"score": returned}
    if "score" in entries:
        summands = [entries.pop("score")]
    else:
        summands = list(entries.values())

    terms = []
    for summand in summands:
        if summand is None:
            continue
        term = _as_float(summand)
        if term is None:
            detail = f"it returned {returned!r:.200}, not a number, None or a dict of numbers"
            return Failure("not_a_number", detail)
        terms.append(term)
    if not math.isfinite(sum(terms)):
        return Failure("not_finite", f"it returned {returned!r:.200}")

    parts = {}
    diagnostics = {}
    for key, entry in to_loggable(entries).items():
        if isinstance(entry, float):
            parts[key] = entry
        else:
            diagnostics[key] = entry
    value = sum(terms) if terms else None
    return Score(value, parts, logged=diagnostics | to_loggable(logged))


def add_turn_and_role_rewards(
    score: Score | Failure, turns: Mapping[int, Turn], roles: Mapping[str, Any]
) -> Score | Failure:
    """Add to a score the rewards that the task gave to single replies and to roles."""
    if isinstance(score, Failure):
        return score

    rewards = [("a reply", turn.reward) for turn in turns.values()]
    rewards += [(f"the role {role}", reward) for role, reward in roles.items()]
    for recipient, reward in rewards:
        if reward is None:
            continue
        value = _as_float(reward)
        if value is None:
            return Failure("not_a_number", f"{recipient}'s reward is {reward!r:.200}")
        if not math.isfinite(value):
            return Failure("not_finite", f"{recipient}'s reward is {reward!r:.200}")

    turns = {index: Turn(_as_float(turn.reward), turn.seconds) for index, turn in turns.items()}
    return replace(score, turns=turns, roles=to_loggable(roles))


def combine(
    names: Sequence[str], weights: Sequence[float], results: Sequence[Score | Failure]
) -> Score | Failure:
    """Return the weighted sum of the rewards that apply.

    A reward with weight 0 is only logged. It cannot change the outcome, even by failing.
    """
    terms: list[float] = []
    parts: dict[str, float] = {}
    logged: dict[str, Any] = {}
    for name, weight, result in zip(names, weights, results, strict=True):
        if isinstance(result, Failure):
            if weight != 0:
                return Failure(result.reason, f"{name}() failed: {result.detail}")
            logged[f"{name}_failed"] = 1.0
            logged[f"{name}_error"] = result.detail
            continue

        for key, part in result.parts.items():
            is_taken = key in parts or key in names
            if is_taken:
                parts[f"{name}/{key}"] = part
            else:
                parts[key] = part
        logged |= result.logged
        if result.value is None:
            continue
        parts[name] = result.value
        if weight != 0:
            terms.append(weight * result.value)

    total = math.fsum(terms) if terms else None
    return Score(total, parts, logged)


def to_loggable(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the values as finite floats and strings, which any process and JSON can take."""
    converted: dict[str, Any] = {}
    for key, value in values.items():
        if value is None:
            continue
        number = _as_float(value)
        if number is not None and math.isfinite(number):
            converted[str(key)] = number
        else:
            converted[str(key)] = str(value)
    return converted


def _as_float(value: Any) -> float | None:
    """Return a scalar of Python, NumPy or PyTorch as a float, and None for anything else."""
    if isinstance(value, str) or not hasattr(value, "__float__"):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
