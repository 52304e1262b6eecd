"""Observations and rewards in a machine's own units teach what small ones do."""

import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import treadle
from treadle.control.networks.inputs import Normaliser
from treadle.experimental import mrq

REPLAY = {
    "hidden": [16],
    "num_envs": 2,
    "rollout_steps": 16,
    "learning_starts": 32,
    "minibatch_size": 32,
}
RELEASED = Path(__file__).parents[1] / "released/format-1/runs"


class Gauge(gym.Env):
    """A reading from -1 to 1 is shown in some units, and the best action has its sign."""

    def __init__(self, chooses, shape=(1,), level=0.0, unit=1.0, reward_unit=1.0):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape)
        self.action_space = gym.spaces.Discrete(2) if chooses else gym.spaces.Box(-1, 1, (1,))
        self.level, self.unit, self.reward_unit = level, unit, reward_unit

    def shown(self, reading):
        return np.full(self.observation_space.shape, self.level + self.unit * reading, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reading = self.np_random.uniform(-1, 1)
        return self.shown(self.reading), {}

    def step(self, action):
        push = action.item() if self.action_space.shape else 2 * action - 1
        reward = self.reward_unit * push * self.reading
        self.reading = self.np_random.uniform(-1, 1)
        return self.shown(self.reading), reward, self.np_random.random() < 0.5, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3", "dqn", "mrq"])
def test_replay_learns_the_same_in_any_units(algorithm, monkeypatch):
    monkeypatch.setattr(mrq.MRQ, "period", 8)
    results = []
    for units in ({}, {"level": 5000, "unit": 1000, "reward_unit": 1e6}):
        arguments = {"chooses": algorithm == "dqn", **units}
        run = treadle.train(
            env=Gauge, env_args=arguments, algorithm=algorithm, steps=3, eval_episodes=0, **REPLAY
        )
        env = Gauge(**arguments)
        actions = treadle.load(run).act(
            np.array([env.shown(reading) for reading in (-0.8, 0.3, 0.8)])
        )
        results.append([*actions.ravel(), run.metrics[-1]["value"] / env.reward_unit])
    assert results[1] == pytest.approx(results[0], abs=0.01)


def test_stacked_tables_are_standardised():
    arguments = {"chooses": True, "shape": (2, 2), "level": 5000, "unit": 10}
    settings = {
        "steps": 4,
        "num_envs": 4,
        "rollout_steps": 32,
        "minibatch_size": 32,
        "lr": 3e-3,
        "eval_episodes": 0,
    }
    policy = treadle.load(treadle.train(env=Gauge, env_args=arguments, frame_stack=2, **settings))
    assert [policy.act(np.full((2, 2, 2), shown)) for shown in (4992, 5008)] == [0, 1]


def test_tiny_numbers_are_standardised_and_one_that_never_varied_is_ignored():
    normaliser = Normaliser("x", (2,))
    for _ in range(3):
        normaliser.observe(torch.tensor([[1e-8, 0.1], [3e-8, 0.1]]))
    assert normaliser(torch.tensor([[4e-8, 0.2]]))[0].tolist() == pytest.approx([2, 0], abs=1e-4)


def test_a_run_that_began_without_normalisers_goes_on_without_them():
    """Its command is given again, and names none."""
    shutil.copytree(RELEASED / "off-policy", "run")
    settings = REPLAY | {"hidden": [8], "replay_size": 200, "eval_episodes": 0}
    run = treadle.train(
        env="Pendulum-v1", algorithm="sac", steps=4, out="run", resume=True, **settings
    )
    assert run.metrics[-1]["updates"] == 96
    with pytest.raises(
        treadle.UserError, match="normalise_rewards = False, which cannot become True"
    ):
        treadle.resume("run", steps=5, normalise_rewards=True)
