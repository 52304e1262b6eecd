"""Cost limits, smoothness and the quantile critic, on tasks whose best policies are known."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from safetensors.torch import load_file

import treadle
from treadle.control.collector import Cohort
from treadle.control.envs.vector import VectorEnvs
from treadle.control.learners import cost_multiplier
from treadle.control.learners.registry import build_actors
from treadle.control.networks.mlp import MLP
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import SOLO, Team
from treadle.errors import RunFailed, UserError

FEW_EPISODES = {"eval_episodes": 2, "validation_episodes": 2}
PPO = {"hidden": [8], "lr": 5e-3, "num_envs": 8, "rollout_steps": 4, "update_epochs": 2}
SAC = {
    "algorithm": "sac",
    "hidden": [16],
    "lr": 1e-2,
    "num_envs": 8,
    "rollout_steps": 4,
    "learning_starts": 64,
    "minibatch_size": 64,
    "update_ratio": 0.125,
    "tau": 0.2,
}


def opening(run):
    return treadle.load(run).act(np.ones(1))[0]


def costs_under_the_multiplier(limit):
    """Simulate a policy whose cost climbs while that pays, which makes an integrator swing."""
    multiplier = cost_multiplier.CostMultiplier(limit)
    logit = 0.0
    costs = []
    for _ in range(600):
        costs.append(1 / (1 + math.exp(-logit)))
        multiplier.observe_episodes(costs[-1:], env_count=1)
        logit += 0.1 * math.tanh(-math.log(multiplier.value))
    return np.array(costs)


def test_the_multiplier_settles_where_plain_gradient_ascent_swings(monkeypatch):
    settled = costs_under_the_multiplier(0.2)[400:]
    assert settled == pytest.approx(0.18, abs=0.002)

    monkeypatch.setattr(cost_multiplier, "PROPORTIONAL_GAIN", 0.0)
    assert np.ptp(costs_under_the_multiplier(0.2)[400:]) > 0.1


def test_a_rare_cost_does_not_make_the_multiplier_jump():
    """One episode in a hundred has a cost, and their mean is what training aims at."""
    generator = np.random.default_rng(0)
    multiplier = cost_multiplier.CostMultiplier(limit=0.01 / 0.9)
    logarithms = []
    for _ in range(400):
        multiplier.observe_episodes((generator.random(16) < 0.01).tolist(), env_count=16)
        logarithms.append(math.log(multiplier.value))
    assert np.abs(np.diff(logarithms[100:])).mean() < 0.05


class Priced(gym.Env):
    """Its steps cost 1, 2 and 3."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.ones(1, np.float32), 0.0, self.steps == 3, False, {"cost": self.steps}


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_each_step_keeps_its_own_cost_in_every_autoreset_mode(mode):
    team = Team.of(Priced.observation_space, Priced.action_space, [], masked=False)
    envs = VectorEnvs(SyncVectorEnv([Priced] * 2, autoreset_mode=mode), team)
    actors = build_actors({SOLO: team}, NetworkSettings(hidden=[4], device="cpu"))
    fragment = Cohort(envs, 2, actors, seed=0).collect(8, np.random.default_rng(0)).fragments[SOLO]
    assert fragment.costs[:, 1][fragment.valid[:, 1]][:6].tolist() == [1, 2, 3, 1, 2, 3]
    assert not fragment.costs[~fragment.valid].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reward_unit", "cost_unit"),
    [(PPO, 1000, 0.01), (SAC | {"update_ratio": 0.5}, 0.01, 1000)],
)
def test_the_delivered_policy_is_near_the_best_within_the_limit(settings, reward_unit, cost_unit):
    """An opening of 0.5 is the most whose square is within 0.25."""
    run = treadle.train(
        env=toys.Throttle,
        env_args={"reward_unit": reward_unit, "cost_unit": cost_unit},
        cost_limit=0.25 * cost_unit,
        steps=350,
        **settings | FEW_EPISODES,
    )
    assert 0.35 < opening(run) <= 0.5
    assert run.verdict["within_limit"]
    validations = [line for line in run.metrics if "validation_reward" in line]
    allowed = [line for line in validations if line["validation_cost_bound"] <= 0.25 * cost_unit]
    best = max(allowed, key=lambda line: line["validation_reward"])
    assert run.verdict["step"] == best["step"]
    assert max(line["validation_reward"] for line in validations) > best["validation_reward"]


@pytest.mark.slow
def test_a_limit_that_no_policy_can_keep_is_the_first_thing_that_the_run_says(capsys):
    settings = PPO | FEW_EPISODES | {"env_args": {"fixed_cost": 1}, "reward_threshold": 0}
    run = treadle.train(env=toys.Throttle, cost_limit=0, steps=3, **settings)
    assert run.verdict["kind"] == "over_limit"
    assert run.verdict["within_limit"] is False
    assert run.verdict["message"].startswith("The policy breaks the cost limit of 0")
    assert run.verdict["standing"] != "solved"

    capsys.readouterr()
    treadle.export(run, "exported", format="c")
    assert "breaks the cost limit" in capsys.readouterr().err
    card = Path("exported/README.md").read_text()
    assert "breaks the cost limit" in card
    assert "95% interval" in card
    assert "chose this step" not in card


