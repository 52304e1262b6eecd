"""Whole runs on tasks whose values and best returns are known."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file

import treadle
from treadle.control.networks.mlp import MLP
from treadle.experimental import mrq

pytestmark = pytest.mark.slow

QUICK = {"hidden": [16], "lr": 1e-2, "num_envs": 4, "rollout_steps": 16, "eval_episodes": 0}
REPLAY = {"learning_starts": 64, "minibatch_size": 32, "update_ratio": 0.25, "tau": 0.2}


def train(env, algorithm="ppo", **settings):
    more = REPLAY if algorithm in ("sac", "td3", "dqn") else {}
    return treadle.train(env=env, algorithm=algorithm, **QUICK | more | settings)


def value_of_a_state(algorithm, **env_args):
    """With all rewards 1, from the critic's own weights."""
    replays = algorithm in ("td3", "dqn")
    steps = 30 if replays else 300 if algorithm == "impala" else 60
    settings = {"steps": steps, "normalise_rewards": False}
    env_args["continuous"] = algorithm == "td3"
    run = train(
        toys.Constant,
        algorithm,
        env_args=env_args,
        gamma=0.9,
        normalise_observations=False,
        **settings,
    )
    saved = load_file(max((run.path / "checkpoints").iterdir()) / "rank-00000.safetensors")
    prefix, twins = (
        f"policy/{'actor' if algorithm == 'dqn' else 'critic'}.body.",
        algorithm == "td3",
    )
    network = MLP([1 + twins, 16, 1 + (algorithm == "dqn")], tanh=not replays, twins=twins)
    network.load_state_dict(
        {key: saved[prefix + key].view_as(own) for key, own in network.state_dict().items()}
    )
    action = treadle.load(run).act(np.ones(1)).tolist() if twins else []
    inputs = torch.tensor([[1.0, *action]])
    if twins:
        inputs = inputs.expand(2, -1, -1)
    return network(inputs).max().item()


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "td3", "dqn"])
def test_a_time_limit_bootstraps_from_the_final_observation_and_a_terminal_state_does_not(
    algorithm,
):
    """The trap makes the state after a reset worth 4, so bootstrapping from it would show."""
    assert value_of_a_state(algorithm, trap=True) == pytest.approx(10, abs=0.5)
    assert value_of_a_state(algorithm, terminates=True) == pytest.approx(1, abs=0.15)


def test_sac_learns_the_soft_value():
    last = train(toys.Constant, "sac", env_args={"continuous": True}, gamma=0.9, steps=70).metrics[
        -1
    ]
    assert last["temperature"] < 0.01
    assert last["value"] == pytest.approx(10, abs=0.5)


@pytest.mark.parametrize(
    ("algorithm", "sees", "does", "best"),
    [
        ("ppo", "nested", "multi", 9),
        ("ppo", "choice", "binary", 2),
        ("ppo", "vector", "box", 20),
        ("impala", "vector", "discrete", 1),
        ("dqn", "nested", "discrete", 1),
        ("sac", "choice", "box", 20),
        ("td3", "nested", "box", 20),
    ],
)
def test_each_kind_of_action_is_learned(algorithm, sees, does, best):
    steps = 60 if algorithm == "impala" else 15
    settings = (
        {"initial_temperature": 1 / best} if algorithm == "sac" else {}
    )  # about 1 in these rewards' units
    run = train(
        toys.Spaces,
        algorithm,
        env_args={"sees": sees, "does": does},
        steps=steps,
        eval_episodes=3,
        **settings,
    )
    assert run.metrics[-1]["eval_reward"] == pytest.approx(best, rel=0.03)
    assert all((line.get("logprob_gap") or 0) < 1e-5 for line in run.metrics)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.parametrize("by", ["info", "method", "observation"])
def test_masked_actions_are_never_taken(algorithm, by):
    policy = treadle.load(
        train(toys.Masked, algorithm, env_args={"by": by}, steps=25, gamma=0.1, eval_episodes=2)
    )
    seen = {"observation": [1.0]} if by == "observation" else [1.0]
    assert policy.act(seen, [1, 0, 0, 1]) == 3
    assert policy.act(seen, [1, 0, 1, 0]) == 2
    with pytest.raises(treadle.UserError, match="Pass the mask too"):
        policy.act(seen)


