"""An actor and a critic that learn from each rollout once, and forget it."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch

from treadle.algorithms.losses import ratio
from treadle.algorithms.returns import discounted_sums
from treadle.control.fragments import Fragment, flat
from treadle.control.learners.algorithm import Algorithm, UpdateContext
from treadle.control.learners.curiosity import Curiosity
from treadle.control.learners.optimiser import Optimiser
from treadle.control.networks.critics import StateValue
from treadle.control.networks.inputs import Tensors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team, select
from treadle.runtime.groups import Metrics
from treadle.runtime.ranks import Ranks

ASSESSED_NUMBERS = 2**24  # of observations in one forward pass


class Assessment(NamedTuple):
    """A fragment under the learner's weights before the update. Each is [steps, lanes]."""

    rewards: torch.Tensor
    values: torch.Tensor
    next_values: torch.Tensor
    goes_on: torch.Tensor
    logprobs: torch.Tensor
    ratios: torch.Tensor  # to the worker's probabilities


class OnPolicy(Algorithm):
    mean_square_return: torch.Tensor
    returns_seen: torch.Tensor

    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        self.critic = StateValue(team, network, self.actor.width).to(self.device)
        self.optimiser = Optimiser(self.parameters(), settings.max_grad_norm, ranks, eps=1e-5)
        normalise_images = bool(network.normalise_images)
        self.curiosity = (
            Curiosity(team, self.device, ranks, normalise_images) if settings.curiosity else None
        )
        self.register_buffer(
            "mean_square_return", torch.ones((), dtype=torch.float64, device=self.device)
        )
        self.register_buffer(
            "returns_seen", torch.zeros((), dtype=torch.float64, device=self.device)
        )

    def estimate(
        self, before: Assessment, valid: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Advantages, and the critic's targets."""
        raise NotImplementedError

    def policy_losses(
        self, logprobs: torch.Tensor, before: torch.Tensor, advantages: torch.Tensor
    ) -> torch.Tensor:
        raise NotImplementedError

    def trained_actions(self, fragment: Fragment) -> torch.Tensor:
        """Those whose log-probabilities `policy_losses` gets."""
        return fragment.actions

    def learn(self, fragment: Fragment, turn: UpdateContext) -> Metrics:
        if not self.curiosity:
            return self._learn(fragment, turn)
        bonuses = self.settings.curiosity * self.curiosity.marvel(fragment, turn)
        metrics = self._learn(replace(fragment, rewards=fragment.rewards + bonuses), turn)
        return metrics | {"curiosity": bonuses[fragment.valid].mean().item()}

    def _learn(self, fragment: Fragment, turn: UpdateContext) -> Metrics:
        settings, head, valid = self.settings, self.actor.head, fragment.valid
        observations, actions = (
            flat(fragment.observations),
            self.trained_actions(fragment).flatten(0, 1),
        )
        with torch.no_grad():
            before, entropies = self.assess(fragment)
            advantages, targets = self.estimate(before, valid)
            advantages = (
                advantages * ~fragment.overridden
            )  # they say nothing of the policy's own choices
        table = torch.stack([before.logprobs, advantages, targets, valid]).flatten(1)
        norms = []
        for rows, lanes, count in self._minibatches(valid, turn.generator):
            seen = {key: values.index_select(0, rows) for key, values in observations.items()}
            old_logprobs, advantage, target, is_valid = table.index_select(1, rows)
            features, _ = self._features(seen, fragment, lanes)
            parameters = self.actor.decide(features, seen)
            losses = self.policy_losses(
                head.assess(parameters, actions.index_select(0, rows)), old_logprobs, advantage
            )
            losses = losses.add(
                (self.critic(features, seen) - target).square(), alpha=settings.value_coef
            )
            if settings.entropy_coef:
                losses = losses.sub(head.entropy(parameters), alpha=settings.entropy_coef)
            norms.append(self.optimiser.minimise(losses.dot(is_valid / count), turn.lr))

        errors, spread = (targets - before.values)[valid], targets[valid].var(correction=0).item()
        distances = (before.logprobs - fragment.logprobs).abs()
        fresh, stale = distances[valid & fragment.is_fresh], distances[valid & ~fragment.is_fresh]
        return {
            "grad_norm": fmean(norms),
            "entropy": entropies[valid].mean().item(),
            "value_loss": errors.square().mean().item(),
            "explained_variance": 1 - errors.var(correction=0).item() / spread if spread else None,
            "logprob_gap": fresh.mean().item() if len(fresh) else None,
            **({"logprob_drift": stale.mean().item()} if len(stale) else {}),
        }

    def _features(
        self, seen: Tensors, fragment: Fragment, lanes: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.actor.memory_size:
            return self.actor.features(seen, fragment.memory)
        return self.actor.features(
            seen, fragment.memory[0, lanes], fragment.goes_on[:, lanes].flatten()
        )

    def _minibatches(
        self, valid: torch.Tensor, generator: torch.Generator
    ) -> Iterator[tuple[torch.Tensor, Any, int]]:
        """This rank's rows of the flat fragment, their lanes if they are whole, and all ranks' valid rows."""
        grid = torch.arange(valid.numel(), device=self.device).view(valid.shape)
        units = valid.any(0).nonzero()[:, 0] if self.actor.memory_size else grid[valid]
        parts = min(
            len(units), -(-valid.numel() // (self.settings.minibatch_size or valid.numel()))
        )
        for _ in range(self.settings.update_epochs or 1):
            for part in units[
                torch.randperm(len(units), generator=generator, device=self.device)
            ].tensor_split(parts):
                own = self._share(part)
                if self.actor.memory_size:
                    yield grid[:, own].flatten(), own, int(valid[:, part].sum())
                else:
                    yield own, None, len(part)

    def assess(self, fragment: Fragment) -> tuple[Assessment, torch.Tensor]:
        """And the entropies."""
        steps, lanes = fragment.valid.shape
        numbers = sum(values[:, 0].numel() for values in fragment.observations.values())
        width, columns = max(1, ASSESSED_NUMBERS // numbers), []
        for own in (slice(first, first + width) for first in range(0, lanes, width)):
            seen = flat(select(fragment.observations, (slice(steps), own)))
            features, memories = self._features(seen, fragment, own)
            parameters, head = self.actor.decide(features, seen), self.actor.head
            logprobs = head.assess(parameters, fragment.actions[:, own].flatten(0, 1))
            results = [self.critic(features, seen), logprobs, head.entropy(parameters)]
            results += [memories] if self.actor.memory_size else []
            columns.append([result.unflatten(0, (steps, -1)) for result in results])
        values, logprobs, entropies, *memory = (
            torch.cat(parts, 1) for parts in zip(*columns, strict=True)
        )

        def value_after(seen: Tensors, places: Any) -> torch.Tensor:
            return self.critic(
                self.actor.features(seen, memory[0][places] if memory else fragment.memory)[0], seen
            )

        next_values = torch.cat(
            [values[1:], value_after(select(fragment.observations, -1), -1)[None]]
        )
        if len(fragment.ends):
            next_values[tuple(fragment.ends.T)] = value_after(
                fragment.finals, tuple(fragment.ends.T)
            )
        rewards, ratios = (
            self._scaled_rewards(fragment),
            ratio(logprobs.detach() - fragment.logprobs),
        )
        next_values *= ~fragment.terminated
        return Assessment(
            rewards, values, next_values, fragment.goes_on, logprobs, ratios
        ), entropies

    def _scaled_rewards(self, fragment: Fragment) -> torch.Tensor:
        if self.settings.normalise_rewards:
            returns = discounted_sums(fragment.rewards, self.settings.gamma * fragment.goes_on)[
                fragment.valid
            ]
            self.returns_seen += len(returns)
            self.mean_square_return.lerp_(
                returns.double().square().mean(), len(returns) / self.returns_seen
            )
        return fragment.rewards / (self.mean_square_return.sqrt().item() or 1)


def standardised(values: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    deviation, mean = torch.std_mean(values[valid], correction=0)
    return (values - mean) / (deviation + 1e-8)
