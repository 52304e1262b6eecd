"""What a policy sees and does, in a form that can be saved, and helpers for batches of it."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from treadle.errors import EnvFailed, UserError, did_you_mean

# Observations by key, each [slots, ...]. A slot is one agent in one environment.
Arrays = dict[str, np.ndarray]
# The keys and indices that lead to one part of a nested observation.
PartPath = tuple[str | int, ...]
Kind = Literal["vector", "image", "choice"]

WHOLE = "observation"  # the key of an observation that has no parts
SOLO = "policy"  # the name of an only team
# The mask travels among the observations. It is [slots, all choices], and true where allowed.
MASK = "action_mask"
# In `info`, this is what was done in place of the action that `step` was given.
OVERRIDE = "intervene_action"
# The part that an actor under a rate limit sees last. The blank keeps it apart from users' keys.
PREVIOUS_ACTION = "previous action"
# The part that an actor with `lags` sees after the environment's own.
PAST_STEPS = "past steps"

UNBOUNDED = 1e30  # stands in for infinity, which JSON lacks
PIXEL_BOUNDS = ((0, 1), (-1, 1), (0, 255))
ROUNDING = 1e-4  # of a bound, by which a logged value may exceed it
MAX_TEXT = 120  # characters


class Scale(NamedTuple):
    """A space's bounds, and the centre and radius that map -1 to 1 onto the finite ones."""

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    radius: np.ndarray


