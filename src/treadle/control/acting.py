"""What can choose a team's actions: an actor, a user's controller, or either with noise."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from treadle.control.envs.previous_actions import after_actions, at_rest
from treadle.control.envs.steps import Step
from treadle.control.history import History
from treadle.control.networks.actor import Actor
from treadle.control.networks.inputs import Tensors
from treadle.control.rate_limit import actions_for_env, nearest_head_actions
from treadle.control.spaces import (
    MASK,
    PAST_STEPS,
    PREVIOUS_ACTION,
    Arrays,
    PartPath,
    Space,
    Team,
    count_slots,
    random_actions,
)
from treadle.errors import RunFailed
from treadle.native.operators import operator_kernels
from treadle.native.recording import Recording
from treadle.tasks.functions import name_of, user_traceback


class ActingPolicy(Protocol):
    """Chooses the actions of a team's slots, and keeps track of where they stand."""

    def act(self, wanted: np.ndarray | None = None) -> np.ndarray:
        """Return actions in the environment's units, [slots, ...].

        `wanted` is [slots]. The actions of slots where it is false may be anything.
        """

    def observe(self, step: Step) -> None:
        """Take in what the last actions led to."""


# A function that makes an acting policy from its slots' first observations.
ActingPolicyFactory = Callable[[Arrays], ActingPolicy]


class _RecordedForward:
    """A standard actor's forward pass, replayed from arrays to an array with no call of torch.

    It reads the actor's own memory, so it follows each new version of the weights.
    """

    def __init__(self, actor: Actor, observations: Arrays) -> None:
        @torch.no_grad()
        def forward(tensors: Tensors) -> torch.Tensor:
            return actor.body.forward(actor.encoder.forward(tensors))

        kernels = operator_kernels()
        assert kernels is not None
        examples = {part.key: torch.tensor(observations[part.key]) for part in actor.encoder.parts}
        self._recording = Recording(kernels, forward, [examples])
        (inputs,) = self._recording.arguments
        self._inputs = {key: tensor.numpy() for key, tensor in inputs.items()}
        self._outputs = self._recording.result.numpy()

    def __call__(self, observations: Arrays) -> np.ndarray:
        for key, array in self._inputs.items():
            array[...] = observations[key]
        self._recording.replay()
        return self._outputs.copy()


class ActorRunner:
    """Runs an actor on its slots' latest observations, and holds their memory.

    It also holds their previous actions under a rate limit, and their past steps with lags, unless
    the observations bring them.
    """

    last_step: Step  # that it observed, with the parts that it adds

    def __init__(
        self,
        actor: Actor,
        observations: Arrays,
        recordings: dict[int, _RecordedForward] | None = None,
        space: Space | None = None,
    ) -> None:
        """Runners of one actor on one thread may share `recordings`, which are slow to make.

        `space` is the actor's action space with another initial action.
        """
        if recordings is None:
            recordings = {}
        slots = count_slots(observations)
        self._actor = actor
        self.head = actor.head
        self._space = space or actor.head.space
        self.device = actor.head.randomness.device
        self._adds_previous_action = (
            bool(self.head.space.max_change) and PREVIOUS_ACTION not in observations
        )
        if self._adds_previous_action:
            observations = at_rest(self._space, observations)
            self._last_actions = observations[PREVIOUS_ACTION]
        self._history = None
        if PAST_STEPS not in observations:
            shapes = [(part.key, part.shape) for part in actor.encoder.parts]
            self._history = History.of(shapes, self._space)
        if self._history:
            observations = observations | {PAST_STEPS: self._history.at_start(observations)}
        self.observations = observations
        self.memory = torch.zeros(slots, actor.memory_size, device=self.device)
        self._recorded_forward = None
        if actor.is_standard and operator_kernels():
            if slots not in recordings:
                recordings[slots] = _RecordedForward(actor, observations)
            self._recorded_forward = recordings[slots]

    @property
    def keeps_actions(self) -> bool:
        """Return whether its next observations hold the actions that it takes."""
        return self._adds_previous_action or self._history is not None

    def forward(self) -> np.ndarray:
        """Return the outputs of the actor's body, [slots, head.size], and advance the memory."""
        if self._recorded_forward:
            return self._recorded_forward(self.observations)
        tensors = {key: self._as_tensor(array) for key, array in self.observations.items()}
        outputs, self.memory = self._actor.outputs(tensors, self.memory)
        return outputs.numpy(force=True)

    def head_params(self, outputs: np.ndarray, observations: Arrays) -> torch.Tensor:
        """Return the head's parameters for the body's outputs, under the observations' masks."""
        mask = None
        if MASK in observations:
            mask = self._as_tensor(observations[MASK])
        return self.head.forward(self._as_tensor(outputs), mask)

    def act(self, wanted: np.ndarray | None = None) -> np.ndarray:
        """Return the actor's actions without exploration."""
        actions = self.head.mode(self.head_params(self.forward(), self.observations))
        return self.take(actions.numpy(force=True))

    def take(self, head_actions: np.ndarray) -> np.ndarray:
        """Return the head's actions in the environment's units, and count them as taken."""
        actions = actions_for_env(self.head.space, head_actions, self.observations)
        if self.keeps_actions:
            self._last_actions = actions.copy()
        return actions

    def take_nearest(self, actions: np.ndarray) -> np.ndarray:
        """Take, in place of the actor's own actions, the nearest to these that its limit allows."""
        return self.take(nearest_head_actions(self.head.space, actions, self.observations))

    def note_taken(self, actions: np.ndarray) -> None:
        """Let its past steps hold these actions, which another policy has taken in its place."""
        if self._history:
            self._last_actions = actions.copy()

    def observe(self, step: Step) -> None:
        """Keep the new observations, and clear the memory of slots whose episodes ended."""
        if self._adds_previous_action:
            step = after_actions(self._space, step, self._last_actions)
        if self._history:
            step = self._history.add_to(step, self.observations, self._last_actions)
        self.last_step = step
        self.observations = step.observations
        if self._actor.memory_size:
            self.memory = self.memory * self._as_tensor(step.goes_on)[:, None]

    def _as_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self.device)


