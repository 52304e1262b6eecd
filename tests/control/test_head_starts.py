"""Models, demonstrations, guides, teachers and stages."""

import contextlib
import shutil
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tomli_w
import torch
import toys
import warm
from nodes import eventually
from runs import episodes, same_checkpoints, warned
from safetensors.torch import load_file

import treadle
from treadle.cli.main import main
from treadle.control.envs import paced
from treadle.control.learners.off_policy import OffPolicy

TOYS = toys.__file__
QUICK = {"hidden": [8], "minibatch_size": 8}
ONLINE = {
    "rollout_steps": 10,
    "minibatch_size": 8,
    "replay_size": 500,
    "learning_starts": 20,
    "eval_episodes": 0,
}
SWING = {"env": "Pendulum-v1", "max_episode_steps": 10}


@pytest.fixture(scope="module")
def offline_project(tmp_path_factory):
    """A log and a run that learned from it, moved so that the run's recipe no longer finds it."""
    folder = tmp_path_factory.mktemp("offline")
    with contextlib.chdir(folder):
        treadle.evaluate(lambda seen: -seen[2], **SWING, episodes=5, noise=0.3, record="log")
        settings = {"algorithm": "rebrac", "steps": 2, "lr": 0.01, "keep_best": "last"}
        treadle.train(**SWING | QUICK | settings, data="log", out="offline")
    return folder.rename(folder.with_name(f"{folder.name}-moved"))


@pytest.fixture
def offline(offline_project):
    """The test's own copies of `log` and of the run `offline`."""
    shutil.copytree(offline_project, Path.cwd(), dirs_exist_ok=True)
    return treadle.Run(Path("offline").resolve())


def checkpoint(run):
    return load_file(max((run.path / "checkpoints").iterdir()) / "rank-00000.safetensors")


@pytest.fixture
def batches(monkeypatch):
    """The rewards of each minibatch that is taken from a replay buffer."""
    rewards = []
    load_batch = OffPolicy.load_batch

    def load_and_record(algorithm, rows):
        batch = load_batch(algorithm, rows)
        rewards.append(batch.rewards)
        return batch

    monkeypatch.setattr(OffPolicy, "load_batch", load_and_record)
    # A replay would not call it.
    monkeypatch.setattr(OffPolicy, "recorded", lambda _, function: function)
    return rewards


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_a_warm_start_keeps_actor_and_critic_and_drops_the_data(offline, algorithm):
    shutil.rmtree("log")
    run = treadle.train(
        **SWING | ONLINE | {"eval_episodes": 10}, algorithm=algorithm, model=offline, steps=1
    )
    before, after = checkpoint(offline), checkpoint(run)
    for key in (key for key in before if key.startswith("policy/critic.body")):
        assert torch.equal(before[key], after[key])
        assert torch.equal(before[key], after[key.replace("critic", "target")])
    assert run.metrics[0]["eval_reward"] == pytest.approx(offline.metrics[-1]["eval_reward"])
    planned = (
        treadle.load(offline).act(after["policy/replay/now/observation"].view(-1, 3).numpy())[:, 0]
        / 2
    )
    assert (
        after["policy/replay/actions"] - torch.tensor(planned)
    ).abs().mean() < 0.25  # not at random
    shutil.rmtree("offline")
    assert "demonstrations" not in treadle.resume(run, steps=3).metrics[-1]


@pytest.mark.slow
def test_an_actor_that_comes_without_a_critic_waits_for_the_new_one(offline):
    cloned = treadle.train(**SWING | QUICK, data="log", algorithm="bc", steps=1)
    for model, waits in [(cloned, True), (offline, False)]:
        run = treadle.train(**SWING | ONLINE, algorithm="td3", model=model, steps=3)
        assert run.metrics[-1]["updates"] == 40
        assert (
            torch.equal(*(checkpoint(own)["policy/actor.body.weights.0"] for own in (model, run)))
            == waits
        )


def test_half_of_each_batch_is_demonstrations(batches):
    data = {"obs": [0.0] * 3, "action": [0.0] * 3, "reward": [7] * 3, "terminated": [1] * 3}
    env = {"env": toys.Constant, "env_args": {"continuous": True}}
    run = treadle.train(**env | QUICK | ONLINE, algorithm="sac", data=data, steps=4)
    assert [sorted(rewards.tolist()) for rewards in batches] == 4 * 20 * [[1] * 4 + [7] * 4]
    assert treadle.load(run).settings.normalise_critics


