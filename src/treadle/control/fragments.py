"""A control group's payload: what a cohort of environments went through in one rollout."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy

from treadle.control.envs.steps import Episode
from treadle.control.spaces import Arrays, join, select
from treadle.runtime.groups import Codec


@dataclass(frozen=True)
class Fragment:
    """One team's part. Arrays are [steps, lanes, ...]: numpy's, until a learner moves them to its device."""

    observations: dict[str, Any]  # one step longer
    finals: dict[str, Any]  # [ends, ...]: the last observation of each episode that ended
    ends: Any  # [ends, 2]: its step and lane
    actions: Any  # that were taken, on the head's scale
    advice: Any  # a teacher's actions; without one, of no dimensions
    overridden: Any  # a person chose the action
    logprobs: Any
    rewards: Any
    valid: Any
    terminated: Any
    goes_on: Any  # the next step is in the same episode
    is_fresh: Any  # the learner's present weights chose the action; the learner sets it
    memory: Any  # [2, lanes, size]: before the first step, and after the last

    @classmethod
    def side_by_side(cls, parts: Sequence["Fragment"]) -> "Fragment":
        observations = join([part.observations for part in parts], axis=1)
        return cls._joined(
            parts, 1, observations, np.concatenate([part.memory for part in parts], 1)
        )

    @classmethod
    def in_turn(cls, parts: Sequence["Fragment"]) -> "Fragment":
        """Each must end its episodes, since the next one's first observation takes the place of its last."""
        observations = join(
            [*(select(part.observations, slice(-1)) for part in parts[:-1]), parts[-1].observations]
        )
        return cls._joined(parts, 0, observations, parts[0].memory)

    @classmethod
    def _joined(
        cls, parts: Sequence["Fragment"], axis: int, observations: Arrays, memory: np.ndarray
    ) -> "Fragment":
        firsts = np.zeros((len(parts), 2), int)  # each part's first step and lane
        firsts[1:, axis] = np.cumsum([part.valid.shape[axis] for part in parts[:-1]])
        plain = [
            name
            for name in vars(parts[0])
            if name not in ("observations", "finals", "ends", "memory")
        ]
        return cls(
            observations=observations,
            finals=join([part.finals for part in parts]),
            ends=np.concatenate(
                [part.ends + first for part, first in zip(parts, firsts, strict=True)]
            ),
            memory=memory,
            **{
                name: np.concatenate([getattr(part, name) for part in parts], axis)
                for name in plain
            },
        )

    def reached(self) -> dict[str, Any]:
        """The observation that each step led to, once they are tensors."""
        reached = {key: values[1:].clone() for key, values in self.observations.items()}
        for key, values in reached.items():
            values[tuple(self.ends.T)] = self.finals[key]
        return reached

    def map(self, function: Any) -> "Fragment":
        def apply(value: Any) -> Any:
            return (
                {key: function(part) for key, part in value.items()}
                if isinstance(value, dict)
                else function(value)
            )

        return Fragment(**{name: apply(value) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Experience:
    fragments: dict[
        str, Fragment
    ]  # by team; none in an evaluation, or where only logs are learned from
    episodes: list[Episode]  # that ended
    env_steps: int = 0
    digest: str = ""  # of the last observations
    strayed: bool = (
        False  # its cohort's seed and actions, repeated, did not lead to where they had before
    )
    gaps: list[float] = field(
        default_factory=list
    )  # seconds from each action to the next, under a control rate
    clip: bytes = b""  # a GIF, of an evaluation's episode


def to_text(array: np.ndarray) -> str:
    return base64.b64encode(safetensors.numpy.save({"array": np.ascontiguousarray(array)})).decode()


def from_text(text: str) -> np.ndarray:
    return safetensors.numpy.load(base64.b64decode(text))["array"]


def _encode(experience: Experience | None) -> Any:
    if experience is None:
        return None
    fragments = {name: vars(own.map(to_text)) for name, own in experience.fragments.items()}
    return {key: value for key, value in vars(experience).items() if key != "clip"} | {
        "fragments": fragments
    }


def _decode(saved: Mapping[str, Any] | None) -> Experience | None:
    if saved is None:
        return None
    fragments = {
        name: Fragment(**arrays).map(from_text) for name, arrays in saved["fragments"].items()
    }
    return Experience(
        **{**saved, "fragments": fragments, "episodes": [Episode(*e) for e in saved["episodes"]]}
    )


CODEC = Codec(_encode, _decode)


def flat(observations: Arrays) -> dict[str, Any]:
    """[steps, lanes, ...] to [steps * lanes, ...]"""
    return {key: values.reshape(-1, *values.shape[2:]) for key, values in observations.items()}
