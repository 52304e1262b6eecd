"""The parts of SAO (arXiv 2607.07508), which learns from one episode a row, with a critic."""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import nn

from treadle.algorithms.advantages import undiscounted_gae
from treadle.algorithms.losses import ratio
from treadle.algorithms.sequences import sequence_sums
from treadle.runtime.settings import Share


def adaptive_gae(
    token_rewards: torch.Tensor,
    values: torch.Tensor,
    episodes: torch.Tensor,
    *,
    gae_lambda: Share | Literal["adaptive"] = "adaptive",
    whitened: bool = True,
) -> torch.Tensor:
    """Return GAE [tokens], with a lambda that grows with the length of the episode."""
    if gae_lambda != "adaptive":
        return undiscounted_gae(token_rewards, values, episodes, gae_lambda, whitened=whitened)
    lengths = sequence_sums(torch.ones_like(values), episodes)
    lambdas = 1 - 1 / (1.5 * lengths)
    return undiscounted_gae(token_rewards, values, episodes, lambdas, whitened=whitened)


def window(
    logprobs: torch.Tensor,
    sampler_logprobs: torch.Tensor,
    advantages: torch.Tensor,
    *,
    low: Share = 0.3,
    high: NonNegativeFloat = 5.0,
) -> torch.Tensor:
    """Weight each token by its ratio to the sampler while that is inside a window, and else by 0.

    Unlike PPO's clip, the window acts whatever the sign of the advantage.
    """
    ratios = ratio(logprobs.detach() - sampler_logprobs)
    is_inside = (ratios > 1 - low) & (ratios < 1 + high)
    return -ratios * is_inside * advantages * logprobs


@dataclass(frozen=True)
class AttentionFreezer:
    """Keeps the critic's attention layers as they started, if `critic_attention` is false."""

    trains_attention: bool

    def __call__(self, model: nn.Module) -> set[nn.Parameter]:
        """Return the parameters whose copies the critic must not train."""
        frozen: set[nn.Parameter] = set()
        if self.trains_attention:
            return frozen
        for module in model.modules():
            if type(module).__name__.endswith("Attention"):
                frozen.update(module.parameters())
        return frozen
