"""Figures and records from language groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean

from treadle.lm.episodes import DEMONSTRATED, Trajectory, scored, trajectories
from treadle.runtime.episodes import EpisodeRecord
from treadle.runtime.groups import STALE, Group, Metrics


def mean(values: Iterable[float]) -> float | None:
    return fmean(items) if (items := list(values)) else None


def figures(groups: list[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in scored(group)]
    calls = [call for episode in episodes for call in episode.calls]
    sampled = [call for call in calls if call.end_reason != DEMONSTRATED]
    surprises = [-p for call in sampled for p, chosen in zip(call.logprobs, call.chosen, strict=False) if chosen]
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
    reasons = [episode.failure.reason for group in groups for episode in trajectories(group) if episode.failure]
    failures = Counter(f"excluded/{reason}" for reason in reasons if reason != STALE)
    return {
        "reward": mean(episode.reward for episode in episodes if episode.reward is not None),
        **{key: fmean(values) for key, values in named.items()},
        "completion_tokens": mean(episode.tokens for episode in episodes),
        "truncated": mean(call.end_reason == "truncated" for call in calls),
        "entropy": mean(surprises),  # its unbiased estimate
        **({"calls": len(calls) / len(episodes)} if any(episode.turns for episode in episodes) else {}),
        "episodes": len(episodes),
        "excluded": failures.total(),
        **failures,
    }


def records(groups: list[Group], step: int) -> list[EpisodeRecord]:
    return [
        _record(step, group, member, episode) for group in groups for member, episode in enumerate(trajectories(group))
    ]


def _record(step: int, group: Group, member: int, episode: Trajectory) -> EpisodeRecord:
    split, row, epoch = group.lease.work
    detail = {
        "epoch": epoch,
        "advantage": episode.advantage,
        "parts": episode.parts,
        "logged": episode.logged,
        "error": episode.failure.detail if episode.failure else None,
        "messages": episode.messages,
        "calls": [vars(call) for call in episode.calls],
        "turns": [{"call": index, **turn._asdict()} for index, turn in episode.turns.items()],
        "task": episode.task or None,
    }
    end_reason = episode.failure.reason if episode.failure else group.dropped or episode.calls[-1].end_reason
    reward = None if group.dropped else episode.reward
    completion = episode.messages[-1]["content"] if episode.messages else ""
    return EpisodeRecord(step, split, row, member, reward, end_reason, completion, detail)