class Controller:
    """Calls a user's function from one observation to one action, for each slot.

    If the function is a class, each episode gets a new instance, which is called. A `partial` of a
    class gives each instance its arguments.
    """

    def __init__(self, function: Callable[..., Any], team: Team, observations: Arrays) -> None:
        self._function = function
        self._is_class = inspect.isclass(getattr(function, "func", function))
        self._team = team
        self._idle_action = np.clip(0.0, team.actions.low, team.actions.high)
        self._observations = observations
        # It is false while a slot only waits for its reset.
        self._needs_action = np.ones(count_slots(observations), bool)
        self._instances: dict[int, Any] = {}  # by slot

    def act(self, wanted: np.ndarray | None = None) -> np.ndarray:
        """Return the function's actions. It is called only for slots that need one."""
        space = self._team.actions
        is_asked = self._needs_action
        if wanted is not None:
            is_asked = is_asked & wanted
        actions = self._idle_action[None].repeat(len(is_asked), axis=0)
        for slot in is_asked.nonzero()[0].tolist():
            actions[slot] = self._checked_action(slot)
        return actions.reshape(-1, *space.shape).astype(space.dtype)

    def _checked_action(self, slot: int) -> np.ndarray:
        space = self._team.actions
        action = self._call(slot)
        if _is_within_box(action, space):
            return np.array(action, float)
        values = space.read_action(action)
        if values is None:
            raise self._failure(f"returned {action!r:.80}, no action of {space.text}.")
        masks = self._observations.get(MASK)
        if masks is not None and not space.allows(values, masks[[slot]])[0]:
            raise self._failure(f"returned {action!r:.80}, which the mask forbids.")
        return values

    def _call(self, slot: int) -> Any:
        """Call the function with a slot's observation, and with its mask if there is one."""
        arrays = {key: values[slot].copy() for key, values in self._observations.items()}
        arguments = [_nest({part.path: arrays[key] for key, part in self._team.parts.items()})]
        if MASK in arrays:
            arguments.append(arrays[MASK])
        try:
            if not self._is_class:
                return self._function(*arguments)
            if slot not in self._instances:
                self._instances[slot] = self._function()
            return self._instances[slot](*arguments)
        except (Exception, SystemExit) as error:
            raise self._failure(f"raised an exception:\n{user_traceback(error)}") from None

    def _failure(self, problem: str) -> RunFailed:
        return RunFailed(f"The controller {name_of(self._function)} {problem}")

    def observe(self, step: Step) -> None:
        """Keep the new observations, and drop the instances whose episodes ended."""
        self._observations = step.observations
        self._needs_action = ~(step.ended & step.resets_next_step)
        for slot in (~step.goes_on).nonzero()[0].tolist():
            self._instances.pop(slot, None)


def _is_within_box(action: Any, space: Space) -> bool:
    """Tell the usual action, a flat row of floats within the bounds, quicker than NumPy can."""
    if isinstance(action, np.ndarray):
        action = action.tolist()
    if space.kind == "choice" or not isinstance(action, list) or len(action) != space.size:
        return False
    for value, low, high in zip(action, space.low, space.high, strict=True):
        if not (isinstance(value, float | np.floating) and low <= value <= high):
            return False
    return True


def _nest(values_by_path: Mapping[PartPath, Any]) -> Any:
    """Return the observation, as the environment gave it, that has these values at these paths."""
    if () in values_by_path:
        return values_by_path[()]
    branches: dict[str | int, dict[PartPath, Any]] = defaultdict(dict)
    for (key, *rest), value in values_by_path.items():
        branches[key][tuple(rest)] = value
    nested = {key: _nest(branch) for key, branch in branches.items()}
    # The parts of Gymnasium's Tuple are numbered from 0.
    if nested.keys() == set(range(len(nested))):
        return tuple(nested[index] for index in range(len(nested)))
    return nested


class NoisyPolicy:
    """Adds noise to another policy's actions.

    `noise` is a standard deviation on actions from -1 to 1, or the share of random choices.
    """

    def __init__(
        self,
        make_policy: ActingPolicyFactory,
        team: Team,
        noise: float,
        generator: np.random.Generator,
        observations: Arrays,
    ) -> None:
        self._policy = make_policy(observations)
        self._space = team.actions
        self._noise = noise
        self._generator = generator
        self._observations = observations

    def act(self, wanted: np.ndarray | None = None) -> np.ndarray:
        """Return the noisy actions."""
        space = self._space
        actions = space.from_env(self._policy.act())
        if space.kind != "choice":
            noisy = space.for_env(actions + self._generator.normal(0, self._noise, actions.shape))
        else:
            is_random = self._generator.random((len(actions), 1)) < self._noise
            random_choices = random_actions(space, self._observations, self._generator)
            noisy = space.for_env(np.where(is_random, random_choices, actions))
        if isinstance(self._policy, ActorRunner) and self._policy.keeps_actions:
            return self._policy.take_nearest(noisy)
        return noisy

    def observe(self, step: Step) -> None:
        """Keep the new masks, and pass the step on."""
        self._observations = step.observations
        self._policy.observe(step)
