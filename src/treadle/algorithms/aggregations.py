"""How tokens' losses become one number: a weighted sum, over a denominator that spans the batch.

Each entry is given the `lengths` [episodes] of one group. It returns the weight of each episode's
tokens, and the group's share of the denominator. The division comes last, so a learner can start
on a group before the rest of the batch has arrived.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch


class GroupWeights(NamedTuple):
    """What one group counts for in the batch's loss."""

    token_weights: torch.Tensor  # [episodes]: the weight of each of the episode's tokens
    denominator_share: torch.Tensor | float


def token_mean(lengths: torch.Tensor) -> GroupWeights:
    """Average over all the batch's tokens."""
    return GroupWeights(torch.ones_like(lengths), lengths.sum())


def episode_mean(lengths: torch.Tensor) -> GroupWeights:
    """Average within each episode, and then over the episodes."""
    return GroupWeights(1 / lengths, len(lengths))


def episode_sum(lengths: torch.Tensor) -> GroupWeights:
    """Sum within each episode, and then average over the episodes."""
    return GroupWeights(torch.ones_like(lengths), len(lengths))


def prompt_mean(lengths: torch.Tensor) -> GroupWeights:
    """Average within each group, and then over the groups."""
    return GroupWeights(torch.ones_like(lengths) / lengths.sum(), 1)


def prompt_sum(lengths: torch.Tensor) -> GroupWeights:
    """Sum within each episode, average within each group, and then average over the groups."""
    return GroupWeights(torch.ones_like(lengths) / len(lengths), 1)


def constant(lengths: torch.Tensor, max_tokens: int) -> GroupWeights:
    """Divide the sum by `max_tokens` for each episode, whatever its length (Dr. GRPO)."""
    return GroupWeights(torch.ones_like(lengths), len(lengths) * max_tokens)


AGGREGATIONS: dict[str, Callable[..., GroupWeights]] = {
    "token_mean": token_mean,
    "episode_mean": episode_mean,
    "episode_sum": episode_sum,
    "prompt_mean": prompt_mean,
    "prompt_sum": prompt_sum,
    "constant": constant,
}
