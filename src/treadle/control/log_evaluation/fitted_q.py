"""Fitted Q evaluation: learns a policy's discounted value from the logged transitions alone.

Q(s, a) is regressed on r + gamma * Q(s', policy(s')). It shares no fit with the plant's model, so
it is a second opinion.
"""

import copy
import math

import torch

from treadle.control.log_evaluation.regression import Networks
from treadle.control.log_evaluation.rows import ActionsAlongLog, LogRows, State
from treadle.control.log_evaluation.trials import Trials
from treadle.native.recording import Recorded

# The discount is 1 - 1 / steps, for the trials' horizon or for so many steps if that is less.
LOOKAHEAD = 50
LOOKAHEAD_WITH_TERMINATIONS = 100
CRITICS = 2
# Values of actions far from the logged ones are guesses, which feed on each other and diverge. So
# a Box's actions are kept within this many spreads of the logged actions around the usual one.
REACH = 1.5
LEAST_REACH = 0.5  # standard deviations of all logged actions
BATCH_SIZE = 128
PEAK_LR = 3e-3
TAU = 0.1  # the share of the way that the target networks move in each update
MOST_UPDATES = 3500
UPDATES_FOR_A_STEP = 70  # of the lookahead. A reward travels back by TAU steps in each update


class FittedQ:
    """Fits critics for any policy. All policies get the same first weights and the same batches."""

    def __init__(
        self, log: LogRows, history: int, trials: Trials, usual: ActionsAlongLog, seed: int
    ) -> None:
        """`usual` are the actions of the logging controller's clone."""
        self._usual = usual
        self._log = log
        self._history = history
        self._seed = seed
        lookahead = LOOKAHEAD_WITH_TERMINATIONS if log.terminated.any() else LOOKAHEAD
        lookahead = min(trials.horizon, lookahead)
        self.gamma = 1 - 1 / lookahead
        self._updates = min(MOST_UPDATES, UPDATES_FOR_A_STEP * max(10, lookahead))
        # A trial's value is that of its start, or on a running plant the mean over its steps.
        self._scored_rows = trials.rows[:1] if trials.are_episodes else trials.rows[::5]

        rows = log.training
        spread = (log.actions - usual.at_rows)[rows].square().mean(0).sqrt()
        self._reach = (REACH * spread).clamp(min=LEAST_REACH)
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

    def values(self, chosen: ActionsAlongLog) -> torch.Tensor:
        """Return the values of the policy that chooses so, [critics, trials]."""
        actions = self._within_reach(chosen.at_rows, self._usual.at_rows)
        next_actions = self._within_reach(chosen.after_rows, self._usual.after_rows)
        next_inputs = _critic_inputs(self._next_state, next_actions[self._log.training])
        critics = self._fit(next_inputs)
        rows = self._scored_rows.flatten()
        inputs = _critic_inputs(self._log.state(rows, self._history), actions[rows])
        with torch.no_grad():
            outputs = critics.forward(inputs.expand(CRITICS, -1, -1))
        values = self._offset + self._unit * outputs.clamp(self._lowest, self._highest)
        return values.view(CRITICS, *self._scored_rows.shape).mean(1)

    def _within_reach(self, actions: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
        if self._log.coding.team.actions.kind == "choice":
            return actions
        return actions.clamp(usual - self._reach, usual + self._reach)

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
