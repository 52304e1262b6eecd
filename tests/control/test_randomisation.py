"""Arguments that are drawn for each episode, and noise on observations."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from runs import episodes, same_checkpoints
from scipy import stats

import treadle
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.making import make_env
from treadle.control.settings import EnvSettings

QUICK = {"hidden": [8], "num_envs": 2, "rollout_steps": 9, "eval_episodes": 0, "steps": 2}
RANGES = {"mass": [30.0, 50], "delay": [2, 4], "fluid": ["oil", "water"]}
PLANT = """
import gymnasium as gym
import numpy as np


class Plant(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, mass=1.0, delay=2, fluid="oil"):
        self.observation_space = gym.spaces.Box(-9 * mass, 9 * mass, (2,))
        self.length, self.pay = delay, mass / delay
        self.info = {"is_water": fluid == "water"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.start = 0, self.np_random.random()
        return np.float32([self.start, 0]), {}

    def step(self, action):
        self.time += 1
        observation = np.float32([self.start, action[0]])
        return observation, self.pay, False, self.time == self.length, self.info
"""


@pytest.fixture
def plant():
    """Its episodes last `delay` steps and return `mass`, as its constructor has worked out."""
    Path("plant.py").write_text(PLANT)
    return "plant.py:Plant"


def test_draws_are_uniform_and_leave_the_episodes_own_chance_alone(plant):
    env = make_env(EnvSettings(env=plant, env_ranges=RANGES), None)
    first, _ = env.reset(seed=5)
    assert (first == make_env(EnvSettings(env=plant), None).reset(seed=5)[0]).all()
    drawn = []
    for _ in range(300):
        start, _ = env.reset()
        drawn.append((env.unwrapped.pay * env.unwrapped.length, env.unwrapped.length, start[0]))
    masses, delays, starts = zip(*drawn, strict=True)
    assert stats.kstest(masses, stats.uniform(30, 20).cdf).pvalue > 0.01
    assert set(delays) == {2, 3, 4}
    assert {type(delay) for delay in delays} == {int}
    assert len(set(starts)) == 300


def test_a_run_logs_what_it_drew_and_its_evaluations_draw_too(plant):
    settings = {"env_args": {"mass": 1}, "env_ranges": RANGES, "eval_env_args": {"delay": 7}}
    run = treadle.train(env=plant, **settings, **QUICK | {"eval_episodes": 3})
    for episode in episodes(run):
        logged = episode["logged"]
        assert episode["reward"] == pytest.approx(logged["log/drawn/mass"])
        assert episode["length"] == logged["log/drawn/delay"]
        assert logged["log/is_water"] == logged["log/drawn/fluid"]
    assert len({episode["reward"] for episode in episodes(run)}) == len(episodes(run)) > 8

    own = episodes(run, "eval")[-3:]
    assert {episode["length"] for episode in own} == {7}
    result = treadle.evaluate(run, episodes=3)
    assert sorted(result["returns"]) == pytest.approx(sorted(each["reward"] for each in own))
    assert result["worst_cases"]["worst_reward"]["drawn"]["mass"] == pytest.approx(
        min(result["returns"])
    )
    assert treadle.evaluate(run, env_args={"mass": 3})["returns"] == pytest.approx([3] * 20)


@pytest.mark.slow
def test_a_deterministic_run_is_the_same_with_a_subprocess_and_across_a_resume(plant):
    settings = {"env": plant, "env_ranges": RANGES, "observation_noise": 0.5, **QUICK}
    settings |= {"deterministic": True, "cohorts": 1, "lr_schedule": "constant"}
    whole = treadle.train(**settings, env_processes=1, out="whole")
    treadle.train(**settings | {"steps": 1}, out="halves")
    halves = treadle.resume("halves", steps=2)
    assert same_checkpoints(whole.path, halves.path)
    assert not halves.warnings


def test_an_id_with_ranges_is_not_taken_in_its_vector_form():
    settings = {"env": "CartPole-v1", "env_ranges": {"sutton_barto_reward": [False, True]}}
    assert EnvFactory.from_settings(EnvSettings(**settings)).kind == "single"
    returns = treadle.evaluate(lambda _: 0, **settings)["returns"]
    assert min(returns) == -1
    assert max(returns) > 5


def test_noise_has_its_deviation_and_is_the_same_whatever_the_actions(plant):
    def errors(noise, action, seed=1):
        settings = EnvSettings(env=plant, env_args={"delay": 0.5}, observation_noise=noise)
        env = make_env(settings, None)
        env.reset(seed=seed)
        seen = np.array([env.step([action])[0] for _ in range(1000)])
        return seen - np.float32([env.unwrapped.start, action])

    first = errors([0.5, 0], action=0)
    assert stats.kstest(first[:, 0], stats.norm(0, 0.5).cdf).pvalue > 0.01
    assert not first[:, 1].any()
    assert errors({"all": 2, "0": 1}, action=1)[:, 0] == pytest.approx(2 * first[:, 0], abs=1e-5)
    assert abs(np.corrcoef(first[:, 0], errors(0.5, 0, seed=2)[:, 0])[0, 1]) < 0.1
    assert np.abs(errors(100, action=0)[:, 1]).max() == 9


def test_noise_reaches_the_floats_of_a_nested_observation_before_they_are_stacked():
    class Nested(toys.Constant):
        observation_space = gym.spaces.Dict(
            gear=gym.spaces.Discrete(3), arm=gym.spaces.Tuple([gym.spaces.Box(-9, 9, (2,))])
        )

        def reset(self, *, seed=None, options=None):
            return {"gear": 1, "arm": (np.zeros(2, np.float32),)}, {}

    settings = EnvSettings(env=Nested, observation_noise={"arm/0/1": 1}, frame_stack=2)
    observation, _ = make_env(settings, None).reset(seed=0)
    (older, newer), gears = observation["arm"][0], observation["gear"]
    assert gears.tolist() == [1, 1]
    assert older[0] == 0 != older[1] == newer[1]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"env_ranges": {"mass": [50, 30]}}, "the lower one first"),
        ({"env_ranges": {"mass": 30}}, "A single value belongs in env_args"),
        ({"env_ranges": {"mass": {"low": 1}}}, r"write mass as \[LOW, HIGH]"),
        ({"env_ranges": {"mas": "30,50"}}, "unexpected keyword argument 'mas'"),
        ({"observation_noise": [1, 1, 1]}, "no observation is called '2'"),
        ({"env": "FrozenLake-v1", "observation_noise": 1}, "needs a Box of floats"),
        ({"env": toys.Party, "observation_noise": 1}, "single environments only"),
        (
            {"env": toys.Constant, "env_ranges": {"continuous": [False, True]}},
            "one that holds for all draws",
        ),
    ],
)
def test_a_mistake_is_refused(plant, settings, message):
    with pytest.raises(treadle.UserError, match=message):
        treadle.train(**{"env": plant} | settings, **QUICK)