@pytest.mark.parametrize("algorithm", ["ppo", "td3"])
def test_only_the_critic_sees_what_is_privileged(algorithm):
    run = train(toys.Secret, algorithm, privileged=["secret"], steps=15)
    assert run.metrics[-1]["value_loss"] < 0.02  # a third for a critic that could not
    assert treadle.load(run).act({"public": [0.0]}).shape == (1,)


def test_only_a_recurrent_policy_remembers():
    settings = {
        "steps": 25,
        "num_envs": 16,
        "rollout_steps": 8,
        "eval_episodes": 40,
        "minibatch_size": 64,
    }
    forgetful, run = train(toys.Recall, **settings), train(toys.Recall, recurrent=True, **settings)
    assert forgetful.metrics[-1]["eval_reward"] < 0.75
    assert run.metrics[-1]["eval_reward"] == 1
    assert (
        max(line["logprob_gap"] for line in run.metrics[1:]) < 1e-5
    )  # across rollouts and episodes
    policy = treadle.load(run)
    for cue in (0, 1):
        policy.reset()
        assert [policy.act(seen) for seen in ([2 * cue - 1, 0], [0, 0], [0, 1])][-1] == cue


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "mappo"},
        {"policies": "separate", "recurrent": True},
        {"algorithm": "dqn", "n_step": 1, "gamma": 0},
    ],
)
def test_several_agents_learn(settings):
    run = train(toys.Party, steps=12, eval_episodes=5, **settings)
    assert run.metrics[-1]["eval_reward"] == pytest.approx(7 / 3)
    assert run.metrics[-1]["eval_reward/late"] == 2
    assert treadle.load(run).act({"guest_0": 1, "guest_1": 0}) == {"guest_0": 1, "guest_1": 0}


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_stale_rollouts_stay_within_the_bound_and_still_teach(algorithm):
    run = train(toys.Spaces, algorithm, steps=60, staleness=2, cohorts=2, deterministic=True)
    assert max(line["staleness_max"] for line in run.metrics) == 2
    assert run.metrics[-1]["reward"] > 0.8
    assert run.metrics[5]["logprob_gap"] is None
    assert run.metrics[5]["logprob_drift"] > 0


MRQ = {"algorithm": "mrq", "learning_starts": 64, "minibatch_size": 32, "update_ratio": 0.5}


@pytest.mark.parametrize(
    ("env_args", "value"), [({}, 5), ({"continuous": True}, 5), ({"terminates": True}, 1)]
)
def test_mrq_learns_the_value_in_the_rewards_own_units(env_args, value, monkeypatch):
    monkeypatch.setattr(mrq.MRQ, "period", 15)
    sevenfold = {"name": lambda env: gym.wrappers.TransformReward(env, lambda reward: 7 * reward)}
    last = train(
        toys.Constant, env_args=env_args, wrappers=[sevenfold], gamma=0.8, steps=12, **MRQ
    ).metrics[-1]
    assert last["value"] == pytest.approx(7 * value, rel=0.05)


class Lamp(gym.Env):
    """A large picture is bright on the left or on the right, and that side has to be named."""

    observation_space, action_space = (
        gym.spaces.Box(0, 255, (36, 36), np.uint8),
        gym.spaces.Discrete(2),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        self.picture = np.tile(np.uint8(255) * (np.arange(36) // 18 == self.side), (36, 1))
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.side), True, False, {}


@pytest.mark.parametrize(
    ("env", "least"), [(Lamp, 1), (toys.Masked, 6), (partial(toys.Spaces, does="box"), 19.5)]
)
def test_mrq_finds_the_best_actions_of_every_kind(env, least, monkeypatch):
    monkeypatch.setattr(mrq.MRQ, "period", 50)
    run = train(env, steps=11, lr=1e-3, hidden=[32, 32], eval_episodes=30, **MRQ)
    assert run.metrics[-1]["eval_reward"] >= least


def test_curiosity_finds_a_reward_that_chance_does_not():
    settings = {"steps": 80, "num_envs": 16, "hidden": [32], "lr": 3e-3, "entropy_coef": 0.03}
    runs = (
        train(toys.Corridor, env_args={"length": 20}, curiosity=own, **settings)
        for own in (0.0, 0.01)
    )
    plain, curious = ([line.get("reward") or 0 for line in run.metrics] for run in runs)
    assert max(plain) == 0
    assert max(curious) > 0.5
    assert all(0 <= reward <= 1 for reward in curious)  # the environment's own
