"""When a control run stops, and what it then says."""

import gymnasium as gym
import numpy as np
import pytest
import toys

import treadle
from treadle.algorithms.estimates import Estimate
from treadle.console.summary import summary
from treadle.control import verdict
from treadle.control.correlated_noise import correlated, correlation_steps
from treadle.control.envs.vector import VectorEnvs
from treadle.control.stopping import ControlStoppingRule, is_rising
from treadle.domains.control import concluding
from treadle.runtime.metrics.stopping import Progress, RowScores, StopReason
from treadle.runtime.storage.folder import RunFolder

QUICK = {"hidden": [8], "lr": 1e-2, "num_envs": 8, "rollout_steps": 8, "update_epochs": 2}


def noisy(curve, seed, steps=200):
    noise = np.random.default_rng(seed).normal(0, 10, steps)
    return {step + 1: curve(step) + noise[step] for step in range(steps)}


def test_a_rise_is_told_from_a_plateau():
    rising = [is_rising(noisy(lambda step: step / 2, seed)) for seed in range(50)]
    level = [is_rising(noisy(lambda step: min(step, 80), seed)) for seed in range(50)]
    assert all(rising)
    assert sum(level) <= 3
    assert is_rising({1: 0.0, 2: 5.0}) is None
    assert is_rising(dict.fromkeys(range(20), -200.0)) is False


def reason(means, threshold=None, excess=0.0, curve=lambda step: 50.0):
    """The validations are 50 steps apart, and their episodes differ by much more than they do."""
    spread = np.linspace(-10, 10, 20)
    validations = [
        RowScores(50 * index, (mean + spread).tolist(), excess) for index, mean in enumerate(means)
    ]
    training = noisy(curve, seed=0, steps=validations[-1].step)
    rule = ControlStoppingRule(interval=50, least_steps=200, threshold=threshold)
    return rule.reason_to_stop(Progress(validations, training))


def test_a_run_stops_when_it_is_clearly_over_the_threshold_and_gains_no_more():
    assert reason([0, 110, 110], threshold=100) == StopReason.SOLVED
    assert reason([0, 110, 130], threshold=100) is None
    assert reason([0, 101, 101], threshold=100) is None
    assert reason([0, 110, 110], threshold=100, excess=0.1) is None


def test_a_run_stops_when_it_has_stalled_but_waits_longer_below_a_threshold():
    assert reason([0, 50, 50, 50]) is None
    assert reason([0, 50, 50, 50, 50]) == StopReason.NO_RISE
    assert reason([0, 50, 50, 50, 60]) is None
    assert reason([0, 50, 50, 50, 50], curve=lambda step: step) is None
    assert reason([0, 50, 50, 50, 50], excess=0.1) is None
    assert reason([0, 50, 50, 50, 50], threshold=100) is None
    assert reason([0] + [50] * 8, threshold=100) == StopReason.NO_RISE


def test_a_run_goes_on_while_only_the_policy_that_it_began_with_keeps_the_limit():
    start = RowScores(0, [0.0, 1.0])
    trained = [RowScores(step, [50.0, 51.0], excess=0.1) for step in (100, 200, 300)]
    rule = ControlStoppingRule(interval=50, least_steps=200, threshold=None)
    level = dict.fromkeys(range(300), 50.0)
    assert rule.reason_to_stop(Progress([start, *trained], level)) is None


def around(mean):
    return Estimate(mean, (mean - 5, mean + 5))


@pytest.mark.parametrize(
    ("after", "threshold", "rising", "kind", "words", "advice"),
    [
        (250, 200, True, "improved", "the task is solved", ""),
        (202, 200, False, "improved", "by less than the noise", ""),
        (70, 200, True, "below_threshold", "still rising", "--steps 20"),
        (70, 200, False, "below_threshold", "has stalled", "treadle tune"),
        (0, 90, False, "no_gain", "not solved", "treadle tune"),
        (70, None, False, "improved", "stopped rising", ""),
        (-70, None, None, "worse", "fell", "too short"),
    ],
)
def test_the_verdict(after, threshold, rising, kind, words, advice):
    evidence = verdict.Evidence(around(0), around(after), around(after), threshold, rising, None)
    assert evidence.kind == kind
    assert words in verdict.message(evidence)
    remedy = verdict.remedy(evidence, steps=10)
    assert advice in remedy
    assert bool(remedy) == bool(advice)


