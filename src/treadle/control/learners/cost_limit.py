"""Makes an algorithm keep a `cost_limit`: it learns from reward - multiplier * cost.

One critic learns the value of that difference (Tessler et al., 2019), so the algorithm itself does
not change.
"""

from dataclasses import replace
from typing import Any

import torch

from treadle.control.costs import mean_cost
from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import Algorithm, UpdateContext
from treadle.control.learners.cost_multiplier import CostMultiplier
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.learners.replay import Ring, Transitions
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.runtime.groups import Metrics
from treadle.runtime.system.ranks import Ranks

# The actor answers a new multiplier only after the critic has, which takes many gradient steps.
UPDATES_A_ROUND = 50


def with_cost_limit(algorithm: type[Algorithm]) -> type[Algorithm]:
    """Return a subclass of the algorithm that is charged for its costs."""
    charging = _ChargedInReplay if issubclass(algorithm, OffPolicy) else _ChargedInRollout
    return type(f"CostLimited{algorithm.__name__}", (charging, algorithm), {})


class _Charged(Algorithm):
    """Keeps the multiplier up to date."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.cost_multiplier = CostMultiplier(settings.cost_limit)

    def update_multiplier(
        self, fragment: Fragment, context: UpdateContext, most_rounds: float = 1.0
    ) -> float:
        """Show the multiplier a training step's experience, and return its new value."""
        valid = fragment.valid
        _, env_count = valid.shape
        self.cost_multiplier.observe_steps(fragment.rewards[valid], fragment.costs[valid])
        mean_costs = [mean_cost(episode) for episode in context.episodes]
        self.cost_multiplier.observe_episodes(mean_costs, env_count, most_rounds)
        return self.cost_multiplier.value


class _ChargedInRollout(_Charged):
    """An on-policy algorithm, which uses each rollout once."""

    def learn(self, fragment: Fragment, context: UpdateContext) -> Metrics:
        """Learn from the rollout's rewards less the charge for its costs."""
        multiplier = self.update_multiplier(fragment, context)
        charged = replace(fragment, rewards=fragment.rewards - multiplier * fragment.costs)
        return super().learn(charged, context) | {"cost_multiplier": multiplier}


class _ChargedInReplay(_Charged, OffPolicy):
    """An off-policy algorithm. Old costs are charged at the present multiplier."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        # For each row of the replay buffer, the costs are summed as its rewards are.
        self._costs = torch.zeros_like(self.replay.table.rewards)
        # It is a tensor, so that a recorded gradient step sees it change.
        self._multiplier = torch.zeros((), device=self.device)

    def learn(self, fragment: Fragment, context: UpdateContext) -> Metrics:
        """Learn from replayed rewards less the charge for their costs."""
        updates = (context.env_steps - context.env_steps_before) * self.settings.update_ratio
        multiplier = self.update_multiplier(fragment, context, min(1.0, updates / UPDATES_A_ROUND))
        self._multiplier.fill_(multiplier)
        return super().learn(fragment, context) | {"cost_multiplier": multiplier}

    def store(self, fragment: Fragment) -> None:
        """Put a rollout into the replay buffer, and its costs beside it."""
        super().store(fragment)
        costs = self.to_transitions(replace(fragment, rewards=fragment.costs)).rewards
        self._store_costs(self.replay.latest, costs)
        self._store_costs(self.replay.corrections, costs[fragment.overridden[fragment.valid]])

    def _store_costs(self, ring: Ring, costs: torch.Tensor) -> None:
        """Write the costs of the transitions that the ring was given last."""
        kept = costs[-ring.capacity :].cpu()
        offsets = torch.arange(ring.added - len(kept), ring.added) % ring.capacity
        self._costs[ring.start + offsets] = kept

    def load_batch(self, rows: torch.Tensor) -> Transitions:
        """Return these rows of the replay buffer, with the charge taken from their rewards."""
        batch = super().load_batch(rows)
        costs = self._costs.index_select(0, rows).to(self.device)
        return batch._replace(rewards=batch.rewards - self._multiplier * costs)

    def checkpoint_tensors(self) -> Tensors:
        """Return what the algorithm saves, and the costs of the replay buffer's rows."""
        tensors = super().checkpoint_tensors()
        rings = {"replay": self.replay.latest, "corrections": self.replay.corrections}
        for prefix, ring in rings.items():
            if len(ring):
                tensors[f"{prefix}/costs"] = self._costs[ring.filled]
        return tensors
