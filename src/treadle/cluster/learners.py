"""A learner's ranks on Ray, as the loop's one `Learner`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ray

from treadle.cluster.ranks import Meanwhile, RankGroup
from treadle.cluster.weights import WeightOffer
from treadle.runtime.groups import Group, Update
from treadle.runtime.transfer.manifest import Manifest


class RayLearner:
    """Sends each call to every rank. All ranks get the whole batch, and each takes its share."""

    def __init__(self, ranks: RankGroup, *, meanwhile: Meanwhile, check_stop: Meanwhile) -> None:
        """`meanwhile` keeps the workers going during a call, so that sampling overlaps learning."""
        self._ranks = ranks
        self._meanwhile = meanwhile
        self._check_stop = check_stop
        self._manifests: list[Manifest] = []

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Let the ranks start on part of a batch."""
        self._call("accumulate", ray.put(groups), step)

    def update(self, groups: list[Group], step: int) -> Update:
        """Let the ranks take their step, and return the first rank's result."""
        return self._call("update", ray.put(groups), step)[0]

    def publish(self, step: int) -> WeightOffer:
        """Have each rank keep its shard as a version, and return where workers can fetch that."""
        manifest = Manifest.joined(self._call("publish", step))
        self._manifests = [*self._manifests, manifest][-self._ranks.versions :]
        return WeightOffer(tuple(self._manifests), [actor.handle for actor in self._ranks.actors])

    def save(self, checkpoint: Path) -> None:
        """Have each rank write its shard into the checkpoint."""
        self._call("save", checkpoint.resolve())

    def restore(self, checkpoint: Path | None) -> None:
        """Go back to a checkpoint, in new ranks if the present ones have been used."""
        # The versions that were published are gone with the ranks that served them.
        self._manifests = []
        if checkpoint is not None:
            checkpoint = checkpoint.resolve()
        self._ranks.restore(checkpoint, self._check_stop)

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """Return what has the ranks write each of the run's result folders."""
        return {name: partial(self._export, name) for name in self._ranks.export_names}

    def _export(self, name: str, folder: Path) -> None:
        self._call("export", name, folder.resolve())

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return self._ranks.call(method, *arguments, meanwhile=self._meanwhile)
