"""A run's worker, learner and the way between them, wherever they are, and the loop around them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from treadle.config.recipe import LanguageRecipe
from treadle.domains.base import Job, Warn, threads_of
from treadle.runtime.buffer import Buffer, OrderedBuffer
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.loop import Learner, Loop
from treadle.runtime.machine import ProcessRole, computing
from treadle.runtime.rollouts import RolloutManager, Worker
from treadle.runtime.weights import Weights


@dataclass
class Parts:
    facts: Any
    worker: Worker
    learner: Learner
    publish: Callable[[int], Metrics]
    attach: Callable[[Loop], None] = lambda loop: (
        None
    )  # lets a learner elsewhere keep the loop's workers going

    def loop(
        self,
        job: Job,
        on_progress: Callable[[str], None],
        on_group: Callable[[Group], None],
        check_stop: Callable[[], None],
    ) -> Loop:
        recipe, (source, worker) = job.recipe, job.supply(self.worker)
        buffer = (OrderedBuffer if recipe.deterministic else Buffer)(
            source,
            job.groups_per_step,
            timeout=recipe.group_timeout,
            staleness=job.staleness,
            total_steps=job.total_steps,
        )
        rollouts = RolloutManager(worker, on_progress, on_group, check_stop)
        probe_timeout = recipe.group_timeout if job.probes else None
        loop = Loop(buffer, rollouts, self.learner, self.publish, not recipe.on_ray, probe_timeout)
        loop.publish_every = recipe.publish_every if isinstance(recipe, LanguageRecipe) else 1
        self.attach(loop)
        return loop


def in_this_process(job: Job, warn: Warn, stack: ExitStack) -> Parts:
    recipe = job.recipe
    stack.enter_context(computing(threads_of(job, None), deterministic=recipe.deterministic))
    job.take_seat(ProcessRole(versions=job.versions, deterministic=recipe.deterministic), warn)
    loaded = job.load(warn, stack)
    weights = Weights(loaded.dtype, job.versions)
    worker, learner = loaded.worker(weights), loaded.learner()

    def publish(step: int) -> Metrics:
        weights.publish(step, learner.tensors())
        return {}

    return Parts(loaded.facts, worker, learner, publish)
