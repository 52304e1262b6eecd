"""What a remote worker is told about a lease, and the checks on its answer.

An answer must pass these before anything else reads it.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from treadle.lm.engine.requests import Sampling
from treadle.lm.model.head import LEAST_LOGPROB
from treadle.lm.model.vision import ImageEncoder
from treadle.lm.rollout.extras import CALL_EXTRAS, SPEC_EXTRAS, CallExtra, SpecExtra
from treadle.lm.rollout.specs import EpisodeSpec, GroupSpec, call_key
from treadle.lm.settings import MIN_TEMPERATURE
from treadle.lm.trajectory import FILTERED, ORIGINS, Call, Origin, Trajectory, codec
from treadle.remote.candidates import check_candidates
from treadle.runtime.groups import LOST, PROBE, STALE, TIMED_OUT, TRAIN, Lease
from treadle.tasks.chat import Schema
from treadle.tasks.data.chat_columns import read_template_kwargs
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.events.storing import are_stored_events
from treadle.tasks.messages import Message, images_in

LARGEST_NUMBER = 1e30  # so that no sum or square overflows
LARGEST_LOGPROB = 1e-3  # rounding can take one just above 0
# The reasons for a drop, and the fields of an episode, that only the run may set.
RESERVED_REASONS = (LOST, STALE, TIMED_OUT, FILTERED)
RESERVED_FIELDS = (
    "task",
    "advantage",
    "given_advantage",
    "role_advantages",
    "had_loss",
    "is_retry",
    "is_branch",
    "shaping",
    "masked",
    "left_out",
)


@dataclass
class Note:
    """All that a remote worker is told about one lease.

    Only a task gets its row. Rewards run beside the learner, so their answers never leave it.
    """

    spec: GroupSpec
    task: str
    prompt: str | list[Message]
    row: dict[str, Any]
    system: str = ""
    tools: tuple[Schema, ...] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: GroupSpec, example: Example, row: dict[str, Any]) -> "Note":
        """Return the note for an example, with `row` in place of its own columns."""
        return cls(
            spec,
            example.task,
            example.prompt,
            row,
            example.system,
            example.tools,
            example.template_kwargs,
        )

    def to_json(self) -> Any:
        """Return it as JSON values."""
        return _adapter(Note).dump_python(self, mode="json")

    @staticmethod
    def from_json(value: Any) -> "Note":
        """Read a note on a worker. It raises ValueError for one that the worker must not follow."""
        note: Note = _adapter(Note).validate_python(value)
        _check_extras(note.spec.extras, SPEC_EXTRAS)
        for episode in note.spec.episodes:
            _check_extras(episode.extras, SPEC_EXTRAS)
            replies = [episode.presampled, *episode.repeated]
            if any(reply and reply.origin not in ORIGINS for reply in replies):
                raise ValueError("it holds a reply of an unknown origin")
        if not all(image.startswith("data:") for image in images_in(note.prompt)):
            raise ValueError(
                "the run asks this worker to read an image from its disk or from the web"
            )
        # This refuses anything that is more than a template's variables.
        read_template_kwargs(note.template_kwargs)
        return note

    @property
    def example(self) -> Example:
        """Return the example that the worker rolls out."""
        return Example(
            "a remote row",
            Row(self.row),
            self.prompt,
            task=self.task,
            system=self.system,
            tools=self.tools,
            template_kwargs=self.template_kwargs,
        )


class Bounds(NamedTuple):
    """The limits that one policy's calls keep to."""

    vocabulary: int  # token ids
    context: int  # tokens
    image_encoder: ImageEncoder | None
    is_trained: bool = True
    training_sampling: Sampling = Sampling()  # says which candidates are recorded


# Given a policy's name, returns its bounds, or None if the run has no such policy.
BoundsOf = Callable[[str], Bounds | None]


