"""Whole runs on real Ray clusters on loopback. A cluster is slow to start, so each test checks much."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w
import torch
import warm
import warm_ray
from nodes import (
    adopting_orphans,
    assert_only_on_loopback,
    descendants,
    eventually,
    kill,
    local_cluster,
    processes_of_runs,
)
from runs import assert_nothing_lost_or_repeated, episodes, same_checkpoints, warned
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import treadle
from treadle.cluster.rank_process import RankProcess, Rendezvous
from treadle.runtime.storage.checkpoints import CHECKSUMS
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.shards import METADATA_KEY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="finds orphans with Linux's subreaper"),
]

RUN = treadle.Run(Path("run"))
TOO_HIGH_RATE = 0.5


@pytest.fixture(autouse=True, scope="module")
def _warm_server():
    """It starts first, so that no test takes it for a process of its own run."""
    warm.server()


def command(settings, forks_workers=True):
    Path("recipe.toml").write_text(tomli_w.dumps(settings))
    if forks_workers:
        return warm_ray.treadle_command("train", "recipe.toml")
    return ["-m", "treadle", "train", "recipe.toml"]


def wait_for_line(process, condition=bool):
    """Of a step that has not been logged yet."""
    seen = len(RUN.metrics)
    assert eventually(lambda: process.poll() is not None or any(map(condition, RUN.metrics[seen:])))
    assert process.poll() is None


def saved(run, step):
    """A checkpoint's flat tensors, put together, and each rank's state of the learner."""
    files = sorted(RunFolder(run.path).checkpoints.of_step(step).glob("rank-*"))
    shards = [load_file(file) for file in files]
    states = []
    for file in files:
        with safe_open(file, "pt") as opened:
            states.append(json.loads(opened.metadata()[METADATA_KEY]))
    return {name: torch.cat([own[name] for own in shards]) for name in shards[0]}, states


def set_next_rate(run, rate):
    """Write the last checkpoint of a run with one rank again, as if it had come to that rate."""
    checkpoints = RunFolder(run.path).checkpoints
    last = checkpoints.latest()
    state = checkpoints.state(last)
    del state[CHECKSUMS]
    tensors, (learner_state,) = saved(run, state["step"])
    (file,) = last.glob("rank-*")
    with safe_open(file, "pt") as opened:
        header = opened.metadata() | {METADATA_KEY: json.dumps(learner_state | {"peak_lr": rate})}
    shutil.rmtree(last)
    checkpoints.save(state, lambda folder: save_file(tensors, folder / file.name, header), keep=1)


@pytest.mark.alone
def test_a_killed_private_cluster_leaves_nothing_and_the_run_goes_on_with_other_processes(settings):
    del settings["lr"]
    settings |= {"deterministic": True, "staleness": 1, "checkpoint_every": 2, "dtype": "bfloat16"}
    # So narrow a model starts at a high rate, which a warm-up keeps low at first.
    settings["warmup_steps"] = 60
    with adopting_orphans():
        before = set(descendants())
        driver = warm.Popen(command(settings | {"workers": 2, "steps": 10**6}, forks_workers=False))
        wait_for_line(driver, lambda line: line["step"] >= 5)
        assert_only_on_loopback(set(descendants()) - before)
        driver.kill()
        assert eventually(lambda: set(descendants()) <= before, 60), set(descendants()) - before
    assert all(line["weight_bytes"] for line in RUN.metrics if line["grad_norm"])
    # While the rate is low, a version travels as less than half of the whole.
    assert all(0 < line["weight_bytes"] < 20_096 for line in RUN.metrics[:3])

    steps = len(RUN.metrics) + 2
    treadle.resume("run", workers=0, steps=steps)
    whole = treadle.train(**settings | {"steps": steps, "out": "whole"})
    assert same_checkpoints("run", whole)
    rates = [line["lr"] for line in whole.metrics]
    assert [line["lr"] for line in RUN.metrics] == rates
    assert len(set(rates)) > 2

    # Two ranks take back as much of an update that goes too far as one does.
    start, _ = saved(RUN, steps)
    for run in (RUN, whole):
        set_next_rate(run, TOO_HIGH_RATE)
    treadle.resume("whole", steps=steps + 1)
    with warm_ray.forked_workers():
        last = treadle.resume("run", learners=2, steps=steps + 2, checkpoint_every=1).metrics[-1]
    on_two, on_one = RUN.metrics[steps], whole.metrics[steps]
    assert on_two["shortened"] == on_one["shortened"] == 1
    assert 0 < on_two["lr"] < TOO_HIGH_RATE * (steps + 1) / settings["warmup_steps"] / 3
    assert on_two["lr"] == pytest.approx(on_one["lr"], rel=0.05)
    of_two, (first_rank, second_rank) = saved(RUN, steps + 1)
    assert first_rank == second_rank
    of_one, _ = saved(whole, steps + 1)
    for name, tensor in of_one.items():
        assert (of_two[name] - tensor).norm() < 0.1 * (tensor - start[name]).norm(), name

    assert last["step"] == steps + 2
    assert last["weight_bytes"]
    assert warned(RUN, "You changed learners") == 1
    assert_nothing_lost_or_repeated("run", rows=8)


TASK = """
import asyncio, os, pathlib
from helpers.scores import variety

