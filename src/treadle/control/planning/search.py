"""Searches for the best sequence of actions by sampling (MPPI; Williams et al., 2017)."""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from treadle.control.planning.world_model import Outcome

ROUNDS = 2  # of sampling around the best plans, after the actor's proposals
PROPOSAL_SHARE = 0.25  # the number of proposals, as a share of a round's samples
ELITE_SHARE = 0.125
PROPOSAL_STD = 0.5  # on actions from -1 to 1
MIN_STD = 0.05
NOISE_CORRELATION = 0.7  # from step to step. Independent pushes would mostly cancel out
SHARPNESS = 3.0  # the best elite weighs e to this power times as much as the worst


class Imagination(Protocol):
    """What a search needs to know. States are [batch, width], and actions are from -1 to 1."""

    @property
    def discount(self) -> torch.Tensor:
        """Return what a reward one step later is worth."""

    def propose(self, states: torch.Tensor) -> torch.Tensor:
        """Return the actions that seem best without any search."""

    def next_states(self, states: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Return the states after these actions."""

    def outcome(
        self, states: torch.Tensor, actions: torch.Tensor, next_states: torch.Tensor
    ) -> Outcome:
        """Return the rewards and the terminations of these steps."""

    def values(self, states: torch.Tensor) -> torch.Tensor:
        """Return what is still to be earned from these states, [batch]."""


class Plans(NamedTuple):
    """Sequences of actions from one state, with what is expected of them."""

    actions: torch.Tensor  # [horizon, plans, action width]
    states: torch.Tensor  # [horizon, plans, state width]: those after each action
    scores: torch.Tensor  # [plans]: the discounted rewards, and the last state's value

    def best(self, count: int) -> "Plans":
        """Return so many of the plans, the best first."""
        scores, places = self.scores.topk(count)
        actions = self.actions.index_select(1, places)
        return Plans(actions, self.states.index_select(1, places), scores)

    def joined(self, others: "Plans") -> "Plans":
        """Return these plans and the others."""
        return Plans(
            torch.cat([self.actions, others.actions], 1),
            torch.cat([self.states, others.states], 1),
            torch.cat([self.scores, others.scores]),
        )


class Search(nn.Module):
    """Improves on an actor's proposals, by sampling ever closer around the best plans so far.

    Every search uses the same noise, so its result depends on its arguments alone. It reads no
    value into Python, so it can be recorded.
    """

    noise: torch.Tensor  # [1 + ROUNDS, horizon, samples, action width]

    def __init__(self, horizon: int, samples: int, action_width: int) -> None:
        super().__init__()
        self._proposals = max(2, round(PROPOSAL_SHARE * samples))
        self._elites = max(2, round(ELITE_SHARE * samples))
        noise = _correlated_noise((1 + ROUNDS, horizon, samples, action_width))
        # So the actor's own plan is among the proposals, and each round tries its mean.
        noise[:, :, 0] = 0
        self.register_buffer("noise", torch.tensor(noise, dtype=torch.float32), persistent=False)

    def forward(self, world: Imagination, state: torch.Tensor, earlier: torch.Tensor) -> Plans:
        """Return the one best plan from a state, [1, width].

        `earlier` is what is left of the last plan, [horizon, action width]. It is tried again.
        """
        elites = self._proposed_plans(world, state).best(self._elites)
        for number, noise in enumerate(self.noise[1:]):
            mean, std = _fit_gaussian(elites)
            actions = mean.addcmul(noise, std).clamp(-1, 1)
            if number == 0:
                actions[:, -1] = earlier
            elites = elites.joined(_tried(world, state, actions)).best(self._elites)
        return elites.best(1)

    def _proposed_plans(self, world: Imagination, state: torch.Tensor) -> Plans:
        """Let the actor play in the model, with noise on its actions."""
        states = [state.expand(self._proposals, -1)]
        actions = []
        for noise in self.noise[0, :, : self._proposals]:
            actions.append(world.propose(states[-1]).add(noise, alpha=PROPOSAL_STD).clamp(-1, 1))
            states.append(world.next_states(states[-1], actions[-1]))
        return _scored(world, torch.stack(states), torch.stack(actions))


def _correlated_noise(shape: tuple[int, ...]) -> np.ndarray:
    """Return standard normal noise that changes slowly along its second dimension."""
    # Unlike its newer generators, numpy promises never to change this one's numbers.
    noise = np.random.RandomState(0).standard_normal(shape)
    fresh_share = math.sqrt(1 - NOISE_CORRELATION**2)
    for step in range(1, shape[1]):
        noise[:, step] = NOISE_CORRELATION * noise[:, step - 1] + fresh_share * noise[:, step]
    return noise


def _fit_gaussian(elites: Plans) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weighted mean and deviation of the actions, each [horizon, 1, action width]."""
    # Measuring the scores by their own range makes the weights the same in any units.
    shortfalls = elites.scores[0] - elites.scores
    weights = (-SHARPNESS * shortfalls / shortfalls[-1].clamp(min=1e-12)).exp()
    weights = (weights / weights.sum())[:, None]
    mean = (weights * elites.actions).sum(1, keepdim=True)
    variance = (weights * (elites.actions - mean).square()).sum(1, keepdim=True)
    return mean, variance.sqrt().clamp(min=MIN_STD)


def _tried(world: Imagination, state: torch.Tensor, actions: torch.Tensor) -> Plans:
    """Play these actions, [horizon, plans, action width], in the model."""
    states = [state.expand(actions.shape[1], -1)]
    for step_actions in actions:
        states.append(world.next_states(states[-1], step_actions))
    return _scored(world, torch.stack(states), actions)


def _scored(world: Imagination, states: torch.Tensor, actions: torch.Tensor) -> Plans:
    """Return plans with their scores. `states` has one step more than `actions`."""
    outcome = world.outcome(
        states[:-1].flatten(0, 1), actions.flatten(0, 1), states[1:].flatten(0, 1)
    )
    rewards = outcome.rewards.view(len(actions), -1)
    discounts = world.discount * outcome.goes_on.view(len(actions), -1)
    scores = world.values(states[-1])
    for step in reversed(range(len(actions))):
        scores = rewards[step].addcmul(discounts[step], scores)
    return Plans(actions, states[1:], scores)
