"""Records what the agents of an evaluation's episode saw, did and earned over time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.control.envs.steps import Envs, EnvsWrapper, EpisodeOutcome, Step
from treadle.control.names import labels
from treadle.control.spaces import Arrays, Space, Team

# A longer episode is thinned to every second step, then to every fourth, and so on.
MAX_POINTS = 256
MAX_AGENTS = 4
# These count the dimensions of one agent.
MAX_OBSERVATIONS = 24
MAX_ACTIONS = 12
SIGNIFICANT_DIGITS = 6


class _Agent(NamedTuple):
    """One agent of the first environment."""

    name: str
    team_name: str
    team: Team
    slot: int


class _Series(NamedTuple):
    """One dimension of an observation or an action."""

    name: str
    is_discrete: bool


@dataclass(frozen=True)
class Trajectory:
    """Some steps of one episode."""

    steps: list[int]
    agents: list[_Agent]
    agents_left_out: int
    # For each agent, [steps, values]: its observations, its actions, its reward and its return.
    # A step in which it was not in play has NaN for all but its return.
    tables: list[np.ndarray]

    def to_json(self) -> dict[str, Any]:
        """Return the trajectory as an episode's record holds it."""
        agents = [
            _agent_json(agent, table) for agent, table in zip(self.agents, self.tables, strict=True)
        ]
        return {"steps": self.steps, "agents": agents, "agents_left_out": self.agents_left_out}


class _Moment(NamedTuple):
    """One step of all environments. Each mapping is by team."""

    number: int
    observations: Mapping[str, Arrays]
    actions: Mapping[str, np.ndarray]
    steps: Mapping[str, Step]


class RecordedEnvs(EnvsWrapper):
    """Passes all on to other `Envs`, and records the first environment's steps since its reset."""

    def __init__(self, envs: Envs, teams: Mapping[str, Team]) -> None:
        super().__init__(envs)
        agents = [
            _Agent(str(name), team_name, team, slot)
            for team_name, team in teams.items()
            for slot, name in enumerate(team.agents or [""])
        ]
        self._agents = agents[:MAX_AGENTS]
        self._agents_left_out = len(agents) - len(self._agents)

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Start new episodes, and a new recording."""
        self._observations = self._envs.reset(seed)
        self._returns = [0.0] * len(self._agents)
        self._step_count = 0
        self._stride = 1
        # Each agent's values, by the number of the step.
        self._points: dict[int, list[np.ndarray]] = {}
        return self._observations

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Take the actions, and record the step if it is due."""
        # An environment may write into the actions that it is given.
        chosen = {name: values.copy() for name, values in actions.items()}
        steps, ended = self._envs.step(actions)
        for index, agent in enumerate(self._agents):
            step = steps[agent.team_name]
            if step.valid[agent.slot]:
                self._returns[index] += float(step.rewards[agent.slot])

        self._latest = _Moment(self._step_count, self._observations, chosen, steps)
        if self._step_count % self._stride == 0:
            self._record_latest()
        if len(self._points) > MAX_POINTS:
            self._stride *= 2
            self._points = dict(list(self._points.items())[::2])
        self._observations = {name: step.observations for name, step in steps.items()}
        self._step_count += 1
        return steps, ended

    def _record_latest(self) -> None:
        self._points[self._latest.number] = [
            _values(agent, self._latest, total)
            for agent, total in zip(self._agents, self._returns, strict=True)
        ]

    def trajectory(self) -> Trajectory:
        """Return the recording, which ends with the latest step."""
        self._record_latest()
        tables = [np.array(rows) for rows in zip(*self._points.values(), strict=True)]
        return Trajectory(list(self._points), self._agents, self._agents_left_out, tables)


def _plotted_parts(team: Team) -> dict[str, Space]:
    return {key: part for key, part in team.observations.items() if part.kind != "image"}


def _values(agent: _Agent, moment: _Moment, total_reward: float) -> np.ndarray:
    """Return one row of an agent's table."""
    slot = agent.slot
    step = moment.steps[agent.team_name]
    observations = moment.observations[agent.team_name]
    parts = [observations[key][slot].ravel() for key in _plotted_parts(agent.team)]
    seen = np.concatenate([[], *parts])[:MAX_OBSERVATIONS]
    action = step.overrides.get(slot, moment.actions[agent.team_name][slot])
    done = np.ravel(action)[:MAX_ACTIONS]
    values = np.concatenate([seen, done, [step.rewards[slot], total_reward]])
    if not step.valid[slot]:
        values[:-1] = np.nan
    return values


def _agent_json(agent: _Agent, table: np.ndarray) -> dict[str, Any]:
    team = agent.team
    parts = _plotted_parts(team)
    observations = _first_series(parts, MAX_OBSERVATIONS)
    actions = _first_series({"action": team.actions}, MAX_ACTIONS)
    *columns, rewards, returns = table.T
    series = [
        {"name": name, "discrete": is_discrete, "values": _numbers(column, is_discrete)}
        for (name, is_discrete), column in zip(observations + actions, columns, strict=True)
    ]
    return {
        "name": agent.name,
        "observations": series[: len(observations)],
        "actions": series[len(observations) :],
        "rewards": _numbers(rewards),
        "returns": _numbers(returns),
        "left_out": {
            "observations": sum(part.size for part in parts.values()) - len(observations),
            "actions": team.actions.size - len(actions),
            "images": [key for key in team.observations if key not in parts],
        },
    }


def _first_series(parts: Mapping[str, Space], limit: int) -> list[_Series]:
    """Name the first dimensions of these parts."""
    series = []
    for key, part in parts.items():
        series += [_Series(str(label), part.kind == "choice") for label in labels(key, part)]
    return series[:limit]


def _numbers(column: np.ndarray, is_discrete: bool = False) -> list[float | None]:
    """Return values for strict JSON, with no more digits than a chart needs."""
    numbers: list[float | None] = []
    for value in column.tolist():
        if not math.isfinite(value):
            numbers.append(None)
        elif is_discrete:
            numbers.append(int(value))
        else:
            numbers.append(float(f"{value:.{SIGNIFICANT_DIGITS}g}"))
    return numbers