@pytest.mark.slow
def test_what_a_person_did_is_kept_as_demonstrations_when_the_replay_has_moved_on(batches):
    settings = QUICK | ONLINE | {"algorithm": "sac", "rollout_steps": 12, "replay_size": 400}
    run = treadle.train(env=toys.Overridden, steps=3, **settings)
    assert [(line["overridden"], line["demonstrations"]) for line in run.metrics] == [
        (8, 8),
        (8, 16),
        (8, 24),
    ]
    assert all((rewards[:4] == 19).all() for rewards in batches)
    assert not all((r[4:] == 19).all() for r in batches)
    alone = lambda: toys.Changed(toys.Overridden(), lambda o, r, t, u, i: (o, 0, t, u, {}))  # noqa: E731
    batches.clear()
    treadle.resume(run, env=alone, steps=40, update_ratio=0.1)
    assert batches[-1].tolist() == [19] * 4 + [0] * 4


def test_an_override_that_is_no_action_is_named():
    def wrong():
        return toys.Changed(
            gym.make("CartPole-v1"), lambda *step: (*step[:4], {"intervene_action": 2})
        )

    with pytest.raises(
        treadle.UserError, match=r"intervene_action.*not an action of Discrete\(2\)"
    ):
        treadle.train(env=wrong)


class Counter:
    """It knows the way by heart, so it must be new in each episode, and asked at every step from the first."""

    calls = 0

    def __init__(self):
        self.steps = -1

    def __call__(self, place):
        self.steps += 1
        Counter.calls += 1
        assert place == self.steps
        return self.steps % 2


@pytest.mark.slow
def test_a_guide_hands_over_ever_earlier_until_the_policy_finds_the_way_alone():
    settings = {"algorithm": "dqn", "hidden": [32], "lr": 0.01, "gamma": 0.8, "tau": 0.2}
    settings |= {"n_step": 1, "exploration_steps": 500}
    settings |= ONLINE | {
        "env_args": {"length": 14},
        "rollout_steps": 16,
        "minibatch_size": 32,
        "eval_episodes": 1,
    }
    run = treadle.train(
        env=toys.Corridor, guide=Counter, steps=70, **settings | {"replay_size": 5000}
    )
    guided = [line["guided_steps"] for line in run.metrics[1:] if line["guided_steps"] is not None]
    assert guided == sorted(guided, reverse=True)
    assert (guided[0], guided[-1]) == (12, 0)
    assert run.metrics[-1]["eval_reward"] == 1
    assert episodes(run)[0]["reward"] == 1
    calls = Counter.calls
    treadle.resume(run, env=toys.Corridor, guide=Counter, steps=72)
    assert Counter.calls == calls


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 4])
def test_a_guide_stays_while_the_policy_falls_short(staleness):
    settings = QUICK | ONLINE | {"algorithm": "dqn", "rollout_steps": 60, "update_ratio": 0.01}
    settings |= {"env": toys.Corridor, "env_args": {"length": 60}}
    run = treadle.train(guide=toys.way_out, steps=12, lr=0, staleness=staleness, **settings)
    assert {line["guided_steps"] for line in run.metrics} == {54}


@pytest.mark.slow
def test_a_student_learns_from_a_teacher_who_saw_more_and_ppo_goes_on_from_it():
    stages = [
        {"name": "teacher", "steps": 25},
        {"name": "student", "algorithm": "distill", "privileged": "secret", "steps": 8},
        {"privileged": "secret", "steps": 1, "lr": 0},
    ]
    run = treadle.train(
        env=toys.Aim, stages=stages, hidden=[16], lr=0.01, num_envs=8, rollout_steps=16, out="run"
    )
    teacher, student = (treadle.load(f"run/stages/{name}") for name in ("teacher", "student"))
    places = np.linspace(-0.8, 0.8, 9)[:, None]
    supervised_tokens = teacher.act({"blurred": places, "secret": places})
    assert student.act({"blurred": places}) == pytest.approx(supervised_tokens, abs=0.1)
    assert (
        run.metrics[0]["eval_reward"]
        == treadle.Run(Path("run/stages/student")).metrics[-1]["eval_reward"]
        > -0.2
    )


def test_a_run_in_stages_can_be_moved():
    stages = [
        {"name": "teacher", "steps": 1},
        {"algorithm": "distill", "privileged": "secret", "steps": 2},
    ]
    settings = QUICK | {
        "env": f"{TOYS}:Aim",
        "num_envs": 2,
        "rollout_steps": 4,
        "deterministic": True,
    }
    treadle.train(**settings, stages=stages, out="run")
    shutil.copytree("run", "here")
    in_place = treadle.resume("run", steps=3)
    shutil.move(in_place, "gone")
    assert same_checkpoints(treadle.resume("here", steps=3), "gone")


