"""Control runs as their users meet them: commands, results, mistakes, faults and resuming."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
import toys
from nodes import eventually
from runs import episodes, same_checkpoints, warned

import treadle
from treadle.cli.main import main
from treadle.control import collector, env_replay
from treadle.control.seeds import eval_seed
from treadle.experimental import mrq

TOYS = toys.__file__
QUICK = {
    "hidden": [8],
    "num_envs": 2,
    "rollout_steps": 8,
    "eval_episodes": 0,
    "steps": 2,
    "out": "run",
}
REPLAY = {
    "learning_starts": 20,
    "minibatch_size": 8,
    "replay_size": 50,
    "normalise_observations": True,
}


def train(env, **settings):
    return treadle.train(env=env, **QUICK | settings)


@pytest.mark.slow
def test_the_example_from_init_to_onnx(capsys):
    def result(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    result("init", "lander")
    assert result("check", "lander/recipe.toml")["random"]["reward"] < 0
    result(
        "train",
        "lander/recipe.toml",
        "--env-steps",
        "3000",
        "--out",
        "run",
        "--set",
        "eval_env_args.gravity=3",
    )
    last = result("resume", "run", "--env-steps", "5000", "--num-envs", "4", "--keep-best", "last")[
        "metrics"
    ]
    assert (last["step"], last["env_steps"]) == (4, 2 * 2048 + 2 * 512)
    assert "log/landed_safely" in last
    scores = result("eval", "run", "--video")
    assert scores["episodes"] == 20
    assert np.mean(scores["returns"][:10]) == pytest.approx(last["eval_reward"])
    assert (
        result("eval", "run/model", "--set", "env_args.gravity=1.6")["reward"] != scores["reward"]
    )
    assert imageio.imread(scores["video"]).shape[1:3] == (200, 120)
    session = onnxruntime.InferenceSession(result("export", "run")["path"])
    observations = np.array([[5, -1], [0.5, -3], [9, 0]], np.float32)
    assert session.run(None, {"observation": observations})[0] == pytest.approx(
        treadle.load("run").act(observations)
    )
    for words in (
        ["check", "lander/recipe.toml"],
        ["eval", "run", "--episodes", "2"],
        ["resume", "run"],
    ):
        assert main(words) == 0
        assert "return" in (text := capsys.readouterr().out) or "reward" in text


def test_evaluation_is_what_a_users_own_loop_gets():
    clipped = {"name": "ClipReward", "min_reward": -5}
    policy = treadle.load(train("Pendulum-v1", max_episode_steps=20, wrappers=[clipped]))
    env, total = gym.make("Pendulum-v1"), 0
    observation, _ = env.reset(seed=eval_seed(0, 0))
    for _ in range(20):
        observation, reward, *_ = env.step(policy.act(observation))
        total += max(-5, reward)
    assert treadle.evaluate("run", episodes=1)["reward"] == pytest.approx(total)
    with pytest.raises(treadle.UserError, match=r"shape \(4,\).*wrappers"):
        policy.act(np.zeros(4))
    with pytest.raises(treadle.UserError, match="in the evaluation's environment it is Box"):
        treadle.evaluate("run", env="MountainCarContinuous-v0")


@pytest.mark.slow
def test_an_environment_that_is_named_again_keeps_its_arguments():
    """An episode of `Constant` returns 4, or with its trap -2, or 1 if it terminates."""
    Path("mine.py").write_text("from toys import Constant")
    train(
        "mine.py:Constant",
        env_args={"trap": True},
        eval_env=toys.Constant,
        eval_env_args={"terminates": True},
    )
    train(toys.Constant, env_args={"trap": True}, out="python")
    train("mine.py:Constant", env_args={"trap": True}, out="file")
    train("mine.py:Constant", env_args={"trap": True}, eval_env=f"{TOYS}:Constant", out="two")
    Path("other").mkdir()
    Path("other/mine.py").write_text("from toys import Constant")
    for run, env, reward in [
        ("file", "other/mine.py:Constant", 4),
        ("file", "other/../mine.py:Constant", -2),
        ("file", "mine.py:Constant", -2),
        ("file", f"{TOYS}:Constant", 4),
        ("python", "mine.py:Constant", -2),
        ("two", "mine.py:Constant", -2),
        ("run", toys.Constant, 1),
    ]:
        assert treadle.evaluate(run, env=env, episodes=1)["reward"] == reward
    Path("mine.py").unlink()
    assert treadle.evaluate("file", env="other/mine.py:Constant", episodes=1)["reward"] == -2


@pytest.mark.slow
def test_a_moved_project_brings_its_encoder_to_a_run_that_starts_from_its_policy():
    Path("old").mkdir()
    Path("old/own.py").write_text("from control.test_runs import Sums")
    nested = {"env": f"{TOYS}:Spaces", "env_args": {"sees": "nested"}}
    train(**nested, encoder="old/own.py:Sums", out="old/run")
    Path("old").rename("new")
    train(**nested, model="new/run")
    assert f"{Path('new/own.py').resolve()}:Sums" in Path("run/recipe.toml").read_text()


@pytest.mark.parametrize("file", ["policy.json", "policy.safetensors", "critic.safetensors"])
def test_a_model_that_was_copied_in_part_is_named(file):
    path = train("CartPole-v1", steps=1).model_path / file
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(treadle.UserError, match="run/model is damaged or incomplete"):
        treadle.load("run")


def test_an_evaluation_ends_although_its_episode_would_not(monkeypatch):
    monkeypatch.setattr(collector, "MAX_EVALUATION_STEPS", 30)
    first = train("CliffWalking-v1", eval_episodes=1).metrics[0]
    assert (first["eval_episode_length"], first["eval_truncated"]) == (30, 1)
    assert first["eval_reward"] <= -30


class Sums(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        assert shapes == {"camera": (3, 8, 6), "more/0": (5,), "more/1": ()}
        self.layer = torch.nn.Linear(3, 7)

    def forward(self, observations):
        return self.layer(observations["camera"].mean((2, 3))) + observations["more/0"].sum(
            1, keepdim=True
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "inputs"),
    [
        (
            toys.Spaces,
            {"env_args": {"sees": "nested", "does": "multi"}},
            ["camera", "more/0", "more/1"],
        ),
        (toys.Masked, {"recurrent": True}, ["observation", "action_mask", "memory"]),
        (toys.Spaces, {"env_args": {"does": "box"}, "algorithm": "sac", **REPLAY}, ["observation"]),
    ],
)
def test_onnx_runtime_acts_as_the_policy_does(env, settings, inputs):
    policy, made = (
        treadle.load(train(env, lr=0.05, **settings)),
        env(**settings.get("env_args", {})),
    )
    session = onnxruntime.InferenceSession(treadle.export("run", "policy.onnx"))
    assert [own.name for own in session.get_inputs()] == inputs
    memory = np.zeros((1, 8), np.float32)
    for seed in range(10):
        seen, info = made.reset(seed=seed)
        parts = [seen["camera"], *seen["more"]] if isinstance(seen, dict) else [seen]
        parts += [info["action_mask"].astype(bool), memory[0]] if info else []
        action, *rest = session.run(
            None, {name: part[None] for name, part in zip(inputs, parts, strict=True)}
        )
        memory = rest[0] if rest else memory
        assert action[0] == pytest.approx(policy.act(seen, info.get("action_mask")), rel=1e-5)
    with pytest.raises(treadle.UserError, match="exists already"):
        treadle.export("run", "policy.onnx")


@pytest.mark.slow
def test_an_encoder_from_python_is_trained_and_asked_for_again():
    runs = [
        train(toys.Spaces, env_args={"sees": "nested"}, encoder=Sums, lr=lr, out=f"{lr}")
        for lr in (0, 0.01)
    ]
    frozen, trained = (
        treadle.load(run, encoder=Sums).actors["policy"].encoder.network.layer for run in runs
    )
    assert not torch.equal(frozen.weight, trained.weight)
    with pytest.raises(treadle.UserError, match=r"encoder \(Sums\) was given in Python"):
        treadle.load(runs[0])

    def wider(shapes):
        (encoder := Sums(shapes)).layer = torch.nn.Linear(3, 9)
        return encoder

    with pytest.raises(treadle.UserError, match="encoder is not the one"):
        treadle.load(runs[0], encoder=wider)
    with pytest.raises(treadle.UserError, match="encoder is not the one"):
        treadle.check(env=toys.Spaces, env_args={"sees": "nested"}, model=runs[0], encoder=wider)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env CartPole-v9", "no environment 'CartPole-v9'. Did you mean 'CartPole-v"),
        ("--env nowhere.py:make", "there is no file"),
        ("--env no_package:Thing-v0", "cannot import no_package"),
        (f"--env {TOYS}:Spaces --set env_args.sees=text", "part 'mission' is Text"),
        (f"--env {TOYS}:Spaces --set env_args.does=integers", "a Box must hold floats"),
        (f"--env {TOYS}:Spaces --set env_args.does=unbounded --algorithm td3", "finite bounds"),
        (f"--env {TOYS}:Secret --privileged secrt", "Did you mean 'secret'"),
        (
            f"--env {TOYS}:Faulty --set env_args.fault=raises --set env_args.at=0",
            "the motor burned out",
        ),
        ("--env mpe2.simple_spread_v4:env", "use its parallel_env"),
        (
            "--env CartPole-v1 --algorithm sac",
            "Discrete(2). Choose from ppo, impala, dqn, mpc, mrq.",
        ),
        ("--env Pendulum-v1 --algorithm dqn", "dqn needs Discrete actions"),
        ("--env Pendulum-v1 --algorithm sac --recurrent", "recurrent does not apply to sac"),
        ("--env CartPole-v1 --algorithm mappo", "has one agent"),
        ("--env CartPole-v1 --group-size 4", "applies to language models"),
        ("--env CartPole-v1 --total-timesteps 4", "It is called 'env_steps'"),
        ("--env CartPole-v1 --set env_args.mass=1", "mass"),
        ("--env CartPole-v1 --wrappers TimeLimt", "Did you mean 'TimeLimit'"),
        ("--env CartPole-v1 --eval-env Acrobot-v1", "in the evaluation's environment it is Box"),
        ("--env CartPole-v1 --algorithm DQN --replay-size 1e11", "Lower replay_size"),
        (
            "--env CartPole-v1 --wrappers NormalizeObservation",
            "normalise_observations does that job",
        ),
        ("--env CartPole-v1 --env-args a=1", "--set env_args.NAME=VALUE"),
        ("CartPole-v1", "--env"),
        ("--algorithm sac", "Name an environment with --env"),
        ("--num-envs 2", "applies to control runs"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(flags, words, capsys):
    assert main(["train", "--out", "run", *flags.split()]) == 2
    assert words in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_file_that_trains_when_imported_is_refused():
    Path("script.py").write_text(
        "import treadle\ndef make(): pass\ntreadle.train(env='script.py:make')"
    )
    with pytest.raises(treadle.UserError, match="starts a run when it is imported"):
        train("script.py:make")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "processes", "words"),
    [
        ("raises", 0, "(?s)toys.py.*the motor burned out"),
        ("raises", 1, "(?s)toys.py.*the motor burned out"),
        ("sleeps", 0, r"(?s)It hangs.*time.sleep\(4\)"),
        ("spins", 0, "(?s)It hangs.*toys.py"),
        ("spins", 1, "It hangs"),
        ("exits", 1, "exited with status 3"),
        ("nan", 0, "NaN in 'observation' at index 2"),
        ("reward", 0, "infinity in 'reward'"),
    ],
)
def test_a_failing_environment_is_named_and_the_run_can_go_on(fault, processes, words):
    settings = {"steps": 7, "env_processes": processes, "env_timeout": 3 if processes else 1}
    with pytest.raises(treadle.RunFailed, match=words):
        train(toys.Faulty, env_args={"fault": fault}, **settings)
    assert eventually(
        lambda: "environments" not in {thread.name for thread in threading.enumerate()}, 10
    )
    assert treadle.load("run").act(np.zeros(4)) in (0, 1)
    metrics = treadle.resume(
        "run", env=toys.Faulty, env_processes=0, env_args={"fault": "none"}
    ).metrics
    assert [line["env_steps"] for line in metrics] == list(range(16, 7 * 16 + 1, 16))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda o, r, t, u, i: (o, r, t, i),
            "must return .observation, reward, terminated, truncated, info",
        ),
        (lambda o, r, t, u, i: (o, [r, r], t, u, i), "reward must be one number"),
        (lambda o, r, t, u, i: (o, None, t, u, i), "reward must be one number"),
        (lambda o, r, t, u, i: (o[:3], r, t, u, i), r"shape \(3,\), and its space says \(4,\)"),
        (lambda o, r, t, u, i: (o, r, t, u, {"action_mask": [1, 0]}), r"reset\(\) does not"),
    ],
)
def test_a_broken_contract_is_named(change, words):
    with pytest.raises(treadle.UserError, match=words):
        train(lambda: toys.Changed(gym.make("CartPole-v1"), change))


def test_an_environment_is_not_used_twice():
    env = gym.make("CartPole-v1")
    with pytest.raises(treadle.UserError, match="same environment twice"):
        train(lambda: gym.Wrapper(env))


@pytest.mark.slow
def test_a_rollout_that_cannot_end_in_time_stops_the_run():
    with pytest.raises(treadle.RunFailed, match="outlasted group_timeout"):
        train(
            toys.Faulty,
            env_args={"fault": "slow"},
            env_processes=0,
            rollout_steps=200,
            group_timeout=0.2,
        )


def test_a_vector_environment_that_hides_its_mode_is_warned_of():
    def make():
        env = toys.counting(2, "NextStep")
        env.metadata = {}
        return env

    assert "autoreset_mode" in treadle.check(env=make)["warnings"][0]


@pytest.mark.slow
def test_slow_environments_get_subprocesses():
    train(toys.Faulty, env_args={"fault": "slow"}, rollout_steps=40)
    assert len({episode["logged"]["log/process"] for episode in episodes("run")}) == 2


def test_an_environment_that_ignores_its_seed_is_found_out():
    settings = {"env": toys.Faulty, "env_args": {"fault": "chance"}}
    assert (
        "same seed and actions gave other observations" in treadle.check(**settings)["warnings"][0]
    )
    train(**settings, deterministic=True)
    assert (
        warned(treadle.resume("run", env=toys.Faulty, steps=3), "this run is not deterministic")
        == 1
    )


def test_a_gradient_that_is_not_finite_is_not_applied():
    huge = {"name": lambda env: gym.wrappers.TransformReward(env, lambda reward: 1e30)}
    with pytest.raises(treadle.RunFailed, match="3 gradients in a row were not finite"):
        train("Pendulum-v1", wrappers=[huge], normalise_rewards=False, steps=5)
    assert np.isfinite(treadle.load("run").act(np.zeros(3)))
    assert warned(treadle.Run(Path("run")), "was skipped") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"recurrent": True, "staleness": 2}),
        ("CartPole-v1", {"algorithm": "dqn", **REPLAY}),
        ("Pendulum-v1", {"algorithm": "sac", "staleness": 1, **REPLAY}),
        ("Pendulum-v1", {"algorithm": "td3", **REPLAY}),
        ("CartPole-v1", {"algorithm": "mrq", **REPLAY}),
        ("Pendulum-v1", {"algorithm": "mpc", "update_ratio": 1, "plan_tolerance": 5, **REPLAY}),
        ("CartPole-v1", {"curiosity": 0.1}),
        (f"{TOYS}:Overridden", {"algorithm": "sac", **REPLAY}),
        (f"{TOYS}:Corridor", {"algorithm": "dqn", "guide": f"{TOYS}:way_out", **REPLAY}),
        ("mpe2.simple_spread_v4:parallel_env", {"algorithm": "mappo", "policies": "separate"}),
    ],
)
def test_a_resumed_deterministic_run_ends_as_an_uninterrupted_one(env, settings, monkeypatch):
    """The checkpoint holds the optimisers, the normalisers and the replay buffer too."""
    monkeypatch.setattr(env_replay, "MAX_REPLAYED_STEPS", 32)
    monkeypatch.setattr(mrq.MRQ, "period", 20)
    settings = settings | {"deterministic": True}
    whole = train(env, steps=10, out="whole", **settings)
    train(env, steps=3, **settings)
    treadle.resume("run", steps=5, eval_episodes=1)
    run = treadle.resume("run", steps=10)
    assert same_checkpoints(run, whole)
    assert not warned(run, "not deterministic")
    assert [episode["reward"] for episode in episodes(run)] == [
        episode["reward"] for episode in episodes(whole)
    ]
    assert not same_checkpoints(run, train(env, steps=10, seed=1, out="other", **settings))


def test_a_resume_keeps_what_shapes_the_networks():
    train("CartPole-v1")
    with pytest.raises(treadle.UserError, match="started with hidden"):
        treadle.resume("run", hidden=[4])
    assert len(train("CartPole-v1", resume=True, steps=3, staleness=1, cohorts=2).metrics) == 3


@pytest.mark.slow
def test_a_control_run_imports_no_language_model():
    code = "import sys, treadle; treadle.load(treadle.train(env='CartPole-v1', steps=1)); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout.split()
    light_modules = {"presets", "settings", "model", "model.usage"}
    imported = {name for name in modules if name.startswith(("transformers", "treadle.lm."))}
    assert imported <= {f"treadle.lm.{name}" for name in light_modules}