def checked_episodes(
    payload: Any, note: Note, bounds_of: BoundsOf, versions: Collection[int], lease: Lease
) -> list[Trajectory]:
    """Return a worker's answer as episodes. `versions` are those that workers may still hold.

    It raises a ValueError whose text continues "its answer ...".
    """
    episodes = _decoded(payload)
    expected = len(note.spec.episodes)
    if len(episodes) != expected:
        raise ValueError(f"has {len(episodes)} episodes in place of {expected}")
    for episode, spec in zip(episodes, note.spec.episodes, strict=True):
        _check_episode(episode, note)
        _check_scores(episode)
        _check_events(episode)
        _check_calls(episode, bounds_of, versions, lease)
        _check_stretches(episode, spec)
    return episodes


def _decoded(payload: Any) -> list[Trajectory]:
    try:
        episodes: list[Trajectory] = codec().decode(payload) or []
        json.dumps(codec().encode(episodes), allow_nan=False)
        for episode in episodes:
            for call in episode.calls:
                _check_extras(call.extras, CALL_EXTRAS)
    except (ValueError, TypeError, OverflowError):
        raise ValueError("is malformed") from None
    if not all(episode.origin in ORIGINS for episode in episodes):
        raise ValueError("is malformed")
    return episodes


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _check_extras(extras: dict[str, Any], table: Mapping[str, SpecExtra | CallExtra]) -> None:
    """Raise ValueError unless the table knows each name, and each value is of its type."""
    for name, value in extras.items():
        if name not in table:
            raise ValueError(f"this version does not know the extra {name!r:.40}")
        _adapter(table[name].annotation).validate_python(value, strict=True)


def _check_episode(episode: Trajectory, note: Note) -> None:
    blank = Trajectory(task=note.task)
    if any(getattr(episode, name) != getattr(blank, name) for name in RESERVED_FIELDS):
        raise ValueError("has an episode with marks that only the run may set")
    if episode.origin != Origin.SAMPLED and episode.traits.allowed_by not in note.spec.extras:
        raise ValueError("has an episode of another origin")
    if episode.failure and not _is_tasks_reason(episode.failure.reason):
        raise ValueError("has a failure that a task cannot have")
    _check_meaning_of_extras(episode)
    if not episode.failure and (episode.reward is None or not episode.calls):
        raise ValueError("has an episode that neither failed nor has a reward and a call")
    call_indices = [*episode.turns, *episode.conversations]
    if not all(0 <= index < len(episode.calls) for index in call_indices):
        raise ValueError("has a turn that has no call")
    lacks_messages = episode.calls and not episode.messages
    messages = list(episode.messages)
    if episode.reply_before_frozen is not None:
        messages.append(episode.reply_before_frozen)
    if lacks_messages or not all(_is_text(message) for message in messages):
        raise ValueError("has messages that are not text")


def _is_tasks_reason(reason: str) -> bool:
    return reason not in RESERVED_REASONS and re.fullmatch(r"\w{1,40}", reason) is not None


def _check_meaning_of_extras(episode: Trajectory) -> None:
    for name in sorted({name for call in episode.calls for name in call.extras}):
        find_fault = CALL_EXTRAS[name].find_fault
        if find_fault is None:
            continue
        fault = find_fault(episode)
        if fault is not None:
            raise ValueError(f"has {fault}")


def _is_text(message: Message) -> bool:
    has_text = all(isinstance(message.get(key), str) for key in ("role", "content"))
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list):
        return False
    if not all(isinstance(call, dict) and "function" in call for call in calls):
        return False
    return has_text and isinstance(message.get("images", []), list)


def _check_scores(episode: Trajectory) -> None:
    values = [episode.reward, *episode.role_rewards.values(), *episode.parts.values()]
    values += episode.logged.values()
    for turn in episode.turns.values():
        values += [turn.reward, turn.seconds]
    if any(abs(value) > LARGEST_NUMBER for value in values if isinstance(value, float)):
        raise ValueError("has a number that is far too large")


