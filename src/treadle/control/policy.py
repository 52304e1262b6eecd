"""Acting with a trained policy, outside a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from treadle.control.networks.actor import Actor
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import MASK, SOLO, Team, find_mask, pick, read, read_mask
from treadle.errors import EnvFailed, UserError


@dataclass
class Policy:
    """Acts as it does in evaluation: without exploration."""

    teams: Mapping[str, Team]
    settings: NetworkSettings
    actors: Mapping[str, Actor]

    def __post_init__(self) -> None:
        self._team_of = {agent: name for name, team in self.teams.items() for agent in team.agents}
        self.reset()

    def reset(self) -> None:
        """Call this when an episode starts, so that a recurrent policy forgets the last."""
        self._memories: dict[Any, torch.Tensor] = {}

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The action for an observation, or for each of a batch. With PettingZoo, all three are by agent."""
        try:
            if not self._team_of:
                return self._act(SOLO, None, observation, action_mask)
            if not isinstance(observation, Mapping) or observation.keys() - self._team_of.keys():
                raise UserError(f"act takes a dictionary of observations by agent, from {list(self._team_of)}.")
            masks = action_mask or {}
            return {a: self._act(self._team_of[a], a, own, masks.get(a)) for a, own in observation.items()}
        except EnvFailed as error:
            raise UserError(
                f"act: {error.problem} Give the environment the wrappers that it had in training."
            ) from None

    @torch.inference_mode()
    def _act(self, name: str, agent: Any, observation: Any, mask: Any) -> Any:
        team, actor = self.teams[name], self.actors[name]
        first = next(iter(team.observations.values()))
        if isinstance(observation, tuple) and isinstance(observation[-1], Mapping) and not first.path:
            raise UserError("act takes the observation alone, and got all that reset() or step() returned.")
        shape = np.shape(pick(observation, first))
        lanes = shape[:1] if len(shape) > len(first.shape) else ()
        arrays = read(observation, team.observations, lanes)
        if (mask := find_mask(observation, {}) if mask is None else mask) is not None:
            arrays[MASK] = read_mask(mask, team.actions, lanes)
        elif team.masked:
            raise UserError("This policy was trained with action masks. Pass the mask too: act(observation, mask).")
        tensors = {key: torch.from_numpy(array if lanes else array[None]) for key, array in arrays.items()}
        empty = torch.zeros(*lanes or (1,), actor.memory_size)
        parameters, self._memories[agent, lanes] = actor(tensors, self._memories.get((agent, lanes), empty))
        actions = team.actions.for_env(actor.head.best(parameters).numpy())
        return actions if lanes else actions[0]
