"""What each sampled token counts for. Decided within its group, so that packing cannot change the gradient."""

from typing import NamedTuple

import torch

from treadle.algorithms.advantages import group_advantages
from treadle.errors import RunFailed
from treadle.lm.episodes import Call, scored
from treadle.runtime.groups import Group


class Credit(NamedTuple):
    advantage: float
    share: float  # of its episode's loss, for one token


def assign_credit(group: Group) -> dict[Call, Credit]:
    """Each call's credit is its episode's. As in GRPO, episodes count equally whatever their length."""
    credits: dict[Call, Credit] = {}
    episodes = scored(group)
    advantages = group_advantages(torch.tensor([episode.reward for episode in episodes], dtype=torch.float64))
    for episode, advantage in zip(episodes, advantages.tolist(), strict=True):
        episode.advantage = advantage
        credits |= dict.fromkeys(episode.calls, Credit(advantage, 1 / episode.tokens))
    if any(len(call.logprobs) != len(call.tokens) for call in credits):
        raise RunFailed("The engine returned tokens without their log-probabilities, which training needs.")
    return credits
