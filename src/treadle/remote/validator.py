"""The run's side of a remote worker's lease: what the worker is told, and what is taken from it.

Of a row that rewards score, only the sampled tokens and their candidates are taken. They go through
a worker of the run's own, which has no engine. So the prompt, the seeds, the ending and the rewards
are all the run's. A task's episodes are taken whole.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.errors import BadRequest
from treadle.lm.candidates import CANDIDATE_EXTRAS
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.gumbel import CHECKS_PER_TOKEN
from treadle.lm.rollout.extras import CHECK_LOGPROBS
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import CallTranslator, OnReply
from treadle.lm.rollout.specs import PresampledReply
from treadle.lm.rollout.worker import LanguageWorker
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Call, Trajectory, group_of, trajectories
from treadle.remote.payloads import BoundsOf, Note, checked_episodes
from treadle.remote.verification import RunningDistances, Verifier
from treadle.runtime.groups import STALE, Group, Lease, Metrics, Rejection
from treadle.runtime.settings import pick
from treadle.runtime.transfer.manifest import Manifest
from treadle.runtime.transfer.receiver import Fetch, WeightReceiver
from treadle.runtime.weights import Version
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.images import image_source
from treadle.tasks.messages import images_in

# The end reason of a worker's reply that stops where the model would have gone on.
CUT_SHORT = "cut_short"

Verdict = Group | Rejection


class PresampledSampler:
    """A sampler with no engine and no weights. It answers each call at once, with given tokens."""

    busy = False
    saturated = False

    def __init__(self, renderer: Renderer, settings: PromptSettings) -> None:
        self._translator = CallTranslator(renderer, settings, constrains=False)

    def ask(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> None:
        """Render the chat, and answer with the episode's presampled reply."""
        unanswered = self._translator.prepare(recorder, chat, on_reply)
        if unanswered is not None:
            # Only a row whose image could not be read comes here without a reply.
            raise BadRequest("the prompt has an image that could not be read")

    def step(self) -> None:
        """Let the next chat read its image files anew."""
        self._translator.expire_cached_prompt()

    def refresh_weights(self) -> None:
        """Do nothing, because it has no weights."""

    def stop(self, recorder: Recorder) -> int:
        """Return 0 tokens, because no call is ever unfinished."""
        return 0

    def sleep(self) -> None:
        """Do nothing, because it holds no memory to give back."""


class _Sent(NamedTuple):
    """What a worker was told about a lease."""

    note: Note
    example: Example  # with its images inlined


