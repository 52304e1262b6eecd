"""A control group's payload: what a cohort of environments went through in one rollout."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from treadle.control.envs.steps import EpisodeOutcome
from treadle.control.spaces import Arrays, join, select
from treadle.control.trajectory import Trajectory
from treadle.runtime.groups import Codec

STEP_AXIS = 0
SLOT_AXIS = 1


@dataclass(frozen=True)
class Fragment:
    """One team's experience. Arrays are [steps, slots, ...] unless a comment says otherwise.

    They are numpy's, until a learner turns them into tensors on its device.
    """

    observations: dict[str, Any]  # [steps + 1, slots, ...]
    finals: dict[str, Any]  # [ends, ...]: the last observation of each episode that ended
    ends: Any  # [ends, 2]: the step and the slot at which each ended
    actions: Any  # the actions that were taken, on the head's scale
    advice: Any  # the teacher's actions. Without a teacher it is [steps, slots, 0]
    overridden: Any  # true where a person chose the action
    logprobs: Any  # of the actions, under the worker's weights
    rewards: Any
    valid: Any  # false where the action was ignored, or its agent was not in play
    terminated: Any  # true where the episode ended, and was not just cut off
    goes_on: Any  # true where the next step is in the same episode
    is_fresh: Any  # true where the learner's present weights chose the action. The learner sets it
    memory: Any  # [2, slots, memory_size]: before the first step, and after the last
    # How long each step took, in usual steps. Only a log has them: otherwise all are usual.
    durations: Any = None
    costs: Any = None  # those in the environment's `info`, if it gives any

    @classmethod
    def concat_slots(cls, parts: Sequence["Fragment"]) -> "Fragment":
        """Join fragments of the same length into one that has all their slots."""
        observations = join([part.observations for part in parts], SLOT_AXIS)
        memory = np.concatenate([part.memory for part in parts], SLOT_AXIS)
        return cls._joined(parts, SLOT_AXIS, observations, memory)

    @classmethod
    def concat_steps(cls, parts: Sequence["Fragment"]) -> "Fragment":
        """Join fragments one after another in time.

        Each must end its episodes, since the next one's first observation replaces its last.
        """
        *earlier, last = parts
        shortened = [select(part.observations, slice(-1)) for part in earlier]
        observations = join([*shortened, last.observations], STEP_AXIS)
        return cls._joined(parts, STEP_AXIS, observations, parts[0].memory)

    @classmethod
    def _joined(
        cls, parts: Sequence["Fragment"], axis: int, observations: Arrays, memory: np.ndarray
    ) -> "Fragment":
        ends = []
        offset = np.zeros(2, int)  # the step and the slot at which a part starts
        for part in parts:
            ends.append(part.ends + offset)
            offset[axis] += part.valid.shape[axis]
        fields: dict[str, Any] = {
            "observations": observations,
            "finals": join([part.finals for part in parts]),
            "ends": np.concatenate(ends),
            "memory": memory,
        }
        # All other fields are [steps, slots, ...]. One that a part lacks is left out.
        for name in vars(parts[0]).keys() - fields.keys():
            arrays = [getattr(part, name) for part in parts]
            if all(array is not None for array in arrays):
                fields[name] = np.concatenate(arrays, axis)
        return cls(**fields)

    def next_observations(self) -> dict[str, Any]:
        """Return the observation that each step led to, [steps, slots, ...]. It needs tensors."""
        end_steps, end_slots = self.ends.T
        next_observations = {}
        for key, values in self.observations.items():
            next_observations[key] = values[1:].clone()
            next_observations[key][end_steps, end_slots] = self.finals[key]
        return next_observations

    def map(self, function: Callable[[Any], Any]) -> "Fragment":
        """Return the fragment with a function applied to each of its arrays."""
        fields = {}
        for name, value in vars(self).items():
            if isinstance(value, dict):
                fields[name] = {key: function(array) for key, array in value.items()}
            elif value is not None:
                fields[name] = function(value)
        return Fragment(**fields)


@dataclass(frozen=True)
class Experience:
    """What one lease brings back."""

    # By team. There are none in an evaluation, or where only a log is learned from.
    fragments: dict[str, Fragment]
    episodes: list[EpisodeOutcome]  # the episodes that ended
    env_steps: int = 0
    digest: str = ""  # a hash of the last observations
    # It is true if replaying the cohort's seed and actions led elsewhere than they had before.
    replay_mismatch: bool = False
    # Under a control rate, these are the seconds from each action to the next.
    gaps: list[float] = field(default_factory=list)
    clip: bytes = b""  # a GIF of an evaluation's episode
    trajectory: Trajectory | None = None  # of an evaluation's episode


def flatten_steps(observations: Mapping[str, Any]) -> dict[str, Any]:
    """Reshape each array from [steps, slots, ...] to [steps * slots, ...]."""
    return {key: values.reshape(-1, *values.shape[2:]) for key, values in observations.items()}


def to_text(array: np.ndarray) -> str:
    """Return an array as text that JSON can hold, and that is read back without unpickling."""
    data = safetensors.numpy.save({"array": np.ascontiguousarray(array)})
    return base64.b64encode(data).decode()


def from_text(text: str) -> np.ndarray:
    """Return the array that `to_text` was given."""
    return safetensors.numpy.load(base64.b64decode(text))["array"]


def _encode(experience: Experience | None) -> dict[str, Any] | None:
    if experience is None:
        return None
    fragments = {
        name: vars(fragment.map(to_text)) for name, fragment in experience.fragments.items()
    }
    return {
        "fragments": fragments,
        "episodes": experience.episodes,
        "env_steps": experience.env_steps,
        "digest": experience.digest,
        "replay_mismatch": experience.replay_mismatch,
        "gaps": experience.gaps,
    }


def _decode(saved: Mapping[str, Any] | None) -> Experience | None:
    if saved is None:
        return None
    fields = dict(saved)
    fields["fragments"] = {
        name: Fragment(**arrays).map(from_text) for name, arrays in saved["fragments"].items()
    }
    fields["episodes"] = [EpisodeOutcome(*values) for values in saved["episodes"]]
    return Experience(**fields)


# How a checkpoint stores the payloads that are waiting in the buffer. No evaluation is among them.
CODEC = Codec(_encode, _decode)
