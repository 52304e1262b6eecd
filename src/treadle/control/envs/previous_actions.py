"""Adds to each observation the action before it, which an actor under a rate limit sees."""

from collections.abc import Mapping

import numpy as np

from treadle.control.envs.steps import Envs, EnvsWrapper, EpisodeOutcome, Step
from treadle.control.rate_limit import resting_action
from treadle.control.spaces import PREVIOUS_ACTION, Arrays, Space, Team, count_slots


def at_rest(space: Space, observations: Arrays) -> Arrays:
    """Add the previous action to the first observations of episodes."""
    resting = np.tile(resting_action(space), (count_slots(observations), 1))
    return observations | {PREVIOUS_ACTION: resting.reshape(-1, *space.shape)}


def after_actions(space: Space, step: Step, actions: np.ndarray) -> Step:
    """Add the previous action to the observations of the step that these actions led to."""
    taken = actions.reshape(-1, space.size).astype(np.float32)
    for slot, action in step.overrides.items():
        taken[slot] = action
    previous = np.where(step.goes_on[:, None], taken, resting_action(space))
    observations = step.observations | {PREVIOUS_ACTION: previous.reshape(-1, *space.shape)}
    finals = step.final_observations
    if finals:
        finals = finals | {PREVIOUS_ACTION: taken[step.ended].reshape(-1, *space.shape)}
    return step._replace(observations=observations, final_observations=finals)


def with_previous_actions(envs: Envs, teams: Mapping[str, Team]) -> Envs:
    """Return environments whose observations have all that these teams see."""
    if any(team.actions.max_change for team in teams.values()):
        return _PreviousActionEnvs(envs, teams)
    return envs


class _PreviousActionEnvs(EnvsWrapper):
    """Adds the action that was last taken, by whomever, to the observations of other `Envs`."""

    def __init__(self, envs: Envs, teams: Mapping[str, Team]) -> None:
        super().__init__(envs)
        self._spaces = {name: team.actions for name, team in teams.items()}

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Start new episodes, from the resting action."""
        return {
            name: at_rest(self._spaces[name], observations)
            for name, observations in self._envs.reset(seed).items()
        }

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Take the actions, and show them in the next observations."""
        # An environment may write into the actions that it is given.
        steps, episodes = self._envs.step({name: own.copy() for name, own in actions.items()})
        for name, step in steps.items():
            steps[name] = after_actions(self._spaces[name], step, actions[name])
        return steps, episodes
