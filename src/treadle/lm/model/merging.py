"""Merges models on disk, a few rows of a tensor at a time. Memory holds about one shard."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from treadle.algorithms.merging import active_counts
from treadle.errors import UserError
from treadle.lm.model.rounding import StochasticRounding

SHARD_BYTES = 2**30
ELEMENTS_AT_ONCE = 2**21
# As a share of the base's norm. Training moves a model far less, and unrelated weights are more
# than 1 apart.
MAX_DISTANCE = 0.3
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

Rows = slice | EllipsisType  # a scalar has no rows, and is read whole
# It is given the models' changes [models, ...] and their `active_counts`, and returns one change.
Join = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class StoredModel:
    """The tensors in a model's folder, which are read only in parts."""

    def __init__(self, folder: Path, name: str = "") -> None:
        """Read the names and shapes of the tensors. `name` is what the user calls the model."""
        self.folder = folder
        self.name = name or str(folder)
        self.files = _weight_files(folder)
        self.shapes: dict[str, list[int]] = {}
        self._file_of: dict[str, Path] = {}
        try:
            for path in self.files:
                self._read_header(path)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{self.name} has no readable weights in safetensors ({error})."
            ) from None

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype of the largest tensor."""
        largest = max(self.shapes, key=lambda name: math.prod(self.shapes[name]))
        return self.dtype_of(largest)

    def dtype_of(self, name: str) -> torch.dtype:
        """Return the dtype of one tensor."""
        return self.read(name, slice(0, 1)).dtype

    def stored_name(self, name: str) -> str:
        """Return a tensor's name in this folder. Old checkpoints leave out the first part."""
        if name in self.shapes:
            return name
        return name.partition(".")[2]

    def read(self, name: str, rows: Rows) -> torch.Tensor:
        """Return some rows of a tensor."""
        name = self.stored_name(name)
        # The file is opened each time, since what was read counts as memory while it is open.
        with safe_open(self._file_of[name], "pt") as file:
            if not self.shapes[name]:
                return file.get_tensor(name).clone()
            return file.get_slice(name)[rows].clone()

    def _read_header(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            names = file.keys()
            for name in names:
                self.shapes[name] = file.get_slice(name).get_shape()
                self._file_of[name] = path


def _weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if not index.exists():
        return [folder / SINGLE_FILE]
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(names)]


class _TensorPart(NamedTuple):
    """Some rows of one tensor."""

    rows: Rows
    base: torch.Tensor
    changes: torch.Tensor  # float32 [models, ...]: each model's difference from the base


class Merger:
    """Checks that models were trained from one base, and writes their merge."""

    def __init__(self, base: StoredModel, models: Sequence[StoredModel]) -> None:
        self._base = base
        self._models = models
        self._shapes = models[0].shapes
        for model in models:
            self._refuse_other_shapes(model)
        self.counts = self._measure_changes()

    def write(self, folder: Path, join: Join) -> None:
        """Write the merge in the first model's dtypes.

        It is rounded stochastically, so that changes too small for those dtypes still count.
        """
        rounding = StochasticRounding()
        dtypes = {name: self._models[0].dtype_of(name) for name in self._shapes}
        sizes = {name: math.prod(self._shapes[name]) * dtypes[name].itemsize for name in dtypes}
        shards = _split_into_shards(sizes)

        file_of: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            file = SINGLE_FILE
            if len(shards) > 1:
                file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            tensors = {}
            for name in names:
                tensors[name] = self._merge_tensor(name, dtypes[name], join, rounding)
                file_of[name] = file
            save_file(tensors, folder / file, {"format": "pt"})
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
            (folder / INDEX_FILE).write_text(json.dumps(index))

    def _merge_tensor(
        self, name: str, dtype: torch.dtype, join: Join, rounding: StochasticRounding
    ) -> torch.Tensor:
        merged = torch.empty(self._shapes[name], dtype=dtype)
        for rows, base, changes in self._parts(name):
            if base.is_floating_point():
                merged[rows] = rounding(base.float() + join(changes, self.counts), dtype)
            else:
                merged[rows] = base
        return merged

    def _refuse_other_shapes(self, model: StoredModel) -> None:
        for name in sorted(self._shapes.keys() | model.shapes.keys()):
            shape = model.shapes.get(name)
            base_shape = self._base.shapes.get(self._base.stored_name(name))
            if shape != self._shapes.get(name) or shape != base_shape:
                raise UserError(
                    f"{model.name} does not have the base {self._base.name}: "
                    f"their shapes differ in {name}."
                )

    def _measure_changes(self) -> torch.Tensor:
        """Return the models' `active_counts` [models, 2], and refuse any far from the base."""
        counts = torch.zeros(len(self._models), 2, dtype=torch.long)
        squared_distances = torch.zeros(len(self._models), dtype=torch.float64)
        squared_base_norm = 0.0
        for name in self._shapes:
            for part in self._parts(name):
                changes = part.changes.view(len(self._models), -1)
                counts += active_counts(changes)
                squared_distances += changes.square().sum(1)
                # The vectors of norms are alike in any model, so only matrices count.
                if part.base.ndim > 1:
                    squared_base_norm += float(part.base.float().square().sum())

        distances = (squared_distances / squared_base_norm).sqrt().tolist()
        for model, distance in zip(self._models, distances, strict=True):
            if math.isnan(distance) or distance > MAX_DISTANCE:
                raise UserError(
                    f"{model.name} was not trained from {self._base.name}, or is damaged: its "
                    f"weights are {distance:.0%} of their size away. Only models with one base "
                    "can be merged."
                )
        return counts

    def _parts(self, name: str) -> Iterator[_TensorPart]:
        for rows in _split_rows(self._shapes[name]):
            base = self._base.read(name, rows)
            changes = []
            for model in self._models:
                weights = model.read(name, rows)
                # A model that was saved in a coarser dtype has not changed by that rounding.
                changes.append(weights.float() - base.to(weights.dtype).float())
            yield _TensorPart(rows, base, torch.stack(changes))


def _split_rows(shape: list[int]) -> Iterator[Rows]:
    if not shape:
        yield ...
        return
    row_elements = max(1, math.prod(shape[1:]))
    step = max(1, ELEMENTS_AT_ONCE // row_elements)
    for start in range(0, shape[0], step):
        yield slice(start, min(start + step, shape[0]))


def _split_into_shards(sizes: dict[str, int]) -> list[list[str]]:
    """Group tensors' names, given their bytes, into shards of about `SHARD_BYTES`."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards
