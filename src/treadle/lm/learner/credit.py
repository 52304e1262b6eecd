"""What each sampled token counts for. Decided over the whole batch, so that packing cannot change the gradient."""

from typing import NamedTuple

import torch

from treadle.algorithms.advantages import group_advantages
from treadle.errors import RunFailed
from treadle.lm.episodes import Call, scored
from treadle.runtime.groups import Group


class Credit(NamedTuple):
    advantage: float
    share: float  # of the batch's loss, for one token


def assign_credit(groups: list[Group]) -> tuple[dict[Call, Credit], float]:
    """Each call's credit, which is its episode's, and the share of groups that have any advantage.

    As in GRPO, episodes count equally whatever their length, also those whose advantage is zero.
    """
    credits: dict[Call, Credit] = {}
    informative, batch_size = 0, sum(len(scored(group)) for group in groups)
    for episodes in map(scored, groups):
        advantages = group_advantages(torch.tensor([episode.reward for episode in episodes], dtype=torch.float64))
        informative += bool(advantages.any())
        for episode, advantage in zip(episodes, advantages.tolist(), strict=True):
            episode.advantage = advantage
            credits |= dict.fromkeys(episode.calls, Credit(advantage, 1 / (episode.tokens * batch_size)))
    if any(len(call.logprobs) != len(call.tokens) for call in credits):
        raise RunFailed("The engine returned tokens without their log-probabilities, which training needs.")
    return credits, informative / len(groups)
