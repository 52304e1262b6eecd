"""Reads and writes Minari's datasets, through Minari."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from treadle.control.logs.log import Rows
from treadle.control.settings import MINARI_METADATA
from treadle.control.spaces import MASK, OVERRIDE, Team, find_mask, join, pick, select
from treadle.errors import EnvFailed, UserError, require
from treadle.runtime import atomic
from treadle.runtime.settings import user_path

FAULTS = (
    OSError,
    LookupError,
    ValueError,
    TypeError,
    AssertionError,
    ImportError,
)  # of a damaged dataset


def _minaris_home() -> Path:
    return user_path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).resolve()


def find_dataset(name: str) -> Path | None:
    """By its folder, the `data` in that, or its id among those that Minari has downloaded."""
    path = user_path(name)
    folders = (
        path,
        path.parent if path.name == "data" else path,
        path if path.exists() else _minaris_home() / name,
    )
    return next((folder for folder in folders if (folder / MINARI_METADATA).is_file()), None)


def _require_minari(purpose: str) -> None:
    for module in ("minari", "h5py"):
        require("'minari[hdf5]'", purpose, module)


@contextlib.contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise UserError(f"Minari cannot read {name}: {error!r}. Copy or record it again.") from None


def open_dataset(folder: Path) -> Any:
    _require_minari(f"Reading {folder}")
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage

    with _reading(folder):
        metadata = MinariStorage.read_raw_metadata(folder / "data")
        if (
            not {"observation_space", "action_space"} <= metadata.keys()
        ):  # Minari would run code that the file names
            raise UserError(
                f"{folder} does not state its spaces. Write it again with a current Minari."
            )
        return MinariDataset(folder / "data")


def team_of(dataset: Any, privileged: Sequence[str]) -> Team:
    with _reading(dataset.id):
        masked = len(dataset) > 0 and MASK in (dataset[0].infos or {})
    return Team.of(dataset.observation_space, dataset.action_space, privileged, masked=masked)


def read_rows(dataset: Any, name: str, team: Team) -> Rows:
    with _reading(name):
        episodes = [episode for episode in dataset.iterate_episodes() if len(episode)]
    if not episodes:
        raise UserError(f"{name} has no episodes.")
    seen = [_observations(episode, f"{name}, episode {episode.id}", team) for episode in episodes]
    stops = np.cumsum([len(episode) for episode in episodes])

    def place(row: int) -> str:
        number = int(np.searchsorted(stops, row, "right"))
        return f"{name}, episode {episodes[number].id}, step {row - stops[number] + len(episodes[number])}"

    with _reading(name):
        now, after = (
            join([select(own, steps) for own in seen]) for steps in (slice(-1), slice(1, None))
        )
        actions, rewards, terminated, truncated = (
            np.concatenate(
                [np.reshape(getattr(own, key), (len(own), -1)) for own in episodes]
            ).astype(float)
            for key in ("actions", "rewards", "terminations", "truncations")
        )
    ended, warnings = (terminated + truncated)[:, 0] > 0, []
    if len(unflagged := stops[~ended[stops - 1]]):
        warnings.append(
            f"{place(unflagged[0] - 1)}: the episode ends, and is neither terminated nor truncated. All such "
            f"({len(unflagged):,}) count as cut off."
        )
    if not (logged := team_of(dataset, ()).actions).has_bounds_of(team.actions):
        warnings.append(
            f"{name} was logged with actions of {logged.text}, and here they are {team.actions.text}."
        )
    ended[stops - 1] = True
    whole = [
        slice(stop - len(episode), stop) for episode, stop in zip(episodes, stops, strict=True)
    ]
    usable = np.ones_like(ended)
    return Rows(
        place,
        now,
        after,
        actions,
        rewards[:, 0],
        terminated[:, 0] > 0,
        ended,
        usable,
        whole,
        warnings,
    )


def _observations(episode: Any, place: str, team: Team) -> dict[str, np.ndarray]:
    try:
        arrays = {
            key: np.asarray(pick(episode.observations, part)) for key, part in team.parts.items()
        }
    except EnvFailed as error:
        raise UserError(f"{place}: {error.problem} It was logged in another environment.") from None
    if (mask := find_mask(episode.observations, episode.infos or {})) is not None and team.masked:
        arrays[MASK] = np.asarray(mask)
    others = {key: getattr(episode, key) for key in ("actions", "terminations", "truncations")}
    for key, values in (arrays | others).items():
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
            raise UserError(
                f"{place}: '{key}' is not one array of numbers. It was logged in another environment."
            )
        if len(values) != (due := len(episode) + (key in arrays)):
            raise UserError(
                f"{place} has {len(episode)} rewards, so it needs {due} of '{key}', and has {len(values)}."
            )
    return arrays


class Recorder(gymnasium.Wrapper):
    """Writes each episode of an environment as it ends. Actions that a person overrode are stored as taken."""

    def __init__(self, env: gymnasium.Env, folder: Path, name: str) -> None:
        super().__init__(env)
        import minari
        from minari.dataset.minari_storage import MinariStorage

        spec = None
        with contextlib.suppress(
            TypeError, ValueError
        ):  # it names functions, which cannot be stored
            spec = env.spec if env.spec and env.spec.to_json() else None
        spaces = env.observation_space, env.action_space
        self._storage = MinariStorage.new(
            folder / "data", *spaces, spec, "hdf5", jpeg_encoding=False
        )
        self._storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__})
        self._steps: list[tuple[Any, float, bool, bool]] = []
        self.keeps_unfinished = True  # whether closing writes the episode that is under way

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._write()
        observation, info = self.env.reset(seed=seed, options=options)
        self._seed, self._seen = seed, [self._look(observation, info)]
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        taken = (
            action if info.get(OVERRIDE) is None else np.reshape(info[OVERRIDE], np.shape(action))
        )
        if isinstance(space := self.action_space, gymnasium.spaces.Box):
            taken = np.clip(taken, space.low, space.high)
        self._steps.append(
            (
                np.array(taken, space.dtype),
                np.asarray(reward).item(),
                bool(terminated),
                bool(truncated),
            )
        )
        self._seen.append(self._look(observation, info))
        if terminated or truncated:
            self._write()
        return result

    def close(self) -> None:
        if self.keeps_unfinished:
            self._write()
        self.env.close()

    def _look(self, observation: Any, info: Mapping[str, Any]) -> tuple[Any, Any]:
        has_method = self.env.has_wrapper_attr("action_masks")
        mask = self.env.get_wrapper_attr("action_masks")() if has_method else info.get(MASK)
        return copy.deepcopy((observation, mask))

    def _write(self) -> None:
        from minari.data_collector import EpisodeBuffer

        if not self._steps:
            return
        actions, rewards, terminated, truncated = map(np.array, zip(*self._steps, strict=True))
        truncated[-1] |= ~terminated[-1]
        (observations, masks), space = zip(*self._seen, strict=True), self.observation_space
        empty: Any = create_empty_array(space, len(observations))
        stacked = concatenate(space, observations, empty)
        infos = {}
        if masks[0] is not None:
            infos[MASK] = np.array(
                [np.ones_like(masks[0]) if mask is None else mask for mask in masks], bool
            )
        episode = EpisodeBuffer(
            None, self._seed, None, stacked, actions, rewards, terminated, truncated, infos
        )
        self._storage.update_episodes([episode])
        self._steps = []


@contextlib.contextmanager
def recording(folder: Path) -> Iterator[Any]:
    """Yields the wrapper for one environment, which has to be closed within the block. The dataset appears whole."""
    _require_minari("record")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"record: {folder} is in use. Choose a new or empty folder.")
    name = _dataset_id(folder := folder.resolve())
    with atomic.new_folder(folder, f".{folder.name}.draft") as draft:
        yield lambda env: Recorder(env, draft, name)


def _dataset_id(folder: Path) -> str:
    """Among Minari's own datasets it must be the folder's path, or `minari list` fails for them all."""
    is_listed = folder.is_relative_to(home := _minaris_home())
    given = folder.relative_to(home).as_posix() if is_listed else folder.name
    name = re.sub(r"[^\w/-]", "_", given) + "-v0" * (not re.search(r"[^/]-v\d+$", given))
    if is_listed and name != given:
        raise UserError(f"record: in {home}, Minari needs a name such as {name}.")
    return name