class LanguageValidator:
    """Describes leases to remote workers, and turns their answers into groups or rejections."""

    def __init__(
        self,
        worker: LanguageWorker,
        renderer: Renderer,
        bounds: BoundsOf,
        *,
        window: int,
        image_columns: Sequence[str] = (),
        verifier: Verifier | None = None,
        tolerance: float = 1.0,
    ) -> None:
        """`worker` scores presampled replies. Tokens may be up to `window` versions old."""
        self._worker = worker
        self._renderer = renderer
        self._bounds_of = bounds
        self._window = window
        self._image_columns = image_columns
        self._verifier = verifier
        self._tolerance = tolerance

        # The versions within the window, by step. Only a verifier needs their tensors.
        self._manifests: dict[int, Manifest] = {}
        self._versions: dict[int, Version] = {}
        self._receiver = WeightReceiver()

        # These three are by lease id. The claims are the workers' episodes that are being scored.
        self._sent: dict[int, _Sent] = {}
        self._authors: dict[int, str] = {}
        self._claims: dict[int, list[Trajectory]] = {}
        self._verdicts: list[Verdict] = []

        self._running_distances = RunningDistances()
        self._verify_seconds = 0.0
        self._largest_distance = 0.0

    @property
    def busy(self) -> bool:
        """Say whether any answer has yet to come out of `poll`."""
        return bool(self._claims or self._verdicts)

    def offer(self, manifests: Sequence[Manifest], fetch: Fetch) -> None:
        """Take the versions that workers are offered, and forget those that left the window."""
        newest = manifests[-1].step
        self._manifests = {
            step: manifest
            for step, manifest in self._manifests.items()
            if newest - self._window <= step < newest
        }
        for manifest in manifests:
            self._manifests[manifest.step] = manifest
        if self._verifier:
            versions = self._receiver.receive(list(self._manifests.values()), fetch)
            self._versions = {version.step: version for version in versions}

    def describe(self, lease: Lease) -> Any:
        """Return a lease's note as JSON, or None if the run itself will end the lease."""
        spec = self._worker.spec_of(lease)
        example = None
        if spec.needs_sampling:
            example = self._with_inlined_images(lease.example)
        if example is None:
            self._claims[lease.id] = []
            self._worker.start(lease)
            return None

        row = {}
        if self._is_task(example):
            row = self._row_with_inlined_images(example.row)
        note = Note.of(spec, example, row)
        self._sent[lease.id] = _Sent(note, example)
        return note.to_json()

    def _is_task(self, example: Example) -> bool:
        return self._worker.code.reward_specs[example.task].task is not None

    def _with_inlined_images(self, example: Example) -> Example | None:
        """Return the example with data URLs in its prompt, or None if an image cannot be read.

        The run's own worker then finds the same, and excludes the episodes with the reason.
        """
        if isinstance(example.prompt, str) or not images_in(example.prompt):
            return example
        prompt = [dict(message) for message in example.prompt]
        try:
            for message in prompt:
                if "images" in message:
                    images = message["images"]
                    message["images"] = [self._renderer.inlined(image) for image in images]
        except ValueError:
            return None
        return replace(example, prompt=prompt)

    def _row_with_inlined_images(self, row: Row) -> dict[str, Any]:
        columns = dict(row)
        for name in self._image_columns:
            column = row.find(name)
            if not column:
                continue
            if isinstance(row[column], list):
                columns[column] = [self._inlined(image, row) for image in row[column]]
            else:
                columns[column] = self._inlined(row[column], row)
        return columns

    def _inlined(self, image: Any, row: Row) -> str | None:
        """Return an image as a data URL. An unreadable one is left for the task to fail on."""
        try:
            return self._renderer.inlined(image_source(image, row.folder))
        except ValueError:
            return image if isinstance(image, str) else None

    def submit(self, lease: Lease, worker: str, payload: Any) -> None:
        """Start to check a worker's answer. A later `poll` returns the verdict."""
        note, example = self._sent[lease.id]
        self._authors[lease.id] = worker
        try:
            episodes = checked_episodes(payload, note, self._bounds_of, self._manifests, lease)
        except ValueError as error:
            self._verdicts.append(Rejection(lease, str(error)))
            return

        if self._is_task(example):
            self._verdicts.append(_verdict_on_task(lease, episodes))
        elif any(episode.reward or episode.turns or episode.role_rewards for episode in episodes):
            self._verdicts.append(Rejection(lease, "has rewards, which only the run gives"))
        else:
            episode_specs = [
                replace(episode_spec, presampled=_presampled_reply(claim))
                for episode_spec, claim in zip(note.spec.episodes, episodes, strict=True)
            ]
            spec = replace(note.spec, episodes=episode_specs)
            self._claims[lease.id] = episodes
            self._worker.start(replace(lease, example=example, note=spec))

    def poll(self) -> list[Verdict]:
        """Let the rewards work for a moment, and return the verdicts that are ready."""
        verdicts = self._verdicts
        self._verdicts = []
        accepted: dict[Lease, Verdict] = {}
        to_verify: dict[Lease, list[Call]] = {}
        for group in self._worker.poll():
            lease = group.lease
            claims = self._claims.pop(lease.id, None)
            if claims is None:
                continue  # it was forgotten
            mismatch = self._find_mismatch(group, claims)
            if mismatch is not None:
                verdicts.append(Rejection(lease, mismatch))
                continue

            calls = [call for claim in claims for call in claim.calls]
            if not self._has_versions_of(calls):
                # A slow reward can outlast an older version.
                accepted[lease] = Group(lease, lease.version, dropped=STALE)
                continue
            accepted[lease] = group
            if calls:
                _take_candidates(group, calls)
                to_verify[lease] = calls

        for rejection in self._verify(to_verify):
            accepted[rejection.lease] = rejection
        return [*verdicts, *accepted.values()]

    def _find_mismatch(self, group: Group, claims: list[Trajectory]) -> str | None:
        """Say how a worker's calls fail to be the answers to the run's own requests, if they do."""
        if not claims:
            return None  # no worker had a part in it
        for episode, claim in zip(trajectories(group), claims, strict=True):
            if _requests_of(episode) != _requests_of(claim):
                return "is to another prompt or seed"
            for call, claimed in zip(episode.calls, claim.calls, strict=True):
                if call.tokens != claimed.tokens or call.end_reason == CUT_SHORT:
                    return "does not end where the model ended it"
                if self._verifier and not _is_checkable(claimed):
                    return "lacks what verification needs"
        return None

    def _has_versions_of(self, calls: list[Call]) -> bool:
        return all(version in self._manifests for call in calls for _, version in call.versions)

    def _verify(self, calls_by_lease: dict[Lease, list[Call]]) -> list[Rejection]:
        """Return a rejection for each group that is too far from the verifier's computation."""
        if self._verifier is None or not calls_by_lease:
            return []
        started = time.perf_counter()
        all_distances = self._verifier.distances(list(calls_by_lease.values()), self._versions)
        rejections = []
        for lease, distances in zip(calls_by_lease, all_distances, strict=True):
            author = self._authors[lease.id]
            distance, why = self._running_distances.judge(author, distances)
            self._largest_distance = max(self._largest_distance, distance)
            if distance > self._tolerance:
                # The worker is barred, but may be let back in.
                self._running_distances.forget(author)
                numbers = f"distance {distance:.3g}; remote.verify_tolerance is {self._tolerance:g}"
                rejections.append(Rejection(lease, f"{why} ({numbers})"))
        self._verify_seconds += time.perf_counter() - started
        return rejections

    def forget(self, lease: Lease) -> None:
        """Drop all that it holds about a lease, and stop any scoring of it."""
        self._sent.pop(lease.id, None)
        self._authors.pop(lease.id, None)
        self._verdicts = [verdict for verdict in self._verdicts if verdict.lease != lease]
        if lease.id in self._claims:
            del self._claims[lease.id]
            self._worker.abort(lease, STALE)

    def metrics(self) -> Metrics:
        """Return what verification has taken and found since the last call."""
        if self._verifier is None:
            return {}
        metrics = {
            "verify_seconds": self._verify_seconds,
            "verify_distance": self._largest_distance,
        }
        self._verify_seconds = 0.0
        self._largest_distance = 0.0
        return metrics


