"""What a remote worker is told about a lease, and the checks that its answer must pass before anything reads it."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from treadle.lm.model.head import LEAST_LOGPROB
from treadle.lm.model.vision import ImageEncoder
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.settings import MIN_TEMPERATURE
from treadle.lm.trajectory import FILTERED, Call, Origin, Trajectory, codec
from treadle.runtime.groups import LOST, PROBE, STALE, TIMED_OUT, TRAIN, Lease
from treadle.tasks.chat import Schema
from treadle.tasks.data.chat_columns import read_template_kwargs
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.messages import Message, images_in

LARGEST_NUMBER = 1e30  # so that no sum or square overflows
OF_THE_RUN = (LOST, STALE, TIMED_OUT, FILTERED)  # reasons for a drop
MARKS = (
    "task",
    "advantage",
    "given_advantage",
    "role_advantages",
    "had_loss",
    "shaping",
    "masked",
    "left_out",
)


@dataclass
class Note:
    """Only a task gets its row. Rewards run beside the learner, so answers never leave it."""

    brief: GroupSpec
    task: str
    prompt: str | list[Message]
    row: dict[str, Any]
    system: str = ""
    tools: tuple[Schema, ...] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, brief: GroupSpec, example: Example, row: dict[str, Any]) -> "Note":
        return cls(
            brief,
            example.task,
            example.prompt,
            row,
            example.system,
            example.tools,
            example.template_kwargs,
        )

    def to_json(self) -> Any:
        return _NOTE.dump_python(self, mode="json")

    @staticmethod
    def from_json(value: Any) -> "Note":
        note = _NOTE.validate_python(value)
        if not all(image.startswith("data:") for image in images_in(note.prompt)):
            raise ValueError(
                "the run asks this worker to read an image from its disk or from the web"
            )
        read_template_kwargs(
            note.template_kwargs
        )  # refuses what is more than a template's variables
        return note

    @property
    def example(self) -> Example:
        return Example(
            "a remote row",
            Row(self.row),
            self.prompt,
            task=self.task,
            system=self.system,
            tools=self.tools,
            template_kwargs=self.template_kwargs,
        )


_NOTE = TypeAdapter(Note)


class Bounds(NamedTuple):
    """Of one policy's calls."""

    vocabulary: int
    context: int
    image_encoder: ImageEncoder | None
    is_trained: bool = True


def checked_episodes(
    payload: Any,
    note: Note,
    bounds: Callable[[str], Bounds | None],
    versions: Collection[int],
    lease: Lease,
) -> list[Trajectory]:
    """Raises a ValueError whose text continues "its answer ..."."""
    try:
        episodes: list[Trajectory] = codec().decode(payload) or []
        json.dumps(codec().encode(episodes), allow_nan=False)
    except (ValueError, TypeError, OverflowError):
        raise ValueError("is malformed") from None
    if len(episodes) != len(note.brief.members):
        raise ValueError(f"has {len(episodes)} episodes in place of {len(note.brief.members)}")
    for episode in episodes:
        allowed = [
            own for own in versions if own >= lease.version or episode.origin == Origin.OLDER
        ]
        faults = [*_episode_faults(episode, note)]
        faults += [
            fault
            for call in episode.calls
            for fault in _call_faults(call, bounds(call.policy), allowed)
        ]
        trained = [
            call for call in episode.calls if (own := bounds(call.policy)) and own.is_trained
        ]
        if lease.work.split in (TRAIN, PROBE) and any(
            call.temperature < MIN_TEMPERATURE for call in trained
        ):
            faults.append("a temperature that cannot be trained at")
        if faults:
            raise ValueError(f"has {faults[0]}")
    return episodes


def _episode_faults(episode: Trajectory, note: Note) -> Iterator[str]:
    blank = Trajectory(task=note.task)
    if any(getattr(episode, mark) != getattr(blank, mark) for mark in MARKS):
        yield "an episode with marks that only the run may set"
    if episode.origin not in (
        (Origin.SAMPLED, Origin.OLDER) if note.brief.older_share else (Origin.SAMPLED,)
    ):
        yield "an episode of another origin"
    if (failure := episode.failure) and (
        failure.reason in OF_THE_RUN or not re.fullmatch(r"\w{1,40}", failure.reason)
    ):
        yield "a failure that a task cannot have"
    if not 0 <= episode.drafted <= episode.tokens:
        yield "more drafted tokens than tokens"
    if not episode.failure and (episode.reward is None or not episode.calls):
        yield "an episode that neither failed nor has a reward and a call"
    if not all(
        0 <= place < len(episode.calls) for place in (*episode.turns, *episode.conversations)
    ):
        yield "a turn that has no call"
    if (episode.calls and not episode.messages) or not all(map(_is_message, episode.messages)):
        yield "messages that are not text"
    rewards = [episode.reward, *episode.role_rewards.values(), *episode.parts.values()]
    numbers = [
        *rewards,
        *(own for turn in episode.turns.values() for own in turn),
        *episode.logged.values(),
    ]
    if any(abs(number) > LARGEST_NUMBER for number in numbers if isinstance(number, float)):
        yield "a number that is far too large"


def _is_message(message: Message) -> bool:
    is_text = all(isinstance(message.get(key), str) for key in ("role", "content"))
    return is_text and isinstance(message.get("images", []), list)


def _call_faults(call: Call, bounds: Bounds | None, versions: Collection[int]) -> Iterator[str]:
    if not bounds or call.routes or call.is_foreign or not 0 <= call.temperature < LARGEST_NUMBER:
        yield "a call that this run cannot have made"
    elif not (
        call.context and call.tokens and len(call.context) + len(call.tokens) <= bounds.context
    ):
        yield "a call that is empty or too long"
    elif len(call.logprobs) != len(call.tokens) or not all(
        LEAST_LOGPROB <= own <= 1e-3 for own in call.logprobs
    ):
        yield "log-probabilities that do not fit its tokens"
    elif not all(0 <= place < len(call.tokens) for place in (*call.forced, *dict(call.versions))):
        yield "marks beyond its tokens"
    elif not _are_in_order(call.versions) or not all(
        version in versions for _, version in call.versions
    ):
        yield "tokens from a version that it should not have used"
    elif min(call.tokens) < 0 or max(call.context + call.tokens) >= bounds.vocabulary:
        yield "tokens that the model does not have"
    elif not {token for token in call.context if token < 0} <= _image_tokens(
        call, bounds.image_encoder
    ):
        yield "images that do not fit its tokens"


def _are_in_order(stretches: list[tuple[int, int]]) -> bool:
    return (
        bool(stretches)
        and stretches[0][0] == 0
        and all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(stretches))
    )


def _image_tokens(call: Call, image_encoder: ImageEncoder | None) -> set[int]:
    """Only data URLs, since any other would be read from this machine."""
    return {
        token
        for url in call.images
        if image_encoder and url.startswith("data:")
        for token in image_encoder.placeholder_ids(url)
    }
