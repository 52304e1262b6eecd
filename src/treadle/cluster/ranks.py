"""Starts, calls and stops the processes of a learner's ranks. They live and die together."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray

from treadle.cluster.actor import RayActor, describe_shortage, wait_for_any
from treadle.cluster.rank_process import BuildLearner, RankInfo, RankProcess, Rendezvous
from treadle.cluster.resources import ResourceSpec
from treadle.cluster.settings import ScaleSettings
from treadle.errors import LearnerLost, ProcessLost, RunFailed, UserError

POLL_SECONDS = 0.005
# Workers are asked to make room after this share of the time that placing may take.
MAKE_ROOM_AFTER = 0.25
# Loading a large model gives a node a long time in which to fail, so a start is tried again.
START_ATTEMPTS = 3
# Ranks serve this many versions beyond those on offer, for workers that are still fetching them.
SPARE_VERSIONS = 2

# What the driver does again and again while it waits for the ranks.
Meanwhile = Callable[[], None]


def _do_nothing() -> None:
    return None


class RankGroup:
    """The actors of a learner. When one fails the others may be waiting for it, so they all go."""

    def __init__(
        self,
        build: BuildLearner,
        resources: ResourceSpec,
        settings: ScaleSettings,
        *,
        rendezvous: Path,
        versions: int,
        make_room: Callable[[], None],
    ) -> None:
        """Take what builds a rank's learner, and what each rank needs of the cluster.

        Workers are offered the newest `versions`. `make_room` is called if the ranks find no room.
        """
        self.versions = versions
        self._build = ray.put(build)
        self._resources = resources
        self._size = settings.ranks
        self._limits = settings.cluster
        self._rendezvous_folder = rendezvous.resolve()
        self._make_room = make_room
        self.actors: list[RayActor] = []
        # What the first rank reported when it had loaded the policy.
        self.info: Any = None
        self.export_names: list[str] = []
        # True while the ranks are as they were built, so that a checkpoint can be loaded into them.
        self._is_fresh = False

    def begin(self) -> None:
        """Find room for the ranks and let them load. The caller can do other work until `open`."""
        with suppress(LearnerLost):
            self._start(_do_nothing)

    def open(self) -> None:
        """Wait until the ranks have loaded the policy."""
        _retrying(lambda: self._finish_starting(_do_nothing))

    def restore(self, checkpoint: Path | None, check_stop: Meanwhile) -> None:
        """Load a checkpoint into fresh ranks. Ranks that have been used are replaced first."""

        def attempt() -> None:
            if not (self._is_fresh and self.actors):
                self.close()
                self._finish_starting(check_stop)
            self._is_fresh = False
            self.call("restore", checkpoint, meanwhile=check_stop)

        _retrying(attempt)

    def call(self, method: str, *arguments: Any, meanwhile: Meanwhile) -> list[Any]:
        """Call a method of `RankProcess` on every rank, and return the results by rank."""
        self.check()
        for actor in self.actors:
            actor.send(method, *arguments, timeout=self._limits.learner_timeout)
        return self._wait_for_results(meanwhile)

    def check(self) -> None:
        """Raise LearnerLost if a rank has died. Workers would wait in vain for its weights."""
        if not self.actors:
            raise LearnerLost("The learners have been stopped.")
        with self._failing_together():
            for actor in self.actors:
                actor.check_alive()

    def close(self) -> None:
        """End all ranks."""
        for actor in self.actors:
            actor.kill()
        self.actors = []
        shutil.rmtree(self._rendezvous_folder, ignore_errors=True)

    def _start(self, check_stop: Meanwhile) -> None:
        self.close()
        self.actors = [RayActor(self._resources, self._limits.timeout) for _ in range(self._size)]
        with self._failing_together():
            self._wait_for_room(check_stop)
            self._rendezvous_folder.mkdir()
            rendezvous = Rendezvous(
                # The file is a new one each time, because earlier ranks may linger.
                file=Path(tempfile.mkdtemp(dir=self._rendezvous_folder), "store"),
                world_size=self._size,
                backend="nccl" if self._resources.gpus else "gloo",
                timeout=self._limits.learner_timeout,
            )
            served_versions = self.versions + SPARE_VERSIONS
            for rank, actor in enumerate(self.actors):
                arguments = (self._build, rank, rendezvous, served_versions)
                actor.build(RankProcess, *arguments, timeout=self._limits.learner_timeout)

    def _wait_for_room(self, check_stop: Meanwhile) -> None:
        timeout = self._limits.start_timeout
        started_at = time.monotonic()
        asked_at = started_at
        while True:
            placed = len([actor for actor in self.actors if actor.is_placed])
            if placed == self._size:
                return
            check_stop()
            if time.monotonic() - started_at > timeout:
                message = describe_shortage(
                    self._resources, placed=placed, needed=self._size, seconds=timeout
                )
                if self.info is None:
                    # There never was room, so the settings ask for too much.
                    raise UserError(message)
                raise RunFailed(message)
            if time.monotonic() - asked_at > MAKE_ROOM_AFTER * timeout:
                self._make_room()
                asked_at = time.monotonic()
            time.sleep(10 * POLL_SECONDS)
            self.check()

    def _finish_starting(self, check_stop: Meanwhile) -> None:
        if not self.actors:
            self._start(check_stop)
        first_rank: RankInfo = self._wait_for_results(check_stop)[0]
        self.info = first_rank.from_builder
        self.export_names = first_rank.export_names
        self._is_fresh = True

    def _wait_for_results(self, meanwhile: Meanwhile) -> list[Any]:
        results: dict[RayActor, Any] = {}
        with self._failing_together():
            while len(results) < len(self.actors):
                meanwhile()
                wait_for_any(self.actors, POLL_SECONDS)
                for actor in self.actors:
                    if actor.has_result():
                        results[actor] = actor.result()
        return [results[actor] for actor in self.actors]

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """End all ranks if one of them is lost, or if they are interrupted during a call."""
        try:
            yield
        except LearnerLost:
            self.close()
            raise
        except ProcessLost as loss:
            self.close()
            raise LearnerLost(f"A learner was lost: {loss}.", loss.traceback) from None
        except BaseException:
            # Ranks that are all idle can still save a checkpoint.
            if any(actor.is_busy or not actor.is_placed for actor in self.actors):
                self.close()
            raise


def _retrying(start: Callable[[], None]) -> None:
    for _ in range(START_ATTEMPTS - 1):
        with suppress(LearnerLost):
            return start()
    return start()