@dataclass(frozen=True)
class Space:
    """The space of the actions, or of one part of an observation."""

    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]  # flat. An image has one bound for all its pixels
    high: tuple[float, ...]
    text: str  # as Gymnasium prints it
    path: PartPath = ()
    # Flat, and empty if nobody has named the numbers. `treadle.control.names` reads them.
    names: tuple[str, ...] = field(default=(), compare=False)
    # Flat, and empty but for actions under a rate limit, which the module `rate_limit` converts.
    max_change: tuple[float, ...] = ()
    # Flat, and empty but for actions whose environment says where they stand after a reset.
    initial: tuple[float, ...] = field(default=(), compare=False)

    @property
    def size(self) -> int:
        """Return the number of dimensions of a flattened value."""
        return math.prod(self.shape)

    @property
    def choices(self) -> list[int]:
        """Return how many values each dimension of a choice can take."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]

    @property
    def mask_offsets(self) -> np.ndarray:
        """Return the column of a mask at which each dimension's choices start."""
        return np.cumsum([0, *self.choices[:-1]])

    @property
    def bounded(self) -> list[bool]:
        """Return whether each dimension has two finite bounds."""
        return [max(-low, high) < UNBOUNDED for low, high in zip(self.low, self.high, strict=True)]

    @property
    def is_unscaled_image(self) -> bool:
        """Return whether it has an image's shape, and bounds that are not those of pixels."""
        if self.kind != "image" or self.dtype == "uint8":
            return False
        return (self.low[0], self.high[0]) not in PIXEL_BOUNDS

    @cached_property
    def scale(self) -> Scale:
        """Return the arrays that convert between a head's actions and the environment's."""
        low = np.array(self.low)
        high = np.array(self.high)
        centre = np.where(self.bounded, (low + high) / 2, 0)
        radius = np.where(self.bounded, (high - low) / 2, 1)
        dtype = np.dtype(self.dtype)
        if self.kind != "choice":
            dtype = np.promote_types(dtype, np.float32)
        return Scale(*(array.astype(dtype) for array in (low, high, centre, radius)))

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert a head's actions, [slots, dimensions], to a new array of this space's values."""
        assert not self.max_change, "a move needs the previous action"
        low, high, centre, radius = self.scale
        if self.kind == "choice":
            values = actions + low
        else:
            values = (centre + radius * actions).clip(low, high)
        return values.reshape(-1, *self.shape).astype(self.dtype, copy=False)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert this space's values, [slots, ...], to actions as a head samples them."""
        assert not self.max_change, "a move needs the previous action"
        low, high, centre, radius = self.scale
        values = actions.reshape(-1, self.size)
        if self.kind == "choice":
            return (values - low).astype(np.int64)
        divisor = np.where(radius == 0, 1, radius)
        return ((values.clip(low, high) - centre) / divisor).astype(np.float32)

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Return whether each row of [count, size] is within the bounds, but for rounding."""
        low = np.array(self.low)
        high = np.array(self.high)
        if not self.dtype.startswith("float"):
            return ((low <= values) & (values <= high) & (values == values.round())).all(1)
        slack = ROUNDING * np.maximum(abs(low), abs(high))
        return ((low - slack <= values) & (values <= high + slack)).all(1)

    def read_action(self, action: Any, slack: float = UNBOUNDED) -> np.ndarray | None:
        """Return an action from the user's code as a flat array, or None if it is not one.

        A Box's action is clipped to the bounds, if it is beyond them by at most `slack` widths.
        """
        try:
            values = np.array(action, float).reshape(1, self.size)
        except (TypeError, ValueError, RuntimeError):
            return None
        clipped = values
        if self.kind != "choice":
            if np.asarray(action).dtype == bool:
                # This is a flag in an action's place.
                return None
            clipped = values.clip(self.low, self.high)
        tolerance = slack * np.subtract(self.high, self.low) + ROUNDING
        if (abs(values - clipped) <= tolerance).all() and self.holds(clipped)[0]:
            return clipped[0]
        return None

    def allows(self, actions: np.ndarray, masks: np.ndarray) -> Any:
        """Return whether each slot's mask allows its choices, given in the environment's units."""
        columns = self.from_env(actions) + self.mask_offsets
        return np.take_along_axis(masks, columns, 1).all(1)

    def has_bounds_of(self, other: "Space") -> bool:
        """Return whether the two have the same bounds, but for rounding."""
        if self.size != other.size:
            return False
        return np.allclose([self.low, self.high], [other.low, other.high])

    def is_like(self, other: "Space") -> bool:
        """Return whether a network that was made for this space fits the other."""
        if self.kind != other.kind or self.shape != other.shape:
            return False
        if self.kind == "choice":
            return self.low == other.low and self.high == other.high
        return True


@dataclass(frozen=True)
class Team:
    """The agents that one policy plays, and their spaces."""

    observations: dict[str, Space]
    privileged: dict[str, Space]  # for the critic alone
    actions: Space
    masked: bool
    agents: tuple[str | int, ...] = ()  # PettingZoo's names

    @classmethod
    def of(
        cls, observation_space: Any, action_space: Any, privileged: Sequence[str], *, masked: bool
    ) -> "Team":
        """Return the team for Gymnasium's spaces, or raise `UserError` if they are unsupported."""
        parts = dict(observation_parts(observation_space))
        if MASK in parts:
            del parts[MASK]
            masked = True
        privileged_parts = _privileged_parts(parts, privileged)
        observed_parts = {key: part for key, part in parts.items() if key not in privileged_parts}
        if not observed_parts:
            raise UserError(
                "The actor would see nothing. Leave a part of the observation out of privileged."
            )
        actions = _action_space(action_space)
        if masked and actions.kind != "choice":
            raise UserError(
                f"The environment gives action masks, which {actions.text} cannot have. "
                "Remove them."
            )
        return cls(observed_parts, privileged_parts, actions, masked)

    @property
    def parts(self) -> dict[str, Space]:
        """Return all parts of an observation, the privileged ones included."""
        return self.observations | self.privileged

    @property
    def lags(self) -> int:
        """Return how many past steps the actor sees."""
        if PAST_STEPS not in self.observations:
            return 0
        return self.observations[PAST_STEPS].shape[0]

    @property
    def unlimited(self) -> "Team":
        """Return the team as its environment knows it, without what a rate limit or lags add."""
        if not (self.actions.max_change or self.lags):
            return self
        observations = dict(self.observations)
        observations.pop(PREVIOUS_ACTION, None)
        observations.pop(PAST_STEPS, None)
        actions = replace(self.actions, max_change=())
        return replace(self, observations=observations, actions=actions)

    @property
    def has_images(self) -> bool:
        """Return whether any part is an image."""
        return any(part.kind == "image" for part in self.parts.values())

    @property
    def has_unscaled_images(self) -> bool:
        """Return whether any part has an image's shape without a pixel's bounds."""
        return any(part.is_unscaled_image for part in self.parts.values())


def _privileged_parts(parts: Mapping[str, Space], keys: Sequence[str]) -> dict[str, Space]:
    """Return the parts that these keys name, or that are nested in what they name."""
    names = set()
    for key in keys:
        within = [name for name in parts if name == key or name.startswith(f"{key}/")]
        if not within:
            raise UserError(
                f"privileged: the observation has no part '{key}'.{did_you_mean(key, parts)} "
                f"It has: {', '.join(parts)}."
            )
        names.update(within)
    return {name: part for name, part in parts.items() if name in names}


