"""Places a run whose workers join it over HTTP. Its learner is in this process, or on Ray."""

import re
import socket
from collections.abc import Set
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol
from urllib.parse import urlsplit

from treadle.console.terminal import Terminal
from treadle.domains.base import Domain, Warn
from treadle.domains.language.domain import LanguageDomain
from treadle.domains.language.model_names import model_files
from treadle.domains.language.network import describe_verification
from treadle.domains.language.policies import local_models
from treadle.errors import LearnerLost
from treadle.launch.placement.base import StartedPlacement, threads_of
from treadle.launch.remote.build_validator import build_validator, build_verifier, with_a_fixed_date
from treadle.launch.remote.setup import describe
from treadle.remote.capacity import Demand
from treadle.remote.coordinator import Coordinator
from treadle.remote.dispatch import Dispatcher
from treadle.remote.ledger import Ledger
from treadle.remote.pool import RemoteWorkerPool
from treadle.remote.verification import Verifier
from treadle.runtime.groups import Metrics
from treadle.runtime.loop import Learner, LocalLearner
from treadle.runtime.metrics.timeline import Span
from treadle.runtime.rollouts import RolloutManager, Worker
from treadle.runtime.settings import LOOPBACK
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.system.machine import ProcessRole, torch_settings
from treadle.runtime.transfer.manifest import Manifest, VersionUnavailable
from treadle.runtime.transfer.publisher import WeightPublisher
from treadle.runtime.transfer.receiver import Fetch


class LearnerSide(Protocol):
    """The part of the run that stays on its own machines: the learner, and any workers on Ray."""

    info: Any
    verifier: Verifier | None
    local_workers: Worker | None

    def learner(self, rollouts: RolloutManager) -> Learner:
        """Return the learner."""

    def check_learner(self) -> None:
        """Raise LearnerLost if a learner in another process has died."""

    def publish(self, learner: Any, version: int) -> Metrics:
        """Keep a copy of the learner's weights, as that version."""

    def published(self) -> tuple[list[Manifest], Fetch]:
        """Return the versions that may be sampled with, and a function that reads their blobs."""

    def worker_spans(self) -> list[Span]:
        """Return what the workers on Ray have done since this was last called."""


class RemoteWorkers(StartedPlacement):
    """Starts the server that remote workers join, and offers them each version."""

    shares_device = False
    # A probe has to wait until a worker has downloaded the newest weights.
    probe_every = 100

    def __init__(
        self, domain: Domain, folder: RunFolder, terminal: Terminal, stack: ExitStack
    ) -> None:
        assert isinstance(domain, LanguageDomain), "only language models have remote workers"
        recipe = domain.recipe
        plan = domain.plan
        # The publications that a group within the staleness bound can come from.
        versions_kept = plan.staleness // plan.publish_every + 1 + plan.versions

        # The server takes its port first, so that a port in use is found before a slow load.
        demand = Demand(0.0, plan.groups_per_step, plan.staleness, plan.publish_every)
        dispatcher = Dispatcher(
            demand, timeout=recipe.remote.timeout, headroom=recipe.remote.headroom
        )
        coordinator = Coordinator(recipe, dispatcher, folder.revoked, versions_kept)
        stack.push(lambda error, *_: coordinator.close(has_ended=error is None))

        stack.enter_context(torch_settings(threads_of(domain, None), deterministic=False))
        self._learner_side: LearnerSide
        if recipe.on_ray:
            self._learner_side = _LearnerOnRay(domain, folder, terminal.warn, stack, versions_kept)
        else:
            self._learner_side = _LearnerHere(domain, terminal.warn, stack, versions_kept)
        self.info = self._learner_side.info

        template_kwargs = with_a_fixed_date(domain)
        self._pool = RemoteWorkerPool(
            coordinator,
            build_validator(domain, template_kwargs, self._learner_side.verifier, terminal.warn),
            Ledger(folder.workers, recipe.group_size),
            terminal,
            self._learner_side.local_workers,
        )
        self.worker = self._pool

        changes = {"chat_template_kwargs": template_kwargs, "verify": recipe.verifies}
        bases = {name: model_files(name).base for name in local_models(recipe)}
        about_run = {
            "splits": list(domain.examples),
            "versions": plan.versions,
            "dtype": str(self.info.hardware.dtype),
        }
        coordinator.open(*describe(recipe.model_copy(update=changes), bases, about_run))
        terminal.say(f"Remote workers are {describe_verification(recipe)}.")
        terminal.say(
            f"Workers can join now. With the same TREADLE_TOKEN: {join_command(coordinator.url)}"
        )

    def learner(self, rollouts: RolloutManager) -> Learner:
        """Return the learner, which is in this process or on Ray."""
        return self._learner_side.learner(rollouts)

    def check_learner(self) -> None:
        """Raise LearnerLost if a rank on Ray has died."""
        self._learner_side.check_learner()

    def publish(self, learner: Learner, version: int) -> Metrics:
        """Offer a version on the server. Each worker downloads it while it goes on sampling."""
        metrics = self._learner_side.publish(learner, version)
        try:
            self._pool.offer(*self._learner_side.published())
        except VersionUnavailable as error:
            raise LearnerLost(f"The learner's weights did not arrive: {error}.") from None
        return metrics

    def end_step(self, learner_seconds: float) -> Metrics:
        """Park or activate workers to match the learner's pace, and return their metrics."""
        return self._pool.end_step(learner_seconds)

    def barred_workers(self) -> Set[str]:
        """Return the workers that have failed a check, or whose token was revoked."""
        return self._pool.barred_workers

    def worker_spans(self) -> list[Span]:
        """Return what all workers have done since this was last called."""
        return [*self._learner_side.worker_spans(), *self._pool.spans()]


