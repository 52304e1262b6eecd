"""Watches an episode as it is played, and measures it."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from treadle.control.envs.copies import checked_reset, checked_step, numbers_in
from treadle.control.envs.steps import COST, Envs, EnvsWrapper, EpisodeOutcome, InfoMetrics, Step
from treadle.control.evaluation.episodes import PlayedEpisode, Trace, move_metrics
from treadle.control.names import ACTION, labels, named_by_metadata
from treadle.control.spaces import OVERRIDE, Arrays, Space, Team, pick
from treadle.errors import EnvFailed

# A trace keeps so many of an observation's numbers, and of an action's.
MAX_OBSERVATIONS = 12
MAX_ACTIONS = 6


class PlantProbe:
    """Measures a single environment from among its wrappers, where `attach` is put.

    So it sees the actions that reach the plant, and rewards that no later wrapper has changed.
    """

    def __init__(self, *, keeps_trace: bool) -> None:
        self._keeps_trace = keeps_trace
        self._team: Team | None = None
        self.has_ended = False  # whether the plant itself has ended the latest episode

    def attach(self, env: gymnasium.Env) -> gymnasium.Env:
        """Return the environment in a wrapper that reports here, and changes nothing."""
        if self._team is None:
            team = Team.of(env.observation_space, env.action_space, [], masked=False)
            self._team, _ = named_by_metadata(team, env.metadata, frames=1)
            self._parts = _numeric_parts(team)
        return _ReportingEnv(env, self)

    def begin(self, observation: Any) -> None:
        """Start an episode."""
        self._info_metrics = InfoMetrics()
        self._observations = [self._numbers_of(observation)]
        self._actions: list[np.ndarray] = []
        self._rewards: list[float] = []
        self._costs: list[float] = []
        self.has_ended = False

    def add(self, action: np.ndarray, result: tuple[Any, float, bool, bool, Any]) -> None:
        """Note an action, and what the plant returned for it."""
        observation, reward, terminated, truncated, info = result
        numbers = numbers_in(info)
        for key, value in numbers.items():
            self._info_metrics.add(key, value)
        if info.get(OVERRIDE) is not None:
            action = info[OVERRIDE]
        self._actions.append(action)
        self._rewards.append(reward)
        self.has_ended = terminated or truncated
        if self._keeps_trace:
            self._observations.append(self._numbers_of(observation))
            self._costs.append(numbers.get(COST, np.nan))

    def _numbers_of(self, observation: Any) -> np.ndarray:
        try:
            return _first_numbers([pick(observation, part) for part in self._parts.values()])
        except (TypeError, ValueError):
            raise EnvFailed(f"An observation is not made of numbers: {observation!r:.80}") from None

    def episode(self, seed: int, outcome: EpisodeOutcome) -> PlayedEpisode:
        """Return the plant's episode, given the one that the outermost wrapper saw."""
        assert self._team
        space = self._team.actions
        actions = np.array([np.ravel(action) for action in self._actions], float)
        actions = actions.clip(space.low, space.high)
        metrics = self._info_metrics.metrics() | self._info_metrics.extremes()
        metrics |= move_metrics(space, [actions])
        own = EpisodeOutcome(sum(self._rewards), len(actions), outcome.truncated, metrics)

        trace = None
        if self._keeps_trace:
            trace = _trace(self._team, self._observations, actions, self._rewards, self._costs)
        return PlayedEpisode(seed, own, tuple(self._observations[0].tolist()), trace=trace)


class _ReportingEnv(gymnasium.Wrapper):
    """Tells a probe of each reset and each step."""

    def __init__(self, env: gymnasium.Env, probe: PlantProbe) -> None:
        super().__init__(env)
        self._probe = probe

    def __getattr__(self, name: str) -> Any:
        # The wrapper around this one was written to lie directly on the environment.
        return getattr(object.__getattribute__(self, "env"), name)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """Return the environment's own spec, so that a recording does not name this wrapper."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the environment."""
        observation, info = checked_reset(self.env.reset(seed=seed, options=options))
        self._probe.begin(observation)
        return observation, info

    def step(self, action: Any) -> Any:
        """Step the environment."""
        # An environment may write into the action that it is given.
        chosen = np.array(action)
        result = self.env.step(action)
        self._probe.add(chosen, checked_step(result))
        return result


