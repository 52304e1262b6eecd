"""Logged transitions, checked, in the form that learners take."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from treadle.control.fragments import Fragment
from treadle.control.spaces import MASK, Arrays, Space, Team, select
from treadle.errors import UserError


@dataclass(frozen=True)
class Rows:
    """Transitions in the order of their episodes, as one source gave them. Each array is [rows, ...]."""

    place: Callable[[int], str]  # of a row, for messages
    observations: Arrays
    next_observations: Arrays
    actions: np.ndarray  # [rows, dimensions], in the environment's units
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # the next row does not follow from this one
    usable: np.ndarray  # false where what a row led to is needed, and unknown
    whole_episodes: list[slice]  # the rows of each episode that no gap and no end of the record cut
    warnings: list[str]

    def refuse(self, wrong: Any, problem: Callable[[int], str]) -> None:
        refuse(self.place, wrong, problem)


def refuse(place: Callable[[int], str], wrong: np.ndarray, problem: Callable[[int], str]) -> None:
    """Name the first of the rows that are wrong, if any is."""
    if len(rows := wrong.nonzero()[0]):
        others = f" ({len(rows) - 1:,} more like it.)" if len(rows) > 1 else ""
        raise UserError(f"{place(rows[0])}: {problem(rows[0])}{others}")


@dataclass(frozen=True)
class Log:
    team: Team
    fragment: Fragment  # of one lane
    episode_rewards: list[
        np.ndarray
    ]  # [steps], for each episode that no gap and no end of the record cut
    episode_terminated: list[bool]  # of the same episodes
    warnings: list[str]
    columns: dict[str, list[str]] = field(default_factory=dict)  # of a table, by what they hold

    @classmethod
    def of(cls, sources: Sequence[Rows], team: Team, columns: dict[str, list[str]]) -> "Log":
        if not (parts := [part for rows in sources if len((part := _fragment(rows, team)).valid)]):
            raise UserError(
                "The data has no row whose next observation is known. Add columns for it, as next_NAME."
            )
        rewards = [rows.rewards[episode] for rows in sources for episode in rows.whole_episodes]
        terminated = [
            bool(rows.terminated[episode][-1])
            for rows in sources
            for episode in rows.whole_episodes
        ]
        warnings = [warning for rows in sources for warning in rows.warnings]
        warnings += itertools.islice(
            (own for rows in sources for own in _beyond_bounds(rows, team)), 1
        )
        return cls(team, Fragment.in_turn(parts), rewards, terminated, warnings, columns)

    def __len__(self) -> int:
        return len(self.fragment.valid)

    @property
    def returns(self) -> list[float]:
        return [float(rewards.sum()) for rewards in self.episode_rewards]

    @property
    def mean_return(self) -> float | None:
        return fmean(self.returns) if self.episode_rewards else None

    @property
    def sha256(self) -> str:
        own, digest = self.fragment, hashlib.sha256()
        for array in (
            *own.observations.values(),
            *own.finals.values(),
            own.actions,
            own.rewards,
            own.terminated,
        ):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def _fragment(rows: Rows, team: Team) -> Fragment:
    _check_actions(rows, team.actions)
    rows.refuse(
        ~_is_finite(rows.rewards),
        lambda row: f"the reward is {rows.rewards[row]}. Mend or remove it.",
    )
    now, after = (
        _observations(rows, own, team) for own in (rows.observations, rows.next_observations)
    )
    actions, kept = team.actions.from_env(rows.actions), rows.usable
    if team.masked:
        is_allowed = team.actions.allows(rows.actions, now[MASK])
        rows.refuse(
            ~is_allowed, lambda row: f"its mask forbids the action {_shown(rows.actions[row])}."
        )
    ended = (rows.ended | ~np.append(kept[1:], False))[kept]
    nothing = np.zeros((len(ended), 1), bool)
    return Fragment(
        observations={
            key: np.concatenate([values[kept], values[-1:]])[:, None] for key, values in now.items()
        },
        finals=select(after, kept.nonzero()[0][ended]),
        ends=np.argwhere(ended[:, None]),
        actions=actions[kept, None],
        advice=actions[kept, None, :0],
        overridden=nothing,
        logprobs=nothing.astype(np.float32),
        rewards=rows.rewards[kept, None].astype(np.float32),
        valid=~nothing,
        terminated=rows.terminated[kept, None],
        goes_on=~ended[:, None],
        is_fresh=nothing,
        memory=np.zeros((2, 1, 0), np.float32),
    )


def _check_actions(rows: Rows, space: Space) -> None:
    actions = rows.actions
    if (size := actions.shape[1]) != space.size:
        raise UserError(
            f"{rows.place(0)}: the action has {size} numbers, and {space.text} has {space.size}."
        )
    rows.refuse(
        ~_is_finite(actions),
        lambda row: f"the action is {_shown(actions[row])}. Mend or remove it.",
    )
    remedy = "Log actions as the machine took them: in its units, and after clipping."
    rows.refuse(
        ~space.holds(actions),
        lambda i: f"the action {_shown(actions[i])} is outside {space.text}. {remedy}",
    )


def _observations(rows: Rows, given: Arrays, team: Team) -> Arrays:
    arrays = {key: _part(rows, given[key], key, part) for key, part in team.parts.items()}
    if team.masked:
        shape = (len(rows.rewards), sum(team.actions.choices))
        if (mask := given.get(MASK, np.ones(shape, bool))).size != np.prod(shape):
            raise UserError(f"{rows.place(0)}: the action mask does not fit {team.actions.text}.")
        arrays[MASK] = mask.reshape(shape).astype(bool)
    return arrays


def _part(rows: Rows, values: np.ndarray, key: str, space: Space) -> np.ndarray:
    """A table's values come flat."""
    flat = values.reshape(len(values), -1)
    if flat.shape[1] != space.size or (values.ndim > 2 and values.shape[1:] != space.shape):
        raise UserError(
            f"{rows.place(0)}: '{key}' has the shape {values.shape[1:]}, and it should be {space.text}. "
            "The environment needs the wrappers that it was logged with."
        )
    if values.dtype != np.uint8 or space.kind == "choice":
        is_valid = _is_finite(flat) if space.dtype == "float32" else space.holds(flat)
        rows.refuse(
            ~is_valid,
            lambda row: f"'{key}' is {_shown(flat[row])}, which is no value of {space.text}.",
        )
    return values.reshape(-1, *space.shape).astype(space.dtype, copy=False)


def _beyond_bounds(rows: Rows, team: Team) -> Iterator[str]:
    """Environments often overstep their own spaces, so this is no error."""
    for key, space in team.parts.items():
        flat = rows.observations[key].reshape(len(rows.rewards), -1)
        if space.kind == "vector" and len(wrong := (~space.holds(flat)).nonzero()[0]):
            yield (
                f"{rows.place(wrong[0])}: '{key}' is {_shown(flat[wrong[0]])}, outside {space.text}. Check the units, "
                f"the order of the columns, and stand-ins for missing values. (Such rows: {len(wrong):,}.)"
            )


def _is_finite(values: np.ndarray) -> Any:
    """Also as float32."""
    flat = values.reshape(len(values), -1)
    largest = np.finfo(np.float32).max
    return ((flat <= largest) & (flat >= -largest)).all(1)


def _shown(values: np.ndarray) -> str:
    text = ", ".join(f"{value:g}" for value in values[:20]) + ", ..." * (len(values) > 20)
    return text if len(values) == 1 else f"[{text}]"
