"""How much better an episode was than its alternatives."""

import torch


def group_advantages(rewards: torch.Tensor) -> torch.Tensor:
    """GRPO: one row's rewards [episodes], standardised. Equal rewards, or a single one, give exactly zero."""
    if len(rewards) < 2 or torch.allclose(rewards, rewards[0], rtol=1e-12, atol=0):  # sums differ by rounding
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)
