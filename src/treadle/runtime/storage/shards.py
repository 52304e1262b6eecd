"""The part of a tensor that one learner rank holds, and checkpoint files of such parts.

Each rank writes one file or several, which say where its parts belong in the whole tensors. So a
checkpoint can be read by any number of ranks, whatever number wrote it.
"""

import json
import math
from collections import ChainMap
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from treadle.errors import UserError

# Keys in a file's header. Each holds JSON.
LAYOUT_KEY = "layout"  # for each tensor, its whole shape and where this file's part starts
METADATA_KEY = "facts"  # the learner's state that is no tensor, such as counts of steps
# A file is copied to main memory whole before it is written, so it holds about this much at most.
FILE_BYTES = 2**31


class Shard(NamedTuple):
    """One rank's contiguous part of a flattened tensor."""

    start: int  # where `values` begin in the flattened whole
    values: torch.Tensor  # flat, and a view unless the tensor is split along two axes

    @property
    def stop(self) -> int:
        """Return where `values` end in the flattened whole."""
        return self.start + len(self.values)

    def between(self, start: int, stop: int) -> torch.Tensor:
        """Return a view of the elements `start:stop` of the whole, which this shard must hold."""
        return self.values[start - self.start : stop - self.start]


def local_values(tensor: Any) -> torch.Tensor:
    """Return a flat view of the elements of a tensor that this rank holds, whichever those are."""
    tensor = tensor.detach()
    if hasattr(tensor, "device_mesh"):
        tensor = tensor.to_local()
    return tensor.view(-1)


def local_shard(tensor: Any) -> Shard:
    """Return this rank's part of a sharded tensor, or all of a plain tensor.

    Under tensor parallelism the ranks exchange parts for that, so all must call it in step.
    """
    if not hasattr(tensor, "device_mesh"):
        return Shard(0, local_values(tensor))
    # FSDP2 gives each rank the same number of rows until they run out, so the last ranks may get
    # few or none.
    rows_per_rank = math.ceil(len(tensor) / dist.get_world_size())
    first_row = min(len(tensor), rows_per_rank * dist.get_rank())
    start = first_row * math.prod(tensor.shape[1:])
    if _is_split_by_rows(tensor):
        return Shard(start, local_values(tensor))
    rows = tensor.detach().full_tensor()[first_row : first_row + rows_per_rank]
    return Shard(start, rows.flatten().clone())


def _is_split_by_rows(tensor: Any) -> bool:
    """Return whether a tensor is plain, or FSDP2 alone has sharded it, over all ranks."""
    if not hasattr(tensor, "device_mesh"):
        return True
    return tensor.device_mesh.shape == (dist.get_world_size(),)


def save_shards(
    folder: Path, rank: int, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, Any]
) -> None:
    """Write this rank's part of each tensor to its files, with `metadata`, which must be JSON."""
    for number, names in enumerate(_cut_into_files(tensors)):
        shards = {name: local_shard(tensors[name]) for name in names}
        layout = {
            name: {"shape": tensors[name].shape, "start": shards[name].start} for name in names
        }
        header = {LAYOUT_KEY: json.dumps(layout), METADATA_KEY: json.dumps(metadata)}
        values = {name: shard.values for name, shard in shards.items()}
        save_file(values, _rank_file(folder, rank, number), header)


def _cut_into_files(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Return the names of each file's tensors. They are the same on every rank."""
    files: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        ranks = dist.get_world_size() if hasattr(tensor, "device_mesh") else 1
        share = tensor.numel() * tensor.itemsize // ranks
        if size and size + share > FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(name)
        size += share
    return files


def read_shard_metadata(folder: Path) -> dict[str, Any]:
    """Return the metadata that rank 0 saved."""
    with safe_open(_rank_file(folder, 0), "pt") as file:
        return json.loads(file.metadata()[METADATA_KEY])


def load_shards(folder: Path, tensors: Mapping[str, Any]) -> None:
    """Fill this rank's part of each tensor, from whichever files hold it."""
    with ExitStack() as stack:
        paths = folder.glob("rank-*.safetensors")
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        layouts = {file: json.loads(file.metadata()[LAYOUT_KEY]) for file in files}
        _refuse_another_model(folder, tensors, ChainMap(*layouts.values()))

        def fill(name: str, shard: Shard) -> None:
            filled = 0
            for file, layout in layouts.items():
                if name in layout:
                    filled += _copy_overlap(file.get_slice(name), layout[name]["start"], shard)
            if filled != len(shard.values):
                raise _missing_file_error(folder)

        for name, tensor in tensors.items():
            if _is_split_by_rows(tensor):
                fill(name, local_shard(tensor))
            else:
                whole = torch.empty(tensor.shape, dtype=tensor.dtype)
                fill(name, Shard(0, whole.view(-1)))
                _copy_own_part(whole, tensor)


def _copy_own_part(whole: torch.Tensor, sharded: Any) -> None:
    # It is slow to import.
    from torch.distributed.tensor import distribute_tensor

    own = distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None)
    local_values(sharded).copy_(own.to_local().flatten())


def _missing_file_error(folder: Path) -> UserError:
    return UserError(
        f"{folder} lacks a rank's file. Put it back, or remove the folder to use the one before."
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
    is_large = len(_cut_into_files(tensors)) > 1
    if not saved or (is_large and saved < expected):
        raise _missing_file_error(folder)
    if differing:
        raise UserError(f"{folder} is of another model: the two differ in {min(differing)}.")


def _rank_file(folder: Path, rank: int, number: int = 0) -> Path:
    if number:
        return folder / f"rank-{rank:05d}-{number:05d}.safetensors"
    return folder / f"rank-{rank:05d}.safetensors"
