"""Acts with a trained policy, outside a run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from treadle.control.envs.outputs import read_mask, read_observation
from treadle.control.history import History
from treadle.control.networks.actor import Actor
from treadle.control.ranges import Ranges, Signal, action_signals, input_signals, out_of_range
from treadle.control.rate_limit import actions_for_env, resting_action
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import (
    MASK,
    PAST_STEPS,
    PREVIOUS_ACTION,
    SOLO,
    Arrays,
    Space,
    Team,
    count_slots,
    find_mask,
    pick,
)
from treadle.errors import EnvFailed, UserError

# An agent, and the shape of a batch that it is called with. Each has an episode of its own.
Caller = tuple[Any, tuple[int, ...]]


@dataclass
class _Episodes:
    """What a policy carries from one step to the next."""

    memories: dict[Caller, torch.Tensor] = field(default_factory=dict)
    actions: dict[Caller, np.ndarray] = field(default_factory=dict)  # under a rate limit
    past_steps: dict[Caller, np.ndarray] = field(default_factory=dict)  # with lags

    def copy(self) -> "_Episodes":
        """Return a copy, whose entries can be replaced without changing these."""
        return _Episodes(dict(self.memories), dict(self.actions), dict(self.past_steps))


@dataclass
class Policy:
    """A trained control policy. It acts as it does in evaluation, without exploration."""

    teams: Mapping[str, Team]
    settings: NetworkSettings
    actors: Mapping[str, Actor]
    ranges: Mapping[str, Ranges] = field(default_factory=dict)  # by team

    def __post_init__(self) -> None:
        self._team_of_agent: dict[Any, str] = {}
        for name, team in self.teams.items():
            for agent in team.agents:
                self._team_of_agent[agent] = name
        self.reset()

    def reset(self, position: Any = None) -> None:
        """Call this when an episode starts, or when the policy takes over from another controller.

        A recurrent policy forgets the past. One with a rate limit moves on from `position`, which
        is where the actuators are, or else from where its episodes started in training. One with
        lags takes that for its past actions.
        """
        positions = {}
        if position is not None and self._team_of_agent:
            self._refuse_unless_by_agent(position, "reset takes a dictionary of positions")
            for agent, own in position.items():
                positions[agent] = _read_position(own, self._team(agent).actions)
        elif position is not None:
            positions[None] = _read_position(position, self._team(None).actions)
        self._positions = positions
        self._episodes = _Episodes()

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the action for an observation, or for each of a batch.

        With PettingZoo, the observations, the masks and the actions are dictionaries by agent.
        An observation that holds NaN or infinity raises `UserError`, and leaves the policy's memory
        as it was.
        """
        episodes = self._episodes.copy()
        actions = self._for_each_agent(
            "act", partial(self._act, action_mask, episodes), observation
        )
        self._episodes = episodes
        return actions

    def out_of_range(self, observation: Any) -> Any:
        """Return whether any input is NaN, infinite, or well outside its range in training.

        It takes what `act` takes, and changes nothing.
        """
        return self._for_each_agent("out_of_range", self._out_of_range, observation)

    def inputs(self, agent: Any = None) -> list[Signal]:
        """Return the name, the unit and the range in training of each number that it sees."""
        return input_signals(self._team(agent), self._ranges(agent))

    def outputs(self, agent: Any = None) -> list[Signal]:
        """Return the name, the unit, the bounds and the rate limit of each number of an action."""
        return action_signals(self._team(agent).actions)

    def _team_name(self, agent: Any) -> str:
        name = self._team_of_agent.get(agent, SOLO)
        if name not in self.teams:
            raise UserError(f"Name one of the agents {list(self._team_of_agent)}.")
        return name

    def _team(self, agent: Any) -> Team:
        return self.teams[self._team_name(agent)]

    def _ranges(self, agent: Any) -> Ranges:
        return self.ranges.get(self._team_name(agent), {})

    def _refuse_unless_by_agent(self, given: Any, rule: str) -> None:
        agents = self._team_of_agent.keys()
        if not (isinstance(given, Mapping) and given.keys() <= agents):
            raise UserError(f"{rule} by agent, from {list(agents)}.")

    def _for_each_agent(
        self, call: str, answer: Callable[[Any, Any], Any], observation: Any
    ) -> Any:
        """Return `answer(agent, observation)`, by agent if there are several."""
        try:
            if not self._team_of_agent:
                return answer(None, observation)
            self._refuse_unless_by_agent(observation, f"{call} takes a dictionary of observations")
            return {agent: answer(agent, own) for agent, own in observation.items()}
        except EnvFailed as error:
            raise UserError(
                f"{call}: {error.problem} "
                "Give the environment the wrappers that it had in training."
            ) from None

    @torch.inference_mode()
    def _act(self, mask: Any, episodes: _Episodes, agent: Any, observation: Any) -> Any:
        """Return one agent's action, and put what its next step needs into `episodes`."""
        team = self._team(agent)
        actor = self.actors[self._team_name(agent)]
        if self._team_of_agent:
            mask = (mask or {}).get(agent)
        batch_shape = _batch_shape(observation, team)
        caller = (agent, batch_shape)
        arrays = _read_inputs(observation, mask, team.unlimited, batch_shape)
        if not batch_shape:
            arrays = {key: array[None] for key, array in arrays.items()}
        arrays |= self._kept_parts(caller, arrays)

        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        no_memory = torch.zeros(count_slots(arrays), actor.memory_size)
        params, memory = actor(tensors, episodes.memories.get(caller, no_memory))
        if not (params.isfinite().all() and memory.isfinite().all()):
            raise UserError(
                "act: the network's outputs are not finite for this observation. Check its units."
            )
        episodes.memories[caller] = memory

        actions = actions_for_env(team.actions, actor.head.mode(params).numpy(), arrays)
        if team.actions.max_change:
            episodes.actions[caller] = actions.astype(np.float32)
        history = History.of_team(team)
        if history:
            episodes.past_steps[caller] = history.advanced(arrays, actions)
        if not batch_shape:
            return actions[0]
        return actions

    def _kept_parts(self, caller: Caller, arrays: Arrays) -> Arrays:
        """Return the parts of an observation that the policy itself keeps between steps."""
        agent, _ = caller
        team = self._team(agent)
        parts = {}
        if team.actions.max_change:
            parts[PREVIOUS_ACTION] = self._previous_actions(caller)
        history = History.of_team(team)
        if caller in self._episodes.past_steps:
            parts[PAST_STEPS] = self._episodes.past_steps[caller]
        elif history:
            parts[PAST_STEPS] = history.at_start(arrays, self._previous_actions(caller))
        return parts

    def _previous_actions(self, caller: Caller) -> np.ndarray:
        """Return the actions that the next ones must stay near, [batch, ...]."""
        if caller in self._episodes.actions:
            return self._episodes.actions[caller]
        agent, batch_shape = caller
        space = self._team(agent).actions
        (count,) = batch_shape or (1,)
        positions = self._positions.get(agent, resting_action(space)[None])
        if len(positions) not in (1, count):
            raise UserError(
                f"reset was given {len(positions)} positions, and this batch has {count}."
            )
        return positions.repeat(count // len(positions), 0).reshape(count, *space.shape)

    def _out_of_range(self, agent: Any, observation: Any) -> Any:
        team = self._team(agent)
        batch_shape = _batch_shape(observation, team)
        # All parts are read as floats, since a cast to whole numbers would hide a NaN.
        parts = {
            key: replace(part, dtype="float32") for key, part in team.unlimited.observations.items()
        }
        with np.errstate(over="ignore"):
            arrays = read_observation(observation, parts, batch_shape)
        if not batch_shape:
            arrays = {key: array[None] for key, array in arrays.items()}
        arrays |= self._kept_parts((agent, batch_shape), arrays)
        flags = out_of_range(self._ranges(agent), team, arrays)
        if not batch_shape:
            return bool(flags[0])
        return flags


def _read_position(position: Any, space: Space) -> np.ndarray:
    """Return an action or a batch of them as [count, dimensions], within the bounds."""
    try:
        values = np.array(position, float)
    except (TypeError, ValueError):
        values = np.array([])
    is_batch = values.ndim > 0 and values.shape[1:] == space.shape and len(values) > 0
    if not (values.size == space.size or is_batch) or not np.isfinite(values).all():
        raise UserError(f"reset: the position {position!r:.80} is not an action of {space.text}.")
    return values.reshape(-1, space.size).clip(space.low, space.high).astype(np.float32)


def _batch_shape(observation: Any, team: Team) -> tuple[int, ...]:
    """Return `(count,)` for a batch of observations, and `()` for a single one."""
    part = next(iter(team.observations.values()))
    ends_with_info = isinstance(observation, tuple) and isinstance(observation[-1], Mapping)
    if ends_with_info and not part.path:
        raise UserError(
            "act takes the observation alone, and got all that reset() or step() returned."
        )
    shape = np.shape(pick(observation, part))
    if len(shape) > len(part.shape):
        return shape[:1]
    return ()


def _read_inputs(observation: Any, mask: Any, team: Team, batch_shape: tuple[int, ...]) -> Arrays:
    """Return the observation's parts and its mask, as checked arrays."""
    for key, part in team.observations.items():
        _refuse_unless_finite(key, pick(observation, part))
    arrays = read_observation(observation, team.observations, batch_shape)
    if mask is None:
        mask = find_mask(observation, info={})
    if mask is not None:
        _refuse_unless_finite(MASK, mask)
        arrays[MASK] = read_mask(mask, team.actions, batch_shape)
    elif team.masked:
        raise UserError(
            "This policy was trained with action masks. Pass the mask too: act(observation, mask)."
        )
    return arrays


def _refuse_unless_finite(key: str, given: Any) -> None:
    """Look at the values as they were given, since a cast to whole numbers would hide a NaN."""
    try:
        values = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        # `read_observation` says what is wrong with it.
        return
    fits_float32 = np.abs(values) <= np.finfo(np.float32).max
    if fits_float32.all():
        return
    index = np.argwhere(~fits_float32)[0].tolist()
    problem = f"'{key}' is {values[tuple(index)]:g}"
    if index:
        problem += f" at index {', '.join(map(str, index))}"
    raise UserError(
        f"act: {problem}, so there is no action for it. Check the sensor, and "
        "catch treadle.UserError to fall back on an action that is safe for your machine."
    )
