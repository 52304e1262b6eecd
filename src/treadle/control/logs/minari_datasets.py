"""Reads Minari's datasets, and records an environment's episodes as one.

Minari is optional, so it is imported only where it is used.
"""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import concatenate, create_empty_array

from treadle.control.logs.log import LoggedTransitions
from treadle.control.settings import MINARI_METADATA
from treadle.control.spaces import MASK, OVERRIDE, Arrays, Team, find_mask, join, pick, select
from treadle.errors import EnvFailed, UserError, require
from treadle.runtime.settings import user_path
from treadle.runtime.storage import atomic

# Minari raises any of these for a damaged dataset.
DAMAGE_ERRORS = (OSError, LookupError, ValueError, TypeError, AssertionError, ImportError)


def _minari_home() -> Path:
    """Return the folder that Minari downloads its datasets to."""
    return user_path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).resolve()


def _require_minari(purpose: str) -> None:
    for module in ("minari", "h5py"):
        require("'minari[hdf5]'", purpose, module)


# Reading


def find_dataset(name: str) -> Path | None:
    """Return a dataset's folder, given that folder, the `data` in it, or a downloaded one's id."""
    path = user_path(name)
    candidates = [path]
    if path.name == "data":
        candidates.append(path.parent)
    if not path.exists():
        candidates.append(_minari_home() / name)
    for folder in candidates:
        if (folder / MINARI_METADATA).is_file():
            return folder
    return None


def open_dataset(folder: Path) -> Any:
    """Return the `MinariDataset` in a folder."""
    _require_minari(f"Reading {folder}")
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage

    with _explaining_damage(folder):
        metadata = MinariStorage.read_raw_metadata(folder / "data")
        # To find a space that is not stated, Minari would run code that the file names.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise UserError(
                f"{folder} does not state its spaces. Write it again with a current Minari."
            )
        return MinariDataset(folder / "data")


def spaces_of(dataset: Any, privileged: Sequence[str]) -> Team:
    """Return the spaces that a dataset was logged with."""
    with _explaining_damage(dataset.id):
        masked = len(dataset) > 0 and MASK in _infos_of(dataset[0])
    return Team.of(dataset.observation_space, dataset.action_space, privileged, masked=masked)


def read_dataset(dataset: Any, name: str, team: Team) -> LoggedTransitions:
    """Read all the episodes of a dataset, with the parts of the observation that `team` has."""
    with _explaining_damage(name):
        episodes = [episode for episode in dataset.iterate_episodes() if len(episode) > 0]
    if not episodes:
        raise UserError(f"{name} has no episodes.")
    # An episode has one observation more than it has steps.
    by_episode = [
        _checked_observations(episode, f"{name}, episode {episode.id}", team)
        for episode in episodes
    ]
    lengths = np.array([len(episode) for episode in episodes])
    stops = np.cumsum(lengths)
    starts = stops - lengths

    def place(row: int) -> str:
        number = int(np.searchsorted(stops, row, "right"))
        return f"{name}, episode {episodes[number].id}, step {row - starts[number]}"

    with _explaining_damage(name):
        observations = join([select(arrays, slice(None, -1)) for arrays in by_episode])
        next_observations = join([select(arrays, slice(1, None)) for arrays in by_episode])
        actions = _concatenate_field(episodes, "actions")
        rewards = _concatenate_field(episodes, "rewards")[:, 0]
        terminated = _concatenate_field(episodes, "terminations")[:, 0] > 0
        truncated = _concatenate_field(episodes, "truncations")[:, 0] > 0

    warnings = []
    ended = terminated | truncated
    last_rows = stops - 1
    unflagged = last_rows[~ended[last_rows]]
    if len(unflagged) > 0:
        warnings.append(
            f"{place(unflagged[0])}: the episode ends, and is neither terminated nor truncated. "
            f"All such ({len(unflagged):,}) count as cut off."
        )
        ended[unflagged] = True
    logged_actions = spaces_of(dataset, privileged=()).actions
    if not logged_actions.has_bounds_of(team.actions):
        warnings.append(
            f"{name} was logged with actions of {logged_actions.text}, "
            f"and here they are {team.actions.text}."
        )
    return LoggedTransitions(
        place=place,
        observations=observations,
        next_observations=next_observations,
        actions=actions,
        rewards=rewards,
        terminated=terminated,
        ended=ended,
        starts_episode=np.append(True, ended[:-1]),
        usable=np.ones_like(ended),
        whole_episodes=[slice(start, stop) for start, stop in zip(starts, stops, strict=True)],
        warnings=warnings,
        durations=np.ones(len(rewards)),
    )


