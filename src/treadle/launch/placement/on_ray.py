"""Places a run on Ray: the same worker and learner as in one process, built inside actors."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch

from treadle.cluster.learners import RayLearner
from treadle.cluster.ranks import SPARE_VERSIONS, RankGroup
from treadle.cluster.resources import ClusterLayout, ResourceSpec, lay_out
from treadle.cluster.session import connected
from treadle.cluster.weights import WeightFetcher, WeightOffer, node_folder
from treadle.cluster.workers import WorkerPool
from treadle.domains.base import Domain, LoadedPolicy, LoadOnNode, Warn
from treadle.errors import LearnerLost
from treadle.launch.placement.base import StartedPlacement, threads_of
from treadle.runtime.groups import Metrics
from treadle.runtime.loop import LocalLearner
from treadle.runtime.metrics.timeline import Span
from treadle.runtime.rollouts import RolloutManager, Worker
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.system.machine import ProcessRole, torch_settings, usable_cores
from treadle.runtime.transfer.manifest import VersionUnavailable
from treadle.runtime.weights import Weights


@dataclass(frozen=True)
class ActorSpec:
    """How the processes of one role are built. Its methods run on the cluster's nodes."""

    load: LoadOnNode
    process_role: ProcessRole
    device: str
    threads: int | None

    def build_worker(self, folder: Path, stack: ExitStack) -> tuple[Worker, Weights, list[str]]:
        """Return a worker, the place for its weights, and any warnings for the user."""
        policy, warnings = self._load(folder, stack)
        weights = Weights(policy.dtype)
        return policy.build_worker(weights), weights, warnings

    def build_learner(
        self, stack: ExitStack
    ) -> tuple[LocalLearner, torch.dtype, tuple[Any, list[str]]]:
        """Return one rank's learner, the workers' dtype, and the policy's info and warnings."""
        policy, warnings = self._load(stack.enter_context(node_folder()), stack)
        return policy.build_learner(), policy.dtype, (policy.info, warnings)

    def _load(self, folder: Path, stack: ExitStack) -> tuple[LoadedPolicy, list[str]]:
        stack.enter_context(
            torch_settings(self.threads, deterministic=self.process_role.deterministic)
        )
        warnings: list[str] = []
        policy = self.load(folder, self.process_role, self.device, warnings.append, stack)
        return policy, warnings