@pytest.mark.slow
@pytest.mark.parametrize("validation_episodes", [0, 2])
def test_giving_up_return_to_come_within_the_limit_is_an_improvement(validation_episodes):
    """The untrained policy's opening of 0.5 earns more than any whose square is within 0.2."""
    settings = PPO | {"eval_episodes": 2, "validation_episodes": validation_episodes}
    run = treadle.train(env=toys.Throttle, cost_limit=0.2, steps=100, **settings)
    assert run.verdict["within_limit"]
    assert run.verdict["gain"]["mean"] < 0
    assert run.verdict["kind"] == "improved"
    assert not run.verdict["remedy"]


@pytest.mark.slow
def test_a_limit_of_0_cannot_be_added_in_a_resume():
    run = treadle.train(env=toys.Throttle, steps=1, eval_episodes=0, **PPO)
    with pytest.raises(UserError, match="cost_limit = None"):
        treadle.resume(run.path, env=toys.Throttle, cost_limit=0, steps=2)


@pytest.mark.slow
def test_warm_starts_under_a_limit_and_out_of_one(capsys):
    settings = PPO | {"env": toys.Throttle, "steps": 1, "eval_episodes": 0}
    recurrent = treadle.train(**settings, recurrent=True)
    limited = treadle.train(**settings, model=recurrent.path, cost_limit=0.2)
    with pytest.raises(UserError, match="smoothness compares"):
        treadle.train(**settings, model=recurrent.path, smoothness=1)

    assert "has no cost_limit" not in capsys.readouterr().err
    treadle.train(**settings, model=limited.path)
    assert "has no cost_limit" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("eval_episodes", [0, 2])
def test_a_cost_limit_without_costs_is_an_error(eval_episodes):
    with pytest.raises(RunFailed, match=r'info\["cost"\]'):
        treadle.train(env="CartPole-v1", cost_limit=1, steps=1, eval_episodes=eval_episodes, **PPO)


@pytest.mark.slow
def test_a_resumed_run_has_its_multiplier_and_its_replayed_costs():
    settings = SAC | {"env": toys.Throttle, "cost_limit": 0.1, "eval_episodes": 0}
    settings |= {"deterministic": True, "replay_size": 100}
    whole = treadle.train(**settings, steps=8, out="whole")
    treadle.train(**settings, steps=5, out="parts")
    parts = treadle.resume("parts", env=toys.Throttle, steps=8)
    assert parts.metrics[-1]["cost_multiplier"] == whole.metrics[-1]["cost_multiplier"]
    assert opening(parts) == opening(whole)


class Flicker(gym.Env):
    """Its observation alternates. Following it with the action earns more."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = 1
        return np.float32([self.sign]), {}

    def step(self, action):
        reward = 1 + 0.5 * self.sign * float(action[0])
        self.sign *= -1
        return np.float32([self.sign]), reward, False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [PPO, SAC])
def test_smoothness_stops_a_policy_from_chattering(settings):
    def move(smoothness):
        run = treadle.train(
            env=Flicker, smoothness=smoothness, gamma=0, steps=50, eval_episodes=0, **settings
        )
        return np.ptp(treadle.load(run).act(np.float32([[1], [-1]])))

    assert move(0) > 1
    assert move(5) < 0.1


@pytest.mark.slow
def test_the_quantile_critic_learns_the_distribution_and_its_actor_avoids_the_bad_case():
    settings = SAC | {"env": toys.Gamble, "steps": 120, "eval_episodes": 0}
    settings |= {"normalise_rewards": False, "normalise_observations": False}
    # A bet earns 0.4 of its stake on average, and loses twice the stake in its worst fifth.
    assert opening(treadle.train(**settings, worst_share=0.2)) < 0.1
    neutral = treadle.train(**settings, worst_share=1)
    assert opening(neutral) > 0.9

    saved = load_file(max((neutral.path / "checkpoints").iterdir()) / "rank-00000.safetensors")
    critic = MLP([2, 16, 20], twins=True)
    for key, tensor in critic.state_dict().items():
        tensor.copy_(saved[f"policy/critic.body.{key}"].view_as(tensor))
    quantiles_of_a_full_stake = critic(torch.ones(2, 1, 2))[0, 0].tolist()
    # Quantile i stands for the shares from (i / 20)² on, so nine make the worst fifth.
    assert quantiles_of_a_full_stake[2:7] == pytest.approx([-2] * 5, abs=0.4)
    assert quantiles_of_a_full_stake[12:] == pytest.approx([1] * 8, abs=0.3)