def _concatenate_field(episodes: Sequence[Any], field: str) -> np.ndarray:
    """Return a field of all episodes as floats, [rows, numbers]."""
    arrays = [np.reshape(getattr(episode, field), (len(episode), -1)) for episode in episodes]
    return np.concatenate(arrays).astype(float)


def _checked_observations(episode: Any, place: str, team: Team) -> Arrays:
    """Return an episode's observations by part, and check that all its arrays are equally long."""
    observations = {}
    try:
        for key, part in team.parts.items():
            observations[key] = np.asarray(pick(episode.observations, part))
    except EnvFailed as error:
        raise UserError(f"{place}: {error.problem} It was logged in another environment.") from None
    mask = find_mask(episode.observations, _infos_of(episode))
    if mask is not None and team.masked:
        observations[MASK] = np.asarray(mask)

    step_count = len(episode)
    for key, values in observations.items():
        _check_array(values, key, place, step_count, expected_length=step_count + 1)
    for key in ("actions", "terminations", "truncations"):
        _check_array(getattr(episode, key), key, place, step_count, expected_length=step_count)
    return observations


def _check_array(values: Any, key: str, place: str, step_count: int, expected_length: int) -> None:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        raise UserError(
            f"{place}: '{key}' is not one array of numbers. It was logged in another environment."
        )
    if len(values) != expected_length:
        raise UserError(
            f"{place} has {step_count} rewards, so it needs {expected_length} of '{key}', "
            f"and has {len(values)}."
        )


def _infos_of(episode: Any) -> dict[str, Any]:
    return episode.infos or {}


@contextlib.contextmanager
def _explaining_damage(name: object) -> Iterator[None]:
    try:
        yield
    except DAMAGE_ERRORS as error:
        raise UserError(f"Minari cannot read {name}: {error!r}. Copy or record it again.") from None


# Recording


class _RecordedStep(NamedTuple):
    """What one step of an environment gave, apart from its observation."""

    action: np.ndarray
    reward: float
    terminated: bool
    truncated: bool


