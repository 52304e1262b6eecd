"""PettingZoo's parallel environments. An agent keeps its lane while it is out of play."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from treadle.control.envs.steps import Episode, InfoFigures, Step
from treadle.control.settings import EnvSettings
from treadle.control.spaces import (
    MASK,
    OVERRIDE,
    SOLO,
    Arrays,
    Space,
    Team,
    find_mask,
    read,
    read_mask,
    read_override,
    refuse_late_mask,
    stack,
)

STATE = "<state>"  # the privileged part that makes a critic central


def teams_of(env: Any, settings: EnvSettings) -> dict[str, Team]:
    observations, infos = env.reset(seed=0)
    masked = any(
        find_mask(observations[agent], infos.get(agent, {})) is not None for agent in env.agents
    )
    kinds: list[tuple[Team, list[Any]]] = []
    for agent in env.possible_agents:
        team = Team.of(
            env.observation_space(agent),
            env.action_space(agent),
            settings.privileged,
            masked=masked,
        )
        if settings.policies == "shared" and (
            alike := [agents for other, agents in kinds if other == team]
        ):
            alike[0].append(agent)
        else:
            kinds.append((team, [agent]))
    names = [_name(agents) for _, agents in kinds]
    if len(set(names)) < len(names):
        names = [str(agents[0]) for _, agents in kinds]
    teams = {
        name if len(kinds) > 1 else SOLO: replace(team, agents=tuple(agents))
        for name, (team, agents) in zip(names, kinds, strict=True)
    }
    if not settings.central_critic:
        return teams
    seen = [
        _observe(team, agent, observations, infos) for team, agents in kinds for agent in agents
    ]
    state = {STATE: Space("vector", _state(env, seen).shape, "float32", (), (), "the whole state")}
    return {name: replace(team, privileged=team.privileged | state) for name, team in teams.items()}


def _name(agents: Sequence[Any]) -> str:
    """Several `adversary_N` are `adversary`."""
    return (len(agents) > 1 and re.sub(r"_?\d+$", "", str(agents[0]))) or str(agents[0])


def _observe(
    team: Team, agent: Any, observations: Mapping[Any, Any], infos: Mapping[Any, Any]
) -> Arrays:
    parts = {key: part for key, part in team.parts.items() if key != STATE}
    if agent in observations:
        arrays = read(observations[agent], parts, ())
    else:
        arrays = {key: np.zeros(part.shape, part.dtype) for key, part in parts.items()}
    if team.masked:
        arrays[MASK] = read_mask(
            find_mask(observations.get(agent), infos.get(agent, {})), team.actions, ()
        )
    else:
        refuse_late_mask(infos.get(agent, {}))
    return arrays


def _state(env: Any, seen: Sequence[Arrays]) -> np.ndarray:
    """The environment's own, or else all that its agents see."""
    if hasattr(env, "state_space"):
        return np.array(env.state(), np.float32).ravel()
    return np.concatenate(
        [array.ravel() for arrays in seen for array in arrays.values()], dtype=np.float32
    )


class _Outcome(NamedTuple):
    reward: float = 0.0
    valid: bool = False
    ended: bool = False
    terminated: bool = False
    final: Arrays | None = None
    override: Any = None


class _Game:
    """One environment."""

    def __init__(self, env: Any, teams: Mapping[str, Team]) -> None:
        self.env, self._teams = env, teams
        self._team_of = {agent: team for team in teams.values() for agent in team.agents}
        self._is_central = any(STATE in team.privileged for team in teams.values())

    def reset(self, seed: int | None = None) -> None:
        self._look(*self.env.reset(seed=seed))
        self._returns: dict[Any, float] = defaultdict(float)
        self._length, self._infos = 0, InfoFigures()

    def _look(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        self.seen = {
            agent: _observe(team, agent, observations, infos)
            for agent, team in self._team_of.items()
        }
        if self._is_central:
            state = _state(self.env, list(self.seen.values()))
            for arrays in self.seen.values():
                arrays[STATE] = state

    def step(self, actions: Mapping[Any, Any]) -> tuple[dict[Any, _Outcome], Episode | None]:
        acting = list(self.env.agents)
        observations, rewards, terminated, truncated, infos = self.env.step(
            {a: actions[a] for a in acting}
        )
        self._look(observations, infos)
        self._length += 1
        outcomes, numbers = {}, defaultdict(list)
        for agent in acting:
            reward, is_cut = (
                float(rewards.get(agent, 0)),
                truncated.get(agent) and not terminated.get(agent),
            )
            ended = bool(is_cut or terminated.get(agent) or agent not in self.env.agents)
            info, final = infos.get(agent, {}), self.seen[agent] if ended else None
            outcomes[agent] = _Outcome(
                reward, True, ended, ended and not is_cut, final, info.get(OVERRIDE)
            )
            self._returns[agent] += reward
            for key, value in info.items():
                if isinstance(value, Real | np.bool_) and key != OVERRIDE:
                    numbers[key].append(float(value))
        for key, values in numbers.items():
            self._infos.add(key, fmean(values))
        if self.env.agents and not all(
            outcomes.get(agent, _Outcome()).ended for agent in self.env.agents
        ):
            return outcomes, None
        episode = self.episode(
            truncated=not all(outcome.terminated for outcome in outcomes.values())
        )
        self.reset()
        return outcomes, episode

    def episode(self, *, truncated: bool) -> Episode:
        metrics = self._infos.metrics()
        for name, team in self._teams.items() if len(self._teams) > 1 else ():
            if returns := [self._returns[agent] for agent in team.agents if agent in self._returns]:
                metrics[f"reward/{name}"] = fmean(returns)
        return Episode(fmean(self._returns.values()), self._length, truncated, metrics)


class ParallelEnvs:
    """A team's lanes are its agents in the first environment, then in the second, and so on."""

    def __init__(self, envs: Sequence[Any], teams: Mapping[str, Team]) -> None:
        self._games, self._teams = [_Game(env, teams) for env in envs], teams

    def reset(self, seed: int) -> dict[str, Arrays]:
        for index, game in enumerate(self._games):
            game.reset(seed + index)
        return {name: self._observations(team) for name, team in self._teams.items()}

    def _observations(self, team: Team) -> Arrays:
        return stack([game.seen[agent] for game in self._games for agent in team.agents])

    def step(self, actions: Mapping[str, np.ndarray]) -> tuple[dict[str, Step], list[Episode]]:
        lanes = {name: iter(own) for name, own in actions.items()}
        results = [
            game.step(
                {
                    agent: next(lanes[name])
                    for name, team in self._teams.items()
                    for agent in team.agents
                }
            )
            for game in self._games
        ]
        steps = {}
        for name, team in self._teams.items():
            own = [
                outcomes.get(agent, _Outcome()) for outcomes, _ in results for agent in team.agents
            ]
            rewards, valid, ended, terminated, finals, taken = zip(*own, strict=True)
            overrides = {
                lane: read_override(x, team.actions)
                for lane, x in enumerate(taken)
                if x is not None
            }
            last = stack([final for final in finals if final]) if any(ended) else None
            flags = np.array(valid), np.array(ended), np.array(terminated)
            steps[name] = Step(
                self._observations(team), np.array(rewards, np.float32), *flags, last, overrides
            )
        return steps, [
            episode._replace(env=index) for index, (_, episode) in enumerate(results) if episode
        ]

    def unfinished(self) -> Episode:
        return self._games[0].episode(truncated=True)

    def render(self) -> Any:
        return self._games[0].env.render()

    def close(self) -> None:
        for game in self._games:
            game.env.close()
