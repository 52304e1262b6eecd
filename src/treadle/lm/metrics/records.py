"""Turns language groups into the records that `episodes.db` keeps."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from treadle.lm.chat.detokenize import Detokenizer
from treadle.lm.metrics.row_details import row_details
from treadle.lm.trajectory import FILTERED, Origin, Trajectory, trajectories
from treadle.runtime.groups import Group, Work
from treadle.runtime.storage.episodes import EpisodeRecord
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import IMAGE_MARK, images_in

# Only the learner and optional methods read these fields of a call, and they can be large.
UNLOGGED = ("routes", "extras")

# Given a policy's name, returns what turns that policy's tokens into text.
DetokenizerOf = Callable[[str], Detokenizer]


def records(
    detokenizer_of: DetokenizerOf,
    groups: list[Group],
    step: int,
    example_of: Callable[[Work], Example | None] = lambda work: None,
) -> list[EpisodeRecord]:
    """Return a record for each episode of the groups. `example_of` finds a group's row."""
    result = []
    for group in groups:
        about_row = row_details(example_of(group.lease.work))
        for member, episode in enumerate(trajectories(group)):
            record = _record(step, group, member, episode, detokenizer_of)
            record.detail.update(about_row)
            result.append(record)
    return result


def end_reason(episode: Trajectory, group: Group) -> str:
    """Return why an episode ended. It counts as truncated if any of its replies was."""
    if episode.failure:
        return episode.failure.reason
    if group.dropped not in (None, FILTERED) or not episode.calls:
        return str(group.dropped)
    if episode.is_truncated:
        return "truncated"
    return episode.calls[-1].end_reason


def _record(
    step: int, group: Group, member: int, episode: Trajectory, detokenizer_of: DetokenizerOf
) -> EpisodeRecord:
    was_cut_short = group.dropped not in (None, FILTERED)
    return EpisodeRecord(
        step=step,
        split=group.lease.work.split,
        row=group.lease.work.row,
        member=member,
        reward=None if was_cut_short else episode.reward,
        end_reason=end_reason(episode, group),
        completion=episode.last_reply,
        detail=_detail(group, episode, detokenizer_of),
        prompt=_first_prompt(episode),
        advantage=episode.advantage,
        length=episode.tokens,
        task=episode.task,
        roles=[role for role in episode.roles if role],
    )


def _detail(group: Group, episode: Trajectory, detokenizer_of: DetokenizerOf) -> dict[str, Any]:
    """Return all that has no column of its own, as JSON."""
    is_set_aside = episode.left_out or episode.masked or group.dropped
    is_trained = bool(episode.role_advantages) and not is_set_aside
    detail = {
        "epoch": group.lease.work.epoch,
        "advantage": episode.advantage,
        "origin": episode.origin,
        "hinted": episode.hinted,
        "is_retry": episode.is_retry,
        "is_branch": episode.is_branch,
        "trained": is_trained,
        "parts": episode.parts,
        "logged": episode.logged,
        "error": episode.failure.detail if episode.failure else None,
        "messages": episode.messages,
        "calls": _call_details(episode, detokenizer_of, is_trained=is_trained),
        "turns": [{"call": index, **turn._asdict()} for index, turn in episode.turns.items()],
        "task": episode.task or None,
    }
    if episode.events:
        detail["events"] = episode.events
    if any(episode.roles):
        detail |= _role_details(episode)
    if images_in(episode.messages) or any(call.images for call in episode.calls):
        images: dict[str, str] = {}
        detail = _replace_images(detail, images)
        detail["images"] = images
    return detail


def _call_details(
    episode: Trajectory, detokenizer_of: DetokenizerOf, *, is_trained: bool
) -> list[dict[str, Any]]:
    # For each role, this says of one call after another whether it had a loss.
    had_loss: dict[str, Iterator[bool]] = {}
    if is_trained:
        had_loss = {role: iter(flags) for role, flags in episode.had_loss.items()}

    details = []
    for call in episode.calls:
        pieces: list[str] = []
        # A call to a provider has no token ids.
        if call.context:
            pieces = detokenizer_of(call.policy).pieces(call.tokens)
        detail = {key: value for key, value in vars(call).items() if key not in UNLOGGED}
        detail["text"] = "".join(pieces)
        detail["pieces"] = pieces
        detail["trained"] = False
        if call.role in had_loss:
            detail["trained"] = next(had_loss[call.role], False)
        if episode.origin == Origin.SUPERVISED:
            detail["logprobs"] = []
        details.append(detail)
    return details


def _role_details(episode: Trajectory) -> dict[str, Any]:
    roles = {
        role: {"reward": episode.reward_of(role), "advantage": episode.role_advantages.get(role)}
        for role in episode.roles
    }
    conversations = [
        {"call": index, "messages": messages} for index, messages in episode.conversations.items()
    ]
    return {"roles": roles, "conversations": conversations}


def _first_prompt(episode: Trajectory) -> str:
    """Return the text of the message that the episode's first reply answered."""
    messages = next(iter(episode.conversations.values()), episode.messages)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        return ""
    # Replies before the episode's own came with the row.
    first_reply = replies[-len(episode.calls) :][0]
    question = messages[max(0, first_reply - 1)]
    return question["content"].replace(IMAGE_MARK, "[image] ")


def _replace_images(value: Any, images: dict[str, str]) -> Any:
    """Return JSON with a digest in place of each image, so that the log can keep each only once.

    The images are added to `images`, by digest.
    """
    if isinstance(value, str) and value.startswith("data:image/"):
        digest = f"sha256:{hashlib.sha256(value.encode()).hexdigest()}"
        images[digest] = value
        return digest
    if isinstance(value, dict):
        return {key: _replace_images(item, images) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_images(item, images) for item in value]
    return value
