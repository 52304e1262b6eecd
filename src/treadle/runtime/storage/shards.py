"""The part of a tensor that one learner rank holds, and checkpoint files of such parts.

Each rank writes one file, which says where its parts belong in the whole tensors. So a checkpoint
can be read by any number of ranks, whatever number wrote it.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from treadle.errors import UserError

# Keys in a file's header. Each holds JSON.
LAYOUT_KEY = "layout"  # for each tensor, its whole shape and where this file's part starts
METADATA_KEY = "facts"  # the learner's state that is no tensor, such as counts of steps


class Shard(NamedTuple):
    """One rank's contiguous part of a flattened tensor."""

    start: int  # where `values` begin in the flattened whole
    values: torch.Tensor  # flat, and a view: writing to it changes the tensor

    @property
    def stop(self) -> int:
        """Return where `values` end in the flattened whole."""
        return self.start + len(self.values)

    def between(self, start: int, stop: int) -> torch.Tensor:
        """Return a view of the elements `start:stop` of the whole, which this shard must hold."""
        return self.values[start - self.start : stop - self.start]


def local_shard(tensor: Any) -> Shard:
    """Return this rank's part of a tensor that FSDP2 has sharded, or all of a plain tensor."""
    tensor = tensor.detach()
    if not hasattr(tensor, "device_mesh"):
        return Shard(0, tensor.view(-1))
    # FSDP2 gives each rank the same number of rows until they run out, so the last ranks may get
    # few or none.
    mesh = tensor.device_mesh
    rows_per_rank = math.ceil(len(tensor) / mesh.size())
    first_row = min(len(tensor), rows_per_rank * mesh.get_local_rank())
    row_size = math.prod(tensor.shape[1:])
    return Shard(first_row * row_size, tensor.to_local().view(-1))


def save_shards(
    folder: Path, rank: int, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, Any]
) -> None:
    """Write this rank's part of each tensor to its file, with `metadata`, which must be JSON."""
    values = {}
    layout = {}
    for name, tensor in tensors.items():
        shard = local_shard(tensor)
        values[name] = shard.values
        layout[name] = {"shape": tensor.shape, "start": shard.start}
    header = {LAYOUT_KEY: json.dumps(layout), METADATA_KEY: json.dumps(metadata)}
    save_file(values, _rank_file(folder, rank), header)


def read_shard_metadata(folder: Path) -> dict[str, Any]:
    """Return the metadata that rank 0 saved."""
    with safe_open(_rank_file(folder, 0), "pt") as file:
        return json.loads(file.metadata()[METADATA_KEY])


def load_shards(folder: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Fill this rank's part of each tensor, from whichever files hold it."""
    shards = {name: local_shard(tensor) for name, tensor in tensors.items()}
    unfilled = {name: len(shard.values) for name, shard in shards.items()}
    for path in folder.glob("rank-*.safetensors"):
        with safe_open(path, "pt") as file:
            layout = json.loads(file.metadata()[LAYOUT_KEY])
            _refuse_another_model(folder, tensors, layout)
            for name, shard in shards.items():
                unfilled[name] -= _copy_overlap(file.get_slice(name), layout[name]["start"], shard)
    if any(unfilled.values()):
        raise UserError(
            f"{folder} lacks a rank's file. "
            "Put it back, or remove the folder to use the one before."
        )


def _copy_overlap(saved: Any, saved_start: int, shard: Shard) -> int:
    """Copy the elements that a saved part and a shard have in common, and return their number."""
    saved_stop = saved_start + saved.get_shape()[0]
    start = max(shard.start, saved_start)
    stop = min(shard.stop, saved_stop)
    if start >= stop:
        return 0
    shard.between(start, stop).copy_(saved[start - saved_start : stop - saved_start])
    return stop - start


def _refuse_another_model(
    folder: Path, tensors: Mapping[str, torch.Tensor], layout: Mapping[str, Any]
) -> None:
    expected = {(name, tuple(tensor.shape)) for name, tensor in tensors.items()}
    saved = {(name, tuple(entry["shape"])) for name, entry in layout.items()}
    differing = [name for name, _ in expected ^ saved]
    if differing:
        raise UserError(f"{folder} is of another model: the two differ in {min(differing)}.")


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.safetensors"
