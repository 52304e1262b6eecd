"""What each sampled token counts for. It is decided before packing, so that packing cannot change the gradient."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

import torch

from treadle.algorithms.advantages import gated, group_advantages, turn_advantages
from treadle.errors import RunFailed
from treadle.lm.episodes import Call, Trajectory, scored
from treadle.lm.settings import CreditSettings
from treadle.runtime.groups import Group

Credits = dict[Call, float]


def assign_credit(group: Group, settings: CreditSettings) -> Credits:
    """Each call's advantage within its group."""
    if not (episodes := scored(group)):
        return {}
    if any(len(call.logprobs) != len(call.tokens) for episode in episodes for call in episode.calls):
        raise RunFailed("The engine returned tokens without their log-probabilities, which training needs.")
    outcomes = torch.tensor([episode.reward or 0 for episode in episodes], dtype=torch.float64)
    rewards = _turn_rewards(episodes)
    rewards = rewards if settings.gate is None else gated(rewards, outcomes, settings.gate)
    if settings.turns == "sum":
        outcomes, by_turn = outcomes + settings.turn_weight * rewards.nansum(1), torch.zeros_like(rewards)
    else:
        by_turn = settings.turn_weight * turn_advantages(rewards, settings.turn_discount)
    credits: Credits = {}
    for episode, advantage, own in zip(episodes, group_advantages(outcomes).tolist(), by_turn.tolist(), strict=True):
        episode.advantage = advantage if episode.given_advantage is None else episode.given_advantage
        credits |= {call: episode.advantage + more for call, more in zip(episode.calls, own, strict=False)}
    return credits


def _turn_rewards(episodes: list[Trajectory]) -> torch.Tensor:
    rewards = torch.full((len(episodes), max(len(e.calls) for e in episodes)), math.nan, dtype=torch.float64)
    for row, episode in enumerate(episodes):
        for index, turn in episode.turns.items():
            if turn.reward is not None:
                rewards[row, index] = turn.reward
    return rewards


def needs_whole_batch(groups: Iterable[Group], settings: CreditSettings) -> bool:
    return bool(settings.duration_cap) or any(episode.task for group in groups for episode in scored(group))


def across_the_batch(credits: Credits, groups: Iterable[Group], settings: CreditSettings) -> Credits:
    episodes = [episode for group in groups for episode in scored(group)]
    credits = _scaled_by_task(credits, episodes)
    return _by_duration(credits, episodes, settings.duration_cap) if settings.duration_cap else credits


def _scaled_by_task(credits: Credits, episodes: list[Trajectory]) -> Credits:
    """Each task's tokens get advantages of size 1 (after AgentRL). They are not shifted, so that ties stay at zero."""
    by_task, scaled = defaultdict[str, list[Call]](list), dict(credits)
    for episode in episodes:
        by_task[episode.task] += episode.calls if episode.task else []
    for calls in by_task.values():
        if squares := math.fsum(credits[call] ** 2 * len(call.tokens) for call in calls):
            size = math.sqrt(squares / sum(len(call.tokens) for call in calls))
            scaled |= {call: credits[call] / size for call in calls}
    return scaled


def _by_duration(credits: Credits, episodes: list[Trajectory], cap: float) -> Credits:
    """Slow actions count for more, against asynchronous sampling's liking for quick ones (arXiv 2509.01684)."""
    seconds = {episode.calls[index]: turn.seconds for episode in episodes for index, turn in episode.turns.items()}
    if not any(seconds.values()):
        return credits
    mean = fmean(seconds.values())
    return {call: credit * min(seconds.get(call, mean) / mean, cap) for call, credit in credits.items()}
