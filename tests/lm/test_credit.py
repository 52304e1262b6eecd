from dataclasses import replace
from statistics import mean, stdev

import pytest
import tiny
import torch

from treadle.algorithms.advantages import running_advantage
from treadle.config.recipe import AllLearnerSettings
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.trajectory import Origin, Trajectory
from treadle.tasks.rewards.scores import Turn


def standard(values):
    return [(value - mean(values)) / stdev(values) for value in values]


def group(outcomes, turns, task="", tokens=1, seconds=(1, 1, 1)):
    episodes = [
        Trajectory(
            [tiny.call([0], [5] * tokens, [0.0] * tokens) for _ in own],
            reward=outcome,
            turns={index: Turn(reward, seconds[index]) for index, reward in enumerate(own)},
            task=task,
        )
        for outcome, own in zip(outcomes, turns, strict=True)
    ]
    return replace(tiny.group([]), payload=episodes)


def credits(*groups, **settings):
    """The expected values follow GRPO's formula."""
    estimator = AdvantageEstimator(AllLearnerSettings(algorithm="grpo", credit=settings), 1)
    advantages = estimator.advantages(groups)
    return pytest.approx([values[0] for values in advantages.by_token.values()], abs=1e-4)


def test_a_turn_gets_the_outcomes_advantage_and_those_of_itself_and_later_turns():
    outcome, first, second = standard([1, 0, 0]), standard([3, 1, 2]), standard([0, 5])
    assert credits(
        group([1, 0, 0], [[3, 0, None], [1, 5], [2]]), turn_weight=2, turn_discount=0.5
    ) == [
        *(outcome[0] + 2 * (first[0] + 0.5 * second[0]), outcome[0] + 2 * second[0], outcome[0]),
        *(outcome[1] + 2 * (first[1] + 0.5 * second[1]), outcome[1] + 2 * second[1]),
        outcome[2] + 2 * first[2],
    ]


def test_below_the_gate_bonuses_go_and_penalties_stay():
    assert credits(group([1, 0, 0], [[0.5], [9], [-2]]), turns="sum", gate=1) == standard(
        [1.5, 0, -2]
    )
    assert credits(group([1, 0, 0], [[0.5], [9], [-2]]), turns="sum") == standard([1.5, 9, -2])


def test_slow_turns_count_for_more_up_to_a_cap():
    good, bad = standard([1, 0])
    weighted = credits(group([1, 0], [[None] * 2] * 2, seconds=(1, 7)), duration_cap=1.5)
    assert weighted == [good / 4, good * 1.5, bad / 4, bad * 1.5]


def test_each_task_of_a_mix_has_advantages_of_size_one_and_ties_stay_zero():
    def row(task, outcomes, tokens=1):
        return group(outcomes, [[None]] * 2, task, tokens)

    batch = (
        row("hard", [1, 0]),
        row("hard", [0, 0], tokens=3),
        row("easy", [0, 100]),
        row("flat", [1, 1]),
    )
    assert credits(*batch) == [2, -2, 0, 0, -1, 1, 0, 0]


def test_a_single_reply_is_judged_against_those_before_it():
    assert running_advantage(1, torch.tensor([0.0, 0.5])) == pytest.approx(
        standard([0, 0.5, 1])[-1], abs=1e-4
    )
    assert running_advantage(1, torch.tensor([])) == running_advantage(1, torch.ones(3)) == 0


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_the_gradient_is_that_of_the_tokens_that_the_model_chose(algorithm):
    stock, source, context, tokens = tiny.model(), tiny.model(), [0, 5, 6], [7, 8, 9, 10]
    logprobs = tiny.stock_logprobs(stock, context, tokens)
    (-logprobs[[0, 3]].sum()).backward()
    told = [0.0] * 4 if algorithm == "sft" else logprobs.tolist()
    episode = Trajectory(
        [replace(tiny.call(context, tokens, told), forced=[1, 2])], given_advantage=1.0
    )
    episode.origin = Origin.SUPERVISED if algorithm == "sft" else Origin.SAMPLED
    learner = tiny.learner(source, algorithm=algorithm)
    learner.accumulate([replace(tiny.group([]), payload=[episode])], 1)
    for own, reference in zip(source.parameters(), stock.parameters(), strict=True):
        assert torch.allclose(own.grad, reference.grad, atol=1e-4)
    metrics = learner.update([], 1).metrics
    if algorithm == "sft":
        assert metrics["loss"] == pytest.approx(-logprobs[[0, 3]].mean().item(), abs=1e-5)
    else:
        assert metrics["logprob_gap"] < 1e-5
