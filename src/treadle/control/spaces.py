"""What a policy sees and does, in a form that can be saved, and how an environment's values take that form."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from treadle.errors import EnvFailed, UserError, did_you_mean

Arrays = dict[
    str, np.ndarray
]  # observations by key, each [lanes, ...]. A lane is one agent in one environment

WHOLE = "observation"  # the key of an observation that has no parts
MASK = "action_mask"  # travels among the observations: [lanes, all choices in a row], true where allowed
OVERRIDE = (
    "intervene_action"  # in `info`: what was done in place of the action that `step` was given
)
SOLO = "policy"  # the name of an only team
UNBOUNDED = 1e30  # stands in for infinity, which JSON lacks
OVERRIDE_SLACK = 0.1  # of a Box's width. A joystick may overshoot, but by more it is in other units
PIXEL_BOUNDS = ((0, 1), (-1, 1), (0, 255))
ROUNDING = 1e-4  # of a bound, by which a logged value may exceed it


@dataclass(frozen=True)
class Space:
    kind: Literal["vector", "image", "choice"]
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]  # flat. An image has one for all its pixels
    high: tuple[float, ...]
    text: str  # as Gymnasium prints it
    path: tuple[str | int, ...] = ()  # to this part of an observation

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def choices(self) -> list[int]:
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]

    @property
    def bounded(self) -> list[bool]:
        return [max(-low, high) < UNBOUNDED for low, high in zip(self.low, self.high, strict=True)]

    @property
    def is_unscaled_image(self) -> bool:
        """Whether it has an image's shape, and bounds that are not those of pixels."""
        if self.kind != "image" or self.dtype == "uint8":
            return False
        return (self.low[0], self.high[0]) not in PIXEL_BOUNDS

    @cached_property
    def scale(self) -> tuple[np.ndarray, ...]:
        """The bounds, and the centre and radius that map -1 to 1 onto them where they are finite."""
        low, high, precision = (
            np.array(self.low),
            np.array(self.high),
            np.promote_types(self.dtype, np.float32),
        )
        parts = (
            low,
            high,
            np.where(self.bounded, (low + high) / 2, 0),
            np.where(self.bounded, (high - low) / 2, 1),
        )
        return tuple(
            part.astype(self.dtype if self.kind == "choice" else precision) for part in parts
        )

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        """A head's [lanes, dimensions], as new values of this space."""
        low, high, centre, radius = self.scale
        values = (
            actions + low if self.kind == "choice" else (centre + radius * actions).clip(low, high)
        )
        return values.reshape(-1, *self.shape).astype(self.dtype, copy=False)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """The other way: [lanes, ...] of this space, as a head would have sampled them."""
        (low, high, centre, radius), values = self.scale, actions.reshape(-1, self.size)
        if self.kind == "choice":
            return (values - low).astype(np.int64)
        return ((values.clip(low, high) - centre) / np.where(radius, radius, 1)).astype(np.float32)

    def holds(self, values: np.ndarray) -> np.ndarray:
        """For each of [count, size], whether it is within the bounds, but for rounding."""
        low, high = np.array(self.low), np.array(self.high)
        if not self.dtype.startswith("float"):
            return ((low <= values) & (values <= high) & (values == values.round())).all(1)
        slack = ROUNDING * np.maximum(abs(low), abs(high))
        return ((low - slack <= values) & (values <= high + slack)).all(1)

    def read_action(self, action: Any, slack: float = UNBOUNDED) -> np.ndarray | None:
        """Somebody else's action, flat; None if it is not one. A Box's is clipped, by up to `slack` of its width."""
        try:
            values = np.array(action, float).reshape(1, self.size)
        except (TypeError, ValueError, RuntimeError):
            return None
        if (
            self.kind != "choice" and np.asarray(action).dtype == bool
        ):  # a flag, in an action's place
            return None
        clipped = values if self.kind == "choice" else values.clip(self.low, self.high)
        is_near = (
            abs(values - clipped) <= slack * np.subtract(self.high, self.low) + ROUNDING
        ).all()
        return clipped[0] if is_near and self.holds(clipped)[0] else None

    def allows(self, actions: np.ndarray, masks: np.ndarray) -> Any:
        """For each of [lanes, ...] choices in the environment's units, whether its mask does."""
        return np.take_along_axis(
            masks, self.from_env(actions) + np.cumsum([0, *self.choices[:-1]]), 1
        ).all(1)

    def has_bounds_of(self, other: "Space") -> bool:
        return self.size == other.size and np.allclose(
            [self.low, self.high], [other.low, other.high]
        )

    def is_like(self, other: "Space") -> bool:
        """Whether a network that was made for it fits the other."""
        same_choices = self.kind != "choice" or (self.low, self.high) == (other.low, other.high)
        return (self.kind, self.shape) == (other.kind, other.shape) and same_choices


