"""What a domain gives the one loop. All else about a run is the same for every domain."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from treadle.cluster.resources import ClusterLayout
from treadle.config.recipe import Recipe
from treadle.errors import UserError
from treadle.runtime.groups import Work
from treadle.runtime.loop import LocalLearner
from treadle.runtime.reporting import Reporter
from treadle.runtime.rollouts import Worker
from treadle.runtime.source import Source
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.system.machine import ProcessRole
from treadle.runtime.validated_training import ValidationPlan
from treadle.runtime.weights import Weights

Warn = Callable[[str], None]


@dataclass(frozen=True)
class RunPlan:
    """The shape of a run, as its domain works it out from the recipe and the inputs."""

    groups_per_step: int
    total_steps: int
    # How many versions sampling may be behind the learner.
    staleness: int
    # How many versions of the weights a worker holds at once.
    versions: int
    # The number of rows in each held-out set, by name.
    eval_sets: Mapping[str, int]
    # The settings that a resume cannot change.
    fixed_settings: Collection[str]
    # True if a process gains from more than one thread.
    wants_threads: bool
    # The `device` setting, with which a cluster decides whether to deal out GPUs.
    device: str = "cpu"
    # True if the worker takes PROBE leases.
    probes: bool = False
    # True if a worker keeps something of a row for that row's next lease, such as an environment.
    sticky: bool = False
    # True if a process samples while it learns, in another thread.
    is_concurrent: bool = False
    # True if the learner is a `SharingLearner`, and in one process a worker needs no other version.
    shares_weights: bool = False
    has_remote_workers: bool = False
    # The steps from one publication of the weights to the next.
    publish_every: int = 1
    # What to tell the user before the model is loaded.
    startup_notice: str = ""
    # What the run does with its validation rows, which are not among `eval_sets`.
    validation: ValidationPlan | None = None
    # True if the run ends with `Domain.conclude`.
    has_verdict: bool = False

    @property
    def may_stop_sooner(self) -> bool:
        """Say whether the run stops by itself, so that `total_steps` is only its limit."""
        return self.validation is not None and self.validation.may_stop


class LoadedPolicy(Protocol):
    """One process's copy of the policy, from which it builds a worker, a learner or both."""

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype of the weights that workers get."""

    @property
    def info(self) -> Any:
        """Return what is known only once the policy is loaded, such as its device."""

    def build_worker(self, weights: Weights) -> Worker:
        """Return a worker that samples with the versions that are published to `weights`."""

    def build_learner(self) -> LocalLearner:
        """Return a learner that takes the policy over. A worker has to be built before it."""


class LoadOnNode(Protocol):
    """Loads the policy in a process on a Ray cluster. It is pickled and sent there."""

    def __call__(
        self, folder: Path, process_role: ProcessRole, device: str, warn: Warn, stack: ExitStack
    ) -> LoadedPolicy:
        """Load it with the node's `folder` for files. The `stack` lasts as long as the process."""


class Domain(Protocol):
    """One run of one kind of policy, whose inputs have been checked.

    It lives in the command's own process, and `DomainType.open` makes it.
    """

    # The run's settings, with the domain's defaults filled in.
    recipe: Recipe
    plan: RunPlan

    def load(self, process_role: ProcessRole, warn: Warn, stack: ExitStack) -> LoadedPolicy:
        """Load the policy in this process, for that role. The `stack` lasts as long as the run."""

    def for_nodes(self, layout: ClusterLayout) -> LoadOnNode:
        """Return what loads the policy in each process on a Ray cluster."""
        raise UserError("This kind of run stays in one process. Remove workers, learners and ray.")

    def build_source(self, worker: Worker, warn: Warn) -> tuple[Source, Worker]:
        """Return where work comes from, and the worker to give it to.

        That is the given worker, or a wrapper around it that works together with the source.
        """

    def example_of(self, work: Work) -> Any:
        """Return the example that a lease for this work carries to its worker, if any."""
        return None

    def reporter(self, info: Any, warn: Warn) -> Reporter:
        """Return what turns the domain's groups into metrics, records and warnings."""

    def describe(self, info: Any) -> str:
        """Return a line that says what is trained, how and on what."""

    def describe_compute_paths(self, info: Any) -> str:
        """Return a line that says which fast paths were chosen, if the domain has a choice."""
        return ""

    def store(self, folder: RunFolder, info: Any, warn: Warn) -> dict[str, Any]:
        """Write `recipe.toml` into the run folder, and return its settings."""

    def conclude(self, folder: RunFolder, stopped: str | None) -> None:
        """Write the verdict of a finished run. `stopped` says why it ended, if it chose when."""
        return
