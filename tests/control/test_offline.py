"""Learning from logs whose values and best actions are known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from runs import warned

import treadle
from treadle.algorithms.returns import value_bounds
from treadle.cli.main import main
from treadle.control.logged_episodes import LoggedEpisodes

QUICK = {"hidden": [32], "steps": 10, "lr": 1e-2, "minibatch_size": 128, "action_range": [-1, 1]}
ACTIONS = np.linspace(-1, 1, 401)


def shots(rewards):
    """Episodes of one step, from one state."""
    return {
        "obs": np.zeros_like(ACTIONS),
        "action": ACTIONS,
        "reward": rewards,
        "terminated": np.ones_like(ACTIONS),
    }


def action_of(**settings):
    return treadle.load(treadle.train(**QUICK | settings)).act(np.zeros(1)).item()


def test_cloning_takes_the_mean_of_quantities_and_the_most_common_choice():
    data = {"obs": np.zeros(5), "action": [0, 0, 0, 8, 9]}
    assert action_of(data=data, algorithm="bc", action_range=[0, 10], steps=4) == pytest.approx(
        17 / 5, abs=0.15
    )
    assert action_of(data=data, algorithm="bc", action_range=[], steps=4) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imitation_coef", "rewards"), [(1, 3 + ACTIONS), (2, 1e-6 * (ACTIONS - 500))]
)
def test_rebrac_weighs_the_value_against_the_distance_from_the_log_each_in_its_spread(
    imitation_coef, rewards
):
    """Its loss is coef * E((a - logged) / spread)² - Q(a) / std(Q). Here Q is linear, whatever its units."""
    spread = np.sqrt(np.pi / 2) * abs(ACTIONS).mean()
    best = spread**2 / (2 * imitation_coef * ACTIONS.std())
    found = action_of(
        data=shots(rewards), algorithm="rebrac", imitation_coef=imitation_coef, steps=20
    )
    assert found == pytest.approx(best, abs=0.04)


@pytest.mark.slow
def test_rebracs_critic_pays_for_straying_from_the_next_logged_action():
    """The first state leads to a second, where the log's actions are -1 and 1. The actor is held between them."""
    data = {
        "obs": [0, 1] * 2,
        "action": [0.0, -1, 0, 1],
        "reward": [0] * 4,
        "terminated": [0, 1] * 2,
    }
    settings = {
        "data": data,
        "algorithm": "rebrac",
        "imitation_coef": 1e4,
        "critic_imitation_coef": 3,
        "gamma": 0.5,
    }
    value = treadle.train(**QUICK | settings, updates_per_step=30).metrics[-1]["value"]
    spread = np.sqrt(np.pi / 2) * 0.5  # half of the rows are 1 away
    assert value == pytest.approx(-0.5 * 3 * (1 / spread**2 + 0.5**2) / 2, abs=0.15)


STATES = np.linspace(-1, 1, 200)
SMALL = {"hidden": [16], "steps": 4, "updates_per_step": 10, "lr": 3e-3, "minibatch_size": 64}


def learned_actions(algorithm, actions, rewards, states=STATES, **settings):
    data = {"obs": states, "action": actions, "reward": rewards, "terminated": np.zeros(200)}
    policy = treadle.load(treadle.train(data=data, algorithm=algorithm, **SMALL | settings))
    return policy.act(states[:, None])[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["rebrac", "iql"])
def test_a_log_teaches_the_same_in_any_units(algorithm):
    actions = STATES / 2 + np.random.default_rng(0).uniform(-0.3, 0.3, 200)
    plain = learned_actions(algorithm, actions, actions)
    scaled = learned_actions(
        algorithm, 2e4 + 1e4 * actions, 1e-9 * (actions - 3), 1e-7 * (5 + STATES)
    )
    assert (scaled - 2e4) / 1e4 == pytest.approx(plain, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["bc", "rebrac", "iql"])
def test_a_controller_that_never_explored_and_used_little_of_its_range_is_kept(algorithm):
    """Rewards rise with the state and so with the action, which a critic can take for the action's doing."""
    actions = 420 + 5 * STATES
    found = learned_actions(algorithm, actions, STATES, action_range=[0, 1000], steps=16)
    assert abs(found - actions).mean() < 0.5


@pytest.mark.slow
def test_iql_values_a_state_by_its_expectile_and_imitates_by_advantage():
    """A first step leads to the shot, so half of the targets are that state's value."""
    data = {
        key: np.stack([np.full(401, first), own], 1).ravel()
        for (key, own), first in zip(shots(ACTIONS).items(), (1, 0, 0, 0), strict=True)
    }
    run = treadle.train(
        **QUICK | {"steps": 20},
        data=data,
        algorithm="iql",
        expectile=0.9,
        advantage_coef=1,
        gamma=1,
    )
    expectile = min(ACTIONS, key=lambda v: (abs(0.9 - (v > ACTIONS)) * (ACTIONS - v) ** 2).sum())
    assert run.metrics[-1]["value"] == pytest.approx(expectile / 2, abs=0.03)
    weights = np.exp((ACTIONS - expectile) / np.sqrt(np.mean((ACTIONS - expectile) ** 2) / 2))
    assert treadle.load(run).act(np.zeros(1)).item() == pytest.approx(
        np.average(ACTIONS, weights=weights), abs=0.05
    )


def test_the_bounds_on_values_count_a_terminal_reward_once():
    rewards, terminated = torch.tensor([-1.0, 0, 50] * 9), torch.tensor([False, False, True] * 9)
    assert value_bounds(rewards, terminated, 0.9) == pytest.approx((-10, 50))