@dataclass(frozen=True)
class Team:
    """The agents that one policy plays."""

    observations: dict[str, Space]
    privileged: dict[str, Space]  # for the critic alone
    actions: Space
    masked: bool
    agents: tuple[str | int, ...] = ()  # PettingZoo's names

    @classmethod
    def of(
        cls, observation_space: Any, action_space: Any, privileged: Sequence[str], *, masked: bool
    ) -> "Team":
        parts = dict(observation_parts(observation_space))
        masked = bool(parts.pop(MASK, None)) or masked
        for key in privileged:
            if not any(_is_within(name, key) for name in parts):
                raise UserError(
                    f"privileged: the observation has no part '{key}'.{did_you_mean(key, parts)} "
                    f"It has: {', '.join(parts)}."
                )
        hidden = {
            name: part
            for name, part in parts.items()
            if any(_is_within(name, key) for key in privileged)
        }
        if not (seen := {name: part for name, part in parts.items() if name not in hidden}):
            raise UserError(
                "The actor would see nothing. Leave a part of the observation out of privileged."
            )
        actions = _space(action_space, "action")
        if masked and actions.kind != "choice":
            raise UserError(
                f"The environment gives action masks, which {actions.text} cannot have. Remove them."
            )
        return cls(seen, hidden, actions, masked)

    @property
    def parts(self) -> dict[str, Space]:
        return self.observations | self.privileged

    @property
    def has_images(self) -> bool:
        return any(part.kind == "image" for part in self.parts.values())

    @property
    def has_unscaled_images(self) -> bool:
        return any(part.is_unscaled_image for part in self.parts.values())


def _is_within(name: str, key: str) -> bool:
    return f"{name}/".startswith(f"{key}/")


