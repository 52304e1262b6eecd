"""One rank's side of the learner: it joins the others, learns, and serves its shards of each version."""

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
from treadle.runtime.folder import is_disk_error
from treadle.runtime.groups import Group, Update
from treadle.runtime.loop import LocalLearner
from treadle.runtime.transfer.manifest import Manifest
from treadle.runtime.transfer.publisher import Publisher

# Given a stack that stays open as long as the process. It gives the samplers' dtype too, and something for the driver.
BuildLearner = Callable[[ExitStack], tuple[LocalLearner, torch.dtype, Any]]


class Rendezvous(NamedTuple):
    file: Path  # in the run folder: a store on a port would be open to the whole network
    size: int
    backend: str
    timeout: float


class RankProcess:
    def __init__(self, build: BuildLearner, rank: int, meeting: Rendezvous, versions: int) -> None:
        self._stack, self._rank = ExitStack(), rank
        if not meeting.file.parent.is_dir():
            raise UserError(
                f"The learner on {socket.gethostname()} cannot see {meeting.file.parents[2]}, where it writes "
                "checkpoints. Put --out on a shared disk, or keep learners near it with cluster.learner_labels."
            )
        if meeting.size > 1:
            _join(rank, meeting)
        self._learner, dtype, info = build(self._stack)
        self._publisher = Publisher(dtype, versions, rank)
        self.info = info, list(self._learner.exports())
        self.restore, self.read = self._learner.restore, self._publisher.read

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Start on this rank's share of part of a batch."""
        self._learner.accumulate(groups, step)

    def update(self, groups: list[Group], step: int) -> Update | None:
        """Take the step. Every rank has the same result, so only the first sends it back."""
        update = self._learner.update(groups, step)
        return update if self._rank == 0 else None

    def publish(self, step: int) -> Manifest:
        return self._publisher.publish(step, self._learner.tensors())

    def save(self, checkpoint: Path) -> None:
        _write(self._learner.save, checkpoint)

    def export(self, name: str, folder: Path) -> None:
        _write(self._learner.exports()[name], folder)


def _write(write: Callable[[Path], None], folder: Path) -> None:
    try:
        write(folder)
    except Exception as error:
        if is_disk_error(error):  # new ranks would do no better
            raise RunFailed(str(error)) from None
        raise


def _join(rank: int, meeting: Rendezvous) -> None:
    """On the interface that Ray uses, which for a private cluster is loopback."""
    address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store, timeout = (
        dist.FileStore(str(meeting.file), meeting.size),
        timedelta(seconds=meeting.timeout),
    )
    store.set_timeout(timeout)
    dist.init_process_group(
        meeting.backend, store=store, rank=rank, world_size=meeting.size, timeout=timeout
    )