@pytest.mark.slow
def test_finding_a_state_again_asks_a_guide_only_where_it_played():
    """`Counter` raises off its own way."""
    settings = (
        QUICK
        | ONLINE
        | {"algorithm": "dqn", "num_envs": 1, "rollout_steps": 16, "deterministic": True}
    )
    settings |= {"env": toys.Corridor, "env_args": {"length": 4}, "guide": Counter}
    whole = treadle.train(**settings, steps=8, out="whole")
    treadle.train(**settings, steps=6, out="run")
    assert min(episode["reward"] for episode in episodes("run")) == 0  # the policy has strayed
    assert same_checkpoints(treadle.resume("run", env=toys.Corridor, guide=Counter, steps=8), whole)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("role", ["teacher", "guide"])
def test_a_controller_is_not_asked_about_an_episode_that_is_over(role, processes):
    """In Gymnasium's default mode the step after one only resets. Here its last mask allows nothing."""
    masks = []

    def highest(seen, mask):
        masks.append(mask)
        return 3 - mask[::-1].argmax()

    settings = (
        {"algorithm": "distill", "recurrent": True} if role == "teacher" else {"algorithm": "dqn"}
    )
    settings |= QUICK | {role: highest, "env_processes": processes}
    env = partial(gym.vector.SyncVectorEnv, [toys.Masked] * 2)
    last = treadle.train(env=env, rollout_steps=8, steps=1, eval_episodes=0, **settings).metrics[-1]
    assert len(masks) == 2 * 6
    assert last.get("imitation_loss", 0) < np.log(4)


@pytest.mark.slow
def test_a_controller_teaches_choices():
    run = treadle.train(
        env=toys.Corridor, algorithm="distill", teacher=f"{TOYS}:way_out", steps=12, lr=0.01
    )
    assert run.metrics[0]["eval_reward"] == 0
    assert run.metrics[-1]["eval_reward"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--algorithm ppo --model offline", "a stage of distill between them"),
        ("--algorithm sac --model offline --hidden 4", "has hidden = [8], which cannot become [4]"),
        ("--algorithm sac --model log", "model: log is not a control run"),
        ("--algorithm sac --model offline --frame-stack 2", "input 'observation' is Box"),
        (
            "--algorithm sac --model offline --wrappers scale.py:halve",
            "and here it is Box(-1.0, 1.0",
        ),
        ("--algorithm sac --guide nowhere", "guide: nowhere does not exist"),
        ("--algorithm sac --guide scale.py:halv", "Did you mean 'halve'"),
        ("--guide offline", "guide does not apply to ppo"),
        ("--algorithm sac --action-range 0,1", "no data is set"),
        ("--algorithm distill", "needs a teacher"),
        ("--algorithm sac --control-rate 10 --deterministic", "the clock decides"),
        ("--algorithm sac --control-rate 10 --staleness 0", "must not wait"),
        (
            "--set stages=[{algorithm='sac'},{algorithm='mrq'}]",
            "The stage 2: The model (the stage 1) is sac's",
        ),
        (
            "--set stages=[{algorithm='sac'},{algorithm='sac',replay_size=1e11}]",
            "The stage 2: The replay buffer",
        ),
    ],
)
def test_a_start_that_does_not_fit_is_refused_before_anything_is_written(
    offline, flags, words, capsys
):
    Path("scale.py").write_text(
        "import gymnasium as gym\nhalve = lambda e: gym.wrappers.RescaleAction(e, -1.0, 1.0)"
    )
    assert main(["train", "--env", "Pendulum-v1", "--out", "run", *flags.split()]) == 2
    assert words in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_run_that_is_killed_in_every_stage_ends_as_an_uninterrupted_one(offline):
    Path("guide.py").write_text("def damp(seen):\n    return -seen[2]")
    online = ONLINE | {"algorithm": "sac", "update_ratio": 1, "steps": 25}
    stages = {
        "iql": {"algorithm": "iql", "data": "log", "steps": 25, "updates_per_step": 10},
        "wsrl": online,
        "serl": online | {"data": "log"},
        "jsrl": online | {"guide": "guide.py:damp"},
        "student": {"algorithm": "distill", "steps": 40, "num_envs": 2, "rollout_steps": 16},
    }
    recipe = SWING | QUICK | {"deterministic": True, "checkpoint_every": 4, "eval_episodes": 0}
    Path("recipe.toml").write_text(
        tomli_w.dumps(recipe | {"stages": [{"name": k} | v for k, v in stages.items()]})
    )
    words = ["train", "recipe.toml", "--out", "run"]
    for name in stages:
        home = treadle.Run(Path("run" if name == "student" else f"run/stages/{name}"))
        process, words = (
            warm.Popen(["-m", "treadle", *words]),
            ["resume", "run"],
        )
        while process.poll() is None and len(home.metrics) < 6:
            time.sleep(0.005)
        process.kill()
        assert process.wait() < 0
        assert not home.model_path.exists()
    run, whole = treadle.resume("run"), treadle.train("recipe.toml", out="whole")
    assert same_checkpoints(run, whole)
    assert [line["step"] for line in run.metrics] == list(range(1, 41))
    assert same_checkpoints("run/stages/jsrl", "whole/stages/jsrl")


