"""Figures and records from language groups."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import Any

from treadle.lm.chat.detokenize import Detokenizer
from treadle.lm.trajectory import FILTERED, UNNAMED, Origin, Trajectory, scored, trajectories
from treadle.runtime.episodes import EpisodeRecord
from treadle.runtime.groups import STALE, TRAIN, Group, Metrics
from treadle.tasks.messages import IMAGE_MARK, images_in

UNLOGGED = (
    "routes",
    "witnesses",
    "is_foreign",
)  # only the learner and the verifier read them, and routes are large


def mean(values: Iterable[float]) -> float | None:
    return fmean(items) if (items := list(values)) else None


def metrics(groups: list[Group]) -> Metrics:
    """Rewards are those of the episodes that were sampled without help, whatever was then kept of them."""
    everything = [episode for group in groups for episode in scored(group)]
    rollouts = [episode for episode in everything if episode.is_rollout]
    episodes = [episode for episode in rollouts if not episode.hinted]
    calls = [call for episode in rollouts or everything for call in episode.calls]
    named = defaultdict(list)
    for episode in episodes:
        if episode.task and episode.reward is not None:
            named[f"task/{episode.task}/reward"].append(episode.reward)
        if given := [turn.reward for turn in episode.turns.values() if turn.reward is not None]:
            named["turn_reward"].append(sum(given))
        for name, value in episode.parts.items():
            named[f"reward/{name}"].append(value)
        for name, value in episode.logged.items():
            if isinstance(value, float):
                named[f"log/{name}"].append(value)
    named |= _by_role(episodes)
    reasons = [
        episode.failure.reason
        for group in groups
        for episode in trajectories(group)
        if episode.failure
    ]
    failures = Counter(f"excluded/{reason}" for reason in reasons if reason != STALE)
    return {
        "reward": mean(episode.reward for episode in episodes if episode.reward is not None),
        **{key: fmean(values) for key, values in named.items()},
        "completion_tokens": mean(episode.tokens for episode in rollouts or everything),
        "truncated": mean(call.end_reason == "truncated" for call in calls),
        "entropy": mean(
            own for episode in rollouts for call in episode.calls for own in call.neg_logprobs
        ),
        **(
            {"calls": len(calls) / len(rollouts)}
            if any(episode.turns for episode in rollouts)
            else {}
        ),
        "episodes": len(rollouts or everything),
        **(
            _of_training(groups, everything, rollouts)
            if any(g.lease.work.split == TRAIN for g in groups)
            else {}
        ),
        "excluded": failures.total(),
        **failures,
    }


def held_out_rewards(groups: list[Group]) -> list[list[float | None]]:
    """Return the reward of each episode of each row, with None for one that was excluded or cut short."""
    rewards = [[episode.reward for episode in scored(group)] for group in groups]
    return [
        row + [None] * (len(trajectories(group)) - len(row))
        for row, group in zip(rewards, groups, strict=True)
    ]


def _by_role(episodes: list[Trajectory]) -> dict[str, list[Any]]:
    named, roles = (
        dict[str, list[Any]](),
        sorted({role for episode in episodes for role in episode.roles}),
    )
    for role in roles if any(roles) else ():
        calls = [[call for call in episode.calls if call.role == role] for episode in episodes]
        values: dict[str, list[Any]] = {
            "reward": [
                episode.reward_of(role) for episode, own in zip(episodes, calls, strict=True) if own
            ],
            "calls": list(map(len, calls)),
            "tokens": [len(call.tokens) for own in calls for call in own],
            "truncated": [call.end_reason == "truncated" for own in calls for call in own],
        }
        named |= {f"role/{role or UNNAMED}/{key}": own for key, own in values.items()}
    return named


def _of_training(
    groups: list[Group], everything: list[Trajectory], rollouts: list[Trajectory]
) -> Metrics:
    origins = Counter(episode.origin for episode in everything)
    occasional: Metrics = {
        "replayed": origins[Origin.REPLAYED] + origins[Origin.OLDER],
        "foreign": origins[Origin.FOREIGN],
        "supervised": origins[Origin.SUPERVISED],
        "left_out": sum(episode.left_out or episode.masked for episode in rollouts),
        "drafted_tokens": sum(episode.drafted for episode in rollouts)
        / (sum(own.tokens for own in rollouts) or 1),
        "temperature": mean(episode.calls[0].temperature for episode in rollouts),
    }
    metrics = {key: value for key, value in occasional.items() if value}
    if hinted := [episode.reward or 0 for episode in rollouts if episode.hinted]:
        metrics |= {"hinted": len(hinted), "hinted_reward": fmean(hinted)}
    return metrics | {
        "rollouts": sum(episode.is_rollout for group in groups for episode in trajectories(group))
    }


def records(
    speller_of: Callable[[str], Detokenizer], groups: list[Group], step: int
) -> list[EpisodeRecord]:
    """Each policy has its own speller."""
    return [
        _record(step, group, member, episode, speller_of)
        for group in groups
        for member, episode in enumerate(trajectories(group))
    ]


def _calls(
    episode: Trajectory, is_trained: bool, speller_of: Callable[[str], Detokenizer]
) -> Iterator[dict[str, Any]]:
    had_loss = {role: iter(own) for role, own in episode.had_loss.items() if is_trained}
    for call in episode.calls:
        pieces = (
            speller_of(call.policy).pieces(call.tokens) if call.context else []
        )  # a provider gives no ids
        trained = next(had_loss.get(call.role, iter(())), False)
        unsampled: dict[str, Any] = {"logprobs": []} if episode.origin == Origin.SUPERVISED else {}
        logged = {key: value for key, value in vars(call).items() if key not in UNLOGGED}
        yield logged | {"text": "".join(pieces), "pieces": pieces, "trained": trained, **unsampled}


def _prompt(episode: Trajectory) -> str:
    messages = next(iter(episode.conversations.values()), episode.messages)
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    first = replies[-len(episode.calls) :][:1]
    return (
        messages[max(0, first[0] - 1)]["content"].replace(IMAGE_MARK, "[image] ") if first else ""
    )


def _has_images(episode: Trajectory) -> bool:
    return bool(images_in(episode.messages)) or any(call.images for call in episode.calls)


def _with_images_apart(value: Any, images: dict[str, str]) -> Any:
    """A digest stands for each, so that the log can keep it once."""
    if isinstance(value, str) and value.startswith("data:image/"):
        images[digest := f"sha256:{hashlib.sha256(value.encode()).hexdigest()}"] = value
        return digest
    if isinstance(value, dict):
        return {key: _with_images_apart(item, images) for key, item in value.items()}
    return (
        [_with_images_apart(item, images) for item in value] if isinstance(value, list) else value
    )


def _record(
    step: int,
    group: Group,
    member: int,
    episode: Trajectory,
    speller_of: Callable[[str], Detokenizer],
) -> EpisodeRecord:
    split, row, epoch = group.lease.work
    is_trained = bool(episode.role_advantages) and not (
        episode.left_out or episode.masked or group.dropped
    )
    detail = {
        "epoch": epoch,
        "advantage": episode.advantage,
        "origin": episode.origin,
        "hinted": episode.hinted,
        "trained": is_trained,
        "parts": episode.parts,
        "logged": episode.logged,
        "error": episode.failure.detail if episode.failure else None,
        "messages": episode.messages,
        "calls": list(_calls(episode, is_trained, speller_of)),
        "turns": [{"call": index, **turn._asdict()} for index, turn in episode.turns.items()],
        "task": episode.task or None,
    }
    if any(episode.roles):
        detail["roles"] = {
            role: {
                "reward": episode.reward_of(role),
                "advantage": episode.role_advantages.get(role),
            }
            for role in episode.roles
        }
        detail["conversations"] = [
            {"call": index, "messages": own} for index, own in episode.conversations.items()
        ]
    images: dict[str, str] = {}
    detail = (
        _with_images_apart(detail, images) | {"images": images} if _has_images(episode) else detail
    )
    cut_short = None if group.dropped == FILTERED else group.dropped
    end_reason = (
        episode.failure.reason if episode.failure else cut_short or episode.calls[-1].end_reason
    )
    reward = None if cut_short else episode.reward
    completion = episode.messages[-1]["content"] if episode.messages else ""
    record = EpisodeRecord(
        step, split, row, member, reward, end_reason, completion, detail, _prompt(episode)
    )
    roles = list(filter(None, episode.roles))
    return record._replace(
        advantage=episode.advantage, length=episode.tokens, task=episode.task, roles=roles
    )
