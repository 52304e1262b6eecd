"""What each sampled token counts for. Decided within its group, so that packing cannot change the gradient."""

import torch

from treadle.algorithms.advantages import group_advantages
from treadle.errors import RunFailed
from treadle.lm.episodes import Call, scored
from treadle.runtime.groups import Group


def assign_credit(group: Group) -> dict[Call, float]:
    """Each call's advantage, which is its episode's."""
    credits: dict[Call, float] = {}
    episodes = scored(group)
    advantages = group_advantages(torch.tensor([episode.reward for episode in episodes], dtype=torch.float64))
    for episode, advantage in zip(episodes, advantages.tolist(), strict=True):
        episode.advantage = advantage
        credits |= dict.fromkeys(episode.calls, advantage)
    if any(len(call.logprobs) != len(call.tokens) for call in credits):
        raise RunFailed("The engine returned tokens without their log-probabilities, which training needs.")
    return credits
