"""Adapts PettingZoo's parallel environments. An agent keeps its slot while it is out of play."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from treadle.control.envs.outputs import (
    read_mask,
    read_observation,
    read_override,
    refuse_late_mask,
)
from treadle.control.envs.steps import EpisodeOutcome, InfoMetrics, Step
from treadle.control.settings import EnvSettings
from treadle.control.spaces import MASK, OVERRIDE, SOLO, Arrays, Space, Team, find_mask, stack

STATE = "<state>"  # the privileged part that makes a critic central

ByAgent = Mapping[Any, Any]


def teams_of(env: Any, settings: EnvSettings) -> dict[str, Team]:
    """Reset the environment, and return its agents as teams, by name."""
    observations, infos = env.reset(seed=0)
    masks = [find_mask(observations[agent], infos.get(agent, {})) for agent in env.agents]
    masked = any(mask is not None for mask in masks)
    teams = _group_agents(env, settings, masked)

    if settings.central_critic:
        agent_observations = _read_all_agents(teams, observations, infos)
        state = _global_state(env, agent_observations.values())
        space = Space("vector", state.shape, "float32", low=(), high=(), text="the whole state")
        teams = [replace(team, privileged=team.privileged | {STATE: space}) for team in teams]
    return dict(zip(_team_names(teams), teams, strict=True))


def _group_agents(env: Any, settings: EnvSettings, masked: bool) -> list[Team]:
    """Return a team for each agent, or with shared policies for all agents with equal spaces."""
    teams: list[Team] = []
    members: list[list[Any]] = []
    for agent in env.possible_agents:
        observation_space = env.observation_space(agent)
        action_space = env.action_space(agent)
        team = Team.of(observation_space, action_space, settings.privileged, masked=masked)
        if settings.policies == "shared" and team in teams:
            members[teams.index(team)].append(agent)
        else:
            teams.append(team)
            members.append([agent])
    return [
        replace(team, agents=tuple(agents)) for team, agents in zip(teams, members, strict=True)
    ]


def _team_names(teams: Sequence[Team]) -> list[str]:
    """Name each team after its first agent. Several `adversary_N` are `adversary`."""
    if len(teams) == 1:
        return [SOLO]
    full_names = [str(team.agents[0]) for team in teams]
    names = []
    for team, full_name in zip(teams, full_names, strict=True):
        stem = re.sub(r"_?\d+$", "", full_name)
        if stem and len(team.agents) > 1:
            names.append(stem)
        else:
            names.append(full_name)
    if len(set(names)) < len(names):
        return full_names
    return names


def _read_all_agents(
    teams: Iterable[Team], observations: ByAgent, infos: ByAgent
) -> dict[Any, Arrays]:
    """Return every agent's observation, without the global state."""
    arrays = {}
    for team in teams:
        for agent in team.agents:
            arrays[agent] = _read_agent(team, agent, observations, infos.get(agent, {}))
    return arrays


def _read_agent(team: Team, agent: Any, observations: ByAgent, info: Mapping[str, Any]) -> Arrays:
    """Return an agent's observation, which is zeros while it is out of play."""
    parts = {key: part for key, part in team.parts.items() if key != STATE}
    if agent in observations:
        arrays = read_observation(observations[agent], parts)
    else:
        arrays = {key: np.zeros(part.shape, part.dtype) for key, part in parts.items()}
    if team.masked:
        arrays[MASK] = read_mask(find_mask(observations.get(agent), info), team.actions)
    else:
        refuse_late_mask(info)
    return arrays


def _global_state(env: Any, agent_observations: Iterable[Arrays]) -> np.ndarray:
    """Return the environment's own state, or else all that its agents see, as one vector."""
    if hasattr(env, "state_space"):
        return np.array(env.state(), np.float32).ravel()
    vectors: list[np.ndarray] = []
    for observation in agent_observations:
        vectors.extend(array.ravel() for array in observation.values())
    return np.concatenate(vectors, dtype=np.float32)


class _AgentStep(NamedTuple):
    """What one agent's action led to."""

    reward: float = 0.0
    valid: bool = False
    ended: bool = False
    terminated: bool = False
    final_observation: Arrays | None = None
    override: Any = None


_OUT_OF_PLAY = _AgentStep()


