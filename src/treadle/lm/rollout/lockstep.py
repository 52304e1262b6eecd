"""The worker and the sampler of a deterministic run.

Rounding depends on the shape of a batch, and in continuous batching timing decides that shape. So
here the engine gets one turn of one lease at a time, at the lease's own version and from an empty
cache. Nothing but the lease then decides its tokens.
"""

from collections.abc import Mapping
from typing import Any

from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import EngineSampler, ModelCall
from treadle.lm.rollout.worker import LanguageWorker
from treadle.runtime.groups import LOST, TRAIN, Lease


class LockstepSampler(EngineSampler):
    """Holds each call back until `release_next_turn` gives it to the engine."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._held: dict[Recorder, list[ModelCall]] = {}

    def submit(self, call: ModelCall) -> None:
        """Hold a call back until its whole group has reached the same turn."""
        self._held.setdefault(call.recorder, []).append(call)

    def refresh_weights(self) -> None:
        """Do nothing, because each turn loads the version that its lease names."""

    def release_next_turn(self, leases: Mapping[Lease, list[Recorder]]) -> None:
        """If the engine is idle, give it a call from each episode of the first ready lease."""
        if self.busy:
            return
        held_out_first = sorted(leases, key=lambda lease: (lease.work.split == TRAIN, lease.order))
        for lease in held_out_first:
            recorders = self._episodes_of_turn(lease, leases)
            if recorders and all(recorder in self._held for recorder in recorders):
                self.load_version(lease.version)
                self.engine.flush()
                for recorder in recorders:
                    self._release_oldest_call(recorder)
                return

    def _episodes_of_turn(
        self, lease: Lease, leases: Mapping[Lease, list[Recorder]]
    ) -> list[Recorder]:
        if lease.work.split == TRAIN:
            return [recorder for recorder in leases[lease] if not recorder.done]
        # Held-out rows train nothing, so all that are ready go together.
        ready = []
        for other, recorders in leases.items():
            if other.work.split != TRAIN:
                ready += [recorder for recorder in recorders if recorder in self._held]
        return ready

    def _release_oldest_call(self, recorder: Recorder) -> None:
        call = self._held[recorder].pop(0)
        if not self._held[recorder]:
            del self._held[recorder]
        super().submit(call)

    @property
    def saturated(self) -> bool:
        """Say whether a turn is under way. The learner must wait until it has ended."""
        return self.engine.busy

    def stop(self, recorder: Recorder) -> int:
        """End an episode's calls, held ones too, and return how many tokens they had."""
        self._held.pop(recorder, None)
        return super().stop(recorder)

    def sleep(self) -> None:
        """Free the cache between turns only. A reply that lost it would round differently."""
        if not self.engine.busy:
            self.engine.sleep()


class LockstepWorker(LanguageWorker):
    """A worker whose groups depend neither on timing nor on crashes."""

    sampler: LockstepSampler

    def _advance(self) -> None:
        self.sampler.release_next_turn(self._open)
        super()._advance()
        self._repeat_after_crashes()
        self.sampler.release_next_turn(self._open)

    def _repeat_after_crashes(self) -> None:
        """Give a group up as lost if one of its episodes crashed, so that all of it runs again.

        An episode that is left out, or runs again beside its siblings' later turns, would change
        the result.
        """
        for lease, recorders in list(self._open.items()):
            if lease.work.split == TRAIN and any(recorder.has_crashed for recorder in recorders):
                self.abort(lease, LOST)