def _verdict_on_task(lease: Lease, episodes: list[Trajectory]) -> Verdict:
    """Accept a task's episodes, unless all failed. That may be the worker's fault, or the row's."""
    group = group_of(lease, episodes)
    failure = episodes[0].failure
    if failure and group.dropped:
        return Rejection(lease, f"failed:\n{failure.detail}", group)
    return group


def _presampled_reply(claim: Trajectory) -> PresampledReply:
    if not claim.calls:
        # The worker says that the prompt was refused. Then it is here too, so any token will do.
        return PresampledReply([0], [0.0], early_end_reason=CUT_SHORT)
    call = claim.calls[0]
    return PresampledReply(
        call.tokens, call.logprobs, call.versions, claim.origin, early_end_reason=CUT_SHORT
    )


def _take_candidates(group: Group, claimed_calls: list[Call]) -> None:
    """Give the run's own calls the candidates that the worker recorded for the same tokens."""
    calls = [call for episode in trajectories(group) for call in episode.calls]
    for call, claimed in zip(calls, claimed_calls, strict=True):
        call.extras.update(pick(claimed.extras, CANDIDATE_EXTRAS))


def _requests_of(episode: Trajectory) -> list[tuple[list[int], str, float]]:
    return [(call.context, call.seed, call.temperature) for call in episode.calls]


def _is_checkable(call: Call) -> bool:
    checks = call.extras.get(CHECK_LOGPROBS, [])
    if len(checks) != len(call.tokens):
        return False
    return all(len(token_checks) == CHECKS_PER_TOKEN for token_checks in checks)
