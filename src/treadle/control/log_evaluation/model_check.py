"""Measures how well the model predicts the held-out stretches."""

from dataclasses import dataclass

import torch

from treadle.control.log_evaluation.model import PlantModel
from treadle.control.log_evaluation.regression import MEMBERS, least_squares, linear_errors
from treadle.control.log_evaluation.rows import LogRows

# The model predicts so many steps ahead, or twice its history if that is more.
STEPS_AHEAD = 10
LEAST_STARTS = 50
MOST_STARTS = 500


@dataclass(frozen=True)
class ModelCheck:
    """Each share is 1 for a perfect model, and None where there was nothing to predict."""

    history: int  # steps of the past that the model sees
    steps_ahead: int
    # For each column of the observation, the share of its squared change that the model predicts.
    # A disturbance has None.
    one_step: list[float | None]
    many_steps: list[float | None]
    reward: float | None  # the share of the rewards' variance
    terminations: float | None  # the share of the terminations' variance

    @property
    def dynamics(self) -> float | None:
        """Return the mean share of the columns' change over many steps that is predicted."""
        shares = [max(0.0, share) for share in self.many_steps if share is not None]
        if not shares:
            return None
        return sum(shares) / len(shares)


def check_model(model: PlantModel, log: LogRows) -> ModelCheck:
    """Compare the model's predictions for the logged actions with what happened."""
    _, rewards, terminations = model.step(*model.logged_steps(log.held_out))
    steps_ahead = max(STEPS_AHEAD, 2 * model.history)
    while steps_ahead > 1 and len(_starts(log, steps_ahead)) < LEAST_STARTS:
        steps_ahead //= 2
    return ModelCheck(
        history=model.history,
        steps_ahead=steps_ahead,
        one_step=_predicted_changes(model, log, 1),
        many_steps=_predicted_changes(model, log, steps_ahead),
        reward=_explained(rewards, log.rewards[log.held_out]),
        terminations=_explained(terminations, log.terminated[log.held_out].float()),
    )


def timing_from_actions(log: LogRows) -> float:
    """Return the share of the durations' variance that the actions explain, beyond the state."""
    if not log.timing.numel():
        return 0.0
    errors = []
    for inputs in (log.observations, torch.cat([log.observations, log.actions], 1)):
        fit = least_squares(inputs, log.timing, torch.ones(len(inputs)))
        errors.append(linear_errors(inputs, log.timing, fit).square().mean().item())
    return errors[0] - errors[1]


def _starts(log: LogRows, steps: int) -> torch.Tensor:
    """Return held-out rows from which so many steps of the same episode are held out too."""
    rows = log.with_known_outcome(log.held_out)
    firsts = rows[: max(0, len(rows) - steps + 1)]
    lasts = rows[steps - 1 :]
    is_unbroken = (lasts - firsts == steps - 1) & (log.ages[lasts] >= steps - 1)
    starts = firsts[is_unbroken]
    return starts[:: len(starts) // MOST_STARTS + 1]


def _predicted_changes(model: PlantModel, log: LogRows, steps: int) -> list[float | None]:
    """Let the model run on its own predictions. It is told the actions and the disturbances."""
    starts = _starts(log, steps)
    is_modelled = model.dynamics.is_modelled
    state, _, _ = model.logged_steps(starts)
    for step in range(steps):
        rows = (starts + step).repeat(MEMBERS)
        changes, _, _ = model.step(state, log.actions[rows], log.timing[rows])
        predicted = model.kept_possible(state.observations + changes)
        observations = torch.where(is_modelled, predicted, log.next_observations[rows])
        state = state.after(log.actions[rows], observations)

    actual = log.next_observations[starts + steps - 1]
    errors = state.observations.view(MEMBERS, *actual.shape).mean(0) - actual
    totals = (actual - log.observations[starts]).square().sum(0)
    shares = 1 - errors.square().sum(0) / totals
    is_known = is_modelled & (totals > 0)
    return [
        share if known else None for share, known in zip(shares.tolist(), is_known, strict=True)
    ]


def _explained(predictions: torch.Tensor, actual: torch.Tensor) -> float | None:
    if actual.min() == actual.max():
        return None
    errors = predictions.view(MEMBERS, -1).mean(0) - actual
    return 1 - (errors.square().mean() / actual.var(correction=0)).item()
