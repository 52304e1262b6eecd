"""Where the actuators stand when an episode starts. A rate limit and lags both go on from there."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.control.rate_limit import resting_action
from treadle.control.spaces import Space, Team

INITIAL_ACTION = "initial_action"  # a key of an environment's `metadata`


def with_declared_start(team: Team, metadata: Mapping[str, Any]) -> Team:
    """Return the team with its environment's initial action, if that is one of its actions.

    It may not be, since a wrapper can change the actions and still hand on the metadata.
    """
    if metadata.get(INITIAL_ACTION) is None:
        return team
    action = team.actions.read_action(metadata[INITIAL_ACTION], slack=0)
    if action is None:
        return team
    return replace(team, actions=replace(team.actions, initial=tuple(action.tolist())))


def starting_as_in(teams: Mapping[str, Team], env_teams: Mapping[str, Team]) -> dict[str, Team]:
    """Return a policy's teams with an environment's initial actions, where it declares any."""
    started = {}
    for name, team in teams.items():
        initial = env_teams[name].actions.initial or team.actions.initial
        started[name] = replace(team, actions=replace(team.actions, initial=initial))
    return started


def start_in_words(space: Space) -> str:
    """Return the action from which an episode starts, such as `[50, 50]`."""
    numbers = [f"{value:g}" for value in resting_action(space)]
    return f"[{', '.join(numbers)}]"
