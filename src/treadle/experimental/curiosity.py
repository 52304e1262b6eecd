"""Random network distillation (Burda et al., 2019): a bonus for reaching unfamiliar observations.

A predictor learns to imitate a fixed random network, and errs most where it has seen least.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from treadle.control.fragments import Fragment, flatten_steps
from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.on_policy import OnPolicy
from treadle.control.learners.optimiser import FlatAdam
from treadle.control.networks.encoders import Encoder
from treadle.control.networks.inputs import Tensors, normalisers_in
from treadle.control.networks.mlp import MLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team, select
from treadle.runtime.groups import Metrics
from treadle.runtime.system.ranks import Ranks

WIDTHS = (64, 64, 32)
MINIBATCH_SIZE = 128
EPOCHS = 2


def with_curiosity(algorithm: type[OnPolicy]) -> type[OnPolicy]:
    """Return a subclass of an on-policy algorithm that adds the bonus to its rewards."""
    return type(f"Curious{algorithm.__name__}", (_CuriosityBonus, algorithm), {})


class _CuriosityBonus(OnPolicy):
    """Adds the bonus to a rollout's rewards, before the algorithm learns from them."""

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.curiosity = Novelty(team, network, ranks)

    def learn(self, fragment: Fragment, context: UpdateContext) -> Metrics:
        """Learn from the rewards and their bonuses, and add the mean bonus to the metrics."""
        bonuses = self.settings.curiosity * self.curiosity.score_and_learn(fragment, context)
        metrics = super().learn(replace(fragment, rewards=fragment.rewards + bonuses), context)
        metrics["curiosity"] = bonuses[fragment.valid].mean().item()
        return metrics


def _random_network(team: Team, network: NetworkSettings) -> nn.Module:
    encoder = Encoder(team.parts, network.model_copy(update={"normalise_observations": True}))
    body = MLP([encoder.width, *WIDTHS], last_gain=1.0)
    return nn.Sequential(encoder, body).to(network.device)


class Novelty(nn.Module):
    """Scores observations by the error of the predictor, `guess`, against the target, `riddle`."""

    mean_error: torch.Tensor  # over the run
    rollouts: torch.Tensor

    def __init__(self, team: Team, network: NetworkSettings, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self.riddle = _random_network(team, network).requires_grad_(False)
        self.guess = _random_network(team, network)
        self.optimiser = FlatAdam(self.guess.parameters(), max_norm=torch.inf, ranks=ranks)
        self.register_buffer("mean_error", torch.zeros((), device=network.device))
        self.register_buffer("rollouts", torch.zeros((), device=network.device))

    def score_and_learn(self, fragment: Fragment, context: UpdateContext) -> torch.Tensor:
        """Return how new each step's outcome was, [steps, slots], where the run's mean is 1."""
        next_observations = flatten_steps(fragment.next_observations())
        rows = fragment.valid.flatten().nonzero()[:, 0]
        if self.rollouts == 0:
            # Without statistics, the first errors would set a false scale.
            for normaliser in normalisers_in(self):
                normaliser.observe(next_observations[normaliser.key][rows])
        order = torch.randperm(len(rows), generator=context.generator, device=rows.device)
        batches = rows[order].split(MINIBATCH_SIZE)

        errors = torch.zeros_like(fragment.rewards).flatten()
        with torch.no_grad():
            for batch in batches:
                errors[batch] = self._errors(select(next_observations, batch))

        for _ in range(EPOCHS):
            for batch in batches:
                share = batch[self._ranks.rank :: self._ranks.size]
                loss = self._errors(select(next_observations, share)).sum() / len(batch)
                self.optimiser.minimise(loss, context.lr)

        self.rollouts += 1
        self.mean_error.lerp_(errors[rows].mean(), 1 / self.rollouts)
        return errors.view_as(fragment.rewards) / self.mean_error.clamp(min=1e-12)

    def _errors(self, observations: Tensors) -> torch.Tensor:
        return (self.guess(observations) - self.riddle(observations)).square().mean(1)
