"""A learner's ranks as one `Learner`. They live and die together."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray

from treadle.cluster.actor import Actor, no_room, wait_for_any
from treadle.cluster.placement import ResourceSpec
from treadle.cluster.rank_process import BuildLearner, RankProcess, Rendezvous
from treadle.cluster.settings import ScaleSettings
from treadle.cluster.weights import Offer
from treadle.errors import LearnerLost, Lost, RunFailed, UserError
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.transfer.manifest import Manifest

POLL_SECONDS = 0.005
MAKE_ROOM_AFTER = 0.25  # of the time that placing may take
START_ATTEMPTS = 3
SPARE_VERSIONS = 2  # served beyond those on offer, for workers that are still fetching them


class LearnerRanks:
    def __init__(
        self,
        build: BuildLearner,
        role: ResourceSpec,
        settings: ScaleSettings,
        *,
        rendezvous: Path,
        versions: int,
    ) -> None:
        """Workers are offered the newest `versions`."""
        self._build, self._role, self._size, self._limits = (
            ray.put(build),
            role,
            settings.ranks,
            settings.cluster,
        )
        self._rendezvous, self._versions = rendezvous.resolve(), versions
        self._actors: list[Actor] = []
        self._manifests: list[Manifest] = []
        self._started: list[Group] = []  # of this step
        self._is_new = False  # nothing has been restored into these ranks yet
        self.facts: Any = None
        self.meanwhile: Callable[[], None] = lambda: None  # keeps the workers going during a call
        self.make_room: Callable[[], None] = lambda: None
        self.check_stop: Callable[[], None] = lambda: None

    def begin(self) -> None:
        """Find room for the ranks and let them load, while the caller starts other things before `open`."""
        with suppress(LearnerLost):
            self._start()

    def open(self) -> None:
        _retrying(self._finish_starting)

    def _start(self) -> None:
        self.close()
        self._actors = [Actor(self._role, self._limits.timeout) for _ in range(self._size)]
        with self._together():
            self._place()
            self._rendezvous.mkdir()
            file = Path(
                tempfile.mkdtemp(dir=self._rendezvous), "store"
            )  # new, since old ranks may linger
            meeting = Rendezvous(
                file,
                self._size,
                "nccl" if self._role.gpus else "gloo",
                self._limits.learner_timeout,
            )
            for rank, actor in enumerate(self._actors):
                arguments = (
                    RankProcess,
                    self._build,
                    rank,
                    meeting,
                    self._versions + SPARE_VERSIONS,
                )
                actor.send("build", *arguments, limit=self._limits.learner_timeout)

    def _place(self) -> None:
        started = asked = time.monotonic()
        while (placed := sum(bool(actor.place) for actor in self._actors)) < self._size:
            self.check_stop()
            if time.monotonic() - started > self._limits.start_timeout:
                message = no_room(self._role, placed, self._size, self._limits.start_timeout)
                raise RunFailed(message) if self.facts else UserError(message)
            if time.monotonic() - asked > MAKE_ROOM_AFTER * self._limits.start_timeout:
                self.make_room()
                asked = time.monotonic()
            time.sleep(10 * POLL_SECONDS)
            self.check()

    def _finish_starting(self) -> None:
        if not self._actors:
            self._start()
        self.facts, self._exports = self._results(self.check_stop)[0]
        self._is_new = True

    def restore(self, checkpoint: Path | None) -> None:
        _retrying(partial(self._restore, checkpoint))

    def _restore(self, checkpoint: Path | None) -> None:
        if not (self._is_new and self._actors):
            self.close()
            self._finish_starting()
        self._is_new = False
        self._send("restore", checkpoint and checkpoint.resolve())
        self._results(self.check_stop)

    def accumulate(self, groups: list[Group], step: int) -> None:
        self._call("accumulate", ray.put(groups), step)
        self._started += groups

    def update(self, groups: list[Group], step: int) -> Metrics:
        metrics, annotated = self._call("update", ray.put(groups), step)[0]
        for group, payload in zip(self._started + groups, annotated, strict=False):
            group.payload = payload
        self._started = []
        return metrics

    def publish(self, step: int) -> Offer:
        self._manifests = [*self._manifests, Manifest.joined(self._call("publish", step))][
            -self._versions :
        ]
        return Offer(tuple(self._manifests), [actor.handle for actor in self._actors])

    def save(self, checkpoint: Path) -> None:
        self._call("save", checkpoint.resolve())

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        return {name: partial(self._export, name) for name in self._exports}

    def _export(self, name: str, folder: Path) -> None:
        self._call("export", name, folder.resolve())

    def check(self) -> None:
        """Between calls too, since workers would wait in vain for a dead rank's weights."""
        if not self._actors:
            raise LearnerLost("The learners have been stopped.")
        with self._together():
            for actor in self._actors:
                actor.keep_in_touch()

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        self._send(method, *arguments)
        return self._results(self.meanwhile)

    def _send(self, method: str, *arguments: Any) -> None:
        self.check()
        for actor in self._actors:
            actor.send(method, *arguments, limit=self._limits.learner_timeout)

    def _results(self, meanwhile: Callable[[], None]) -> list[Any]:
        results: dict[Actor, Any] = {}
        with self._together():
            while len(results) < len(self._actors):
                meanwhile()
                wait_for_any(self._actors, POLL_SECONDS)
                results |= {actor: actor.result() for actor in self._actors if actor.has_result()}
        return [results[actor] for actor in self._actors]

    @contextmanager
    def _together(self) -> Iterator[None]:
        """When one rank fails, the others may be waiting for it, so they all go."""
        try:
            yield
        except LearnerLost:
            self.close()
            raise
        except Lost as loss:
            self.close()
            raise LearnerLost(f"A learner was lost: {loss}.", loss.traceback) from None
        except BaseException:
            if any(actor.call or not actor.place for actor in self._actors):
                self.close()
            raise

    def close(self) -> None:
        for actor in self._actors:
            actor.kill()
        self._actors, self._manifests, self._started = [], [], []
        shutil.rmtree(self._rendezvous, ignore_errors=True)


def _retrying(start: Callable[[], None]) -> None:
    """Loading a large model gives a node a long time in which to fail."""
    for _ in range(START_ATTEMPTS - 1):
        with suppress(LearnerLost):
            return start()
    return start()
