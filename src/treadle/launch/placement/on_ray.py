"""The same parts as in one process, built inside Ray's actors."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch

from treadle.cluster.learners import SPARE_VERSIONS, LearnerRanks
from treadle.cluster.placement import Placement, ResourceSpec, place
from treadle.cluster.rank_process import RankLearner
from treadle.cluster.session import connected
from treadle.cluster.weights import Inbox, Offer, node_folder
from treadle.cluster.workers import WorkerPool
from treadle.config.recipe import Recipe
from treadle.domains.base import Job, Loaded, LoadOnNode, Warn, threads_of
from treadle.errors import LearnerLost
from treadle.launch.placement.in_process import Parts
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Metrics
from treadle.runtime.loop import Loop
from treadle.runtime.machine import ProcessRole, computing, usable_cores
from treadle.runtime.rollouts import Worker
from treadle.runtime.transfer.manifest import Unavailable
from treadle.runtime.weights import Weights


@dataclass(frozen=True)
class ActorSpec:
    """Of one role's processes. Its methods run on the nodes."""

    load: LoadOnNode
    process_role: ProcessRole
    device: str
    threads: int | None

    def worker(self, folder: Path, stack: ExitStack) -> tuple[Worker, Weights, list[str]]:
        loaded, warnings = self._loaded(folder, stack)
        weights = Weights(loaded.dtype)
        return loaded.worker(weights), weights, warnings

    def learner(self, stack: ExitStack) -> tuple[RankLearner, torch.dtype, tuple[Any, list[str]]]:
        loaded, warnings = self._loaded(stack.enter_context(node_folder()), stack)
        return loaded.learner(), loaded.dtype, (loaded.facts, warnings)

    def _loaded(self, folder: Path, stack: ExitStack) -> tuple[Loaded, list[str]]:
        stack.enter_context(computing(self.threads, deterministic=self.process_role.deterministic))
        warnings: list[str] = []
        return self.load(folder, self.process_role, self.device, warnings.append, stack), warnings


def on_ray(
    job: Job, folder: RunFolder, warn: Warn, stack: ExitStack, *, never_samples_here: bool = False
) -> Parts:
    """Without workers it samples in this process, unless told that it never does: then the pool is empty."""
    recipe, most, versions = job.recipe, job.recipe.worker_range[1], job.versions
    neighbours = 1 if recipe.joins else recipe.ranks + max(1, most)
    # A sampler holds one version more, which is arriving.
    sampling = ProcessRole(
        learns=False,
        neighbours=neighbours,
        versions=versions + 1,
        deterministic=recipe.deterministic,
    )
    learning = replace(
        sampling, samples=False, learns=True, ranks=recipe.ranks, versions=versions + SPARE_VERSIONS
    )
    job.take_seat(replace(sampling, samples=not (most or never_samples_here)), warn)
    placement = _connect(recipe, warn, stack)
    load = job.for_nodes(placement)

    def blueprint(role: ResourceSpec, process_role: ProcessRole) -> ActorSpec:
        process_role = (
            replace(process_role, neighbours=max(1, round(1 / role.gpus)))
            if role.gpus
            else process_role
        )
        return ActorSpec(
            load, process_role, "cuda" if role.gpus else "cpu", threads_of(job, role.threads)
        )

    build = blueprint(placement.learner, learning).learner
    ranks = LearnerRanks(
        build, placement.learner, recipe, rendezvous=folder.rendezvous, versions=versions
    )
    stack.enter_context(closing(ranks)).begin()

    worker: Worker
    if most or never_samples_here:
        build_worker = blueprint(placement.worker, sampling).worker
        pool = WorkerPool(build_worker, placement.worker, recipe, warn, sticky=job.sticky)
        stack.enter_context(closing(pool)).open()
        worker, ranks.make_room, warnings = pool, pool.make_room, pool.facts or []
        deliver = partial(_offer_to_pool, pool)
    else:
        threads, warnings = threads_of(job, None if recipe.joins else placement.worker.threads), []
        stack.enter_context(computing(threads, deterministic=recipe.deterministic))
        loaded = job.load(warnings.append, stack)
        worker = loaded.worker(weights := Weights(loaded.dtype))
        deliver = partial(
            _accept_here, Inbox(weights, stack.enter_context(node_folder()), recipe.cluster.timeout)
        )
    ranks.open()
    facts, learner_warnings = ranks.facts
    for warning in dict.fromkeys([*learner_warnings, *warnings]):
        warn(warning)

    def publish(step: int) -> Metrics:
        offer = ranks.publish(step)
        return deliver(offer) | {"weight_bytes": offer.manifests[-1].update_bytes}

    return Parts(facts, worker, ranks, publish, partial(_attach, ranks, worker))


def _connect(recipe: Recipe, warn: Warn, stack: ExitStack) -> Placement:
    stack.enter_context(connected(recipe, usable_cores()))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = (
        0
        if recipe.device == "cpu"
        else sum(node.get("GPU", 0) for node in nodes) or int(recipe.device == "cuda")
    )
    return place(recipe, [node.get("CPU", 0) for node in nodes], gpus, warn)


def _offer_to_pool(pool: WorkerPool, offer: Offer) -> Metrics:
    pool.offer = offer
    return {"workers": pool.size}


def _accept_here(inbox: Inbox, offer: Offer) -> Metrics:
    try:
        inbox.accept(offer)
    except Unavailable as error:
        raise LearnerLost(f"The learner's weights did not arrive: {error}.") from None
    return {}


def _attach(ranks: LearnerRanks, worker: Worker, loop: Loop) -> None:
    if isinstance(worker, WorkerPool):
        loop.worker_spans = worker.timeline.drain
    ranks.meanwhile, ranks.check_stop = loop.rollouts.poll_in_background, loop.rollouts.check_stop
    loop.rollouts.check_learner = ranks.check
