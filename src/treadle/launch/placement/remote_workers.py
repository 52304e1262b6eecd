"""Wires a run whose workers are remote. Its learner is in this process, or on Ray."""

import re
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from treadle.console.terminal import Terminal
from treadle.domains.base import threads_of
from treadle.domains.language.domain import LanguageJob
from treadle.domains.language.inputs import model_files
from treadle.domains.language.policies import local_models
from treadle.errors import LearnerLost
from treadle.launch.placement.in_process import Parts
from treadle.launch.remote.build_validator import build_validator, build_verifier, with_a_fixed_date
from treadle.launch.remote.conflicts import describe_verification
from treadle.launch.remote.setup import describe
from treadle.remote.capacity import Demand
from treadle.remote.coordinator import Coordinator
from treadle.remote.dispatch import Dispatcher
from treadle.remote.ledger import Ledger
from treadle.remote.pool import RemoteWorkerPool
from treadle.remote.verification import Verifier
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Metrics
from treadle.runtime.loop import Loop
from treadle.runtime.machine import ProcessRole, computing
from treadle.runtime.settings import LOOPBACK
from treadle.runtime.transfer.manifest import Manifest, Unavailable
from treadle.runtime.transfer.publisher import Publisher
from treadle.runtime.transfer.receiver import Fetch

PROBE_EVERY = 100  # steps, since a probe waits for a download

Latest = Callable[[], tuple[list[Manifest], Fetch]]  # what was last published
Home = tuple[Parts, Latest, Verifier | None]  # what stays on the run's side


def listening(job: LanguageJob, folder: RunFolder, terminal: Terminal, stack: ExitStack) -> Parts:
    recipe, limits = job.recipe, job.recipe.remote
    kept = (
        job.staleness // recipe.publish_every + 1 + job.versions
    )  # publications that can still be of use
    demand = Demand(0.0, job.groups_per_step, job.staleness, recipe.publish_every)
    dispatcher = Dispatcher(demand, timeout=limits.timeout, headroom=limits.headroom)
    coordinator = Coordinator(recipe, dispatcher, folder.revoked, kept)
    stack.push(lambda error, *_: coordinator.close(has_ended=error is None))
    stack.enter_context(computing(threads_of(job, None), deterministic=False))
    if recipe.on_ray:
        home, latest, verifier = _on_ray(job, folder, terminal, stack, kept)
    else:
        home, latest, verifier = _here(job, terminal, stack, kept)
    local = home.worker if recipe.worker_range[1] else None
    variables = with_a_fixed_date(job)
    recipe = recipe.model_copy(
        update={"chat_template_kwargs": variables, "verify": recipe.verifies}
    )
    validator, ledger = (
        build_validator(job, variables, verifier, terminal.warn),
        Ledger(folder.workers, recipe.group_size),
    )
    pool = RemoteWorkerPool(coordinator, validator, ledger, terminal, local)

    bases = {name: model_files(name).base for name in local_models(recipe)}
    facts = {
        "splits": list(job.examples),
        "versions": job.versions,
        "dtype": str(home.facts.hardware.dtype),
    }
    coordinator.open(*describe(recipe, bases, facts))
    terminal.say(f"Remote workers are {describe_verification(job.recipe)}.")
    terminal.say(
        f"Workers can join now. With the same TREADLE_TOKEN: {join_command(coordinator.url)}"
    )

    def publish(step: int) -> Metrics:
        metrics = home.publish(step)
        try:
            pool.offer(*latest())
        except Unavailable as error:
            raise LearnerLost(f"The learner's weights did not arrive: {error}.") from None
        return metrics

    def attach(loop: Loop) -> None:
        home.attach(loop)
        loop.shares_device, loop.probe_every = False, PROBE_EVERY
        loop.end_step, pool.withdraw = pool.end_step, loop.withdraw
        home_spans = loop.worker_spans
        loop.worker_spans = lambda: [*home_spans(), *pool.spans()]

    return replace(home, worker=pool, publish=publish, attach=attach)


def join_command(url: str) -> str:
    """An address that stands for every interface would lead a worker to its own machine."""
    url = re.sub(r"(?<=//)(0\.0\.0\.0|\[::\])(?=:)", socket.gethostname(), url)
    is_plain = url.startswith("http:") and urlsplit(url).hostname not in LOOPBACK
    return f"treadle worker --join {url}{' --plain-http' * is_plain}"


def _here(job: LanguageJob, terminal: Terminal, stack: ExitStack, kept: int) -> Home:
    job.take_seat(
        ProcessRole(samples=False, versions=kept * (1 + job.recipe.verifies)), terminal.warn
    )
    loaded = job.load(terminal.warn, stack)
    verifier = build_verifier(loaded.model) if job.recipe.verifies else None
    learner, publisher = loaded.learner(), Publisher(loaded.dtype, job.versions + 1)
    manifests: list[Manifest] = []

    def publish(step: int) -> Metrics:
        manifests[:] = [*manifests, publisher.publish(step, learner.tensors())][-job.versions :]
        return {"weight_bytes": manifests[-1].update_bytes}

    def fetch(_: int, digest: str) -> Any:
        if (blob := publisher.read(digest)) is None:
            raise Unavailable("the learner has moved on from that version")
        return blob if isinstance(blob, bytes) else blob.data.cast("B")

    nobody: Any = None
    return Parts(loaded.facts, nobody, learner, publish), lambda: (list(manifests), fetch), verifier


def _on_ray(
    job: LanguageJob, folder: RunFolder, terminal: Terminal, stack: ExitStack, kept: int
) -> Home:
    from treadle.cluster.weights import download
    from treadle.cluster.workers import WorkerPool
    from treadle.launch.placement.on_ray import on_ray

    home, verifier = on_ray(job, folder, terminal.warn, stack, never_samples_here=True), None
    if job.recipe.verifies:
        job.take_seat(ProcessRole(samples=False, learns=False, versions=kept), terminal.warn)
        verifier = build_verifier(job.load(terminal.warn, stack).model)

    def latest() -> tuple[list[Manifest], Fetch]:
        assert isinstance(home.worker, WorkerPool) and home.worker.offer
        manifests, origins = home.worker.offer
        return list(manifests), lambda origin, digest: download(
            origins, job.recipe.cluster.timeout, origin, digest
        )

    return home, latest, verifier
