"""Tries a recipe's advantage and loss on made-up numbers, before any weight is loaded."""

from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.loss import LossInputs, Objective, TokenStats
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call, Trajectory
from treadle.runtime.groups import TRAIN, Group, Lease, Work


class ChosenMethods(NamedTuple):
    """What a learner's settings come to."""

    names: list[
        str
    ]  # of the advantage, the aggregation, the loss, the correction and the KL estimator
    needs_critic: bool


def chosen_methods(settings: LearnerSettings, max_tokens: int) -> ChosenMethods:
    """Look up the methods that the settings name, and raise UserError for an unknown one."""
    credit, objective = AdvantageEstimator(settings, max_tokens), Objective(settings)
    parts = (
        credit.advantage,
        credit.aggregation,
        objective.loss,
        objective.correction,
        objective.kl,
    )
    return ChosenMethods([part.name for part in parts], credit.needs_values)


def try_methods(settings: LearnerSettings, max_tokens: int) -> None:
    """Two groups, of which one has equal rewards. The numbers are nearly on-policy, as a first step's are."""
    credit, objective = AdvantageEstimator(settings, max_tokens), Objective(settings)
    groups, stream = [], np.random.default_rng(0)
    for rewards in ((1.0, 0.0, 0.5), (1.0, 1.0)):
        calls = [
            Call([0], [0] * n, (-stream.random(n)).tolist(), [(0, 0)], "finished")
            for n in (2, 5, 3)
        ]
        episodes = [
            Trajectory([call], reward=reward) for call, reward in zip(calls, rewards, strict=False)
        ]
        groups.append(Group(Lease(0, Work(TRAIN, 0, 0), 0, 0.0), 0, episodes))
    advantages = credit.advantages(
        groups, lambda returns: {call: stream.random(len(call.tokens)) for call in returns}
    )
    weights = {
        call: weight
        for group in groups
        for call, weight in credit.weights(group, advantages)[0].items()
    }
    scores = torch.tensor(
        [[0.99 * logprob] for call in weights for logprob in call.logprobs], requires_grad=True
    )
    lessons = {call: LossInputs(advantages[call], weight) for call, weight in weights.items()}
    objective.check(
        TokenStats(
            *objective.backward(list(lessons), lessons, scores, scores.detach() - 0.1).numpy().T
        )
    )
