"""The setting `lags`: an actor sees its last steps as one more part of the observation.

That part is [lags, numbers], and the latest step comes first. Each step holds its flattened
observation, and then its action in the environment's units. Before an episode's first step, the
plant is taken to have stood at its first observation, under one action.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from treadle.control.envs.steps import Step
from treadle.control.names import ACTION, Label, labels
from treadle.control.rate_limit import resting_action
from treadle.control.spaces import PAST_STEPS, UNBOUNDED, Arrays, Space, Team, count_slots
from treadle.errors import UserError


def with_lags(team: Team, lags: int | None) -> Team:
    """Return the team with a part for that many past steps, in place of any that it has."""
    team = team.unlimited
    if not lags:
        return team
    if any(part.kind == "image" for part in team.observations.values()):
        raise UserError("lags keeps numbers, and the policy sees an image. Use frame_stack.")
    step_labels = []
    for key, space in [*team.observations.items(), (ACTION, team.actions)]:
        step_labels += labels(key, space)
    names = []
    for age in range(1, lags + 1):
        names += [str(Label(f"{name} (t-{age})", unit)) for name, unit in step_labels]
    shape = (lags, len(step_labels))
    part = Space(
        kind="vector",
        shape=shape,
        dtype="float32",
        low=(-UNBOUNDED,) * len(names),
        high=(UNBOUNDED,) * len(names),
        text=f"Box(-inf, inf, {shape}, float32)",
        path=(PAST_STEPS,),
        names=tuple(names),
    )
    return replace(team, observations=team.observations | {PAST_STEPS: part})


@dataclass(frozen=True)
class History:
    """Works out the past steps of a batch of episodes, [slots, lags, numbers]."""

    keys: Sequence[str]  # the parts of an observation that it holds
    lags: int
    actions: Space

    @classmethod
    def of(cls, shapes: Iterable[tuple[str, tuple[int, ...]]], actions: Space) -> "History | None":
        """Return the history of an actor whose parts have these keys and shapes, if it has one."""
        keys: list[str] = []
        for key, shape in shapes:
            if key == PAST_STEPS:
                return cls(keys, shape[0], actions)
            keys.append(key)
        return None

    @classmethod
    def of_team(cls, team: Team) -> "History | None":
        """Return a team's history, or None if it has no lags."""
        return cls.of([(key, part.shape) for key, part in team.observations.items()], team.actions)

    def as_rows(self, observations: Arrays, actions: np.ndarray) -> np.ndarray:
        """Return each slot's observation and action side by side, [slots, numbers]."""
        arrays = [*(observations[key] for key in self.keys), actions]
        flat = [values.reshape(len(actions), -1) for values in arrays]
        return np.concatenate(flat, axis=1).astype(np.float32)

    def at_start(self, observations: Arrays, actions: np.ndarray | None = None) -> np.ndarray:
        """Return the past of episodes that start here, after `actions` or else at rest."""
        if actions is None:
            actions = np.tile(resting_action(self.actions), (count_slots(observations), 1))
        return self.as_rows(observations, actions)[:, None].repeat(self.lags, axis=1)

    def advanced(self, observations: Arrays, actions: np.ndarray) -> np.ndarray:
        """Return the past after taking these actions. The observations hold the past before."""
        latest = self.as_rows(observations, actions)[:, None]
        return np.concatenate([latest, observations[PAST_STEPS][:, :-1]], axis=1)

    def add_to(self, step: Step, before: Arrays, actions: np.ndarray) -> Step:
        """Add the past to a step, given the observations and the actions that led to it."""
        taken = actions.reshape(len(actions), -1).copy()
        for slot, action in step.overrides.items():
            taken[slot] = action
        advanced = self.advanced(before, taken)
        past = np.where(step.goes_on[:, None, None], advanced, self.at_start(step.observations))
        finals = step.final_observations
        if finals:
            finals = finals | {PAST_STEPS: advanced[step.ended]}
        observations = step.observations | {PAST_STEPS: past}
        return step._replace(observations=observations, final_observations=finals)