class MinariRecorder(gymnasium.Wrapper):
    """Writes each episode of an environment to a dataset, as soon as it ends."""

    def __init__(self, env: gymnasium.Env, folder: Path, name: str) -> None:
        super().__init__(env)
        import minari
        from minari.dataset.minari_storage import MinariStorage

        self._storage = MinariStorage.new(
            folder / "data",
            observation_space=env.observation_space,
            action_space=env.action_space,
            env_spec=_storable_spec(env),
            data_format="hdf5",
            jpeg_encoding=False,
        )
        self._storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
        self.keeps_unfinished = True  # whether closing writes the episode that is under way

        # These are of the episode that is under way.
        self._seed: int | None = None
        self._steps: list[_RecordedStep] = []
        self._observations: list[Any] = []
        self._masks: list[Any] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Write an unfinished episode as cut off, and begin the next."""
        self._write_episode()
        observation, info = self.env.reset(seed=seed, options=options)
        self._seed = seed
        self._observations = []
        self._masks = []
        self._record_observation(observation, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Take a step and record it."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        step = _RecordedStep(
            action=self._action_taken(action, info),
            reward=np.asarray(reward).item(),
            terminated=bool(terminated),
            truncated=bool(truncated),
        )
        self._steps.append(step)
        self._record_observation(observation, info)
        if terminated or truncated:
            self._write_episode()
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        """Close the environment, after writing an unfinished episode if those are kept."""
        if self.keeps_unfinished:
            self._write_episode()
        self.env.close()

    def _action_taken(self, action: Any, info: Mapping[str, Any]) -> np.ndarray:
        """Return the action that took effect: a person's if they overrode it, and within bounds."""
        if info.get(OVERRIDE) is not None:
            action = np.reshape(info[OVERRIDE], np.shape(action))
        space = self.action_space
        if isinstance(space, gymnasium.spaces.Box):
            action = np.clip(action, space.low, space.high)
        return np.array(action, space.dtype)

    def _record_observation(self, observation: Any, info: Mapping[str, Any]) -> None:
        if self.env.has_wrapper_attr("action_masks"):
            mask = self.env.get_wrapper_attr("action_masks")()
        else:
            mask = info.get(MASK)
        # An environment may write its next observation into the same arrays.
        self._observations.append(copy.deepcopy(observation))
        self._masks.append(copy.deepcopy(mask))

    def _write_episode(self) -> None:
        from minari.data_collector import EpisodeBuffer

        if not self._steps:
            return
        terminations = np.array([step.terminated for step in self._steps])
        truncations = np.array([step.truncated for step in self._steps])
        if not terminations[-1]:
            truncations[-1] = True
        empty: Any = create_empty_array(self.observation_space, len(self._observations))
        episode = EpisodeBuffer(
            seed=self._seed,
            observations=concatenate(self.observation_space, self._observations, empty),
            actions=np.array([step.action for step in self._steps]),
            rewards=np.array([step.reward for step in self._steps]),
            terminations=terminations,
            truncations=truncations,
            infos=self._mask_infos(),
        )
        self._storage.update_episodes([episode])
        self._steps = []

    def _mask_infos(self) -> dict[str, np.ndarray]:
        """Return the episode's action masks, if it has any. A step without one allows all."""
        first_mask = self._masks[0]
        if first_mask is None:
            return {}
        masks = np.ones((len(self._masks), *np.shape(first_mask)), bool)
        for index, mask in enumerate(self._masks):
            if mask is not None:
                masks[index] = mask
        return {MASK: masks}


def _storable_spec(env: gymnasium.Env) -> EnvSpec | None:
    """Return the spec from which Minari can make the environment again, if it can be stored."""
    spec = env.spec
    if spec is None:
        return None
    try:
        spec.to_json()
    except (TypeError, ValueError):
        # It holds functions.
        return None
    return spec


@contextlib.contextmanager
def recording(folder: Path) -> Iterator[Callable[[gymnasium.Env], MinariRecorder]]:
    """Yield a function that wraps one environment, which has to be closed within the block.

    The dataset appears in `folder` when the block ends, and not at all if the block fails.
    """
    _require_minari("record")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"record: {folder} is in use. Choose a new or empty folder.")
    folder = folder.resolve()
    name = _dataset_id(folder)
    with atomic.new_folder(folder, f".{folder.name}.draft") as draft:
        yield partial(MinariRecorder, folder=draft, name=name)


def _dataset_id(folder: Path) -> str:
    """Return the id of the dataset that is to be written to a folder."""
    home = _minari_home()
    if not folder.is_relative_to(home):
        return _valid_id(folder.name)
    # Among Minari's own datasets the id must be the folder's path, or `minari list` fails for all.
    path = folder.relative_to(home).as_posix()
    if _valid_id(path) != path:
        raise UserError(f"record: in {home}, Minari needs a name such as {_valid_id(path)}.")
    return path


def _valid_id(text: str) -> str:
    """Return a text with only the characters that Minari allows, and with a version at its end."""
    name = re.sub(r"[^\w/-]", "_", text)
    if re.search(r"[^/]-v\d+$", text):
        return name
    return f"{name}-v0"
