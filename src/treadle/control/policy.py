"""Acts with a trained policy, outside a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from treadle.control.envs.outputs import read_mask, read_observation
from treadle.control.networks.actor import Actor
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import MASK, SOLO, Arrays, Team, count_slots, find_mask, pick
from treadle.errors import EnvFailed, UserError

# A recurrent policy's memory, for each agent and each shape of batch that it is called with.
Memories = dict[tuple[Any, tuple[int, ...]], torch.Tensor]


@dataclass
class Policy:
    """A trained control policy. It acts as it does in evaluation, without exploration."""

    teams: Mapping[str, Team]
    settings: NetworkSettings
    actors: Mapping[str, Actor]

    def __post_init__(self) -> None:
        self._team_of_agent: dict[Any, str] = {}
        for name, team in self.teams.items():
            for agent in team.agents:
                self._team_of_agent[agent] = name
        self.reset()

    def reset(self) -> None:
        """Call this when an episode starts, so that a recurrent policy forgets the last."""
        self._memories: Memories = {}

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the action for an observation, or for each of a batch.

        With PettingZoo, the observations, the masks and the actions are dictionaries by agent.
        An observation that holds NaN or infinity raises `UserError`, and leaves the policy's memory
        as it was.
        """
        memories = dict(self._memories)
        try:
            if self._team_of_agent:
                actions = self._act_for_agents(observation, action_mask or {}, memories)
            else:
                actions = self._act(None, observation, action_mask, memories)
        except EnvFailed as error:
            raise UserError(
                f"act: {error.problem} Give the environment the wrappers that it had in training."
            ) from None
        self._memories = memories
        return actions

    def _act_for_agents(self, observations: Any, masks: Any, memories: Memories) -> dict[Any, Any]:
        agents = self._team_of_agent.keys()
        if not (isinstance(observations, Mapping) and observations.keys() <= agents):
            raise UserError(
                f"act takes a dictionary of observations by agent, from {list(agents)}."
            )
        return {
            agent: self._act(agent, observation, masks.get(agent), memories)
            for agent, observation in observations.items()
        }

    @torch.inference_mode()
    def _act(self, agent: Any, observation: Any, mask: Any, memories: Memories) -> Any:
        """Return one agent's action, and put its next memory into `memories`."""
        name = self._team_of_agent.get(agent, SOLO)
        team = self.teams[name]
        actor = self.actors[name]
        batch_shape = _batch_shape(observation, team)
        arrays = _read_inputs(observation, mask, team, batch_shape)
        if not batch_shape:
            arrays = {key: array[None] for key, array in arrays.items()}

        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        no_memory = torch.zeros(count_slots(arrays), actor.memory_size)
        params, memory = actor(tensors, memories.get((agent, batch_shape), no_memory))
        if not (params.isfinite().all() and memory.isfinite().all()):
            raise UserError(
                "act: the network's outputs are not finite for this observation. Check its units."
            )
        memories[agent, batch_shape] = memory

        actions = team.actions.for_env(actor.head.mode(params).numpy())
        if not batch_shape:
            return actions[0]
        return actions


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