class OnRay(StartedPlacement):
    """The learner's ranks are actors. The workers are actors too, or else this process samples.

    The ranks keep each version's tensors, and a worker fetches from them what it lacks. Only a
    small offer, which lists the tensors' checksums, passes through this process.
    """

    shares_device = False
    worker: Worker

    def __init__(
        self,
        domain: Domain,
        folder: RunFolder,
        warn: Warn,
        stack: ExitStack,
        *,
        may_sample_here: bool = True,
    ) -> None:
        """Start the ranks and the workers, and wait until they have loaded the policy."""
        recipe = domain.recipe
        _, most_workers = recipe.worker_range
        samples_here = may_sample_here and most_workers == 0
        worker_role, learner_role = _process_roles(domain)
        layout = _connect(domain, warn, stack)
        load = domain.for_nodes(layout)

        self._pool: WorkerPool | None = None
        self._local_fetcher: WeightFetcher | None = None
        # The latest versions that were published, and the ranks that serve them.
        self.offer: WeightOffer | None = None

        # The ranks ask for room first, and load while the workers start.
        learner_spec = _actor_spec(domain, load, layout.learner, learner_role)
        if samples_here and layout.learner.gpus:
            # This process samples on a GPU that Ray gives to a rank.
            neighbours = learner_spec.process_role.neighbours + 1
            worker_role = replace(worker_role, neighbours=neighbours)
            learner_role = replace(learner_role, neighbours=neighbours)
            learner_spec = replace(learner_spec, process_role=learner_role)
        self._ranks = RankGroup(
            learner_spec.build_learner,
            layout.learner,
            recipe,
            rendezvous=folder.rendezvous,
            versions=domain.plan.versions,
            make_room=self._make_room,
        )
        stack.enter_context(closing(self._ranks))
        self._ranks.begin()

        if samples_here:
            worker_warnings = self._start_worker_here(domain, worker_role, layout, stack)
        else:
            worker_spec = _actor_spec(domain, load, layout.worker, worker_role)
            pool = WorkerPool(
                worker_spec.build_worker, layout.worker, recipe, warn, sticky=domain.plan.sticky
            )
            stack.enter_context(closing(pool))
            pool.open()
            self.worker = pool
            self._pool = pool
            worker_warnings = pool.info or []

        self._ranks.open()
        self.info, learner_warnings = self._ranks.info
        for warning in dict.fromkeys([*learner_warnings, *worker_warnings]):
            warn(warning)

    def _start_worker_here(
        self, domain: Domain, process_role: ProcessRole, layout: ClusterLayout, stack: ExitStack
    ) -> list[str]:
        """Build the worker in this process, and return its warnings."""
        recipe = domain.recipe
        # A cluster that was joined leaves this machine's cores to this process.
        share = None if recipe.joins else layout.worker.threads
        threads = threads_of(domain, share)
        stack.enter_context(torch_settings(threads, deterministic=recipe.deterministic))
        warnings: list[str] = []
        policy = domain.load(process_role, warnings.append, stack)
        weights = Weights(policy.dtype)
        self.worker = policy.build_worker(weights)
        self._local_fetcher = WeightFetcher(
            weights, stack.enter_context(node_folder()), recipe.cluster.timeout
        )
        return warnings

    def _make_room(self) -> None:
        if self._pool is not None:
            self._pool.make_room()

    def learner(self, rollouts: RolloutManager) -> RayLearner:
        """Return the ranks as one learner, which keeps the workers going while it waits."""
        return RayLearner(
            self._ranks, meanwhile=rollouts.poll_in_background, check_stop=rollouts.check_stop
        )

    def check_learner(self) -> None:
        """Raise LearnerLost if a rank has died."""
        self._ranks.check()

    def publish(self, learner: RayLearner, version: int) -> Metrics:
        """Have the ranks keep a copy of their weights, and offer that to the workers."""
        self.offer = learner.publish(version)
        metrics: Metrics = {}
        if self._pool is not None:
            self._pool.set_offer(self.offer)
            metrics["workers"] = self._pool.size
        if self._local_fetcher is not None:
            try:
                self._local_fetcher.accept(self.offer)
            except VersionUnavailable as error:
                raise LearnerLost(f"The learner's weights did not arrive: {error}.") from None
        metrics["weight_bytes"] = self.offer.manifests[-1].update_bytes
        return metrics

    def worker_spans(self) -> list[Span]:
        """Return what the workers' actors have done since this was last called."""
        if self._pool is None:
            return []
        return self._pool.timeline.drain()


def _process_roles(domain: Domain) -> tuple[ProcessRole, ProcessRole]:
    """Return the role of a worker's process, and that of a rank's."""
    recipe = domain.recipe
    _, most_workers = recipe.worker_range
    # The processes of a private cluster all draw on this machine's memory.
    neighbours = 1 if recipe.joins else recipe.ranks + max(1, most_workers)
    worker_role = ProcessRole(
        learns=False,
        neighbours=neighbours,
        # A worker holds one version more, which is arriving.
        versions=domain.plan.versions + 1,
        deterministic=recipe.deterministic,
    )
    learner_role = ProcessRole(
        samples=False,
        ranks=recipe.ranks,
        tensor_parallel=recipe.tensor_parallel,
        neighbours=neighbours,
        versions=domain.plan.versions + SPARE_VERSIONS,
        deterministic=recipe.deterministic,
    )
    return worker_role, learner_role


def _actor_spec(
    domain: Domain, load: LoadOnNode, resources: ResourceSpec, process_role: ProcessRole
) -> ActorSpec:
    device = "cpu"
    if resources.gpus:
        device = "cuda"
        # On a GPU, its neighbours are the processes that have the other shares of that GPU.
        process_role = replace(process_role, neighbours=max(1, round(1 / resources.gpus)))
    return ActorSpec(load, process_role, device, threads_of(domain, resources.threads))


def _connect(domain: Domain, warn: Warn, stack: ExitStack) -> ClusterLayout:
    """Join or start the cluster, and divide its cores and GPUs between the roles."""
    recipe = domain.recipe
    stack.enter_context(connected(recipe, usable_cores()))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(node.get("GPU", 0) for node in nodes)
    if domain.plan.device == "cpu":
        gpus = 0
    elif domain.plan.device == "cuda" and gpus == 0:
        # The cluster may add a node with one when it is asked for.
        gpus = 1
    return lay_out(recipe, [node.get("CPU", 0) for node in nodes], gpus, warn)