def observation_parts(space: Any, path: PartPath = ()) -> Iterator[tuple[str, Space]]:
    """Yield the key and the space of each part of a Gymnasium space, however deeply it nests."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from observation_parts(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space):
            yield from observation_parts(part, (*path, index))
    else:
        yield _key_of(path) or WHOLE, _observation_space(space, path)


def _key_of(path: PartPath) -> str:
    return "/".join(map(str, path))


def _observation_space(space: Any, path: PartPath) -> Space:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return _new_space(space, "choice", "int64", path)
    if not isinstance(space, spaces.Box):
        what = "The observation space"
        if path:
            what = f"The observation's part '{_key_of(path)}'"
        raise _unsupported(what, space, ", and Dict and Tuple of these")
    has_bytes = space.dtype == np.uint8
    is_grey_image = len(space.shape) == 2 and has_bytes
    if is_grey_image or len(space.shape) in (3, 4):
        return _new_space(space, "image", "uint8" if has_bytes else "float32", path)
    return _new_space(space, "vector", "float32", path)


def _action_space(space: Any) -> Space:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return _new_space(space, "choice", str(space.dtype))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return _new_space(space, "vector", str(space.dtype))
    raise _unsupported("The action space", space, " (a Box must hold floats)")


def _unsupported(what: str, space: Any, remark: str) -> UserError:
    return UserError(
        f"{what} is {space}, which is not supported. Gymnasium's Box, Discrete, MultiDiscrete and "
        f"MultiBinary are{remark}. Convert it with one of your own wrappers."
    )


def _new_space(space: Any, kind: Kind, dtype: str, path: PartPath = ()) -> Space:
    low, high = _bounds(space, kind)
    return Space(
        kind=kind,
        shape=tuple(map(int, space.shape)),
        dtype=dtype,
        low=_finite_floats(low),
        high=_finite_floats(high),
        text=" ".join(str(space).split())[:MAX_TEXT],
        path=path,
    )


def _bounds(space: Any, kind: Kind) -> tuple[Any, Any]:
    """Return the lowest and the highest value of a Gymnasium space."""
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape), np.ones(space.shape)
    if kind == "image":
        return space.low.min(), space.high.max()
    return space.low, space.high


def _finite_floats(bound: Any) -> tuple[float, ...]:
    return tuple(np.ravel(bound).astype(float).clip(-UNBOUNDED, UNBOUNDED).tolist())


def pick(observation: Any, part: Space) -> Any:
    """Return one part of an observation as the environment gave it."""
    try:
        for key in part.path:
            observation = observation[key]
    except (LookupError, TypeError):
        raise EnvFailed(f"An observation lacks its part '{_key_of(part.path)}'.") from None
    return observation


def find_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    """Return the action mask from the observation or else from `info`, or None."""
    if isinstance(observation, Mapping) and MASK in observation:
        return observation[MASK]
    return info.get(MASK)


def random_actions(
    space: Space, observations: Arrays, generator: np.random.Generator
) -> np.ndarray:
    """Draw an action for each slot that its mask allows, on a head's scale."""
    slots = count_slots(observations)
    if space.kind != "choice":
        return generator.uniform(-1, 1, (slots, space.size))
    scores = generator.random((slots, sum(space.choices)))
    if MASK in observations:
        scores = np.where(observations[MASK], scores + 1, scores)
    scores_by_dimension = np.split(scores, space.mask_offsets[1:], axis=1)
    return np.transpose([dimension.argmax(1) for dimension in scores_by_dimension])


def count_slots(observations: Arrays) -> int:
    """Return the number of rows in a batch of observations."""
    return len(next(iter(observations.values())))


def join(batches: Sequence[Arrays], axis: int = 0) -> Arrays:
    """Concatenate batches of observations, key by key."""
    return {key: np.concatenate([batch[key] for batch in batches], axis) for key in batches[0]}


def stack(batches: Sequence[Arrays]) -> Arrays:
    """Stack observations along a new first axis, key by key."""
    return {key: np.array([batch[key] for batch in batches]) for key in batches[0]}


def select(arrays: Mapping[str, Any], index: Any) -> dict[str, Any]:
    """Index each array or tensor alike."""
    return {key: array[index] for key, array in arrays.items()}


def digest(observations_by_team: Mapping[str, Arrays]) -> str:
    """Return a hash of the observations, to tell whether two runs reached the same ones."""
    sha256 = hashlib.sha256()
    for observations in observations_by_team.values():
        for array in observations.values():
            sha256.update(array.tobytes())
    return sha256.hexdigest()
