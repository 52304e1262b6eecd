"""Plays policies in the fitted model, under the disturbances of the held-out stretches.

What the model fails to predict of a held-out step is taken to be chance: a new set-point, a change
of load, a sensor's noise. It is added to the same step of every rollout. So each policy meets what
the logging controller met, and their difference owes little to luck.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from treadle.control.log_evaluation.familiarity import Familiarity
from treadle.control.log_evaluation.model import PlantModel
from treadle.control.log_evaluation.regression import MEMBERS
from treadle.control.log_evaluation.rows import LogRows, State
from treadle.control.log_evaluation.trials import Trials

CHECKED_STEPS = 2000  # of a policy's rollouts, whose familiarity is measured
# A rollout is over once its chance of not having terminated is below this.
LEAST_SURVIVAL = 1e-3


class Rollouts(NamedTuple):
    """How one policy has fared in the model."""

    returns: torch.Tensor  # [members, trials]
    unfamiliar: float  # the share of its steps that are unlike any in the log


class Simulator:
    """Runs every trial in every member of the model. A slot is one such pair."""

    def __init__(self, model: PlantModel, log: LogRows, trials: Trials) -> None:
        self._model = model
        self._log = log
        self._trials = trials
        self._familiarity = Familiarity(log)

        rows = trials.rows.flatten()
        changes, rewards, _ = model.step(*model.logged_steps(rows))
        actual_changes = log.next_observations[rows] - log.observations[rows]
        residuals = actual_changes - changes.view(MEMBERS, len(rows), -1)
        residuals[:, log.terminated[rows]] = 0
        by_step = residuals.unflatten(1, trials.rows.shape).transpose(0, 1)
        self._residuals = by_step.flatten(1, 2)  # [steps, slots, observation size]
        self._modelled_rewards = rewards.view(MEMBERS, *trials.rows.shape)

    def play(self, act: Callable[[State], torch.Tensor]) -> Rollouts:
        """Return the rollouts of a function from each slot's state to its encoded action."""
        model = self._model
        state, _, _ = model.logged_steps(self._trials.rows[0])
        returns = torch.zeros(len(state.observations))
        # Terminations are not drawn. Each reward counts by the chance of getting that far.
        survival = torch.ones_like(returns)
        visited = []
        survivals = []
        for step, residuals in enumerate(self._residuals):
            actions = act(state)
            visited.append(torch.cat([state.observations, actions], 1))
            survivals.append(survival)
            timing = self._log.timing[self._trials.rows[step].repeat(MEMBERS)]
            changes, rewards, terminations = model.step(state, actions, timing)
            if step >= self._trials.settling_steps:
                returns += survival * rewards
            survival = survival * (1 - terminations)
            if survival.max() < LEAST_SURVIVAL:
                break
            observations = model.kept_possible(state.observations + changes + residuals)
            state = state.after(actions, observations)
        unfamiliar = self._unfamiliar_share(torch.cat(visited), torch.cat(survivals))
        return Rollouts(returns.view(MEMBERS, -1), unfamiliar)

    def _unfamiliar_share(self, steps: torch.Tensor, weights: torch.Tensor) -> float:
        generator = torch.Generator().manual_seed(0)
        drawn = torch.multinomial(weights, CHECKED_STEPS, replacement=True, generator=generator)
        return self._familiarity.is_unfamiliar(steps[drawn]).float().mean().item()

    def as_logged(self) -> torch.Tensor:
        """Return the model's returns for the logged steps themselves, [members, trials]."""
        return (self._modelled_rewards * self._is_scored()).sum(1)

    def logged_returns(self) -> torch.Tensor:
        """Return what the log really earned in each trial."""
        return (self._log.rewards[self._trials.rows] * self._is_scored()).sum(0)

    def _is_scored(self) -> torch.Tensor:
        """Return [steps, trials], true from the end of settling to the log's first termination."""
        terminated = self._log.terminated[self._trials.rows].long()
        is_scored = terminated.cumsum(0) - terminated == 0
        is_scored[: self._trials.settling_steps] = False
        return is_scored
