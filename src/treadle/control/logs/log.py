"""Logged transitions, checked against the spaces and packed in the form that learners take."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np

from treadle.control.fragments import Fragment
from treadle.control.logs.row_errors import Place, refuse_rows
from treadle.control.logs.stretches import describe_reasons
from treadle.control.spaces import MASK, Arrays, Space, Team, select
from treadle.errors import UserError

SHOWN_NUMBERS = 20  # of an observation or an action, in a message


@dataclass(frozen=True)
class LoggedTransitions:
    """One source's transitions in the order of their episodes. Each array is [rows, ...]."""

    place: Place
    observations: Arrays
    next_observations: Arrays
    actions: np.ndarray  # [rows, dimensions], in the environment's units
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # the next row does not follow from this one
    starts_episode: np.ndarray  # nothing is missing before this row, as it would be after a gap
    usable: np.ndarray  # false where the row gives no transition
    whole_episodes: list[slice]  # the rows of each episode that is there from start to end
    warnings: list[str]
    durations: np.ndarray  # in usual steps
    # The source's rows that give no transition, counted by the reason.
    left_out: Counter[str] = field(default_factory=Counter)
    usual_step: float | None = None  # in seconds, if that is known

    def without(self, reasons: np.ndarray) -> "LoggedTransitions":
        """Make no transition of the rows whose reason is not empty."""
        is_left_out = self.usable & (reasons != "")
        left_out = self.left_out + Counter(reasons[is_left_out].tolist())
        return replace(self, usable=self.usable & ~is_left_out, left_out=left_out)


