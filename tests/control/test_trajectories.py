"""What a control run stores of its evaluations' episodes."""

import json
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium import spaces
from runs import episodes

import treadle
from treadle.control.seeds import eval_seed
from treadle.runtime.storage.folder import RunFolder

QUICK = {"hidden": [8], "num_envs": 2, "rollout_steps": 8, "steps": 2, "out": "run"}


def train(env, **settings):
    return treadle.train(env=env, **QUICK | {"eval_episodes": 1} | settings)


def evaluated(run, step):
    return [episode for episode in episodes(run, "eval") if episode["step"] == step]


def values(series):
    return {one["name"]: one["values"] for one in series}


class Clock(gym.Env):
    """It shows the time in many ways, pays as much, and is cut off after 1,000 steps."""

    observation_space = spaces.Dict(
        day=spaces.Discrete(7), time=spaces.Box(0, np.inf, (1,)), wide=spaces.Box(0, 1, (40,))
    )
    action_space = spaces.Box(-1, 1, (15,))

    def look(self):
        time = np.array([self.time], np.float32)
        return {"day": self.time % 7, "time": time, "wide": np.ones(40, np.float32)}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        return self.look(), self.time - 1.0, False, self.time == 1000, {}


def test_trajectories_and_returns_are_those_of_the_delivered_policy_in_plain_gymnasium():
    run = train("CartPole-v1", eval_episodes=7, keep_best="last")
    policy = treadle.load(run)
    environment = gym.make("CartPole-v1")
    returns = []
    shown = []
    for episode in evaluated(run, 2):
        observation, _ = environment.reset(seed=eval_seed(0, episode["row"]))
        observations = []
        actions = []
        has_ended = False
        while not has_ended:
            observations.append(observation)
            actions.append(int(policy.act(observation)))
            observation, _, terminated, truncated, _ = environment.step(actions[-1])
            has_ended = terminated or truncated
        returns.append(len(actions))
        assert episode["end_reason"] == "terminated"
        if "trajectory" not in episode:
            continue
        shown.append(len(actions))
        (agent,) = episode["trajectory"]["agents"]
        assert episode["trajectory"]["steps"] == list(range(len(actions)))
        assert agent["actions"] == [{"name": "action", "discrete": True, "values": actions}]
        stored = [values(agent["observations"])[f"observation[{index}]"] for index in range(4)]
        np.testing.assert_allclose(np.transpose(stored), observations, rtol=1e-5)

    assert min(returns) < max(returns)
    assert {min(returns), max(returns)} <= set(shown)
    assert len(shown) <= 4
    assert RunFolder(run.path).scores_by_row("eval")[-1]["rewards"] == returns
    assert not any("trajectory" in episode for episode in episodes(run))


def test_a_long_wide_episode_is_thinned_and_its_time_limit_is_named():
    (episode,) = evaluated(train(Clock), 2)
    assert episode["end_reason"] == "time_limit"
    steps = episode["trajectory"]["steps"]
    assert steps == [*range(0, 1000, 4), 999]
    (agent,) = episode["trajectory"]["agents"]
    seen = values(agent["observations"])
    assert list(seen) == ["day", "time", *(f"wide[{index}]" for index in range(22))]
    assert seen["time"] == agent["rewards"] == steps
    assert seen["day"] == [step % 7 for step in steps]
    assert agent["returns"] == [step * (step + 1) / 2 for step in steps]
    assert agent["left_out"] == {"observations": 18, "actions": 3, "images": []}


def test_an_image_is_left_out_and_nested_parts_are_named():
    run = train(toys.Spaces, env_args={"sees": "nested", "does": "multi"})
    (agent,) = evaluated(run, 2)[0]["trajectory"]["agents"]
    assert list(values(agent["observations"])) == ["more/0[0]", "more/0[1]", "more/1"]
    assert agent["left_out"]["images"] == ["camera"]
    assert [sum(action["values"][0] for action in agent["actions"])] == agent["rewards"]


def test_a_person_s_action_is_stored_in_place_of_the_policy_s():
    (agent,) = evaluated(train(toys.Overridden), 2)[0]["trajectory"]["agents"]
    assert values(agent["actions"])["action"] == agent["rewards"]
    assert agent["rewards"][::2] == [19, 19]


def test_each_agent_has_values_only_while_it_is_in_play():
    agents = evaluated(train(toys.Party), 2)[0]["trajectory"]["agents"]
    in_play = {agent["name"]: [value is not None for value in agent["rewards"]] for agent in agents}
    assert in_play == {"guest_0": [1, 1, 1, 1], "guest_1": [1, 0, 0, 0], "late": [0, 0, 1, 1]}
    for agent in agents:
        seen = values(agent["observations"])["observation"]
        done = values(agent["actions"])["action"]
        paid = [None if see is None else see == do for see, do in zip(seen, done, strict=True)]
        assert agent["rewards"] == paid


def test_an_offline_run_s_evaluations_have_trajectories():
    data = {"obs": np.zeros((10, 3)), "action": np.zeros(10), "reward": np.arange(10)}
    data["truncated"] = [0, 0, 0, 0, 1] * 2
    settings = {"env": "Pendulum-v1", "max_episode_steps": 8, "eval_episodes": 1, "hidden": [8]}
    run = treadle.train(data=data, algorithm="bc", steps=1, updates_per_step=2, **settings)
    (episode,) = evaluated(run, 1)
    assert episode["trajectory"]["agents"][0]["returns"][-1] == pytest.approx(
        episode["reward"], rel=1e-5
    )


def test_a_stopped_run_says_why_and_gives_its_model_no_older_score():
    def stop_at_step_3(line):
        if line["step"] == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        train("CartPole-v1", steps=6, on_step=stop_at_step_3)
    status = json.loads(Path("run/status.json").read_text())
    assert status == {"state": "stopped", "steps": 6, "why": "stopped by SIGTERM", "saved_step": 3}
    record = json.loads(Path("run/model/metrics.json").read_text())
    assert record["step"] == 3
    assert "eval_reward" not in record
    assert "(from step 3). It has not been scored" in treadle.Run(Path("run")).summary()

    run = treadle.resume("run", on_step=lambda line: line["step"] == 5)
    status = json.loads(Path("run/status.json").read_text())
    assert status == {"state": "finished", "steps": 6, "why": "ended by on_step", "saved_step": 5}
    assert "has not been scored" not in run.summary()
    with closing(sqlite3.connect("run/episodes.db")) as database:
        spans = database.execute("SELECT DISTINCT activity, step FROM timeline").fetchall()
    assert [step for activity, step in spans if activity == "learn"] == [1, 2, 3, 4, 5]
    assert {("evaluate", 0), ("checkpoint", 3), ("evaluate", 5), ("checkpoint", 5)} <= set(spans)
