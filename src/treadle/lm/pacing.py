"""Which of the episodes' requests the engine gets next, and with which weights."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from treadle.lm.recorder import Recorder
from treadle.lm.rollouts import Switchboard
from treadle.runtime.groups import TRAIN, Lease
from treadle.runtime.weights import Version, Weights


class Pacing(NamedTuple):
    release: Callable[[Switchboard, Mapping[Lease, list[Recorder]], Weights], None]
    interruptible: bool  # a generation may lose its cache and go on, which changes the rounding


def _continuous(board: Switchboard, leases: Mapping[Lease, list[Recorder]], weights: Weights) -> None:
    """All of them at once. New weights take over in mid-generation."""
    _use(board, weights.load())
    while board.held:
        board.release(next(iter(board.held)))


def _lockstep(board: Switchboard, leases: Mapping[Lease, list[Recorder]], weights: Weights) -> None:
    """One turn of one lease at a time, at the lease's version and from an empty cache.

    Rounding follows the shape of a batch, and this way nothing but the lease decides that. Held-out rows train
    nothing, so they go together.
    """
    if board.engine.busy:
        return
    for lease in sorted(leases, key=lambda lease: (lease.work.split == TRAIN, lease.order)):
        if lease.work.split == TRAIN:
            episodes = [recorder for recorder in leases[lease] if not recorder.done]
        else:
            together = [recorders for other, recorders in leases.items() if other.work.split != TRAIN]
            episodes = [recorder for recorders in together for recorder in recorders if recorder in board.held]
        if episodes and all(recorder in board.held for recorder in episodes):
            _use(board, weights.load(lease.version))
            board.engine.flush()
            for recorder in episodes:
                board.release(recorder)
            return


def _use(board: Switchboard, version: Version) -> None:
    if board.engine.version is not version:
        board.engine.load(version)


CONTINUOUS = Pacing(_continuous, interruptible=True)
LOCKSTEP = Pacing(_lockstep, interruptible=False)