@pytest.mark.slow
def test_the_example(capsys):
    assert main(["init", "dock"]) == 0
    command = next(
        line for line in Path("dock/recipe.toml").read_text().splitlines() if "treadle eval" in line
    )
    assert (
        main(
            command.replace("dock.py", "dock/dock.py")
            .replace("record log", "record dock/log")
            .split()[2:]
        )
        == 0
    )
    assert main(["check", "dock/recipe.toml"]) == 0
    assert "1,000 transitions" in capsys.readouterr().out
    Path("dock/recipe.toml").write_text(
        Path("dock/recipe.toml").read_text().replace("steps = 60", "steps = 2")
    )
    run = treadle.train("dock/recipe.toml", hidden=[8], minibatch_size=8, env_steps=300)
    assert run.metrics[-1]["updates"] == 200
    assert "offline, held out" in run.summary()


class Clock:
    now = 100.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_actions_keep_their_pace_without_drifting_or_hurrying(monkeypatch):
    monkeypatch.setattr(paced, "time", clock := Clock())
    seconds = iter([0.02, 0.09, 0.12, 0.01, 0.5, 0.01, 3.0, 0.01, 0.01])

    class Machine:
        def step(self, actions):
            clock.sleep(own := next(seconds))
            return {}, ["an episode, and its reset"] * (own == 3)

    envs = paced.PacedEnvs(Machine(), 10)
    for _ in range(9):
        envs.step({})
    assert envs.take_gaps() == pytest.approx([0.1, 0.1, 0.12, 0.08, 0.5, 0.1, 0.1])


@pytest.mark.slow
def test_under_a_control_rate_the_actor_goes_on_while_the_learner_is_stuck(monkeypatch):
    steps, learn = [], OffPolicy.learn

    def stuck(*arguments):
        assert eventually(lambda: len(steps) >= 50)
        return learn(*arguments)

    monkeypatch.setattr(OffPolicy, "learn", stuck)
    counted = lambda: toys.Changed(gym.make("Pendulum-v1"), lambda *step: steps.append(1) or step)  # noqa: E731
    settings = QUICK | ONLINE | {"algorithm": "sac", "update_ratio": 1000, "steps": 8}
    last = treadle.train(env=counted, control_rate=200, **settings).metrics[-1]
    assert len(steps) == 80
    assert 0 < last["updates"] < 60_000
    assert last["control_rate"] < 210


@pytest.mark.slow
def test_a_rate_that_the_environment_cannot_keep_is_warned_of():
    slow = {"env": toys.Faulty, "env_args": {"fault": "slow"}}
    run = treadle.train(**slow, control_rate=2000, num_envs=1, rollout_steps=8, steps=2)
    assert warned(run, "misses its control_rate") == 1


@pytest.mark.slow
def test_no_stage_moves_a_paced_machine_unasked(offline):
    steps = []
    counted = lambda: toys.Changed(gym.make("Pendulum-v1"), lambda *step: steps.append(1) or step)  # noqa: E731
    stages = [
        {"algorithm": "bc", "data": "log", "steps": 2},
        {"algorithm": "distill", "steps": 1, "rollout_steps": 5},
    ]
    treadle.check(env=counted, control_rate=100, stages=stages)
    treadle.train(env=counted, control_rate=100, stages=stages)
    assert len(steps) == 5
    with pytest.raises(treadle.UserError, match="control_rate does not apply to mrq"):
        treadle.check(env=counted, control_rate=100, stages=[{"algorithm": "mrq"}] * 2)
    with pytest.raises(treadle.UserError, match="guide applies to none of the stages"):
        treadle.check(env=counted, guide="offline", stages=stages)


def test_help_that_cannot_have_been_meant_is_refused():
    with pytest.raises(treadle.UserError, match="units of the outermost wrapper"):
        treadle.train(
            env=lambda: gym.wrappers.RescaleAction(toys.Overridden(), np.float32(-1), np.float32(1))
        )
    flag = {"intervene_action": False}
    with pytest.raises(treadle.UserError, match=r"is .?False.?, which is not an action"):
        treadle.train(
            env=lambda: toys.Changed(gym.make("Pendulum-v1"), lambda *step: (*step[:4], flag))
        )
    with pytest.raises(treadle.RunFailed, match="which the mask forbids"):
        treadle.train(
            env=toys.Masked, algorithm="distill", teacher=lambda seen, mask: mask.argmin()
        )
