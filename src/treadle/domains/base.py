"""What a domain gives the one loop. All else about a run is the same for language models and for control."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from treadle.config.recipe import Recipe
from treadle.runtime.folder import RunFolder
from treadle.runtime.machine import ProcessRole
from treadle.runtime.rollouts import Worker
from treadle.runtime.source import Source
from treadle.runtime.training import Reporter
from treadle.runtime.weights import Weights

if TYPE_CHECKING:  # Ray is optional
    from treadle.cluster.placement import Placement
    from treadle.cluster.rank_process import RankLearner

Warn = Callable[[str], None]


class Loaded(Protocol):
    """One process's copy of the policy, from which a worker or a learner is made, or both."""

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights that workers get."""

    @property
    def facts(self) -> Any:
        """What only a process that has loaded it knows."""

    def worker(self, weights: Weights) -> Worker: ...

    def learner(self) -> "RankLearner": ...


# Given the node's folder, the process's seat and device, and a stack that stays open as long as the process.
LoadOnNode = Callable[[Path, ProcessRole, str, Warn, ExitStack], Loaded]


class Job(Protocol):
    """A recipe whose inputs have been checked. It lives in the command's process."""

    groups_per_step: int
    total_steps: int
    staleness: int  # how far sampling may run ahead
    versions: int  # that a worker holds at once
    eval_sets: Mapping[str, int]  # rows by name
    fixed: Collection[str]  # settings that a resume cannot change
    probes: bool  # its worker takes PROBE leases
    sticky: bool  # its workers keep something of a row for that row's next lease
    wants_threads: bool  # more than one in a process

    @property
    def recipe(self) -> Recipe: ...

    def take_seat(self, process_role: ProcessRole, warn: Warn) -> None:
        """Check that this process can play its part, before anything slow."""

    def load(self, warn: Warn, stack: ExitStack) -> Loaded:
        """For that seat."""

    def for_nodes(self, placement: "Placement") -> LoadOnNode: ...

    def supply(self, worker: Worker) -> tuple[Source, Worker]:
        """Where work comes from, and what it is given to."""

    def reporter(self, facts: Any, warn: Warn) -> Reporter: ...

    def describe(self, facts: Any) -> str: ...

    def store(self, folder: RunFolder, facts: Any, warn: Warn) -> dict[str, Any]:
        """Write `recipe.toml`, and return its settings."""


def threads_of(job: Job, share: int | None) -> int | None:
    """A process's share of the cores follows the number of workers, and rounding follows the threads."""
    return job.recipe.threads or (
        share if job.wants_threads and not job.recipe.deterministic else 1
    )
