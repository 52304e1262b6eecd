"""Learning from logs whose values and best actions are known."""

import numpy as np
import pytest
import torch
import toys
from runs import warned

import treadle
from treadle.algorithms.returns import value_bounds
from treadle.cli.main import main

QUICK = {"hidden": [32], "steps": 10, "lr": 1e-2, "minibatch_size": 128, "action_range": [-1, 1]}
ACTIONS = np.linspace(-1, 1, 401)


def shots(rewards):
    """Episodes of one step, from one state."""
    return {"obs": np.zeros_like(ACTIONS), "action": ACTIONS, "reward": rewards, "terminated": np.ones_like(ACTIONS)}


def action_of(**settings):
    return treadle.load(treadle.train(**QUICK | settings)).act(np.zeros(1)).item()


def test_cloning_takes_the_mean_of_quantities_and_the_most_common_choice():
    data = {"obs": np.zeros(5), "action": [0, 0, 0, 8, 9]}
    assert action_of(data=data, algorithm="bc", action_range=[0, 10], steps=4) == pytest.approx(17 / 5, abs=0.15)
    assert action_of(data=data, algorithm="bc", action_range=[], steps=4) == 0


@pytest.mark.parametrize("imitation_coef", [0.25, 1])
def test_rebrac_weighs_the_relative_value_against_the_distance_from_the_log(imitation_coef):
    """Its loss is coef * E(a - logged)² - Q(a) / |Q|, with the divisor held constant. Here Q(a) = 3 + a."""
    best = max(np.roots([2 * imitation_coef, 6 * imitation_coef, -1]))
    found = action_of(data=shots(3 + ACTIONS), algorithm="rebrac", imitation_coef=imitation_coef, steps=20)
    assert found == pytest.approx(best, abs=0.04)


def test_rebracs_critic_pays_for_straying_from_the_next_logged_action():
    """The first state leads to a second, where the log's actions are -1 and 1. The actor is held between them."""
    data = {"obs": [0, 1] * 2, "action": [0.0, -1, 0, 1], "reward": [0] * 4, "terminated": [0, 1] * 2}
    settings = {"data": data, "algorithm": "rebrac", "imitation_coef": 1e4, "critic_imitation_coef": 3, "gamma": 0.5}
    value = treadle.train(**QUICK | settings).metrics[-1]["value"]
    assert value == pytest.approx(-0.5 * 3 * (1 + 0.2**2) / 2, abs=0.08)


def test_iql_values_a_state_by_its_expectile_and_imitates_by_advantage():
    """A first step leads to the shot, so half of the targets are that state's value."""
    data = {
        key: np.stack([np.full(401, first), own], 1).ravel()
        for (key, own), first in zip(shots(ACTIONS).items(), (1, 0, 0, 0), strict=True)
    }
    run = treadle.train(**QUICK | {"steps": 20}, data=data, algorithm="iql", expectile=0.9, advantage_coef=1, gamma=1)
    expectile = min(ACTIONS, key=lambda v: (abs(0.9 - (v > ACTIONS)) * (ACTIONS - v) ** 2).sum())
    assert run.metrics[-1]["value"] == pytest.approx(expectile / 2, abs=0.03)
    weights = np.exp((ACTIONS - expectile) / np.sqrt(np.mean((ACTIONS - expectile) ** 2) / 2))
    assert treadle.load(run).act(np.zeros(1)).item() == pytest.approx(np.average(ACTIONS, weights=weights), abs=0.05)


def test_the_bounds_on_values_count_a_terminal_reward_once():
    rewards, terminated = torch.tensor([-1.0, 0, 50] * 9), torch.tensor([False, False, True] * 9)
    assert value_bounds(rewards, terminated, 0.9) == pytest.approx((-10, 50))


def test_values_that_diverge_are_warned_of_in_training_and_in_evaluation(capsys):
    """The log only has actions near 0, and a plain critic extrapolates their slope."""
    actions = np.random.default_rng(0).uniform(-0.05, 0.05, 200)
    data = {"obs": np.ones(200), "action": actions, "reward": 20 * actions, "terminated": np.zeros(200)}
    settings = QUICK | {"data": data, "algorithm": "rebrac", "gamma": 0.5, "tau": 0.2}
    assert not treadle.train(**settings, imitation_coef=100).warnings
    run = treadle.train(**settings, imitation_coef=0, normalise_critics=False, out="run")
    assert warned(run, "diverged") == 1
    assert main(["eval", "run", "--env", f"{toys.__file__}:Constant", "--set", "env_args.continuous=true"]) == 0
    assert "have diverged" in capsys.readouterr().err


def test_the_length_has_a_default_and_an_environment_adds_evaluations():
    treadle.evaluate(toys.way_out, env=toys.Corridor, episodes=2, record="log")
    assert treadle.check(data="log", algorithm="bc")["steps"] == 400
    settings = {"steps": 20, "updates_per_step": 5, "hidden": [16], "lr": 0.02}
    run = treadle.train(data="log", algorithm="bc", env=toys.Corridor, **settings)
    assert [line["step"] for line in run.metrics if "eval_reward" in line] == list(range(0, 21, 2))
    assert run.metrics[-1]["eval_reward"] == 1 and "the data's" in run.summary()