class _Game:
    """One environment, which resets itself when all its agents have ended."""

    observations: dict[Any, Arrays]  # by agent, to act on next

    def __init__(self, env: Any, teams: Mapping[str, Team]) -> None:
        self.env = env
        self._teams = teams
        self._has_central_critic = any(STATE in team.privileged for team in teams.values())

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode."""
        observations, infos = self.env.reset(seed=seed)
        self._set_observations(observations, infos)
        self._returns: dict[Any, float] = defaultdict(float)
        self._length = 0
        self._info_metrics = InfoMetrics()

    def _set_observations(self, observations: ByAgent, infos: ByAgent) -> None:
        self.observations = _read_all_agents(self._teams.values(), observations, infos)
        if self._has_central_critic:
            state = _global_state(self.env, self.observations.values())
            for arrays in self.observations.values():
                arrays[STATE] = state

    def step(self, actions: ByAgent) -> tuple[dict[Any, _AgentStep], EpisodeOutcome | None]:
        """Return the step of each agent that was in play, and the episode if it has ended."""
        acting = list(self.env.agents)
        result = self.env.step({agent: actions[agent] for agent in acting})
        observations, rewards, terminations, truncations, infos = result
        self._set_observations(observations, infos)
        self._length += 1
        self._add_metrics([infos.get(agent, {}) for agent in acting])

        steps = {}
        for agent in acting:
            is_cut_off = truncations.get(agent) and not terminations.get(agent)
            ended = bool(is_cut_off or terminations.get(agent) or agent not in self.env.agents)
            steps[agent] = _AgentStep(
                reward=float(rewards.get(agent, 0)),
                valid=True,
                ended=ended,
                terminated=ended and not is_cut_off,
                final_observation=self.observations[agent] if ended else None,
                override=infos.get(agent, {}).get(OVERRIDE),
            )
            self._returns[agent] += steps[agent].reward

        if not all(steps.get(agent, _OUT_OF_PLAY).ended for agent in self.env.agents):
            return steps, None
        episode = self.episode(truncated=not all(step.terminated for step in steps.values()))
        self.reset()
        return steps, episode

    def _add_metrics(self, infos: Sequence[Mapping[str, Any]]) -> None:
        """Add the agents' mean of each number in their `info`."""
        numbers = defaultdict(list)
        for info in infos:
            for key, value in info.items():
                if isinstance(value, Real | np.bool_) and key != OVERRIDE:
                    numbers[key].append(float(value))
        for key, values in numbers.items():
            self._info_metrics.add(key, fmean(values))

    def episode(self, *, truncated: bool) -> EpisodeOutcome:
        """Return the episode so far. If there are several teams, it has each one's return too."""
        metrics = self._info_metrics.metrics()
        if len(self._teams) > 1:
            for name, team in self._teams.items():
                returns = [self._returns[agent] for agent in team.agents if agent in self._returns]
                if returns:
                    metrics[f"reward/{name}"] = fmean(returns)
        reward = fmean(self._returns.values())
        extremes = self._info_metrics.extremes()
        return EpisodeOutcome(reward, self._length, truncated, metrics, extremes=extremes)


class ParallelEnvs:
    """The `Envs` of PettingZoo. A team's slots are its agents in each environment in turn."""

    def __init__(self, envs: Sequence[Any], teams: Mapping[str, Team]) -> None:
        self._games = [_Game(env, teams) for env in envs]
        self._teams = teams
        # For each team, the number of the game and the agent in each slot.
        self._slots = {
            name: list(itertools.product(range(len(envs)), team.agents))
            for name, team in teams.items()
        }

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Start a new episode in every environment."""
        for index, game in enumerate(self._games):
            game.reset(seed + index)
        return {name: self._observations(name) for name in self._teams}

    def _observations(self, team: str) -> Arrays:
        return stack([self._games[game].observations[agent] for game, agent in self._slots[team]])

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Give each environment its agents' actions, and gather the results by team."""
        actions_by_game: list[dict[Any, Any]] = [{} for _ in self._games]
        for name, slots in self._slots.items():
            for (index, agent), action in zip(slots, actions[name], strict=True):
                actions_by_game[index][agent] = action

        steps_by_game = []
        episodes = []
        for index, game in enumerate(self._games):
            agent_steps, episode = game.step(actions_by_game[index])
            steps_by_game.append(agent_steps)
            if episode:
                episodes.append(episode._replace(env=index))
        return {name: self._team_step(name, steps_by_game) for name in self._teams}, episodes

    def _team_step(self, team: str, steps_by_game: Sequence[Mapping[Any, _AgentStep]]) -> Step:
        steps = [steps_by_game[game].get(agent, _OUT_OF_PLAY) for game, agent in self._slots[team]]
        overrides = {}
        for slot, step in enumerate(steps):
            if step.override is not None:
                overrides[slot] = read_override(step.override, self._teams[team].actions)
        finals = [step.final_observation for step in steps if step.final_observation]
        return Step(
            observations=self._observations(team),
            rewards=np.array([step.reward for step in steps], np.float32),
            valid=np.array([step.valid for step in steps]),
            ended=np.array([step.ended for step in steps]),
            terminated=np.array([step.terminated for step in steps]),
            final_observations=stack(finals) if finals else None,
            overrides=overrides,
        )

    def unfinished(self) -> EpisodeOutcome:
        """Return the first environment's episode so far."""
        return self._games[0].episode(truncated=True)

    def render(self) -> Any:
        """Return the first environment's picture."""
        return self._games[0].env.render()

    def close(self) -> None:
        """Close every environment."""
        for game in self._games:
            game.env.close()