def observation_parts(space: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[str, Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from observation_parts(part, (*path, key))
    else:
        yield "/".join(map(str, path)) or WHOLE, _space(space, "observation", path)


def _space(space: Any, role: str, path: tuple[str | int, ...] = ()) -> Space:
    kind: Any = "choice"
    match space:
        case spaces.Discrete():
            low, high = np.array(space.start), np.array(space.start + space.n - 1)
        case spaces.MultiDiscrete():
            low, high = space.start, space.start + space.nvec - 1
        case spaces.MultiBinary():
            low, high = np.zeros(space.shape), np.ones(space.shape)
        case spaces.Box() if (
            role == "observation" and 3 <= len(space.shape) + _is_grey_image(space) <= 4
        ):
            kind, low, high = "image", space.low.min(), space.high.max()
        case spaces.Box() if role == "observation" or np.issubdtype(space.dtype, np.floating):
            kind, low, high = "vector", space.low, space.high
        case _:
            where = f"'s part '{'/'.join(map(str, path))}'" if path else " space"
            more = (
                ", and Dict and Tuple of these"
                if role == "observation"
                else " (a Box must hold floats)"
            )
            raise UserError(
                f"The {role}{where} is {space}, which is not supported. Gymnasium's Box, Discrete, MultiDiscrete and "
                f"MultiBinary are{more}. Convert it with one of your own wrappers."
            )
    lows, highs = (
        tuple(np.ravel(bound).astype(float).clip(-UNBOUNDED, UNBOUNDED).tolist())
        for bound in (low, high)
    )
    dtype = str(space.dtype)
    if role == "observation":
        dtype = (
            "int64"
            if kind == "choice"
            else "uint8"
            if kind == "image" and dtype == "uint8"
            else "float32"
        )
    return Space(
        kind,
        tuple(map(int, space.shape)),
        dtype,
        lows,
        highs,
        " ".join(str(space).split())[:120],
        path,
    )


def _is_grey_image(space: spaces.Box) -> bool:
    return len(space.shape) == 2 and space.dtype == np.uint8


def read(observation: Any, parts: Mapping[str, Space], lanes: tuple[int, ...]) -> Arrays:
    """Copies, because environments reuse their arrays. `lanes` is the shape before each part's own."""
    arrays = {}
    for key, part in parts.items():
        try:
            array = arrays[key] = np.array(pick(observation, part), part.dtype)
        except (TypeError, ValueError):
            raise EnvFailed(
                f"'{key}' is not an array of numbers, and its space is {part.text}."
            ) from None
        if array.shape != lanes + part.shape:
            raise EnvFailed(
                f"'{key}' has the shape {array.shape}, and its space says {lanes + part.shape}."
            )
    return arrays


def pick(observation: Any, part: Space) -> Any:
    try:
        for step in part.path:
            observation = observation[step]
    except (LookupError, TypeError):
        raise EnvFailed(
            f"An observation lacks its part '{'/'.join(map(str, part.path))}'."
        ) from None
    return observation


def assemble(parts: Mapping[tuple[str | int, ...], Any]) -> Any:
    """The observation that has these values at these paths. Gymnasium's Tuples are numbered from 0."""
    if () in parts:
        return parts[()]
    keys = dict.fromkeys(path[0] for path in parts)
    inner = {
        key: assemble({path[1:]: value for path, value in parts.items() if path[0] == key})
        for key in keys
    }
    return (
        tuple(inner[key] for key in range(len(keys)))
        if keys.keys() == set(range(len(keys)))
        else inner
    )


def read_override(action: Any, space: Space) -> np.ndarray:
    if (values := space.read_action(action, OVERRIDE_SLACK)) is None:
        raise EnvFailed(
            f"Its info['{OVERRIDE}'] is {action!r:.80}, which is not an action of {space.text}. "
            "It must be the action that was taken, in the units of the outermost wrapper, or None."
        )
    return values


def find_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    return (
        observation[MASK]
        if isinstance(observation, Mapping) and MASK in observation
        else info.get(MASK)
    )


def refuse_late_mask(info: Mapping[str, Any]) -> None:
    if info.get(MASK) is not None:
        raise EnvFailed(
            f"step() gives info['{MASK}'], and reset() does not. The first action needs a mask too."
        )


def read_mask(mask: Any, actions: Space, lanes: tuple[int, ...]) -> np.ndarray:
    """Without a mask, all is allowed."""
    shape = (*lanes, sum(actions.choices))
    array = np.ones(shape, bool) if mask is None else np.array(mask, bool)
    if array.ndim == len(shape) + 1 and array.size > math.prod(
        shape
    ):  # stacked with the observation's frames
        array = array[..., -1, :]
    if array.size != math.prod(shape):
        raise EnvFailed(
            f"The action mask has the shape {array.shape}, and {actions.text} needs {shape}."
        )
    return array.reshape(shape)


def random_actions(
    space: Space, observations: Arrays, generator: np.random.Generator
) -> np.ndarray:
    """For each lane, on a head's scale, and allowed by the mask."""
    lanes = count_lanes(observations)
    if space.kind != "choice":
        return generator.uniform(-1, 1, (lanes, space.size))
    scores = generator.random((lanes, sum(space.choices))) + observations.get(MASK, 0)
    return np.transpose(
        [own.argmax(1) for own in np.split(scores, np.cumsum(space.choices)[:-1], 1)]
    )


def count_lanes(observations: Arrays) -> int:
    return len(next(iter(observations.values())))


def join(parts: Sequence[Arrays], axis: int = 0) -> Arrays:
    return {key: np.concatenate([part[key] for part in parts], axis) for key in parts[0]}


def stack(parts: Sequence[Arrays]) -> Arrays:
    return {key: np.array([part[key] for part in parts]) for key in parts[0]}


def select(arrays: Mapping[str, Any], index: Any) -> dict[str, Any]:
    return {key: array[index] for key, array in arrays.items()}


def digest(observations: Mapping[str, Arrays]) -> str:
    return hashlib.sha256(
        b"".join(a.tobytes() for team in observations.values() for a in team.values())
    ).hexdigest()
