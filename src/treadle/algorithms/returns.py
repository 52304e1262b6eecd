"""Returns and advantages along rollouts. Every tensor is [steps] or [steps, environments].

`next_values` is the value of what a step led to: 0 after termination, and the value of the final
observation after a time limit. `goes_on` is false where the next step belongs to another episode.
"""

import torch


def discounted_sums(terms: torch.Tensor, decays: torch.Tensor) -> torch.Tensor:
    """Return the sums that satisfy sums[t] = terms[t] + decays[t] * sums[t + 1]."""
    sums = terms.clone()
    decays = decays.clone()
    # Each round doubles the steps that a sum covers, so there is no Python loop over the steps.
    span = 1
    while span < len(terms):
        sums[:-span] += decays[:-span] * sums[span:]
        decays[:-span] = decays[:-span] * decays[span:]
        span *= 2
    return sums


def gae(
    rewards: torch.Tensor,
    values: torch.Tensor,
    next_values: torch.Tensor,
    goes_on: torch.Tensor,
    gamma: float,
    lam: float | torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return generalised advantage estimates and the critic's targets (Schulman et al., 2016)."""
    td_errors = rewards + gamma * next_values - values
    advantages = discounted_sums(td_errors, gamma * lam * goes_on.to(values.dtype))
    return advantages, advantages + values


def vtrace(
    rewards: torch.Tensor,
    values: torch.Tensor,
    next_values: torch.Tensor,
    goes_on: torch.Tensor,
    ratios: torch.Tensor,
    gamma: float,
    lam: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return advantages and the critic's targets for actions that an older policy took.

    This is V-trace (Espeholt et al., 2018). `ratios` are the learner's probabilities over that
    policy's. The advantages already include their importance weights.
    """
    weights = ratios.clamp(max=1)
    td_errors = rewards + gamma * next_values - values
    # With every cap at 1, the paper's advantage and its correction of the value are the same sum.
    advantages = discounted_sums(weights * td_errors, gamma * lam * weights * goes_on)
    return advantages, advantages + values


def n_step(
    rewards: torch.Tensor,
    goes_on: torch.Tensor,
    gamma: float,
    n: int,
    durations: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each step's discounted sum of up to `n` rewards, and how many rewards it has.

    It has fewer where its episode or the rollout ends. With `durations`, each step discounts what
    follows by gamma to the power of its own.
    """
    sums = rewards.clone()
    counts = torch.ones_like(rewards, dtype=torch.long)
    in_same_episode = torch.ones_like(goes_on)
    elapsed = torch.zeros_like(rewards)
    for ahead in range(1, min(n, len(rewards))):
        in_same_episode = in_same_episode[:-1] & goes_on[ahead - 1 : -1]
        discounts: float | torch.Tensor = gamma**ahead
        if durations is not None:
            elapsed = elapsed[:-1] + durations[ahead - 1 : -1]
            discounts = gamma**elapsed
        sums[:-ahead] += discounts * rewards[ahead:] * in_same_episode
        counts[:-ahead] += in_same_episode
    return sums, counts


def value_bounds(
    rewards: torch.Tensor, terminated: torch.Tensor, gamma: float
) -> tuple[float, float]:
    """Return the least and the most that a state can be worth, if no reward lies beyond these."""
    lowest = -_highest_value(-rewards, terminated, gamma)
    return lowest, _highest_value(rewards, terminated, gamma)


def _highest_value(rewards: torch.Tensor, terminated: torch.Tensor, gamma: float) -> float:
    """Return the worth of the best reward at every step, and of the best terminal reward once."""
    best_repeated = (rewards * ~terminated).max().clamp(min=0).item()
    best_terminal = (rewards * terminated).max().clamp(min=0).item()
    return best_terminal + best_repeated / max(1 - gamma, 1 / len(rewards))
