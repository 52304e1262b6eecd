"""What runs in one rank of the learner. It joins the other ranks, learns, and serves weights."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray
import torch
import torch.distributed as dist

from treadle.errors import RunFailed, UserError
from treadle.runtime.groups import Group, Update
from treadle.runtime.loop import LocalLearner
from treadle.runtime.storage.folder import is_disk_error
from treadle.runtime.transfer.manifest import Manifest
from treadle.runtime.transfer.publisher import WeightPublisher

# Builds a rank's learner, given a stack that stays open as long as the process. It returns the
# learner, the dtype that workers sample in, and whatever it has to tell the driver.
BuildLearner = Callable[[ExitStack], tuple[LocalLearner, torch.dtype, Any]]


class Rendezvous(NamedTuple):
    """How the ranks find each other, to form a process group of `torch.distributed`."""

    # It is a file in the run folder, because a store on a port would be open to the whole network.
    file: Path
    world_size: int
    backend: str
    timeout: float  # seconds


class RankInfo(NamedTuple):
    """What a rank tells the driver once it has built its learner."""

    from_builder: Any
    export_names: list[str]


class RankProcess:
    """One rank's learner, and its shard of each version that workers may still fetch."""

    def __init__(
        self, build: BuildLearner, rank: int, rendezvous: Rendezvous, versions_kept: int
    ) -> None:
        self._stack = ExitStack()
        self._rank = rank
        if not rendezvous.file.parent.is_dir():
            run_folder = rendezvous.file.parents[2]
            raise UserError(
                f"The learner on {socket.gethostname()} cannot see {run_folder}, where it writes "
                "checkpoints. Put --out on a shared disk, or keep learners near it with "
                "cluster.learner_labels."
            )
        if rendezvous.world_size > 1:
            _join_process_group(rank, rendezvous)
        self._learner, dtype, info = build(self._stack)
        self._publisher = WeightPublisher(dtype, versions_kept, rank)
        self.info = RankInfo(info, export_names=list(self._learner.exports()))

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Start on this rank's share of part of a batch."""
        self._learner.accumulate(groups, step)

    def update(self, groups: list[Group], step: int) -> Update | None:
        """Take the step. Every rank has the same result, so only the first sends it back."""
        update = self._learner.update(groups, step)
        if self._rank != 0:
            return None
        return update

    def publish(self, step: int) -> Manifest:
        """Keep a copy of this rank's shard as a version, and return the list of its blobs."""
        return self._publisher.publish(step, self._learner.tensors())

    def read(self, digest: str) -> Any:
        """Return a published blob, or None if it is gone. Workers call this during an update."""
        return self._publisher.read(digest)

    def save(self, checkpoint: Path) -> None:
        """Write this rank's shard into a checkpoint's folder."""
        _write(self._learner.save, checkpoint)

    def restore(self, checkpoint: Path | None) -> None:
        """Load this rank's shard of a checkpoint, if there is one."""
        self._learner.restore(checkpoint)

    def export(self, name: str, folder: Path) -> None:
        """Take part in writing one of the run's result folders."""
        _write(self._learner.exports()[name], folder)


def _write(write: Callable[[Path], None], folder: Path) -> None:
    """Write a folder. A fault of the disk stops the run, because new ranks would do no better."""
    try:
        write(folder)
    except Exception as error:
        if is_disk_error(error):
            raise RunFailed(str(error)) from None
        raise


def _join_process_group(rank: int, rendezvous: Rendezvous) -> None:
    """Connect to the other ranks on Ray's network interface. A private cluster's is loopback."""
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)

    timeout = timedelta(seconds=rendezvous.timeout)
    store = dist.FileStore(str(rendezvous.file), rendezvous.world_size)
    store.set_timeout(timeout)
    dist.init_process_group(
        rendezvous.backend,
        store=store,
        rank=rank,
        world_size=rendezvous.world_size,
        timeout=timeout,
    )
