"""The run's side of a remote worker's lease.

Of a row that rewards score, only the sampled tokens are taken. They are given to a worker of the run's own, which has
no engine, so that the prompt, the seeds, the ending and the rewards are all the run's.
A task's episodes are taken whole.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.gumbel import CHECKS_PER_TOKEN
from treadle.lm.engine.requests import Engine, Generation
from treadle.lm.rollout.presampled import CUT_SHORT
from treadle.lm.rollout.sampler import EngineSampler
from treadle.lm.rollout.specs import PresampledReply
from treadle.lm.rollout.worker import LanguageWorker
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Call, Trajectory, group_of, trajectories
from treadle.remote.payloads import Bounds, Note, checked_episodes
from treadle.remote.verification import Records, Verifier
from treadle.runtime.groups import STALE, Group, Lease, Metrics, Rejection
from treadle.runtime.transfer.manifest import Manifest
from treadle.runtime.transfer.receiver import Fetch, Receiver
from treadle.runtime.weights import Version, Weights
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.images import image_source
from treadle.tasks.messages import images_in


class _NoEngine:
    busy = False

    def step(self) -> list[Generation]:
        return []


def given_only(renderer: Renderer, settings: PromptSettings) -> EngineSampler:
    unused = cast(Engine, _NoEngine()), cast(Weights, None)
    return EngineSampler(*unused, renderer, settings)


class LanguageValidator:
    def __init__(
        self,
        worker: LanguageWorker,
        renderer: Renderer,
        bounds: Callable[[str], Bounds | None],
        *,
        window: int,
        image_columns: Sequence[str] = (),
        verifier: Verifier | None = None,
        tolerance: float = 1.0,
    ) -> None:
        """Tokens can be from the versions of the last `window` steps."""
        self._worker, self._renderer, self._bounds, self._window = worker, renderer, bounds, window
        self._verifier, self._tolerance, self._receiver = verifier, tolerance, Receiver()
        self._image_columns = image_columns
        self._manifests: dict[int, Manifest] = {}
        self._versions: dict[int, Version] = {}
        self._notes: dict[int, tuple[Note, Example]] = {}  # by lease
        self._claims: dict[int, list[Trajectory]] = {}  # of those that are being scored
        self._authors, self._records = dict[int, str](), Records()
        self._verdicts: list[Group | Rejection] = []
        self._seconds = self._distance = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._claims or self._verdicts)

    def offer(self, manifests: Sequence[Manifest], fetch: Fetch) -> None:
        newest = manifests[-1].step
        kept = {
            step: own
            for step, own in self._manifests.items()
            if newest - self._window <= step < newest
        }
        self._manifests = kept | {manifest.step: manifest for manifest in manifests}
        if self._verifier:
            self._versions = {
                own.step: own
                for own in self._receiver.receive(list(self._manifests.values()), fetch)
            }

    def describe(self, lease: Lease) -> Any:
        brief = self._worker.spec_of(lease)
        example = lease.example
        if not brief.needs_sampling or (shown := self._with_inlined_images(example)) is None:
            self._claims[lease.id] = []
            self._worker.start(lease)
            return None
        note = Note.of(
            brief, shown, self._travelling(example.row) if self._is_task(example) else {}
        )
        self._notes[lease.id] = note, shown
        return note.to_json()

    def _travelling(self, row: Row) -> dict[str, Any]:
        """With its images as data URLs. One that cannot be read is left for the task to fail on."""

        def inlined(image: Any) -> Any:
            try:
                return self._renderer.inlined(image_source(image, row.folder))
            except ValueError:
                return image if isinstance(image, str) else None

        images = {own: row[own] for own in map(row.find, self._image_columns) if own}
        return dict(row) | {
            key: list(map(inlined, own)) if isinstance(own, list) else inlined(own)
            for key, own in images.items()
        }

    def _is_task(self, example: Example) -> bool:
        return self._worker.code.scorers[example.task].task is not None

    def _with_inlined_images(self, example: Example) -> Example | None:
        """None if one cannot be read, which the run's own worker then finds too."""
        if isinstance(example.prompt, str) or not images_in(example.prompt):
            return example
        inlined = self._renderer.inlined
        try:
            prompt = [
                m | {"images": list(map(inlined, m["images"]))} if "images" in m else m
                for m in example.prompt
            ]
        except ValueError:
            return None
        return replace(example, prompt=prompt)

    def examine(self, lease: Lease, worker: str, payload: Any) -> None:
        (note, example), self._authors[lease.id] = self._notes[lease.id], worker
        try:
            episodes = checked_episodes(payload, note, self._bounds, self._manifests, lease)
        except ValueError as error:
            self._verdicts.append(Rejection(lease, str(error)))
            return
        if self._is_task(example):
            group, failure = group_of(lease, episodes), episodes[0].failure
            verdict = (
                Rejection(lease, f"failed:\n{failure.detail}", group)
                if failure and group.dropped
                else group
            )
            self._verdicts.append(verdict)
        elif any(episode.reward or episode.turns or episode.role_rewards for episode in episodes):
            self._verdicts.append(Rejection(lease, "has rewards, which only the run gives"))
        else:
            members = [
                replace(m, given=_given(claim))
                for m, claim in zip(note.brief.members, episodes, strict=True)
            ]
            self._claims[lease.id] = episodes
            spec = replace(note.brief, members=members)
            self._worker.start(replace(lease, example=example, note=spec))

    def poll(self) -> list[Group | Rejection]:
        verdicts, self._verdicts, unverified = self._verdicts, [], list[tuple[Group, list[Call]]]()
        for group in self._worker.poll():
            if (claims := self._claims.pop(group.lease.id, None)) is None:
                continue
            try:
                calls = (
                    _matched(group, claims, has_witnesses=bool(self._verifier)) if claims else []
                )
            except ValueError as error:
                verdicts.append(Rejection(group.lease, str(error)))
            else:
                unverified.append((group, calls))
        return verdicts + self._verified(unverified)

    def _verified(self, groups: list[tuple[Group, list[Call]]]) -> list[Group | Rejection]:
        verdicts: dict[Lease, Group | Rejection] = {group.lease: group for group, _ in groups}
        due = {group.lease: calls for group, calls in groups if calls}
        for lease, calls in list(due.items()):  # a slow reward can outlast an older version
            if not all(
                version in self._manifests for call in calls for _, version in call.versions
            ):
                verdicts[lease] = Group(lease, lease.version, dropped=STALE)
                del due[lease]
        if self._verifier and due:
            started = time.perf_counter()
            for lease, distances in zip(
                due, self._verifier.distances(list(due.values()), self._versions), strict=True
            ):
                distance, why = self._records.judge(self._authors[lease.id], distances)
                self._distance = max(self._distance, distance)
                if distance > self._tolerance:
                    self._records.forget(self._authors[lease.id])  # in case it is let back in
                    metrics = (
                        f"distance {distance:.3g}; remote.verify_tolerance is {self._tolerance:g}"
                    )
                    verdicts[lease] = Rejection(lease, f"{why} ({metrics})")
            self._seconds += time.perf_counter() - started
        return list(verdicts.values())

    def forget(self, lease: Lease) -> None:
        self._notes.pop(lease.id, None)
        self._authors.pop(lease.id, None)
        self._verdicts = [verdict for verdict in self._verdicts if verdict.lease != lease]
        if self._claims.pop(lease.id, None) is not None:
            self._worker.abort(lease, STALE)

    def metrics(self) -> Metrics:
        metrics = {"verify_seconds": self._seconds, "verify_distance": self._distance}
        self._seconds = self._distance = 0.0
        return metrics if self._verifier else {}


def _given(claim: Trajectory) -> PresampledReply:
    """Without a call it is any token, since the prompt should then be refused here too."""
    if not claim.calls:
        return PresampledReply([0], [0.0])
    call = claim.calls[0]
    return PresampledReply(call.tokens, call.logprobs, call.versions, claim.origin)


def _matched(group: Group, claims: list[Trajectory], *, has_witnesses: bool) -> list[Call]:
    """The worker's calls, once they are known to be the answers to the run's own requests."""
    for episode, claim in zip(trajectories(group), claims, strict=True):
        ours, theirs = (
            [(c.context, c.seed, c.temperature) for c in own.calls] for own in (episode, claim)
        )
        if ours != theirs:
            raise ValueError("is to another prompt or seed")
        for call, claimed in zip(episode.calls, claim.calls, strict=True):
            if call.tokens != claimed.tokens or call.end_reason == CUT_SHORT:
                raise ValueError("does not end where the model ended it")
            if has_witnesses and list(map(len, claimed.witnesses)) != [CHECKS_PER_TOKEN] * len(
                call.tokens
            ):
                raise ValueError("lacks what verification needs")
    return [call for claim in claims for call in claim.calls]
