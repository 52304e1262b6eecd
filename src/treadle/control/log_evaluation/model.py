"""A model of the plant: what an action leads to, what it earns, and whether it ends the episode."""

import copy

import torch

from treadle.control.log_evaluation.outside_inputs import find_outside_inputs
from treadle.control.log_evaluation.regression import (
    MEMBERS,
    Regression,
    SparseClassification,
    SparseRegression,
    least_squares,
    linear_errors,
)
from treadle.control.log_evaluation.relations import Relations
from treadle.control.log_evaluation.rows import LogRows, Standardiser, State

HISTORIES = (0, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # steps of the past that a model may see
MOST_INPUTS = 400
ROWS_FOR_AN_INPUT = 20
ROWS_TO_CHOOSE_ON = 10_000
# A longer history has to lower the squared error of some column to this share.
WORTHWHILE_ERROR = 0.9
# A model without history is enough if it leaves this share of each column's squared change.
NEGLIGIBLE_ERROR = 0.005
# A column is a disturbance if the model leaves more than this share of its squared change.
DISTURBANCE_ERROR = 0.95
# A rollout may leave a column's logged range by this share of the range's width.
RANGE_MARGIN = 0.5


class Dynamics:
    """Predicts how the observation changes, from an action and a state with `history` steps."""

    def __init__(
        self, log: LogRows, history: int, is_outside: torch.Tensor, generator: torch.Generator
    ) -> None:
        """Fit the columns that are not set from outside. The others are only inputs."""
        self.history = history
        inputs, changes = _examples(log, log.training, history)
        self._regression = Regression(inputs, changes * ~is_outside, generator, robust=False)

        inputs, changes = _examples(log, log.held_out, history)
        errors = changes - self._regression(inputs).mean(0)
        # The share of each column's squared change that the model misses. A constant one has 1.
        self.error_shares = _error_shares(errors, changes)
        # Set-points and loads change for reasons that the log does not show. A model could only
        # make them drift, so they are left to the replay of what happened.
        self.is_modelled = self.error_shares < DISTURBANCE_ERROR

    def __call__(
        self, state: State, actions: torch.Tensor, timing: torch.Tensor, spread: float = 1
    ) -> torch.Tensor:
        """Return the changes, [members * rows, size]. Each member gets its share of the rows.

        `spread` multiplies each member's difference from the mean of them all.
        """
        inputs = torch.cat([state.features(), actions, timing], 1)
        changes = self._regression(_by_member(inputs)).flatten(0, 1)
        if spread != 1:
            mean = self._regression(inputs).mean(0)
            changes = mean + spread * (changes - mean)
        return changes * self.is_modelled


class PlantModel:
    """An ensemble of models. Tensors are [members * rows, ...], with each member's rows in turn."""

    def __init__(self, log: LogRows, generator: torch.Generator) -> None:
        self._log = log
        self.dynamics = _fit_dynamics(log, generator)
        self.history = self.dynamics.history
        self._spread = 1.0
        self._relations = Relations(log.observations[log.training], self.dynamics.is_modelled)

        seen = torch.cat([log.observations, log.next_observations])
        margin = RANGE_MARGIN * (seen.amax(0) - seen.amin(0)) * self.dynamics.is_modelled
        self._lowest = seen.amin(0) - margin
        self._highest = seen.amax(0) + margin

        # A reward often depends on where a step leads. The predicted change stands in for that,
        # because a table does not show it at a termination.
        state, actions, timing = self.logged_steps(log.training)
        changes = self.dynamics(state, actions, timing)
        self._change_scale = Standardiser(changes)
        inputs = _by_member(self._outcome_inputs(state, actions, timing, changes)).mean(0)
        rewards = log.rewards[log.training]
        self._best_reward = log.rewards.max()
        self._rewards = None
        if rewards.min() < self._best_reward:
            self._rewards = SparseRegression(inputs, rewards, generator)
        self._terminations = None
        if log.terminated[log.training].any():
            self._terminations = SparseClassification(
                inputs, log.terminated[log.training], generator
            )

    def spread_out(self, factor: float) -> "PlantModel":
        """Return a model whose members differ so many times as much in their dynamics."""
        model = copy.copy(self)
        model._spread = factor
        return model

    def logged_steps(self, rows: torch.Tensor) -> tuple[State, torch.Tensor, torch.Tensor]:
        """Return the state, the action and the timing of these rows, once for each member."""
        log = self._log
        repeated = rows.repeat(MEMBERS)
        return log.state(repeated, self.history), log.actions[repeated], log.timing[repeated]

    def _outcome_inputs(
        self, state: State, actions: torch.Tensor, timing: torch.Tensor, changes: torch.Tensor
    ) -> torch.Tensor:
        last_actions = state.past_actions[:, :1].flatten(1)
        parts = [state.observations, actions, last_actions, timing, self._change_scale(changes)]
        return torch.cat(parts, 1)

    def step(
        self, state: State, actions: torch.Tensor, timing: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the observation's change, the reward, and the probability of a termination."""
        changes = self.dynamics(state, actions, timing, self._spread)
        inputs = _by_member(self._outcome_inputs(state, actions, timing, changes))
        rewards = self._best_reward.expand(len(actions))
        if self._rewards:
            # Nothing in the log speaks for a higher reward than its best.
            rewards = self._rewards(inputs).flatten().clamp(max=self._best_reward)
        terminations = torch.zeros(len(actions))
        if self._terminations:
            terminations = self._terminations(inputs).flatten()
        return changes, rewards, terminations

    def kept_possible(self, observations: torch.Tensor) -> torch.Tensor:
        """Keep observations to their columns' relations, and near their logged range.

        The range keeps an unstable model finite.
        """
        return self._relations.restore(observations).clamp(self._lowest, self._highest)


def _fit_dynamics(log: LogRows, generator: torch.Generator) -> Dynamics:
    """Return dynamics with as much history as they need.

    The past also helps a linear fit where a plant is merely not linear. What is learned from that
    holds only under the logging controller, so a model without history is tried first.
    """
    is_outside = _outside_inputs(log)
    without_history = Dynamics(log, 0, is_outside, generator)
    shares = without_history.error_shares
    is_exact = shares < NEGLIGIBLE_ERROR
    history = _linear_history(log, ~is_exact & ~is_outside)
    if history == 0:
        return without_history
    with_history = Dynamics(log, history, is_outside, generator)
    if (with_history.error_shares < WORTHWHILE_ERROR * shares)[~is_exact].any():
        return with_history
    return without_history


def _outside_inputs(log: LogRows) -> torch.Tensor:
    """Say for each column of the observation whether it is set from outside."""
    training = log.training[:ROWS_TO_CHOOSE_ON]
    present, changes = _examples(log, training, 0)
    with_past, _ = _examples(log, training, _possible_histories(log)[-1])
    return find_outside_inputs(present, with_past, changes)


def _possible_histories(log: LogRows) -> list[int]:
    """Return the lengths of history that the log has enough rows for."""
    most_inputs = min(MOST_INPUTS, len(log.training[:ROWS_TO_CHOOSE_ON]) // ROWS_FOR_AN_INPUT)
    step_width = log.observations.shape[1] + log.actions.shape[1] + 1
    return [history for history in HISTORIES if history * step_width <= most_inputs]


def _linear_history(log: LogRows, columns: torch.Tensor) -> int:
    """Return the shortest history under which a linear fit of these columns is about its best."""
    if not columns.any():
        return 0
    training = log.training[:ROWS_TO_CHOOSE_ON]
    chosen = 0
    chosen_shares = torch.full((int(columns.sum()),), torch.inf)
    for history in _possible_histories(log):
        inputs, changes = _examples(log, training, history)
        fit = least_squares(inputs, changes, torch.ones(len(inputs)))
        inputs, changes = _examples(log, log.held_out, history)
        shares = _error_shares(linear_errors(inputs, changes, fit), changes)[columns]
        shares = shares.clamp(min=NEGLIGIBLE_ERROR / 10)
        if (shares < WORTHWHILE_ERROR * chosen_shares).any():
            chosen = history
            chosen_shares = shares
    return chosen


def _examples(log: LogRows, rows: torch.Tensor, history: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the inputs of the dynamics at these rows, and the changes that followed."""
    rows = log.with_known_outcome(rows)
    inputs = torch.cat(
        [log.state(rows, history).features(), log.actions[rows], log.timing[rows]], 1
    )
    return inputs, log.next_observations[rows] - log.observations[rows]


def _error_shares(errors: torch.Tensor, changes: torch.Tensor) -> torch.Tensor:
    totals = changes.square().sum(0)
    return torch.where(totals > 0, errors.square().sum(0) / totals, 1)


def _by_member(values: torch.Tensor) -> torch.Tensor:
    return values.view(MEMBERS, -1, values.shape[1])
