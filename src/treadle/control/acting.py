"""What can choose a team's actions: an actor, a user's controller, or either with noise."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from treadle.control.envs.steps import Step
from treadle.control.networks.actor import Actor
from treadle.control.networks.numpy_forward import shortcut
from treadle.control.spaces import MASK, Arrays, Team, assemble, count_lanes, random_actions
from treadle.errors import RunFailed
from treadle.tasks.functions import name_of, user_traceback


class ActingPolicy(Protocol):
    """It is made from its lanes' first observations."""

    def best(self, wanted: np.ndarray | None = None) -> np.ndarray:
        """Actions in the environment's units, [lanes, ...]. Those of lanes that are not `wanted` may be anything."""

    def observe(self, step: Step) -> None: ...


MakePilot = Callable[[Arrays], ActingPolicy]


class Player:
    """One team's actor, and where its lanes stand."""

    def __init__(self, actor: Actor, observations: Arrays) -> None:
        self.head, self.observations, self.device = (
            actor.head,
            observations,
            actor.head.randomness.device,
        )
        self.memory = torch.zeros(count_lanes(observations), actor.memory_size, device=self.device)
        self._actor, self._shortcut = actor, shortcut(actor, len(self.memory))

    def think(self) -> np.ndarray:
        """The network's outputs."""
        if self._shortcut:
            return self._shortcut(self.observations)
        tensors = {
            key: torch.as_tensor(array, device=self.device)
            for key, array in self.observations.items()
        }
        features, self.memory = self._actor.features(tensors, self.memory)
        return self._actor.body.forward(features).numpy(force=True)

    def parameters(self, outputs: np.ndarray, observations: Arrays) -> torch.Tensor:
        mask = (
            torch.as_tensor(observations[MASK], device=self.device)
            if MASK in observations
            else None
        )
        return self.head.forward(torch.as_tensor(outputs, device=self.device), mask)

    def best(self, wanted: np.ndarray | None = None) -> np.ndarray:
        actions = self.head.best(self.parameters(self.think(), self.observations))
        return self.head.space.for_env(actions.numpy(force=True))

    def observe(self, step: Step) -> None:
        self.observations = step.observations
        if self._actor.memory_size:
            self.memory = (
                self.memory * torch.as_tensor(step.valid & ~step.ended, device=self.device)[:, None]
            )


class Controller:
    """A user's function from one observation to one action. A class is made anew for each episode, and called."""

    def __init__(self, function: Callable[..., Any], team: Team, observations: Arrays) -> None:
        self._function, self._team, self._observations = function, team, observations
        self._is_due = np.ones(
            count_lanes(observations), bool
        )  # false while a lane only waits for its reset
        self._at_work: dict[int, Any] = {}

    def best(self, wanted: np.ndarray | None = None) -> np.ndarray:
        space = self._team.actions
        actions = np.zeros((len(self._is_due), space.size)).clip(space.low, space.high)
        for lane in np.flatnonzero(
            self._is_due if wanted is None else self._is_due & wanted
        ).tolist():
            actions[lane] = self._act(lane)
        return actions.reshape(-1, *space.shape).astype(space.dtype)

    def _act(self, lane: int) -> np.ndarray:
        function, seen, space = self._function, self._observations, self._team.actions
        observation = assemble(
            {part.path: seen[key][lane].copy() for key, part in self._team.parts.items()}
        )
        try:
            if lane not in self._at_work:
                self._at_work[lane] = function() if inspect.isclass(function) else function
            action = self._at_work[lane](
                observation, *[seen[MASK][lane].copy()] if MASK in seen else ()
            )
        except (Exception, SystemExit) as error:
            raise self._failure(f"raised an exception:\n{user_traceback(error)}") from None
        if (values := space.read_action(action)) is None:
            raise self._failure(f"returned {action!r:.80}, no action of {space.text}.")
        if MASK in seen and not space.allows(values, seen[MASK][[lane]])[0]:
            raise self._failure(f"returned {action!r:.80}, which the mask forbids.")
        return values

    def _failure(self, problem: str) -> RunFailed:
        return RunFailed(f"The controller {name_of(self._function)} {problem}")

    def observe(self, step: Step) -> None:
        self._observations, self._is_due = step.observations, ~(step.ended & step.lingers)
        self._at_work = {
            lane: own
            for lane, own in self._at_work.items()
            if step.valid[lane] and not step.ended[lane]
        }


class Noisy:
    """`noise` is a deviation on actions from -1 to 1, or the share of choices that are random."""

    def __init__(
        self,
        make: MakePilot,
        team: Team,
        noise: float,
        generator: np.random.Generator,
        observations: Arrays,
    ) -> None:
        self._pilot, self._space, self._observations = (
            make(observations),
            team.actions,
            observations,
        )
        self._noise, self._generator = noise, generator

    def best(self, wanted: np.ndarray | None = None) -> np.ndarray:
        space, generator = self._space, self._generator
        actions = space.from_env(self._pilot.best())
        if space.kind != "choice":
            return space.for_env(actions + generator.normal(0, self._noise, actions.shape))
        is_random = generator.random((len(actions), 1)) < self._noise
        return space.for_env(
            np.where(is_random, random_actions(space, self._observations, generator), actions)
        )

    def observe(self, step: Step) -> None:
        self._observations = step.observations
        self._pilot.observe(step)