async def task(episode, row):
    reply = await episode.chat(row["prompt"])
    episode.log(node=os.environ["NODE"], folder=os.getcwd(), note=pathlib.Path("note.txt").read_text())
    await asyncio.sleep(0.3)  # so that steps leave the cores to the workers that are starting
    while pathlib.Path(row["hold"]).exists():
        pathlib.Path(row["hold"]).write_text("held")
        await asyncio.sleep(0.1)
    return variety(reply.text)
"""


@pytest.mark.alone
def test_roles_land_on_their_nodes_with_their_files_while_workers_come_and_go(
    settings, monkeypatch, tmp_path
):
    Path("code/helpers").mkdir(parents=True)
    Path("code/task.py").write_text(TASK)
    Path("code/helpers/scores.py").write_text("def variety(text): return len(set(text))")
    Path("code/note.txt").write_text("shipped")
    hold = tmp_path / "hold"
    Path("rows.jsonl").write_text(
        "".join(json.dumps({"prompt": p, "hold": str(hold)}) + "\n" for p in "abcdefgh")
    )
    del settings["reward"]
    labels = {f"{role}_labels": {"role": role} for role in ("worker", "learner", "reward")}
    settings |= {
        "task": "code/task.py:task",
        "processes": 2,
        "lora_rank": 2,
        "steps": 10**6,
        "max_workers": 2,
        "staleness": 1,
    }
    settings |= {
        "cluster": labels | {"worker_cpus": 1, "learner_cpus": 1, "timeout": 15, "files": ["*.txt"]}
    }

    with warm_ray.forked_workers(), local_cluster() as nodes:

        def add(role):
            monkeypatch.setenv("NODE", role)
            return nodes.add(1, role=role)

        first, _, _ = add("worker"), add("learner"), add("reward")
        driver = warm.Popen(command(settings | {"ray": nodes.address}))
        wait_for_line(driver, lambda line: line["workers"] == 1)
        shutil.rmtree("code")
        add("worker")
        wait_for_line(driver, lambda line: line["workers"] == 2)
        nodes.remove(first)
        wait_for_line(driver, lambda line: line["workers"] == 1)

        hold.touch()
        assert eventually(hold.read_text)
        rewards = set(
            descendants("ray::TreadleReward")
        )  # their successors may start before they have gone
        kill(*descendants("ray::TreadleWorker"))
        assert rewards
        assert eventually(lambda: not rewards & set(descendants()))
        hold.unlink()
        wait_for_line(driver)
        driver.terminate()
        assert driver.wait(120) == 143
        assert eventually(lambda: not processes_of_runs())

    assert warned(RUN, "Its work goes out again: train row")
    assert_nothing_lost_or_repeated("run", rows=8)
    places = {tuple(e["logged"].values()) for e in episodes("run") if e["advantage"] is not None}
    assert {(node, note) for node, _, note in places} == {("reward", "shipped")}
    assert all(Path(folder).is_relative_to(nodes.scratch) for _, folder, _ in places)
    adapter_bytes = Path("run/adapter/adapter_model.safetensors").stat().st_size
    assert max(line["weight_bytes"] for line in RUN.metrics) <= adapter_bytes


@pytest.mark.parametrize("listens", [False, True])
def test_an_unreachable_cluster_is_named(settings, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        settings |= {"ray": address, "cluster": {"start_timeout": 3}}
        done = warm.run(command(settings), capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert f"Cannot join the Ray cluster at {address}" in done.stderr
    assert treadle.train("recipe.toml", ray="local").metrics  # the folder is still free


def test_a_search_runs_on_a_node_and_an_impossible_request_says_what_it_waited_for(
    settings, monkeypatch
):
    Path("plant.py").write_text(
        "import gymnasium, os, pathlib\n"
        "def make():\n"
        "    pathlib.Path('made-on-' + os.environ.get('NODE', 'driver')).touch()\n"
        "    return gymnasium.make('CartPole-v1', max_episode_steps=5)\n"
    )
    search = "tune --env plant.py:make --steps 1 --num-envs 1 --rollout-steps 8 --trials 2 --json"
    with warm_ray.forked_workers(), local_cluster() as nodes:
        with monkeypatch.context() as patch:
            patch.setenv("NODE", "node")
            nodes.add(2, pool="spot")
        words = [*search.split(), "--ray", nodes.address, "--set", "cluster.learner_cpus=2"]
        done = warm.run(["-m", "treadle", *words], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        assert [trial["score"] for trial in json.loads(done.stdout)["trials"]] == [5, 5]
        assert Path("made-on-node").exists()

        settings |= {
            "ray": nodes.address,
            "cluster": {"learner_labels": {"pool": "own"}, "start_timeout": 5},
        }
        done = warm.run(command(settings), capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert "Waited 5 s for room for each learner's 1 CPU on a node with pool=own" in done.stderr
    assert "pool labels are: spot" in done.stderr


def test_a_mix_with_a_tool_and_a_gateway_task_follows_a_warm_up_on_a_worker(settings, byte_model):
    Path("tasks.py").write_text(
        "import httpx, os\n"
        "def tool(episode, row): return len(set(episode.run('go', [os.getpid]).text))\n"
        "def client(episode, row):\n"
        "    key = {'x-api-key': episode.api_key}\n"
        "    httpx.post(episode.base_url + '/responses', json={'input': 'hi'}, headers=key)\n"
        "    return sum(map(ord, episode.replies[0].text))\n"
    )
    tasks = {name: {"task": f"tasks.py:{name}", "data": "seeds:2"} for name in ("tool", "client")}
    stages = [{"algorithm": "sft", "data": settings.pop("data")}, {"staleness": 1}]
    settings |= {
        "model": byte_model,
        "tasks": tasks,
        "stages": stages,
        "processes": 2,
        "workers": 1,
    }
    assert warm.run(command(settings), timeout=300).returncode == 0
    assert {episode["task"] for episode in episodes(RUN)} == {"tool", "client"}
    assert all(episode["events"][-1]["of"] == "episode" for episode in episodes(RUN))
    assert all(list(episode["columns"]) == ["seed"] for episode in episodes(RUN))
    assert RUN.metrics[0]["logprob_gap"] < 1e-4
    assert all(line["grad_norm"] and not line["excluded"] for line in RUN.metrics)


def test_a_rank_that_finds_the_disk_full_stops_the_run_instead_of_being_replaced():
    def fail_with(message):
        def write(_):
            raise RuntimeError(message)

        learner = SimpleNamespace(save=write, restore=None, exports=lambda: {"model": write})
        return RankProcess(
            lambda _: (learner, torch.float32, None), 0, Rendezvous(Path("store"), 1, "gloo", 1), 1
        )

    with pytest.raises(treadle.RunFailed, match="No space left"):
        fail_with("No space left on device (os error 28)").save(Path())
    with pytest.raises(RuntimeError, match="closed by peer"):
        fail_with("Connection closed by peer").export("model", Path())


@pytest.mark.alone
def test_a_short_chaos_run_ends_with_the_weights_of_an_undisturbed_one():
    script = Path(__file__).parents[2] / "benchmarks/chaos.py"
    # There are six kinds of fault.
    words = ["--faults", "6", "--forked"]
    assert subprocess.run([sys.executable, script, *words], timeout=900).returncode == 0


def test_strategies_and_a_critic_work_across_workers_and_ranks(settings):
    Path("own.py").write_text(
        "def plain(logprobs, advantages):\n    return -advantages * logprobs\n"
    )
    settings |= {
        "algorithm": "ppo",
        "loss": "own.py:plain",
        "lora_rank": 4,
        "minibatches": 2,
        "staleness": 1,
    }
    settings |= {
        "select": "dots",
        "sampling": "ar3po,cross_policy",
        "reuse": "replay",
        "pass_threshold": 0.5,
    }
    with adopting_orphans():
        warm.run(
            command(settings | {"workers": 1, "learners": 2, "steps": 8}), timeout=300, check=True
        )
    recorded = episodes(treadle.resume("run", workers=0, learners=1, steps=10).path)
    assert {own["origin"] for own in recorded if own["step"] <= 8} == {
        "sampled",
        "older",
        "replayed",
    }
    assert all(own["advantage"] is not None for own in recorded if own["reward"] is not None)
    assert all((line["logprob_gap"] or 0) < 1e-4 and line["value_loss"] for line in RUN.metrics)


@pytest.mark.alone
def test_two_policies_under_staleness_through_a_kill_and_a_resume_with_more_ranks(
    settings, byte_model
):
    Path("team.py").write_text(
        "def play(episode, row):\n"
        "    first = episode.role('a').chat(row['prompt'])\n"
        "    episode.role('rival').chat('so')\n"
        "    return sum(map(ord, first.text + episode.role('b').chat('and').text))\n"
    )
    policies = {
        "a": {"lora_rank": 2, "staleness": 1},
        "b": {"model": byte_model},
        "rival": {"past_of": "a"},
    }
    del settings["reward"]
    settings |= {"task": "team.py:play", "policies": policies, "checkpoint_every": 2, "lr": 1e-3}
    settings |= {"processes": 2}
    with adopting_orphans():
        before = set(descendants())
        driver = warm.Popen(command(settings | {"workers": 1, "steps": 10**6}, forks_workers=False))
        wait_for_line(driver, lambda line: line["step"] >= 7)
        driver.kill()
        assert eventually(lambda: set(descendants()) <= before, 60)
    with warm_ray.forked_workers():
        lines = treadle.resume("run", workers=0, learners=2, steps=len(RUN.metrics) + 6).metrics
    assert_nothing_lost_or_repeated("run", rows=8)
    for name, bound in (("a", 1), ("b", 0)):
        updates = [line for line in lines if line[f"policy/{name}/groups"]]
        assert [line[f"policy/{name}/version"] for line in updates] == list(
            range(1, len(updates) + 1)
        )
        assert all(
            line[f"policy/{name}/groups"] + line[f"policy/{name}/dropped/stale"] == 2
            for line in lines
        )
        assert len(updates) > 4
        assert (RUN.model_path / name / "config.json").exists()
        assert max(line.get(f"policy/{name}/logprob_gap") or 0 for line in lines) < 1e-4
        learned = [
            episode
            for episode in episodes("run")
            if episode["roles"][name]["advantage"] is not None
        ]
        lags = {
            sum(call["versions"][0][1] < line["step"] < episode["step"] for line in updates)
            for episode in learned
            for call in episode["calls"]
            if call["policy"] == name
        }
        assert max(lags) == bound


def test_a_remote_worker_samples_beside_one_on_ray_and_is_verified(settings, monkeypatch):
    monkeypatch.setenv("TREADLE_TOKEN", "secret")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings |= {
        "listen": address,
        "verify": True,
        "workers": 1,
        "staleness": 2,
        "publish_every": 2,
        "steps": 10**6,
    }
    with warm_ray.forked_workers(), adopting_orphans():
        worker = warm.Popen(["-m", "treadle", "worker", f"--join=http://{address}", "--cache=c"])
        verified = []

        def has_had_enough(line):
            verified.extend([line["verify_distance"]] if line["verify_seconds"] else [])
            return len(verified) == 5 or worker.poll() is not None

        run = treadle.train(**settings, on_step=has_had_enough)
        assert worker.wait(60) == 0
        assert max(verified) < 1
    rows = {
        line["name"]: line["rows"]
        for line in map(json.loads, Path("run/workers.jsonl").read_text().splitlines())
    }
    assert len(rows) == 2
    assert min(rows.values()) > 0
    assert max(line["staleness_max"] for line in run.metrics) <= 2
    assert_nothing_lost_or_repeated(run, 8)