class AgentProbe(EnvsWrapper):
    """Measures the first of a vector's or of PettingZoo's environments, from outside.

    Its trace is that of the first agent.
    """

    def __init__(self, envs: Envs, teams: Mapping[str, Team], *, keeps_trace: bool) -> None:
        super().__init__(envs)
        self._teams = teams
        self._first_team = next(iter(teams))
        self._keeps_trace = keeps_trace

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Start an episode."""
        observations = self._envs.reset(seed)
        self._observations = [self._numbers_of(observations[self._first_team])]
        self._rewards: list[float] = []
        self._costs: list[float] = []
        # By team, and then for each of its agents.
        self._actions: dict[str, list[list[np.ndarray]]] = {
            name: [[] for _ in team.agents or [name]] for name, team in self._teams.items()
        }
        return observations

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Take the actions, and note those of the agents that are in play."""
        chosen = {name: values.copy() for name, values in actions.items()}
        steps, episodes = self._envs.step(actions)
        for name, step in steps.items():
            for slot, taken in enumerate(self._actions[name]):
                if step.valid[slot]:
                    taken.append(np.ravel(step.overrides.get(slot, chosen[name][slot])))

        first = steps[self._first_team]
        if self._keeps_trace and first.valid[0]:
            self._rewards.append(float(first.rewards[0]))
            self._costs.append(np.nan if first.costs is None else float(first.costs[0]))
            self._observations.append(self._numbers_of(first.observations))
        return steps, episodes

    def _numbers_of(self, observations: Arrays) -> np.ndarray:
        parts = _numeric_parts(self._teams[self._first_team])
        return _first_numbers([observations[key][0] for key in parts])

    def episode(self, seed: int, outcome: EpisodeOutcome) -> PlayedEpisode:
        """Return the episode that has just ended with this outcome."""
        metrics = {**outcome.metrics, **outcome.extremes}
        tables = {}
        for name, team in self._teams.items():
            size = team.actions.size
            tables[name] = [np.array(own, float).reshape(-1, size) for own in self._actions[name]]
            prefix = f"{name}/" if len(self._teams) > 1 else ""
            metrics |= move_metrics(team.actions, tables[name], prefix)

        trace = None
        if self._keeps_trace:
            team = self._teams[self._first_team]
            actions = tables[self._first_team][0]
            trace = _trace(team, self._observations, actions, self._rewards, self._costs)
        start = tuple(self._observations[0].tolist())
        return PlayedEpisode(seed, outcome._replace(metrics=metrics), start, trace=trace)


def _numeric_parts(team: Team) -> dict[str, Space]:
    return {key: part for key, part in team.observations.items() if part.kind != "image"}


def _first_numbers(parts: Sequence[Any]) -> np.ndarray:
    return np.concatenate([[], *map(np.ravel, parts)])[:MAX_OBSERVATIONS].astype(np.float32)


def _trace(
    team: Team,
    observations: Sequence[np.ndarray],
    actions: np.ndarray,
    rewards: Sequence[float],
    costs: Sequence[float],
) -> Trace:
    """Label an episode's columns. Its last observation is left out, since nobody acted on it."""
    seen: list[str] = []
    for key, part in _numeric_parts(team).items():
        seen += map(str, labels(key, part))
    done = [str(label) for label in labels(ACTION, team.actions)[:MAX_ACTIONS]]
    has_costs = not np.isnan(costs).all()
    return Trace(
        observations=dict(zip(seen, np.array(observations)[:-1].T, strict=False)),
        actions=dict(zip(done, actions.T, strict=False)),
        rewards=np.array(rewards),
        costs=np.array(costs) if has_costs else None,
    )
