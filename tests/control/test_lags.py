"""A policy that sees its last steps: in a log, while it collects, and after training."""

from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
from safetensors.torch import load_file

import treadle
from treadle import UserError
from treadle.control.acting import ActorRunner
from treadle.control.collector import Cohort, ExpertPolicies
from treadle.control.envs.vector import VectorEnvs
from treadle.control.history import with_lags
from treadle.control.learners.registry import build_actors
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import SOLO, Team
from treadle.launch.using import rows_as_read

PAST = "past steps"
QUICK = {"hidden": [8], "steps": 2, "updates_per_step": 2, "minibatch_size": 8}


class Echo(gymnasium.Env):
    """Shows a number at each step, and pays for answering with the one from two steps before."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = [self.np_random.uniform(-0.8, 0.8)] * 3
        return np.float32(self.shown[-1:]), {}

    def step(self, action):
        reward = -abs(action[0] - self.shown[-3])
        self.shown.append(self.np_random.uniform(-0.8, 0.8))
        return np.float32(self.shown[-1:]), reward, False, len(self.shown) == 9, {}


def echo_log():
    shown = np.random.default_rng(0).uniform(-0.8, 0.8, (60, 6))
    answers = shown[:, [0, 0, 0, 1, 2, 3]]
    return {"obs": shown.ravel(), "action": answers.ravel(), "episode": np.arange(60).repeat(6)}


def rows_of(**columns):
    count = len(next(iter(columns.values())))
    data = {"obs": np.arange(1, count + 1), "action": np.arange(count) + 10.5} | columns
    data = {"reward": np.zeros(count), "terminated": np.zeros(count)} | data
    rows, _ = rows_as_read(None, {"data": data, "algorithm": "iql", "lags": 2})
    return [(row["observation"][0], row[PAST], row[f"next_{PAST}"]) for row in rows]


def test_a_logs_past_never_reaches_across_a_gap():
    assert rows_of(time=[0, 1, 2, 3, 20, 21, 22, 23]) == [
        (3, [[2, 11.5], [1, 10.5]], [[3, 12.5], [2, 11.5]]),
        (7, [[6, 15.5], [5, 14.5]], [[7, 16.5], [6, 15.5]]),
    ]


def test_an_episode_starts_from_its_first_observation_and_the_action_nearest_to_zero():
    found = rows_of(terminated=[0, 1, 0, 1])
    assert [past for _, past, _ in found] == [
        [[1, 10.5], [1, 10.5]],
        [[1, 10.5], [1, 10.5]],
        [[3, 10.5], [3, 10.5]],
        [[3, 12.5], [3, 10.5]],
    ]


@pytest.mark.parametrize("role", ["teacher", "guide"])
def test_an_experts_past_holds_the_actions_that_were_taken_and_not_its_own(role):
    """This guide has handed over already, so it never acts."""
    team = Team.of(Echo.observation_space, Echo.action_space, [], masked=False)
    network = NetworkSettings(hidden=[4], device="cpu")
    students = build_actors({SOLO: team}, network)
    students[SOLO].head.guided_steps.fill_(0)
    expert = build_actors({SOLO: with_lags(team, 2)}, network)[SOLO]
    envs = VectorEnvs(gymnasium.vector.SyncVectorEnv([Echo]), team)
    cohort = Cohort(envs, 1, students, 0, ExpertPolicies(**{role: partial(ActorRunner, expert)}))

    taken = cohort.collect(2, np.random.default_rng(0)).fragments[SOLO].actions.clip(-1, 1)
    past = getattr(cohort._teams[SOLO], role).observations[PAST]
    assert past[0, :, 1] == pytest.approx(taken[::-1, 0, 0])


@pytest.mark.slow
def test_a_trained_policy_keeps_its_own_past_wherever_it_acts():
    settings = {"steps": 6, "hidden": [32], "lr": 0.02, "eval_every": 6, "eval_episodes": 2}
    run = treadle.train(data=echo_log(), algorithm="bc", env=Echo, lags=2, **settings)
    # Without a past, the best that a policy can do is about -1.7.
    assert run.metrics[-1]["eval_reward"] > -0.3
    assert treadle.evaluate(run, env=Echo, episodes=3)["reward"] > -0.3

    policy = treadle.load(run)
    shown = [0.5, -0.5, 0.2, 0.7, 0.0]
    answers = [policy.act([value]).item() for value in shown[:2]]
    with pytest.raises(UserError, match="is nan"):
        policy.act([np.nan])
    assert not policy.out_of_range([0.1])
    answers += [policy.act([value]).item() for value in shown[2:]]
    assert answers == pytest.approx([0.5, 0.5, 0.5, -0.5, 0.2], abs=0.1)
    policy.reset()
    assert policy.act([[-0.3], [0.3]])[:, 0] == pytest.approx([-0.3, 0.3], abs=0.1)

    session = onnxruntime.InferenceSession(treadle.export(run))
    past = np.float32([[[0.7, answers[3]], [0.2, answers[2]]]])
    (action,) = session.run(["action"], {"observation": np.float32([[0]]), "past_steps": past})
    assert action.item() == pytest.approx(answers[4], abs=1e-5)
    feed = {"observation": np.float32([[0]]), "past_steps": past}
    (next_past,) = session.run(["next_past_steps"], feed)
    assert next_past.ravel() == pytest.approx([0, action.item(), 0.7, answers[3]])


@pytest.mark.slow
@pytest.mark.parametrize("limit", [[], [0.5]])
def test_an_online_run_takes_its_models_lags_and_stores_the_true_past(limit):
    settings = {"data": echo_log(), "algorithm": "bc", "action_range": [-1, 1]} | QUICK
    treadle.train(**settings, lags=2, max_action_change=limit, out="offline")
    online = {"env": Echo, "algorithm": "sac", "model": "offline", "eval_episodes": 0}
    with pytest.raises(UserError, match="has lags = 2, which cannot become 3"):
        treadle.check(**online, lags=3)
    run = treadle.train(**online, steps=1, rollout_steps=14, replay_size=20, out="online")

    (shard,) = sorted(run.path.glob("checkpoints/*"))[-1].glob("*.safetensors")
    replay = {key.split("replay/")[-1]: value.numpy() for key, value in load_file(shard).items()}
    seen = replay["now/observation"]
    past = replay[f"now/{PAST}"].reshape(-1, 2, 2)
    next_past = replay[f"next/{PAST}"].reshape(-1, 2, 2)
    actions = replay["next/previous action"] if limit else replay["actions"]
    assert next_past[:, 0] == pytest.approx(np.c_[seen, actions])
    assert (next_past[:, 1] == past[:, 0]).all()
    assert (past[1:6] == next_past[:5]).all()
    for first in (0, 6):
        assert past[first].tolist() == [[seen[first], 0]] * 2
