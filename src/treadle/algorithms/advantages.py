"""How much better an episode, or a token, was than its alternatives.

A function in `ADVANTAGES` asks for its inputs by the names of its parameters:

- `rewards` [episodes], and `lengths` [episodes], the number of tokens that the model chose.
- `groups` [episodes] numbers each episode's group. A function that asks for it sees the whole
  batch, and any other sees one group at a time.
- `token_rewards` [tokens], the critic's `values` [tokens], and `episodes` [tokens], which numbers
  each token's episode. A function that asks for any of these returns an advantage for each token.
"""

from collections.abc import Callable, Mapping

import torch

from treadle.algorithms.returns import gae
from treadle.algorithms.sequences import goes_on
from treadle.runtime.extensions import with_extensions
from treadle.runtime.settings import Share


def group_mean(rewards: torch.Tensor) -> torch.Tensor:
    """Subtract the group's mean (Dr. GRPO). Equal rewards, or a single one, give exactly zero."""
    # Rewards that are sums of the same parts can differ by rounding.
    if torch.allclose(rewards, rewards[:1], rtol=1e-12, atol=0):
        return torch.zeros_like(rewards)
    return rewards - rewards.mean()


def group_std(rewards: torch.Tensor) -> torch.Tensor:
    """Subtract the group's mean, and divide by its standard deviation (GRPO)."""
    return group_mean(rewards) / _nonzero_std(rewards)


def leave_one_out(rewards: torch.Tensor) -> torch.Tensor:
    """Subtract from each reward the mean of the others (RLOO)."""
    return group_mean(rewards) * len(rewards) / max(1, len(rewards) - 1)


def batch_std(rewards: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Centre each group, and divide by the deviation of the batch's rewards (Lite PPO)."""
    return _centre_each_group(rewards, groups) / _nonzero_std(rewards)


def batch_advantage_std(rewards: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Centre each group, and divide by the deviation that is left in the batch (ScaleRL)."""
    centred = _centre_each_group(rewards, groups)
    return centred / _nonzero_std(centred)


def whiten(
    rewards: torch.Tensor, groups: torch.Tensor, lengths: torch.Tensor, *, baseline: bool = False
) -> torch.Tensor:
    """Standardise the rewards over all the batch's tokens (REINFORCE++).

    With `baseline`, each group is centred first.
    """
    if baseline:
        rewards = _centre_each_group(rewards, groups)
    return _standardise(rewards, counts=lengths)


def token_gae(
    token_rewards: torch.Tensor,
    values: torch.Tensor,
    episodes: torch.Tensor,
    *,
    gae_lambda: Share = 1.0,
    whitened: bool = True,
) -> torch.Tensor:
    """Return each token's generalised advantage estimate, without discount (PPO)."""
    return undiscounted_gae(token_rewards, values, episodes, gae_lambda, whitened=whitened)


def no_advantage(rewards: torch.Tensor) -> torch.Tensor:
    """Return zeros, for a run that learns from its KL term alone."""
    return torch.zeros_like(rewards)


ADVANTAGES: Mapping[str, Callable[..., torch.Tensor]] = with_extensions(
    "advantage",
    {
        "group_std": group_std,
        "group_mean": group_mean,
        "leave_one_out": leave_one_out,
        "batch_std": batch_std,
        "batch_advantage_std": batch_advantage_std,
        "whiten": whiten,
        "gae": token_gae,
        "none": no_advantage,
    },
)


def undiscounted_gae(
    token_rewards: torch.Tensor,
    values: torch.Tensor,
    episodes: torch.Tensor,
    gae_lambda: float | torch.Tensor,
    *,
    whitened: bool,
) -> torch.Tensor:
    """Return GAE [tokens], where a step leads from a sampled token to its episode's next one."""
    has_next = goes_on(episodes)
    next_values = values.roll(-1) * has_next
    advantages, _ = gae(token_rewards, values, next_values, has_next, gamma=1.0, lam=gae_lambda)
    if whitened:
        return _standardise(advantages, counts=torch.ones_like(values))
    return advantages


def turn_advantages(rewards: torch.Tensor, discount: float) -> torch.Tensor:
    """Return for each turn the discounted sum of its own and later turns' advantages.

    `rewards` is [episodes, turns], and NaN where a turn has none. A turn is compared with the same
    turn of the other episodes, after multi-turn GRPO.
    """
    turns = rewards.shape[1]
    advantages = torch.zeros_like(rewards)
    for turn in reversed(range(turns)):
        has_reward = ~rewards[:, turn].isnan()
        advantages[has_reward, turn] = group_std(rewards[has_reward, turn])
        if turn + 1 < turns:
            advantages[:, turn] += discount * advantages[:, turn + 1]
    return advantages


def gated(rewards: torch.Tensor, outcomes: torch.Tensor, gate: float) -> torch.Tensor:
    """Remove the positive turn rewards of episodes that end below the gate.

    This is G-RA (arXiv 2508.10548). `rewards` is [episodes, turns], and `outcomes` [episodes].
    Penalties stay, because an episode could otherwise escape them by failing.
    """
    return torch.where(outcomes[:, None] < gate, rewards.clamp(max=0), rewards)


def running_advantage(reward: float, earlier: torch.Tensor) -> float:
    """Return the advantage of an episode that has no group, against the rewards before it."""
    rewards = torch.cat([earlier, earlier.new_tensor([reward])])
    return group_std(rewards)[-1].item()


def _nonzero_std(values: torch.Tensor) -> torch.Tensor | float:
    if len(values) <= 1:
        return 1e-6
    return values.std() + 1e-6


def _centre_each_group(rewards: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    _, sizes = groups.unique_consecutive(return_counts=True)
    return torch.cat([group_mean(group) for group in rewards.split(sizes.tolist())])


def _standardise(values: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Shift and scale to a mean of 0 and a variance of 1, as if each value stood `counts` times."""
    if not group_mean(values).any():
        return torch.zeros_like(values)
    total = counts.sum()
    mean = (values * counts).sum() / total.clamp(min=1)
    centred = values - mean
    variance = (centred.square() * counts).sum() / (total - 1).clamp(min=1)
    return centred * (variance + 1e-8).rsqrt()
