"""Fits all that a log can tell once, and estimates any number of policies with it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.control.acting import ActingPolicyFactory
from treadle.control.log_evaluation.clone import Clone
from treadle.control.log_evaluation.fitted_q import FittedQ
from treadle.control.log_evaluation.judging import (
    FRAGILE,
    STRESS,
    Answer,
    Estimate,
    judge_log,
    judge_policy,
)
from treadle.control.log_evaluation.model import PlantModel
from treadle.control.log_evaluation.model_check import check_model, timing_from_actions
from treadle.control.log_evaluation.players import Player, actions_along_log, has_own_memory
from treadle.control.log_evaluation.rollouts import Simulator
from treadle.control.log_evaluation.rows import LogRows, State
from treadle.control.log_evaluation.stretches import Split, rows_of, split_log
from treadle.control.log_evaluation.trials import plan_trials
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.control.logs.log import Log

# More rows than these would only make it slower.
MOST_TRAINING_ROWS = 50_000
MOST_HELD_OUT_ROWS = 20_000
# Of the standard deviation of the logging controller's returns. A smaller gain is not told from 0.
MARGIN = 0.1
LEAST_ROWS = 50  # on each side of the split, that do not terminate


def why_too_small(log: Log, share: float) -> str | None:
    """Say why no model can be fitted to this log, with this share of it held out."""
    split = split_log(log.fragment, share)
    for stretches in (split.training, split.held_out):
        if np.count_nonzero(~log.fragment.terminated[rows_of(stretches)]) < LEAST_ROWS:
            return (
                f"The log is too small for an estimate: it needs {LEAST_ROWS} steps to fit a model "
                f"to, and as many in the {share:.0%} that is held out, which end no episode."
            )
    return None


class _Baseline(NamedTuple):
    """The logging controller by the same estimators as the policies, so that biases cancel."""

    returns: torch.Tensor  # in the model, [members, trials]
    stressed_returns: torch.Tensor  # in the model whose members differ more
    values: torch.Tensor  # by fitted Q, [critics, trials]
    action_distance: list[float]
    has_memory: bool = False
    shortfall: float = 0.0  # by which another clone did better


class LogEstimator:
    """Estimates policies against the controller that made a log."""

    def __init__(
        self,
        log: Log,
        split: Split,
        *,
        seed: int,
        horizon: int | None = None,
        logging_controller: ActingPolicyFactory | None = None,
    ) -> None:
        """Fit the model. Without the `logging_controller` itself, a clone stands in for it."""
        generator = torch.Generator().manual_seed(seed)
        self._rows = LogRows(log, split.thinned(MOST_TRAINING_ROWS, MOST_HELD_OUT_ROWS))
        episodes = LoggedEpisodes.of(log.episode_rewards, log.episode_terminated)
        self._trials = plan_trials(self._rows, episodes, horizon)

        model = PlantModel(self._rows, generator)
        self._check = check_model(model, self._rows)
        clone = Clone(self._rows, model.history, generator)
        self._variety = clone.variety()
        self._judgement_of_log = judge_log(
            variety=self._variety,
            dynamics=self._check.dynamics,
            rewards=self._check.reward,
            timing_from_actions=timing_from_actions(self._rows),
        )
        self._simulator = Simulator(model, self._rows, self._trials)
        self._stressed = Simulator(model.spread_out(STRESS), self._rows, self._trials)
        usual_actions = clone.actions_along_log()
        self._fitted_q = FittedQ(self._rows, model.history, self._trials, usual_actions, seed)

        if logging_controller:
            self._baseline = self._baseline_of_controller(logging_controller)
        elif model.history:
            self._baseline = self._baseline_of_clone(clone, Clone(self._rows, 0, generator))
        else:
            self._baseline = self._baseline_of_clone(clone, None)
        self._logged_return = self._simulator.logged_returns().mean().item()
        reward_bias = abs(self._simulator.as_logged().mean().item() - self._logged_return)
        # Errors that all members share do not show in their disagreement.
        self._margin = reward_bias + MARGIN * self._baseline.returns.mean(0).std().item()

    def _baseline_of_controller(self, make_policy: ActingPolicyFactory) -> _Baseline:
        played = self._simulator.play(Player(make_policy, self._rows.coding))
        stressed = self._stressed.play(Player(make_policy, self._rows.coding))
        chosen = actions_along_log(make_policy, self._rows)
        return _Baseline(
            returns=played.returns,
            stressed_returns=stressed.returns,
            values=self._fitted_q.values(chosen),
            action_distance=self._distance(chosen.at_rows),
            has_memory=has_own_memory(make_policy, self._rows, chosen.at_rows),
        )

    def _baseline_of_clone(self, clone: Clone, clone_without_history: Clone | None) -> _Baseline:
        """Estimate the clone. A poor one must not make a policy look good, so it has two checks."""
        returns = _at_least_as_logged(self._simulator, clone)
        shortfall = 0.0
        if clone_without_history:
            other_returns = self._simulator.play(clone_without_history).returns
            shortfall = max(0.0, (other_returns - returns).mean().item())
        chosen = clone.actions_along_log()
        return _Baseline(
            returns=returns,
            stressed_returns=_at_least_as_logged(self._stressed, clone),
            values=self._fitted_q.values(chosen),
            action_distance=self._distance(chosen.at_rows),
            shortfall=shortfall,
        )

    def _gain(self, returns: torch.Tensor, baseline_returns: torch.Tensor) -> Estimate:
        """Compare rollouts, with room for the errors that all members may share."""
        estimate = Estimate.of(returns.numpy(), baseline_returns.numpy(), self._trials.independent)
        return estimate.widened(self._margin + self._baseline.shortfall, self._margin)

    def _distance(self, actions: torch.Tensor) -> list[float]:
        """Return how far each dimension of these actions is from the held-out ones, on average.

        That is in the action's own units, and for a choice the share of other choices.
        """
        log = self._rows
        shape = (len(log.held_out), -1)
        chosen = log.coding.decode_actions(actions[log.held_out]).reshape(shape).astype(float)
        distances = np.abs(chosen - log.raw_actions[log.held_out.numpy()].reshape(shape))
        if log.coding.team.actions.kind == "choice":
            distances = distances > 0
        return list(distances.mean(axis=0).tolist())

    def describe(self) -> dict[str, Any]:
        """Return the figures that all policies share, as JSON."""
        split = self._rows.split
        return {
            "transitions": len(self._rows.rewards),
            "held_out_transitions": len(self._rows.held_out),
            "held_out_stretches": len(split.held_out),
            "has_choices": self._rows.coding.team.actions.kind == "choice",
            "variety": self._variety,
            "trials": self._trials.rows.shape[1],
            "trials_are_episodes": self._trials.are_episodes,
            "horizon": self._trials.horizon,
            "gamma": self._fitted_q.gamma,
            "model": asdict(self._check) | {"dynamics": self._check.dynamics},
            "logging_controller": {
                "logged_return": self._logged_return,
                "rollouts": self._baseline.returns.mean().item(),
                "fitted_q": self._baseline.values.mean().item(),
                "action_distance": self._baseline.action_distance,
            },
        }

    def estimate(self, make_policy: ActingPolicyFactory) -> dict[str, Any]:
        """Return a policy's estimates and the answer that follows from them, as JSON."""
        baseline = self._baseline
        independent = self._trials.independent
        played = self._simulator.play(Player(make_policy, self._rows.coding))
        rollouts = self._gain(played.returns, baseline.returns)

        chosen = actions_along_log(make_policy, self._rows)
        values = self._fitted_q.values(chosen)
        fitted_q = Estimate.of(values.numpy(), baseline.values.numpy(), independent)
        # Along the log, a controller's integral winds up against a plant that does not answer it.
        has_memory = baseline.has_memory or has_own_memory(make_policy, self._rows, chosen.at_rows)
        second_opinion = Answer.CANNOT_TELL if has_memory else fitted_q.answer

        judgement = self._judgement_of_log or judge_policy(
            rollouts, second_opinion, played.unfamiliar
        )
        stressed = None
        if judgement.answer == Answer.BETTER:
            returns = self._stressed.play(Player(make_policy, self._rows.coding)).returns
            stressed = self._gain(returns, baseline.stressed_returns)
            if stressed.answer != Answer.BETTER:
                judgement = FRAGILE
        return {
            "answer": judgement.answer.value,
            "reason": judgement.reason,
            "remedy": judgement.remedy,
            "rollouts": asdict(rollouts),
            "stressed": asdict(stressed) if stressed else None,
            "fitted_q": asdict(fitted_q) | {"counts": not has_memory},
            "action_distance": self._distance(chosen.at_rows),
            "unfamiliar": played.unfamiliar,
        }


def _at_least_as_logged(simulator: Simulator, act: Callable[[State], torch.Tensor]) -> torch.Tensor:
    """Return a clone's returns in the model, or those of the logged steps if they are higher."""
    returns = simulator.play(act).returns
    as_logged = simulator.as_logged()
    return as_logged if as_logged.mean() > returns.mean() else returns