@pytest.mark.slow
def test_rebrac_learns_no_value_beyond_what_the_rewards_allow():
    """The log only has actions near 0, and a plain critic would extrapolate their slope."""
    data = {
        "obs": np.ones(401),
        "action": ACTIONS / 3,
        "reward": ACTIONS,
        "terminated": np.zeros(401),
    }
    settings = {
        "gamma": 0.7,
        "tau": 0.5,
        "imitation_coef": 0,
        "normalise_critics": False,
        "updates_per_step": 10,
    }
    run = treadle.train(**QUICK | settings, data=data, algorithm="rebrac")
    assert not run.warnings
    assert 1 < run.metrics[-1]["value"] < 1 / 0.3


@pytest.mark.slow
def test_values_that_diverge_end_the_run_on_the_last_sound_policy(capsys):
    data = {"obs": STATES, "action": STATES, "reward": STATES, "terminated": np.zeros(200)}
    settings = {
        "hidden": [64, 64],
        "gamma": 0.5,
        "normalise_critics": False,
        "lr_schedule": "constant",
    }
    sound = treadle.train(data=data, algorithm="iql", **SMALL | settings, out="run")
    actions = treadle.load(sound).act(STATES[:, None])

    run = treadle.resume("run", data=data, steps=100, lr=1)
    assert [line["diverged"] for line in run.metrics] == [0, 0, 0, 0, 1]
    assert warned(run, "on the last sound policy: that of update 40") == 1
    assert (treadle.load(run).act(STATES[:, None]) == actions).all()
    assert (
        main(
            [
                "eval",
                "run",
                "--env",
                f"{toys.__file__}:Constant",
                "--set",
                "env_args.continuous=true",
            ]
        )
        == 0
    )
    assert "on the last sound policy" in capsys.readouterr().err


def test_a_reward_that_never_varies_and_an_action_that_stays_at_its_bound_are_no_divergence():
    actions = np.stack([STATES, np.full(200, -1)], 1)
    data = {"obs": STATES, "action": actions, "reward": np.ones(200), "terminated": np.zeros(200)}
    run = treadle.train(data=data, algorithm="rebrac", action_range=[-1, 1], **SMALL)
    assert not run.warnings
    assert run.metrics[-1]["value"] == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize(
    ("lengths", "terminated", "played", "truncated", "is_shown"),
    [
        ([5, 5], [False, False], 5, True, True),
        ([5, 3], [False, True], 2, False, True),
        ([5, 5], [False, False], 4, True, False),
        ([5, 5], [False, False], 6, False, False),
        ([9, 5], [False, False], 9, True, False),  # cut wherever the record had a gap
        ([9, 5], [True, True], 20, True, True),
        ([9, 5], [True, True], 7, True, False),
        ([5, 5, 5], [True, True, True], 20, True, False),  # a time limit, logged as the task's end
    ],
)
def test_the_datas_return_stands_only_beside_a_score_under_the_same_time_limit(
    lengths, terminated, played, truncated, is_shown
):
    logged = LoggedEpisodes.of([np.ones(length) for length in lengths], terminated)
    episode = SimpleNamespace(length=played, truncated=truncated)
    assert bool(logged and logged.is_comparable_with([episode])) == is_shown


def test_evaluations_of_another_length_show_no_return_of_the_data():
    data = {
        "obs": np.zeros((10, 3)),
        "action": np.zeros(10),
        "reward": np.arange(10),
        "truncated": [0, 0, 0, 0, 1] * 2,
    }
    settings = {"env": "Pendulum-v1", "max_episode_steps": 8, "eval_episodes": 1}
    run = treadle.train(data=data, algorithm="bc", **SMALL | settings | {"steps": 1})
    assert not [key for line in run.metrics for key in line if "data_reward" in key]
    assert "data_reward" not in treadle.evaluate(run, episodes=1)
    assert treadle.evaluate(run, episodes=1, max_episode_steps=5)["data_reward"] == 22.5


@pytest.mark.slow
def test_the_length_has_a_default_and_an_environment_adds_evaluations():
    treadle.evaluate(toys.way_out, env=toys.Corridor, episodes=2, record="log")
    assert treadle.check(data="log", algorithm="bc")["steps"] == 400
    settings = {"steps": 20, "updates_per_step": 5, "hidden": [16], "lr": 0.02}
    run = treadle.train(data="log", algorithm="bc", env=toys.Corridor, **settings)
    assert [line["step"] for line in run.metrics if "eval_reward" in line] == list(range(0, 21, 2))
    assert run.metrics[-1]["eval_reward"] == 1
    assert "the data's" in run.summary()


@pytest.mark.slow
def test_iql_takes_the_choice_that_pays_later_where_cloning_takes_the_common_one():
    """From state 0, the rare choice 6 costs 1 and leads to a reward of 5. The others end at once."""
    rare = [(0, 6, -1, 0), (1, 5, 5, 1)]
    rows = [*rare, *rare, *[(0, 5, 0, 1)] * 3, (0, 7, 1, 1)]
    data = dict(
        zip(("obs", "action", "reward", "terminated"), zip(*rows, strict=True), strict=True)
    )
    settings = {"data": data, "action_range": [], "steps": 4, "minibatch_size": 64}
    assert action_of(algorithm="iql", **settings) == 6
    assert action_of(algorithm="bc", **settings) == 5