@dataclass(frozen=True)
class Log:
    """All the logged experience of a run."""

    team: Team  # the spaces of its observations and actions
    fragment: Fragment  # the transitions, as if one environment had gone through them in turn
    # These have an entry for each episode that is there from start to end.
    episode_rewards: list[np.ndarray]  # each is [steps]
    episode_terminated: list[bool]
    warnings: list[str]
    columns: dict[str, list[str]] = field(default_factory=dict)  # of a table, by what they hold
    headings: dict[str, str] = field(default_factory=dict)  # how a table spells those columns
    # The rows that gave no transition, counted by the reason.
    left_out: Counter[str] = field(default_factory=Counter)
    usual_step: float | None = None  # in seconds, if that is known

    # With `lags`, this is the log as it is without them, and for each transition its number there.
    before_lags: "tuple[Log, np.ndarray] | None" = None

    @classmethod
    def from_sources(
        cls, sources: Sequence[LoggedTransitions], team: Team, columns: dict[str, list[str]]
    ) -> "Log":
        """Check each source against the spaces, and join them."""
        fragments = []
        episode_rewards = []
        episode_terminated = []
        warnings = []
        left_out: Counter[str] = Counter()
        for source in sources:
            _check_actions(source, team.actions)
            _check_rewards(source)
            fragment = _to_fragment(source, team)
            if len(fragment.valid) > 0:
                fragments.append(fragment)
            for episode in source.whole_episodes:
                episode_rewards.append(source.rewards[episode])
                episode_terminated.append(bool(source.terminated[episode][-1]))
            warnings += source.warnings
            left_out += source.left_out
        if not fragments:
            raise UserError(
                "The data has no row whose next observation is known. "
                f"These are left out: {describe_reasons(left_out)}. "
                "Give rows that follow each other, or add columns for it, as next_NAME."
            )
        bounds_warning = _first_beyond_bounds(sources, team)
        if bounds_warning:
            warnings.append(bounds_warning)
        return cls(
            team=team,
            fragment=Fragment.concat_steps(fragments),
            episode_rewards=episode_rewards,
            episode_terminated=episode_terminated,
            warnings=warnings,
            columns=columns,
            left_out=left_out,
            usual_step=sources[0].usual_step,
        )

    def __len__(self) -> int:
        return len(self.fragment.valid)

    @property
    def spelled_columns(self) -> dict[str, list[str]]:
        """Return `columns`, with each name as the table spells it."""
        return {
            role: [self.headings.get(key, key) for key in keys]
            for role, keys in self.columns.items()
        }

    @property
    def stretches(self) -> list[slice]:
        """Return the transitions of each episode, or of each piece of one between two cuts."""
        stops = (np.flatnonzero(~self.fragment.goes_on[:, 0]) + 1).tolist()
        return [slice(start, stop) for start, stop in pairwise([0, *stops])]

    @property
    def durations(self) -> np.ndarray:
        """Return how long each transition took, in usual steps. Its discount is gamma to that."""
        return self.fragment.durations[:, 0]

    @property
    def without_lags(self) -> "Log":
        """Return the log without past steps, and with the rows whose past is unknown."""
        return self.before_lags[0] if self.before_lags else self

    @property
    def rows_without_lags(self) -> np.ndarray:
        """Return the number that each transition has in the log without lags."""
        return self.before_lags[1] if self.before_lags else np.arange(len(self))

    @property
    def returns(self) -> list[float]:
        """Return the undiscounted return of each whole episode."""
        return [float(rewards.sum()) for rewards in self.episode_rewards]

    @property
    def mean_return(self) -> float | None:
        """Return the logging policy's mean return, or None if no episode is whole."""
        if not self.episode_rewards:
            return None
        return fmean(self.returns)

    @property
    def sha256(self) -> str:
        """Return a hash of the transitions, by which a resume notices other data."""
        fragment = self.fragment
        arrays = [
            *fragment.observations.values(),
            *fragment.finals.values(),
            fragment.actions,
            fragment.rewards,
            fragment.terminated,
        ]
        if (self.durations != 1).any():
            arrays.append(self.durations)
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def _to_fragment(source: LoggedTransitions, team: Team) -> Fragment:
    """Pack the usable rows as one environment's rollout, with arrays [steps, 1 slot, ...]."""
    observations = _checked_observations(source, source.observations, team)
    next_observations = _checked_observations(source, source.next_observations, team)
    actions = team.actions.from_env(source.actions)
    if team.masked:
        is_allowed = team.actions.allows(source.actions, observations[MASK])
        refuse_rows(
            source.place,
            ~is_allowed,
            lambda row: f"its mask forbids the action {_format_numbers(source.actions[row])}.",
        )

    is_kept = source.usable
    # A row that is left out cuts its episode off at the row before.
    is_next_kept = np.append(is_kept[1:], False)
    ended = (source.ended | ~is_next_kept)[is_kept]
    last_rows = np.flatnonzero(is_kept)[ended]

    # A fragment has one observation more than it has steps. The last step ends an episode, so its
    # next observation is in `finals`, and any value can fill that place.
    padded_observations = {}
    for key, values in observations.items():
        padded_observations[key] = np.concatenate([values[is_kept], values[-1:]])[:, None]

    all_false = np.zeros((len(ended), 1), bool)
    return Fragment(
        observations=padded_observations,
        finals=select(next_observations, last_rows),
        ends=np.argwhere(ended[:, None]),
        actions=actions[is_kept, None],
        rewards=source.rewards[is_kept, None].astype(np.float32),
        valid=~all_false,
        terminated=source.terminated[is_kept, None],
        goes_on=~ended[:, None],
        # A log has no teacher's actions, no overrides, no log-probabilities and no recurrent state.
        advice=actions[is_kept, None, :0],
        overridden=all_false,
        logprobs=np.zeros((len(ended), 1), np.float32),
        is_fresh=all_false,
        memory=np.zeros((2, 1, 0), np.float32),
        durations=source.durations[is_kept, None].astype(np.float32),
    )