def join_command(url: str) -> str:
    """Return the command with which a worker joins the server at that address."""
    # An address that stands for every interface would lead a worker to its own machine.
    url = re.sub(r"(?<=//)(0\.0\.0\.0|\[::\])(?=:)", socket.gethostname(), url)
    command = f"treadle worker --join {url}"
    if url.startswith("http:") and urlsplit(url).hostname not in LOOPBACK:
        command += " --plain-http"
    return command


class _LearnerHere:
    """A learner in this process, which also keeps the blobs of each version."""

    local_workers: Worker | None = None

    def __init__(
        self, domain: LanguageDomain, warn: Warn, stack: ExitStack, versions_kept: int
    ) -> None:
        verifies = domain.recipe.verifies
        # The verifier holds a copy of its own of each version.
        copies = 2 if verifies else 1
        process_role = ProcessRole(samples=False, versions=versions_kept * copies)
        policy = domain.load(process_role, warn, stack)
        self.info = policy.info
        self.verifier = build_verifier(policy) if verifies else None
        self._learner = policy.build_learner()
        self._versions = domain.plan.versions
        self._publisher = WeightPublisher(policy.dtype, self._versions + 1)
        self._manifests: list[Manifest] = []

    def learner(self, rollouts: RolloutManager) -> LocalLearner:
        return self._learner

    def check_learner(self) -> None:
        return None

    def publish(self, learner: LocalLearner, version: int) -> Metrics:
        manifest = self._publisher.publish(version, learner.tensors())
        self._manifests = [*self._manifests, manifest][-self._versions :]
        return {"weight_bytes": manifest.update_bytes}

    def published(self) -> tuple[list[Manifest], Fetch]:
        return list(self._manifests), self._fetch

    def _fetch(self, rank: int, digest: str) -> Any:
        blob = self._publisher.read(digest)
        if blob is None:
            raise VersionUnavailable("the learner has moved on from that version")
        if isinstance(blob, bytes):
            return blob
        return blob.data.cast("B")

    def worker_spans(self) -> list[Span]:
        return []


class _LearnerOnRay:
    """A learner's ranks on Ray, from which this process fetches blobs for the remote workers."""

    def __init__(
        self,
        domain: LanguageDomain,
        folder: RunFolder,
        warn: Warn,
        stack: ExitStack,
        versions_kept: int,
    ) -> None:
        # Ray is optional.
        from treadle.launch.placement.on_ray import OnRay

        recipe = domain.recipe
        self._on_ray = OnRay(domain, folder, warn, stack, may_sample_here=False)
        self._timeout = recipe.cluster.timeout
        self.info = self._on_ray.info
        _, most_workers = recipe.worker_range
        self.local_workers = self._on_ray.worker if most_workers else None
        self.verifier: Verifier | None = None
        if recipe.verifies:
            process_role = ProcessRole(samples=False, learns=False, versions=versions_kept)
            self.verifier = build_verifier(domain.load(process_role, warn, stack))

    def learner(self, rollouts: RolloutManager) -> Learner:
        return self._on_ray.learner(rollouts)

    def check_learner(self) -> None:
        self._on_ray.check_learner()

    def publish(self, learner: Any, version: int) -> Metrics:
        return self._on_ray.publish(learner, version)

    def published(self) -> tuple[list[Manifest], Fetch]:
        from treadle.cluster.weights import download

        offer = self._on_ray.offer
        assert offer is not None
        return list(offer.manifests), partial(download, offer.origins, self._timeout)

    def worker_spans(self) -> list[Span]:
        return self._on_ray.worker_spans()
