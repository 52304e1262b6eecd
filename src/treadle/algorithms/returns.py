"""Returns along rollouts. Every tensor is [steps, lanes].

`next_values` is the value of what a step led to: 0 after termination, and that of the final observation after a time
limit. `goes_on` is false where the next step belongs to another episode.
"""

import torch


def discounted_sums(terms: torch.Tensor, decays: torch.Tensor) -> torch.Tensor:
    """sums[t] = terms[t] + decays[t] * sums[t + 1]"""
    sums, decays, span = terms.clone(), decays.clone(), 1
    while span < len(terms):  # each round doubles the steps that a sum covers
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
    """Advantages and the critic's targets (Schulman et al., 2016)."""
    advantages = discounted_sums(
        rewards + gamma * next_values - values, gamma * lam * goes_on.to(values.dtype)
    )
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
    """The same for actions that an older policy took (Espeholt et al., 2018). The advantages include their weights."""
    weights = ratios.clamp(max=1)
    errors = discounted_sums(
        weights * (rewards + gamma * next_values - values), gamma * lam * weights * goes_on
    )
    return errors, errors + values  # with every cap at 1, the paper's advantage is this same sum


def n_step(
    rewards: torch.Tensor, goes_on: torch.Tensor, gamma: float, n: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each step's discounted sum of up to n rewards, and how many it has: fewer where its episode or rollout ends."""
    sums, counts, is_open = (
        rewards.clone(),
        torch.ones_like(rewards, dtype=torch.long),
        torch.ones_like(goes_on),
    )
    for ahead in range(1, min(n, len(rewards))):
        is_open = is_open[:-1] & goes_on[ahead - 1 : -1]
        sums[:-ahead] += gamma**ahead * rewards[ahead:] * is_open
        counts[:-ahead] += is_open
    return sums, counts


def value_bounds(
    rewards: torch.Tensor, terminated: torch.Tensor, gamma: float
) -> tuple[float, float]:
    """The least and the most that a state can be worth, with no rewards beyond these. A terminal one comes once."""

    def most(rewards: torch.Tensor) -> float:
        repeated, last = (
            (rewards * own).max().clamp(min=0).item() for own in (~terminated, terminated)
        )
        return last + repeated / max(1 - gamma, 1 / len(rewards))

    return -most(-rewards), most(rewards)