def _check_actions(source: LoggedTransitions, space: Space) -> None:
    actions = source.actions
    size = actions.shape[1]
    if size != space.size:
        raise UserError(
            f"{source.place(0)}: the action has {size} numbers, and {space.text} has {space.size}."
        )
    refuse_rows(
        source.place,
        ~_is_finite(actions),
        lambda row: f"the action is {_format_numbers(actions[row])}. Mend or remove it.",
    )
    remedy = "Log actions as the machine took them: in its units, and after clipping."
    refuse_rows(
        source.place,
        ~space.holds(actions),
        lambda row: f"the action {_format_numbers(actions[row])} is outside {space.text}. {remedy}",
    )


def _check_rewards(source: LoggedTransitions) -> None:
    refuse_rows(
        source.place,
        ~_is_finite(source.rewards),
        lambda row: f"the reward is {source.rewards[row]}. Mend or remove it.",
    )


def _checked_observations(source: LoggedTransitions, given: Arrays, team: Team) -> Arrays:
    """Return observations in the shapes and types of the spaces, with an action mask if needed."""
    arrays = {}
    for key, space in team.parts.items():
        arrays[key] = _checked_part(source.place, given[key], key, space)
    if team.masked:
        shape = (len(source.rewards), sum(team.actions.choices))
        # A source without masks allows every action.
        mask = given.get(MASK, np.ones(shape, bool))
        if mask.size != np.prod(shape):
            raise UserError(f"{source.place(0)}: the action mask does not fit {team.actions.text}.")
        arrays[MASK] = mask.reshape(shape).astype(bool)
    return arrays


def _checked_part(place: Place, values: np.ndarray, key: str, space: Space) -> np.ndarray:
    """Return one part of the observations as [rows, *shape of its space]."""
    flat = values.reshape(len(values), -1)
    # A table's values come flat, so only their number can be checked.
    has_other_shape = values.ndim > 2 and values.shape[1:] != space.shape
    if flat.shape[1] != space.size or has_other_shape:
        raise UserError(
            f"{place(0)}: '{key}' has the shape {values.shape[1:]}, and it should be {space.text}. "
            "The environment needs the wrappers that it was logged with."
        )
    # Any byte is a valid pixel, and images are too large to check for nothing.
    are_pixels = values.dtype == np.uint8 and space.kind != "choice"
    if not are_pixels:
        _check_values(place, flat, key, space)
    return values.reshape(-1, *space.shape).astype(space.dtype, copy=False)


def _check_values(place: Place, flat: np.ndarray, key: str, space: Space) -> None:
    """Refuse floats that are not finite, and whole numbers that are outside their space."""
    is_valid = _is_finite(flat) if space.dtype == "float32" else space.holds(flat)
    refuse_rows(
        place,
        ~is_valid,
        lambda row: f"'{key}' is {_format_numbers(flat[row])}, which is no value of {space.text}.",
    )


def _first_beyond_bounds(sources: Sequence[LoggedTransitions], team: Team) -> str | None:
    """Return a warning about the first observations that lie outside their space, if any do.

    Environments often overstep their own spaces, so this is no error.
    """
    vector_parts = {key: space for key, space in team.parts.items() if space.kind == "vector"}
    for source in sources:
        for key, space in vector_parts.items():
            flat = source.observations[key].reshape(len(source.rewards), -1)
            outside = np.flatnonzero(~space.holds(flat))
            if len(outside) > 0:
                row = outside[0]
                return (
                    f"{source.place(row)}: '{key}' is {_format_numbers(flat[row])}, "
                    f"outside {space.text}. Check the units, the order of the columns, "
                    f"and stand-ins for missing values. (Such rows: {len(outside):,}.)"
                )
    return None


def _is_finite(values: np.ndarray) -> Any:
    """Say for each row whether all its values are finite, and stay so as float32."""
    flat = values.reshape(len(values), -1)
    largest = np.finfo(np.float32).max
    return ((flat <= largest) & (flat >= -largest)).all(axis=1)


def _format_numbers(values: np.ndarray) -> str:
    text = ", ".join(f"{value:g}" for value in values[:SHOWN_NUMBERS])
    if len(values) == 1:
        return text
    if len(values) > SHOWN_NUMBERS:
        text += ", ..."
    return f"[{text}]"