def _check_events(episode: Trajectory) -> None:
    is_in_failure = episode.failure is not None and bool(episode.failure.events)
    if is_in_failure or not are_stored_events(episode.events, len(episode.calls)):
        raise ValueError("has events that a task cannot have recorded")


def _check_calls(
    episode: Trajectory, bounds_of: BoundsOf, versions: Collection[int], lease: Lease
) -> None:
    if episode.origin == Origin.SAMPLED:
        versions = [version for version in versions if version >= lease.version]
    is_training = lease.work.split in (TRAIN, PROBE)
    trained_calls = []
    for call in episode.calls:
        bounds = bounds_of(call.policy)
        if bounds is None or call.routes or not 0 <= call.temperature < LARGEST_NUMBER:
            raise ValueError("has a call that this run cannot have made")
        _check_tokens(call, bounds, versions)
        if bounds.is_trained:
            trained_calls.append(call)
        sampling = Sampling()
        if is_training and bounds.is_trained:
            sampling = bounds.training_sampling
        check_candidates(call, sampling, bounds.vocabulary)

    if is_training and any(call.temperature < MIN_TEMPERATURE for call in trained_calls):
        raise ValueError("has a temperature that cannot be trained at")


def _check_tokens(call: Call, bounds: Bounds, versions: Collection[int]) -> None:
    length = len(call.tokens)
    if not call.context or length == 0 or len(call.context) + length > bounds.context:
        raise ValueError("has a call that is empty or too long")

    are_logprobs = all(LEAST_LOGPROB <= logprob <= LARGEST_LOGPROB for logprob in call.logprobs)
    if len(call.logprobs) != length or not are_logprobs:
        raise ValueError("has log-probabilities that do not fit its tokens")

    positions = [*call.forced, *(first for first, _ in call.versions)]
    if not all(0 <= position < length for position in positions):
        raise ValueError("has marks beyond its tokens")
    if not all(version in versions for _, version in call.versions):
        raise ValueError("has tokens from a version that it should not have used")

    if min(call.tokens) < 0 or max(call.context + call.tokens) >= bounds.vocabulary:
        raise ValueError("has tokens that the model does not have")
    placeholders = {token for token in call.context if token < 0}
    if not placeholders <= _image_placeholders(call, bounds.image_encoder):
        raise ValueError("has images that do not fit its tokens")


def _check_stretches(episode: Trajectory, spec: EpisodeSpec) -> None:
    """Check that each reply goes on from any given beginning, with ever newer versions."""
    for call in episode.calls:
        given = _given_tokens(call, spec)
        if call.tokens[: len(given)] != given:
            raise ValueError("does not go on from the tokens that it was given")
        firsts = [first for first, _ in call.versions]
        # The beginning may come from another worker, which had newer weights than this one.
        own_versions = [version for first, version in call.versions if first >= len(given)]
        if not (firsts[:1] == [0] and _rises(firsts) and _rises(own_versions)):
            raise ValueError("has tokens from a version that it should not have used")


def _given_tokens(call: Call, spec: EpisodeSpec) -> list[int]:
    """Return the tokens that the plan gave a call. A task may go another way than planned."""
    if spec.presampled is None:
        return []
    if not spec.presampled.call_key:
        return spec.presampled.tokens
    for reply in [spec.presampled, *spec.repeated]:
        is_same_call = reply.call_key == call_key(call.role, call.context)
        if is_same_call and call.tokens[: len(reply.tokens)] == reply.tokens:
            return reply.tokens
    return []


def _rises(numbers: list[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(numbers))


def _image_placeholders(call: Call, image_encoder: ImageEncoder | None) -> set[int]:
    """Return the ids that stand for a call's images."""
    placeholders: set[int] = set()
    if image_encoder is None:
        return placeholders
    for url in call.images:
        # Any other kind of URL would be read from this machine.
        if url.startswith("data:"):
            placeholders.update(image_encoder.placeholder_ids(url))
    return placeholders
