"""How much better an episode, or a token, was than its alternatives."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field

from treadle.algorithms.returns import gae
from treadle.algorithms.sequences import goes_on, sequence_sums


def group_mean(rewards: torch.Tensor) -> torch.Tensor:
    """Dr. GRPO: one row's rewards [episodes], centred. Equal rewards, or a single one, give exactly zero."""
    if torch.allclose(rewards, rewards[:1], rtol=1e-12, atol=0):  # sums differ by rounding
        return torch.zeros_like(rewards)
    return rewards - rewards.mean()


def group_std(rewards: torch.Tensor) -> torch.Tensor:
    """GRPO."""
    return group_mean(rewards) / _spread(rewards)


def leave_one_out(rewards: torch.Tensor) -> torch.Tensor:
    """RLOO: each reward less the mean of the others."""
    return group_mean(rewards) * len(rewards) / max(1, len(rewards) - 1)


def batch_std(rewards: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Lite PPO: centred within each group, and scaled by the spread of the batch's rewards."""
    return _by_group(rewards, groups) / _spread(rewards)


def batch_advantage_std(rewards: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """ScaleRL: scaled by the spread that is left after centring."""
    centred = _by_group(rewards, groups)
    return centred / _spread(centred)


def whiten(
    rewards: torch.Tensor, groups: torch.Tensor, lengths: torch.Tensor, *, baseline: bool = False
) -> torch.Tensor:
    """REINFORCE++: standardised over all the batch's tokens. With `baseline`, centred within each group first."""
    return _whitened(_by_group(rewards, groups) if baseline else rewards, lengths)


def token_gae(
    token_rewards: torch.Tensor,
    values: torch.Tensor,
    episodes: torch.Tensor,
    *,
    gae_lambda: Annotated[float, Field(ge=0, le=1)] | Literal["adaptive"] = 1.0,
    whitened: bool = True,
) -> torch.Tensor:
    """Undiscounted, from each sampled token to its episode's next. An adaptive lambda grows with the length (SAO)."""
    ones, continues = torch.ones_like(values), goes_on(episodes)
    decay = (
        1 - 1 / (1.5 * sequence_sums(ones, episodes)) if gae_lambda == "adaptive" else gae_lambda
    )
    advantages, _ = gae(token_rewards, values, values.roll(-1) * continues, continues, 1.0, decay)
    return _whitened(advantages, ones) if whitened else advantages


def _spread(values: torch.Tensor) -> torch.Tensor | float:
    """Never zero."""
    return (values.std() if len(values) > 1 else 0.0) + 1e-6


def _by_group(rewards: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
    return torch.cat([group_mean(own) for own in rewards.split(sizes)])


def _whitened(values: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """As if each value stood `counts` times."""
    if not group_mean(values).any():
        return torch.zeros_like(values)
    centred = values - (values * counts).sum() / counts.sum().clamp(min=1)
    return (
        centred
        * ((centred.square() * counts).sum() / (counts.sum() - 1).clamp(min=1) + 1e-8).rsqrt()
    )


ADVANTAGES: dict[str, Callable[..., torch.Tensor]] = {
    "group_std": group_std,
    "group_mean": group_mean,
    "leave_one_out": leave_one_out,
    "batch_std": batch_std,
    "batch_advantage_std": batch_advantage_std,
    "whiten": whiten,
    "gae": token_gae,
    "adaptive_gae": partial(token_gae, gae_lambda="adaptive"),
    "none": lambda rewards: torch.zeros_like(rewards),
}


def turn_advantages(rewards: torch.Tensor, discount: float) -> torch.Tensor:
    """For each turn, the discounted sum of its own and later turns' advantages (after multi-turn GRPO).

    `rewards` is [episodes, turns], NaN where there is none. A turn is compared with the same turn of other episodes.
    """
    advantages = torch.zeros_like(rewards)
    for turn in reversed(range(rewards.shape[1])):
        given = ~rewards[:, turn].isnan()
        advantages[given, turn] = group_std(rewards[given, turn])
        if turn + 1 < rewards.shape[1]:
            advantages[:, turn] += discount * advantages[:, turn + 1]
    return advantages


def gated(rewards: torch.Tensor, outcomes: torch.Tensor, gate: float) -> torch.Tensor:
    """G-RA (arXiv 2508.10548): below the gate an episode loses its turns' bonuses. Penalties stay, or failing pays."""
    return torch.where(outcomes[:, None] < gate, rewards.clamp(max=0), rewards)


def running_advantage(reward: float, earlier: torch.Tensor) -> float:
    """For an episode without a group: against the rewards before it."""
    return group_std(torch.cat([earlier, earlier.new_tensor([reward])]))[-1].item()