@pytest.mark.slow
def test_a_run_of_no_given_length_stops_when_solved_and_tests_on_other_episodes(monkeypatch):
    monkeypatch.setattr(concluding, "VALIDATION_ENV_STEPS", 640)
    seeds = []
    reset = VectorEnvs.reset
    monkeypatch.setattr(
        VectorEnvs, "reset", lambda envs, seed: seeds.append(seed) or reset(envs, seed)
    )
    run = treadle.train(env=toys.Throttle, reward_threshold=3.9, **QUICK)
    assert run.verdict["stopped"] == run.verdict["standing"] == "solved"
    assert run.verdict["after"]["mean"] >= 3.9
    assert not run.verdict["rows_chose_model"]
    # The 50 test episodes are played twice, and the 30 validation episodes more often.
    plays = [seeds.count(seed) for seed in set(seeds) - {0}]
    assert plays.count(2) == 50
    assert sum(count > 2 for count in plays) == 30

    steps = run.metrics[-1]["step"]
    assert treadle.resume(run.path, env=toys.Throttle).metrics[-1]["step"] == steps
    longer = treadle.resume(run.path, env=toys.Throttle, steps=steps + 2)
    assert longer.metrics[-1]["step"] == steps + 2


@pytest.mark.slow
def test_a_resume_with_more_validation_episodes_chooses_the_model_anew():
    settings = QUICK | {"env": toys.Gamble, "eval_episodes": 2}
    run = treadle.train(**settings, steps=1, validation_episodes=2)
    run = treadle.resume(run.path, env=toys.Gamble, steps=2, validation_episodes=3)
    assert "Changed at step 1: validation_episodes" in summary(RunFolder(run.path))


@pytest.mark.slow
def test_the_same_command_with_a_length_keeps_the_scores_of_a_run_that_had_none():
    settings = QUICK | {"env": toys.Gamble, "out": "run", "resume": True}
    first = treadle.train(**settings, on_step=lambda line: True).verdict
    longer = treadle.train(**settings, steps=2).verdict
    assert longer["rows"] == first["rows"] == 50
    assert longer["before"] == first["before"]


@pytest.mark.slow
def test_the_registered_threshold_counts_only_for_the_environment_as_it_is_registered():
    run = treadle.train(env="CartPole-v1", steps=1, **QUICK)
    assert run.verdict["threshold"] == gym.spec("CartPole-v1").reward_threshold
    assert "not solved" in run.verdict["message"]
    shorter = treadle.train(env="CartPole-v1", max_episode_steps=20, steps=1, **QUICK)
    assert shorter.verdict["threshold"] is None


def test_correlated_noise_keeps_its_size_and_becomes_independent():
    generator = np.random.default_rng(0)
    noise = correlated(generator.normal(0, 0.5, (40, 20_000, 1)), 64, generator)
    assert noise.std(1) == pytest.approx(0.5, abs=0.015)
    # A quarter of the mean of 1 - 1 / time, over times that are log-uniform from 1 to 64.
    expected = (1 - (1 - 1 / 64) / np.log(64)) / 4
    assert np.corrcoef(noise[20, :, 0], noise[21, :, 0])[0, 1] == pytest.approx(expected, abs=0.02)
    assert [correlation_steps(done, 100) for done in (0, 50, 100, 500)] == [64, 8, 1, 1]
    # A warm start has this setting, and its first rollout must be as calm as the others.
    assert correlation_steps(0, exploration_steps=1) == 1


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0.5, 450])
def test_a_limit_that_is_broken_or_above_all_costs_is_told(limit, capsys):
    """Each step costs between 1 and 2."""
    settings = QUICK | {"eval_episodes": 2, "validation_episodes": 2, "env_steps": 64}
    run = treadle.train(env=toys.Throttle, env_args={"fixed_cost": 1}, cost_limit=limit, **settings)
    is_idle = limit == 450
    assert any("holds nothing back" in warning for warning in run.warnings) == is_idle
    assert ("holds nothing back" in run.verdict["message"]) == is_idle
    assert "keeps the limit" not in run.verdict["message"]
    assert (run.verdict["kind"] == "over_limit") != is_idle

    capsys.readouterr()
    head, _, _ = treadle.export(run, out="policy.c").read_text().partition("*/")
    assert ("breaks the cost limit" in head) != is_idle
    assert ("Do not deploy it" in capsys.readouterr().err) != is_idle
    if not is_idle:
        assert f"--env-steps {2 * run.metrics[-1]['env_steps']}." in run.verdict["remedy"]


def test_only_algorithms_that_can_keep_a_cost_limit_are_suggested():
    with pytest.raises(treadle.UserError, match="choose from ppo, impala, sac, td3, dqn"):
        treadle.check(env=toys.Throttle, algorithm="mpc", cost_limit=0)
