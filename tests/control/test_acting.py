"""What a policy and its ONNX file do with broken readings, and how long episodes last."""

import gymnasium as gym
import minari
import numpy as np
import onnxruntime
import pytest
import toys
from runs import warned

import treadle
from treadle.control.learners.registry import build_actors
from treadle.control.onnx_export import write_onnx
from treadle.control.policy import Policy
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import SOLO, Team

BOX = gym.spaces.Box(-1, 1, (2,))
SEEN = {"action": np.float32([0.5, -0.5]), "linear": np.float32([0.1, 0.2]), "memory": 1}


@pytest.fixture
def policy():
    """Its parts have names that the ONNX graph uses too."""
    seen = gym.spaces.Dict({"action": BOX, "linear": BOX, "memory": gym.spaces.Discrete(3)})
    teams = {SOLO: Team.of(seen, gym.spaces.Box(10, 20, (1,)), [], masked=False)}
    network = NetworkSettings(hidden=[4], recurrent=True, normalise_observations=True, device="cpu")
    actors = build_actors(teams, network)
    actors[SOLO].encoder.parts[0].mean.fill_(0.5)
    actors[SOLO].body.weights[-1].detach().mul_(50)  # a new one's actions hardly differ
    return Policy(teams, network, actors)


@pytest.mark.parametrize(
    "broken", [{"action": [0, np.nan]}, {"linear": [-np.inf, 0]}, {"memory": np.nan}]
)
def test_a_policy_refuses_what_is_not_finite_and_keeps_its_memory(policy, broken):
    expected = [policy.act(SEEN), policy.act(SEEN)]
    policy.reset()
    first = policy.act(SEEN)
    with pytest.raises(treadle.UserError, match=f"'{next(iter(broken))}' is (nan|-inf)"):
        policy.act(SEEN | broken)
    assert [first, policy.act(SEEN)] == expected


@pytest.mark.slow
def test_an_onnx_file_takes_parts_of_any_name_and_reads_what_is_not_finite_as_the_mean(
    policy, tmp_path
):
    write_onnx(policy.actors[SOLO], policy.teams[SOLO], tmp_path / "policy.onnx", ranges={})
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    feed = {
        "observation/action": np.float32(
            [[reading, -0.5] for reading in (0.5, np.nan, np.inf, -np.inf)]
        ),
        "linear": np.tile(SEEN["linear"], (4, 1)),
        "observation/memory": np.ones(4, np.int64),
        "memory": np.full((4, 4), np.nan, np.float32),
    }
    actions, memory = session.run(["action", "next_memory"], feed)
    assert actions[:, 0] == pytest.approx([policy.act(SEEN).item()] * 4, abs=1e-4)
    assert np.isfinite(memory).all()


def test_max_episode_steps_replaces_a_limit_under_other_wrappers():
    def make():
        return gym.wrappers.ClipReward(gym.make("Pendulum-v1", max_episode_steps=5), -1, 1)

    for limit in (3, 8):
        result = treadle.evaluate(lambda seen: [0], env=make, max_episode_steps=limit, episodes=1)
        assert result["episode_length"] == limit


def test_a_limit_in_the_environments_own_code_is_warned_of():
    settings = {"steps": 1, "num_envs": 1, "rollout_steps": 32, "eval_episodes": 0}
    assert (
        warned(
            treadle.train(env=toys.Constant, max_episode_steps=500, **settings),
            "own code cut an episode",
        )
        == 1
    )


def test_a_recording_that_fails_keeps_the_episodes_that_had_ended():
    actions = iter([0] * 10 + ["broken"])  # an episode has four steps
    with pytest.raises(treadle.RunFailed, match="returned 'broken'"):
        treadle.evaluate(lambda seen: next(actions), env=toys.Constant, record="log")
    assert [len(episode) for episode in minari.MinariDataset("log/data")] == [4, 4]
