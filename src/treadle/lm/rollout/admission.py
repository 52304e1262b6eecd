"""Which of the episodes' requests the engine gets next, and with which weights."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from treadle.lm.rollout.recorder import Recorder
from treadle.runtime.groups import TRAIN, Lease

if TYPE_CHECKING:
    from treadle.lm.rollout.sampler import EngineSampler


class AdmissionPolicy(NamedTuple):
    release: Callable[["EngineSampler", Mapping[Lease, list[Recorder]]], None]
    is_exact: bool  # no generation may lose its cache and go on, which would change the rounding


def _continuous(sampler: "EngineSampler", leases: Mapping[Lease, list[Recorder]]) -> None:
    """All of them at once, and new weights take over in mid-generation.

    An engine holds one version, so requests for older weights take turns with the others.
    """
    waiting = [asked.wants_older for own in sampler.held.values() for asked in own]
    older = sampler.runs_older if sampler.busy else any(waiting[:1])
    sampler.use(sampler.weights.oldest if older else None)
    if not (sampler.busy and (not older) in waiting):
        for recorder in list(sampler.held):
            while recorder in sampler.held and sampler.held[recorder][0].wants_older == older:
                sampler.release(recorder)


def _lockstep(sampler: "EngineSampler", leases: Mapping[Lease, list[Recorder]]) -> None:
    """One turn of one lease at a time, at the lease's version and from an empty cache.

    Rounding follows the shape of a batch, and this way nothing but the lease decides that. Held-out rows train
    nothing, so they go together.
    """
    if sampler.busy:
        return
    for lease in sorted(leases, key=lambda lease: (lease.work.split == TRAIN, lease.order)):
        if lease.work.split == TRAIN:
            episodes = [recorder for recorder in leases[lease] if not recorder.done]
        else:
            together = [
                recorders for other, recorders in leases.items() if other.work.split != TRAIN
            ]
            episodes = [
                recorder
                for recorders in together
                for recorder in recorders
                if recorder in sampler.held
            ]
        if episodes and all(recorder in sampler.held for recorder in episodes):
            sampler.use(lease.version)
            sampler.engine.flush()
            for recorder in episodes:
                sampler.release(recorder)
            return


CONTINUOUS = AdmissionPolicy(_continuous, is_exact=False)
LOCKSTEP = AdmissionPolicy(_lockstep, is_exact=True)
