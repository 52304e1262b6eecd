"""Tries a recipe's advantage and loss on made-up numbers, before any weight is loaded."""

from typing import NamedTuple

import numpy as np
import torch

from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.backend import ForwardOutput
from treadle.lm.learner.loss import LossInputs, Objective, TokenStats
from treadle.lm.learner.packing import ByToken
from treadle.lm.learner.scoring import ANCHOR_INPUTS, ANCHORS, CANDIDATE_INPUTS
from treadle.lm.model.head import LEAST_LOGPROB
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call, Trajectory
from treadle.runtime.groups import TRAIN, Group, Lease, Work

# The made-up groups' rewards. Those of the second are equal, which a function may not expect.
REWARDS = ((1.0, 0.0, 0.5), (1.0, 1.0))
LENGTHS = (2, 5, 3)  # of a group's episodes, in tokens


class ChosenMethods(NamedTuple):
    """The methods that a learner's settings name."""

    # The advantage's, the aggregation's, the loss's, the correction's and the KL estimator's.
    names: list[str]
    needs_critic: bool


def chosen_methods(settings: LearnerSettings, max_tokens: int) -> ChosenMethods:
    """Look up the methods that the settings name, and raise UserError for an unknown one."""
    estimator = AdvantageEstimator(settings, max_tokens)
    objective = Objective(settings)
    methods = [estimator.advantage, estimator.aggregation]
    methods += [objective.loss, objective.correction, objective.kl]
    return ChosenMethods([method.name for method in methods], estimator.needs_values)


def try_methods(settings: LearnerSettings, max_tokens: int) -> None:
    """Take a small batch from rewards to gradients, and raise RunFailed if a function fails."""
    estimator = AdvantageEstimator(settings, max_tokens)
    objective = Objective(settings)
    rng = np.random.default_rng(0)

    def random_values(returns: ByToken) -> ByToken:
        return {call: rng.random(len(call.tokens)) for call in returns}

    groups = [_made_up_group(rewards, rng) for rewards in REWARDS]
    advantages = estimator.advantages(groups, random_values).by_token
    inputs = {}
    for group in groups:
        weights, _ = estimator.weights(group, advantages)
        for call, weight in weights.items():
            inputs[call] = LossInputs(advantages[call], weight)

    # The learner's log-probabilities are nearly the sampler's, as they are in a first step.
    logprobs = 0.99 * np.concatenate([call.logprobs for call in inputs])
    entropies = np.ones_like(logprobs)
    columns = np.stack([logprobs, entropies], 1)
    scores = torch.tensor(columns, dtype=torch.float32, requires_grad=True)
    reference_scores = scores.detach() - 0.1
    other_tokens = _made_up_other_tokens(len(scores), rng)
    forward_output = ForwardOutput(list(inputs), scores, reference_scores, other_tokens)
    output = objective.compute_loss(inputs, forward_output)
    output.loss.backward()
    objective.check(TokenStats(*output.token_stats().numpy().T))


def _made_up_other_tokens(tokens: int, rng: np.random.Generator) -> dict[str, torch.Tensor]:
    """Return the inputs about tokens that were not sampled. Each row ends with padding."""
    tables = {}
    for learners_name, others_name in (CANDIDATE_INPUTS, ANCHOR_INPUTS):
        probabilities = rng.dirichlet(np.ones(ANCHORS), size=tokens)
        logprobs = torch.tensor(np.log(probabilities), dtype=torch.float32)
        logprobs[:, -1] = LEAST_LOGPROB
        tables[others_name] = logprobs
        tables[learners_name] = logprobs.clone().requires_grad_()
    return tables


def _made_up_group(rewards: tuple[float, ...], rng: np.random.Generator) -> Group:
    episodes = []
    for reward, length in zip(rewards, LENGTHS, strict=False):
        call = Call(
            context=[0],
            tokens=[0] * length,
            logprobs=(-rng.random(length)).tolist(),
            versions=[(0, 0)],
            end_reason="finished",
        )
        episodes.append(Trajectory([call], reward=reward))
    lease = Lease(id=0, work=Work(TRAIN, row=0, epoch=0), version=0, deadline=0.0)
    return Group(lease, oldest_version=0, payload=episodes)
