"""Fitted Q evaluation: learns a policy's discounted value from the logged transitions alone.

Q(s, a) is regressed on r + gamma * Q(s', policy(s')). It shares no fit with the plant's model, so
it is a second opinion.
"""

import copy
import math

import torch

from treadle.control.log_evaluation.regression import Networks
from treadle.control.log_evaluation.rows import LogRows, State
from treadle.control.log_evaluation.trials import Trials
from treadle.native.recording import Recorded

# The discount is 1 - 1 / steps, for the trials' horizon or for so many steps if that is less.
LONGEST_LOOKAHEAD = 50
CRITICS = 2
BATCH_SIZE = 128
PEAK_LR = 3e-3
TAU = 0.1  # the share of the way that the target networks move in each update
UPDATES_FOR_A_STEP = 70  # of the lookahead. A reward travels back by TAU steps in each update


class FittedQ:
    """Fits critics for any policy. All policies get the same first weights and the same batches."""

    def __init__(self, log: LogRows, history: int, trials: Trials, seed: int) -> None:
        self._log = log
        self._history = history
        self._seed = seed
        lookahead = min(trials.horizon, LONGEST_LOOKAHEAD)
        self.gamma = 1 - 1 / lookahead
        self._updates = UPDATES_FOR_A_STEP * max(10, lookahead)
        # A trial's value is that of its start, or on a running plant the mean over its steps.
        self._scored_rows = trials.rows[:1] if trials.are_episodes else trials.rows[::5]

        rows = log.training
        state = log.state(rows, history)
        self._inputs = _critic_inputs(state, log.actions[rows])
        self._next_state = state.after(log.actions[rows], log.next_observations[rows])
        self._discounts = self.gamma ** log.durations[rows] * ~log.terminated[rows]

        # The critics learn values less the log's mean value, in a unit that makes them about 1.
        rewards = log.rewards[rows]
        self._offset = rewards.mean() / (1 - self._discounts.mean())
        centred = rewards - (1 - self._discounts) * self._offset
        self._unit = (centred.std() * lookahead / 4).clamp(min=1e-12)
        self._rewards = centred / self._unit
        # No policy is worth more or less than repeating one logged step for ever would be.
        extremes = self._rewards / (1 - self._discounts)
        self._lowest = extremes.min().item()
        self._highest = extremes.max().item()

    def values(self, actions: torch.Tensor, next_actions: torch.Tensor) -> torch.Tensor:
        """Return [critics, trials], for a policy's actions at each row and after it."""
        next_inputs = _critic_inputs(self._next_state, next_actions[self._log.training])
        critics = self._fit(next_inputs)
        rows = self._scored_rows.flatten()
        inputs = _critic_inputs(self._log.state(rows, self._history), actions[rows])
        with torch.no_grad():
            outputs = critics.forward(inputs.expand(CRITICS, -1, -1))
        values = self._offset + self._unit * outputs.clamp(self._lowest, self._highest)
        return values.view(CRITICS, *self._scored_rows.shape).mean(1)

    def _fit(self, next_inputs: torch.Tensor) -> Networks:
        generator = torch.Generator().manual_seed(self._seed)
        critics = Networks(CRITICS, self._inputs.shape[1], 1, generator)
        targets = copy.deepcopy(critics).requires_grad_(False)
        optimiser = critics.new_optimiser()

        def update(rows: torch.Tensor, lr: torch.Tensor) -> None:
            def batch(values: torch.Tensor) -> torch.Tensor:
                return values.index_select(0, rows).view(CRITICS, BATCH_SIZE, -1)

            next_values = targets.forward(batch(next_inputs)).clamp(self._lowest, self._highest)
            wanted = batch(self._rewards) + batch(self._discounts) * next_values
            optimiser.minimise((critics.forward(batch(self._inputs)) - wanted).square().mean(), lr)
            for target, weight in zip(targets.parameters(), critics.parameters(), strict=True):
                target.lerp_(weight.detach(), TAU)

        recorded_update = Recorded(update)
        shape = (self._updates, CRITICS * BATCH_SIZE)
        batches = torch.randint(len(self._inputs), shape, generator=generator)
        for number, rows in enumerate(batches):
            lr = PEAK_LR * (1 + math.cos(math.pi * number / self._updates)) / 2
            recorded_update(rows, torch.tensor(lr))
        return targets


def _critic_inputs(state: State, actions: torch.Tensor) -> torch.Tensor:
    return torch.cat([state.features(), actions], 1)
