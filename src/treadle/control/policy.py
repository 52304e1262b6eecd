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
        """The action for an observation, or for each of a batch. With PettingZoo, all three are by agent.

        An observation that holds NaN or infinity raises `UserError`, and leaves the policy's memory as it was.
        """
        memories = dict(self._memories)
        try:
            if not self._team_of:
                actions = self._act(None, observation, action_mask, memories)
            elif isinstance(observation, Mapping) and observation.keys() <= self._team_of.keys():
                masks = action_mask or {}
                actions = {
                    agent: self._act(agent, seen, masks.get(agent), memories)
                    for agent, seen in observation.items()
                }
            else:
                raise UserError(
                    f"act takes a dictionary of observations by agent, from {list(self._team_of)}."
                )
        except EnvFailed as error:
            raise UserError(
                f"act: {error.problem} Give the environment the wrappers that it had in training."
            ) from None
        self._memories = memories
        return actions

    @torch.inference_mode()
    def _act(
        self, agent: Any, observation: Any, mask: Any, memories: dict[Any, torch.Tensor]
    ) -> Any:
        """Return one agent's action, and put its next memory into `memories`."""
        name = self._team_of.get(agent, SOLO)
        team = self.teams[name]
        actor = self.actors[name]
        first = next(iter(team.observations.values()))
        if (
            isinstance(observation, tuple)
            and isinstance(observation[-1], Mapping)
            and not first.path
        ):
            raise UserError(
                "act takes the observation alone, and got all that reset() or step() returned."
            )
        shape = np.shape(pick(observation, first))
        lanes = shape[:1] if len(shape) > len(first.shape) else ()
        for key, part in team.observations.items():
            _refuse_unless_finite(key, pick(observation, part))
        arrays = read(observation, team.observations, lanes)
        if mask is None:
            mask = find_mask(observation, {})
        if mask is not None:
            _refuse_unless_finite(MASK, mask)
            arrays[MASK] = read_mask(mask, team.actions, lanes)
        elif team.masked:
            raise UserError(
                "This policy was trained with action masks. Pass the mask too: act(observation, mask)."
            )

        tensors = {
            key: torch.from_numpy(array if lanes else array[None]) for key, array in arrays.items()
        }
        empty = torch.zeros(*lanes or (1,), actor.memory_size)
        parameters, memory = actor(tensors, memories.get((agent, lanes), empty))
        if not (parameters.isfinite().all() and memory.isfinite().all()):
            raise UserError(
                "act: the network's outputs are not finite for this observation. Check its units."
            )
        memories[agent, lanes] = memory
        actions = team.actions.for_env(actor.head.best(parameters).numpy())
        return actions if lanes else actions[0]


def _refuse_unless_finite(key: str, given: Any) -> None:
    """Look at the values as they were given, since a cast to whole numbers would hide a NaN."""
    try:
        values = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        return  # `read` says what is wrong with it
    is_wrong = ~(np.abs(values) <= np.finfo(np.float32).max)
    if is_wrong.any():
        index = np.argwhere(is_wrong)[0].tolist()
        place = f" at index {', '.join(map(str, index))}" if index else ""
        raise UserError(
            f"act: '{key}' is {values[tuple(index)]:g}{place}, so there is no action for it. Check the sensor, and "
            "catch treadle.UserError to fall back on an action that is safe for your machine."
        )
