"""Control runs on a real private Ray cluster."""

import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
import toys
import warm
import warm_ray
from nodes import adopting_orphans, descendants, eventually, kill
from runs import same_checkpoints, warned
from safetensors.torch import load_file

import treadle

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds orphans with Linux's subreaper"),
]

RUN = treadle.Run(Path("run"))
QUICK = {
    "hidden": [8],
    "num_envs": 4,
    "rollout_steps": 8,
    "eval_episodes": 1,
    "deterministic": True,
}
SAC = {
    "env": "Pendulum-v1",
    "algorithm": "sac",
    "learning_starts": 32,
    "minibatch_size": 9,
    "update_ratio": 0.1,
}


@pytest.fixture(autouse=True, scope="module")
def _warm_server():
    """It starts first, so that no test takes it for a process of its own run."""
    warm.server()


def start(forks=True, **settings):
    Path("recipe.toml").write_text(tomli_w.dumps(settings))
    words = ["train", "recipe.toml", "--out", "run", "--resume"]
    if forks:
        return warm.Popen(warm_ray.treadle_command(*words))
    return subprocess.Popen([sys.executable, "-m", "treadle", *words])


def wait_for_steps(process, count):
    seen = len(RUN.metrics)
    assert eventually(lambda: process.poll() is not None or len(RUN.metrics) > seen + count)
    assert process.poll() is None


@pytest.mark.alone
def test_the_weights_are_the_same_with_any_workers_and_across_kills():
    settings = QUICK | SAC | {"staleness": 1, "checkpoint_every": 3}
    with adopting_orphans():
        before = set(descendants())
        driver = start(**settings, forks=False, workers=2, steps=10**6)
        wait_for_steps(driver, 4)
        kill(descendants("ray::TreadleWorker")[0])
        assert eventually(lambda: warned(RUN, "was lost"))
        wait_for_steps(driver, 5)
        driver.kill()
        assert eventually(lambda: set(descendants()) <= before, 60), set(descendants()) - before
        steps = len(RUN.metrics) + 3
        assert start(**settings, workers=1, steps=steps).wait(300) == 0
    assert RUN.metrics[-1]["weight_bytes"]
    assert same_checkpoints("run", treadle.train(**settings, steps=steps))


@pytest.mark.parametrize(
    "settings",
    [
        QUICK | SAC,
        QUICK
        | {
            "env": f"{toys.__file__}:Party",
            "recurrent": True,
            "minibatch_size": 8,
            "curiosity": 0.1,
        },
        QUICK | SAC | {"algorithm": "mrq", "data": "log", "guide": "guide.py:still", "lr": 1e-5},
        {
            "algorithm": "rebrac",
            "data": "log",
            "hidden": [8],
            "minibatch_size": 9,
            "updates_per_step": 4,
        },
    ],
)
def test_two_ranks_learn_what_one_does(settings):
    Path("guide.py").write_text("def still(seen):\n    return 0")
    treadle.evaluate("guide.py:still", env="Pendulum-v1", noise=0.5, episodes=1, record="log")
    settings = settings | {"steps": 3}
    with adopting_orphans():
        assert start(**settings, learners=2).wait(300) == 0
    runs = (RUN, treadle.train(**settings))
    two, one = (
        load_file(run.path / "checkpoints/step-000003/rank-00000.safetensors") for run in runs
    )
    torch.testing.assert_close(two, one, atol=1e-4, rtol=1e-3)
