"""Merges models on disk a few rows of a tensor at a time, so that memory holds about one shard of the result."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from treadle.algorithms.merging import active_counts
from treadle.errors import UserError
from treadle.lm.model.rounding import StochasticRounding

SHARD_BYTES = 2**30
ELEMENTS_AT_ONCE = 2**21
FARTHEST = 0.3  # of the base's norm. Training moves a model far less, and unrelated weights are over 1 apart
INDEX = "model.safetensors.index.json"


class Stored:
    """A model folder's tensors."""

    def __init__(self, folder: Path, name: str = "") -> None:
        """`name` is what the user calls it."""
        self.folder, self.name, index = folder, name or str(folder), folder / INDEX
        names = (
            set(json.loads(index.read_bytes())["weight_map"].values())
            if index.exists()
            else ["model.safetensors"]
        )
        self.files = [folder / name for name in sorted(names)]
        self._homes: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        try:
            for path in self.files:
                with safe_open(path, "pt") as file:
                    shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)
                self.shapes |= shapes
                self._homes |= dict.fromkeys(shapes, path)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{self.name} has no readable weights in safetensors ({error})."
            ) from None

    @property
    def dtype(self) -> torch.dtype:
        """That of its largest tensor."""
        return self.read(
            max(self.shapes, key=lambda name: math.prod(self.shapes[name])), slice(0, 1)
        ).dtype

    def own_name(self, name: str) -> str:
        """Old checkpoints leave out the first part."""
        return name if name in self.shapes else name.partition(".")[2]

    def read(self, name: str, rows: Any) -> torch.Tensor:
        """The file is opened anew each time, since what was read of it counts as memory while it is open."""
        with safe_open(self._homes[own := self.own_name(name)], "pt") as file:
            return (file.get_slice(own)[rows] if self.shapes[own] else file.get_tensor(own)).clone()


class Merger:
    def __init__(self, base: Stored, models: Sequence[Stored]) -> None:
        self._base, self._models, self._shapes = base, models, models[0].shapes
        for model in models:
            for name in sorted(self._shapes.keys() | model.shapes.keys()):
                if (
                    not model.shapes.get(name)
                    == self._shapes.get(name)
                    == base.shapes.get(base.own_name(name))
                ):
                    raise UserError(
                        f"{model.name} does not have the base {base.name}: their shapes differ in {name}."
                    )
        self.counts = self._survey()

    def _parts(self, name: str) -> Iterator[tuple[Any, torch.Tensor, torch.Tensor]]:
        """Some rows, the base there, and each model's change to it."""
        shape = self._shapes[name] or [1]
        step = max(1, ELEMENTS_AT_ONCE // max(1, math.prod(shape[1:])))
        for start in range(0, shape[0], step):
            rows = slice(start, min(start + step, shape[0])) if self._shapes[name] else ...
            base, models = (
                self._base.read(name, rows),
                [model.read(name, rows) for model in self._models],
            )
            # A model that was saved in a coarser dtype than its base has not changed by that rounding.
            yield (
                rows,
                base,
                torch.stack([own.float() - base.to(own.dtype).float() for own in models]),
            )

    def _survey(self) -> torch.Tensor:
        counts, size = torch.zeros(len(self._models), 2, dtype=torch.long), 0.0
        distances = torch.zeros(len(self._models), dtype=torch.float64)
        for name in self._shapes:
            for _, base, changes in self._parts(name):
                changes = changes.view(len(changes), -1)
                counts += active_counts(changes)
                distances += changes.square().sum(1)
                size += float(base.float().square().sum()) * (
                    base.ndim > 1
                )  # norms' vectors are alike in any model
        for model, distance in zip(self._models, (distances / size).sqrt().tolist(), strict=True):
            if not distance <= FARTHEST:
                raise UserError(
                    f"{model.name} was not trained from {self._base.name}, or is damaged: its weights are "
                    f"{distance:.0%} of their size away. Only models with one base can be merged."
                )
        return counts

    def write(
        self, folder: Path, join: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> None:
        """Write the merge in the first model's dtypes, rounded so that changes too small for them still count."""
        rounding = StochasticRounding()
        shards, room, total = list[dict[str, torch.dtype]](), 0, 0
        for name, shape in self._shapes.items():
            dtype = self._models[0].read(name, slice(0, 1)).dtype
            if (size := math.prod(shape) * dtype.itemsize) > room:
                shards, room = [*shards, {}], SHARD_BYTES
            shards[-1][name], room, total = dtype, room - size, total + size
        homes: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = (
                f"model-{number:05d}-of-{len(shards):05d}.safetensors"
                if len(shards) > 1
                else "model.safetensors"
            )
            tensors = {
                name: torch.empty(self._shapes[name], dtype=dtype) for name, dtype in shard.items()
            }
            for name, tensor in tensors.items():
                for rows, base, changes in self._parts(name):
                    if base.is_floating_point():
                        tensor[rows] = rounding(
                            base.float() + join(changes, self.counts), tensor.dtype
                        )
                    else:
                        tensor[rows] = base
            save_file(tensors, folder / file, {"format": "pt"})
            homes |= dict.fromkeys(tensors, file)
        if len(shards) > 1:
            (folder / INDEX).write_text(
                json.dumps({"metadata": {"total_size": total}, "weight_map": homes})
            )
