"""How much better an episode was than its alternatives."""

import torch


def group_advantages(rewards: torch.Tensor) -> torch.Tensor:
    """GRPO: one row's rewards [episodes], standardised. Equal rewards, or a single one, give exactly zero."""
    if len(rewards) < 2 or torch.allclose(rewards, rewards[0], rtol=1e-12, atol=0):  # sums differ by rounding
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)


def turn_advantages(rewards: torch.Tensor, discount: float) -> torch.Tensor:
    """For each turn, the discounted sum of its own and later turns' advantages (after multi-turn GRPO).

    `rewards` is [episodes, turns], NaN where there is none. A turn is compared with the same turn of other episodes.
    """
    advantages = torch.zeros_like(rewards)
    for turn in reversed(range(rewards.shape[1])):
        given = ~rewards[:, turn].isnan()
        advantages[given, turn] = group_advantages(rewards[given, turn])
        if turn + 1 < rewards.shape[1]:
            advantages[:, turn] += discount * advantages[:, turn + 1]
    return advantages


def gated(rewards: torch.Tensor, outcomes: torch.Tensor, gate: float) -> torch.Tensor:
    """G-RA (arXiv 2508.10548): below the gate an episode loses its turns' bonuses. Penalties stay, or failing pays."""
    return torch.where(outcomes[:, None] < gate, rewards.clamp(max=0), rewards)


def running_advantage(reward: float, earlier: torch.Tensor) -> float:
    """For an episode without a group: against the rewards before it."""
    return group_advantages(torch.cat([earlier, earlier.new_tensor([reward])]))[-1].item()
