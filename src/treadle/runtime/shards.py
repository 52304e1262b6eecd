"""The part of a tensor that one rank holds, and files of such parts that any number of ranks can read."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from treadle.errors import UserError


class Shard(NamedTuple):
    start: int  # where `values` begin in the flattened whole
    values: torch.Tensor  # flat, and a view: writing to it changes the tensor

    @property
    def stop(self) -> int:
        return self.start + len(self.values)


def local_shard(tensor: Any) -> Shard:
    """Of a plain tensor, all. FSDP2 deals a tensor's rows out in equal runs, so the last ranks may get few or none."""
    tensor = tensor.detach()
    if not hasattr(tensor, "device_mesh"):
        return Shard(0, tensor.view(-1))
    mesh, rows = tensor.device_mesh, len(tensor)
    first_row = min(rows, math.ceil(rows / mesh.size()) * mesh.get_local_rank())
    return Shard(first_row * math.prod(tensor.shape[1:]), tensor.to_local().view(-1))


def _file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.safetensors"


def save_shards(
    folder: Path, rank: int, tensors: Mapping[str, torch.Tensor], facts: Mapping[str, Any]
) -> None:
    shards = {name: local_shard(tensor) for name, tensor in tensors.items()}
    layout = {
        name: {"shape": tensors[name].shape, "start": shard.start} for name, shard in shards.items()
    }
    metadata = {"layout": json.dumps(layout), "facts": json.dumps(facts)}
    save_file({name: shard.values for name, shard in shards.items()}, _file(folder, rank), metadata)


def read_facts(folder: Path) -> dict[str, Any]:
    with safe_open(_file(folder, 0), "pt") as file:
        return json.loads(file.metadata()["facts"])


def load_shards(folder: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Fill this rank's part of each tensor, from whichever files hold it."""
    shards = {name: local_shard(tensor) for name, tensor in tensors.items()}
    missing = {name: len(shard.values) for name, shard in shards.items()}
    shapes = {(name, tuple(tensor.shape)) for name, tensor in tensors.items()}
    for path in folder.glob("rank-*.safetensors"):
        with safe_open(path, "pt") as file:
            layout = json.loads(file.metadata()["layout"])
            if differing := shapes ^ {
                (name, tuple(saved["shape"])) for name, saved in layout.items()
            }:
                raise UserError(
                    f"{folder} is of another model: the two differ in {min(differing)[0]}."
                )
            for name, shard in shards.items():
                saved, first = file.get_slice(name), layout[name]["start"]
                start, stop = max(shard.start, first), min(shard.stop, first + saved.get_shape()[0])
                if start < stop:
                    shard.values[start - shard.start : stop - shard.start] = saved[
                        start - first : stop - first
                    ]
                    missing[name] -= stop - start
    if any(missing.values()):
        raise UserError(
            f"{folder} lacks a rank's file. Put it back, or remove the folder to use the one before."
        )
