"""The same parts as in one process, built inside Ray's actors."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
import torch

from treadle.cluster.learners import SPARE_VERSIONS, LearnerRanks
from treadle.cluster.placement import Placement, Role, place
from treadle.cluster.rewards import RemotePool
from treadle.cluster.session import connected
from treadle.cluster.weights import Inbox, Offer, node_folder
from treadle.cluster.workers import WorkerPool
from treadle.errors import LearnerLost
from treadle.launch.inputs import Examples
from treadle.launch.parts import Parts
from treadle.launch.portable import Portable
from treadle.launch.recipe import TrainRecipe
from treadle.launch.text import count
from treadle.launch.wiring import Facts, Loaded, Policy, training_splits
from treadle.lm.hardware import computing
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.memory import Seat
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN, Metrics
from treadle.runtime.loop import Loop
from treadle.runtime.rollouts import Worker
from treadle.runtime.transfer.manifest import Unavailable
from treadle.runtime.weights import Weights
from treadle.tasks.processes.protocol import Pool
from treadle.tasks.scoring import UserCode, local_pool
from treadle.tasks.settings import RewardSettings

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Blueprint:
    """Its methods run on the nodes."""

    portable: Portable
    placement: Placement
    base_model: str
    total_steps: int
    neighbours: int

    def worker(self, folder: Path, stack: ExitStack) -> tuple[Worker, Weights, list[str]]:
        recipe, examples = self.portable.open(folder)
        model, base = (self.portable.model_on_node(name, folder) for name in (str(recipe.model), self.base_model))
        recipe, role = recipe.model_copy(update={"model": model}), self.placement.reward
        start = (lambda *_: RemotePool(self.rewards, role, recipe.cluster)) if role else local_pool
        code = UserCode(recipe.part(RewardSettings), start)  # before the model, since it may find no room
        seat, warnings = Seat(learns=False, versions=recipe.versions_in_use + 1), list[str]()  # one is arriving
        loaded = self._load(recipe, base, self.placement.worker, seat, stack, warnings)
        weights = Weights(loaded.facts.hardware.dtype)
        return loaded.worker(weights, training_splits(recipe, examples), code, self.total_steps), weights, warnings

    def rewards(self, folder: Path) -> Pool:
        return UserCode(self.portable.open(folder)[0].part(RewardSettings)).pool

    def learner(self, stack: ExitStack) -> tuple[LanguageLearner, torch.dtype, tuple[Facts, list[str]]]:
        recipe, _ = self.portable.open(stack.enter_context(node_folder()))
        seat = Seat(samples=False, ranks=recipe.ranks, versions=recipe.versions_in_use + SPARE_VERSIONS)
        warnings: list[str] = []
        loaded = self._load(recipe, self.base_model, self.placement.learner, seat, stack, warnings)
        learner = loaded.learner(recipe.temperature, self.total_steps)
        return learner, loaded.facts.hardware.dtype, (loaded.facts, warnings)

    def _load(
        self, recipe: TrainRecipe, base: str, role: Role, seat: Seat, stack: ExitStack, warnings: list[str]
    ) -> Loaded:
        stack.enter_context(computing(recipe.threads_of(role.threads), deterministic=recipe.deterministic))
        neighbours = round(1 / role.gpus) if role.gpus else self.neighbours
        seat = replace(seat, neighbours=neighbours, deterministic=recipe.deterministic)
        recipe = recipe.model_copy(update={"device": "cuda" if role.gpus else "cpu"})
        return Loaded(Policy(recipe, {}, warnings.append, seat, base), recipe.seed, warnings.append)


def on_ray(
    recipe: TrainRecipe, folder: RunFolder, examples: Examples, code: UserCode, warn: Warn, stack: ExitStack
) -> Parts:
    least, most = recipe.worker_range
    neighbours = 1 if recipe.joins else recipe.ranks + max(1, most)
    seat = Seat(samples=not most, learns=False, neighbours=neighbours, deterministic=recipe.deterministic)
    here = recipe.model_copy(update={"device": "cpu"}) if recipe.joins and most else recipe  # a head may have no GPU
    policy = Policy(here, examples, warn, seat)
    placement = _connect(recipe, warn, stack)
    total_steps, _ = recipe.length(len(examples[TRAIN]), recipe.prompts_per_step)
    portable = Portable.pack(recipe, examples, policy.files.base)
    blueprint = Blueprint(portable, placement, policy.files.base, total_steps, neighbours)
    ranks = LearnerRanks(
        blueprint.learner, placement.learner, recipe, rendezvous=folder.rendezvous, versions=recipe.versions_in_use
    )
    stack.enter_context(closing(ranks)).begin()

    worker: Worker
    if most:
        worker = pool = stack.enter_context(closing(WorkerPool(blueprint.worker, placement.worker, recipe, warn)))
        pool.open()
        ranks.make_room, warnings = pool.make_room, pool.facts
        deliver = partial(_offer_to_pool, pool)
    else:
        threads = recipe.threads_of(None if recipe.joins else placement.worker.threads)
        stack.enter_context(computing(threads, deterministic=recipe.deterministic))
        weights, warnings = Weights(policy.hardware.dtype), []
        loaded = Loaded(policy, recipe.seed, warnings.append)
        worker = loaded.worker(weights, training_splits(recipe, examples), code, total_steps)
        deliver = partial(_accept_here, Inbox(weights, stack.enter_context(node_folder()), recipe.cluster.timeout))
    ranks.open()
    facts, learner_warnings = ranks.facts
    for warning in dict.fromkeys([*learner_warnings, *warnings]):
        warn(warning)

    def publish(step: int) -> Metrics:
        offer = ranks.publish(step)
        return deliver(offer) | {"weight_bytes": offer.manifests[-1].update_bytes}

    workers = f"{least} to {most} workers" if most > least else count(most, "worker") if most else "sampling here"
    where = f"{count(recipe.ranks, 'learner rank')} and {workers} on Ray"
    return Parts(policy, facts, worker, ranks, publish, where, partial(_attach, ranks))


def _connect(recipe: TrainRecipe, warn: Warn, stack: ExitStack) -> Placement:
    own: Any = psutil.Process()
    cores = len(own.cpu_affinity()) if hasattr(own, "cpu_affinity") else psutil.cpu_count() or 1  # macOS has none
    stack.enter_context(connected(recipe, cores))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = 0 if recipe.device == "cpu" else sum(node.get("GPU", 0) for node in nodes) or int(recipe.device == "cuda")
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


def _attach(ranks: LearnerRanks, loop: Loop) -> None:
    ranks.meanwhile, ranks.check_stop = loop.rollouts.poll_in_background, loop.rollouts.check_stop
    loop.rollouts.check_learner = ranks.check
