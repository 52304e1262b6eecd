"""Overlap in one process. Rewards wait for events, not for the clock, so a slow machine changes nothing."""

import asyncio
import errno
import os
import random
import time
import zlib
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import (
    assert_nothing_lost_or_repeated,
    episodes,
    same_checkpoints,
    same_weights,
    staleness,
)

import treadle
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.memory.needs import Needs
from treadle.lm.memory.plan import MemoryPlan
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import ModelFiles
from treadle.lm.settings import LearnerSettings
from treadle.runtime.rollouts import RolloutManager
from treadle.runtime.storage import shards
from treadle.runtime.system.machine import ProcessRole
from treadle.runtime.weights import Weights

pytestmark = pytest.mark.slow


def erratic_reward():
    async def reward(completion):
        await asyncio.sleep(random.expovariate(50))
        return zlib.crc32(completion.encode()) % 100

    return reward


def reward_that_holds_the_first_row_until_a_file_exists():
    async def reward(completion, step):
        claim = Path("claimed")
        # Before the run has a folder, the reward is only tried.
        if Path("run").exists() and not claim.exists():
            claim.touch()
            while not Path("go").exists():
                await asyncio.sleep(0.01)
            Path("gone").touch()
        return zlib.crc32(completion.encode()) % 100

    return reward


def test_it_learns_within_the_bound_also_across_a_resume(settings):
    settings |= {"steps": 40, "staleness": 2, "eval_data": "held-out.jsonl", "lr": 5e-3}
    treadle.train(**settings, on_step=lambda line: line["step"] == 7)
    run = treadle.resume("run")
    steps, trained = run.metrics[1:], [e for e in episodes("run") if e["advantage"] is not None]
    assert max(map(staleness, trained)) == max(line["staleness_max"] for line in steps) == 2
    assert_nothing_lost_or_repeated("run", rows=8)
    assert steps[-1]["eval_reward"] > 0.9
    gaps = [line["logprob_gap"] for line in steps if line["logprob_gap"] is not None]
    assert len(gaps) >= 4
    assert max(gaps) < 1e-4 < max(line.get("logprob_drift", 0) for line in steps)


@pytest.mark.parametrize(("released_at", "dropped"), [(2, 0), (99, 1)])
def test_a_slow_group_is_carried_on_while_others_train_until_it_is_too_old(
    settings, released_at, dropped
):
    def release(line):
        if line["step"] == released_at:
            Path("go").touch()
            # On a busy machine, the reward's process may be slow to notice.
            deadline = time.monotonic() + 60
            while not Path("gone").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(1)

    settings |= {"reward": reward_that_holds_the_first_row_until_a_file_exists(), "processes": 1}
    run = treadle.train(**settings | {"steps": 8, "staleness": 4}, on_step=release)
    late = [line for line in run.metrics if "dropped/stale" in line]
    assert sum(line["dropped/stale"] for line in late) == dropped
    for line in late:
        lengths = [
            len(e["calls"][0]["tokens"])
            for e in episodes("run")
            if (e["reward"], e["end_reason"]) == (None, "stale")
        ]
        assert line["step"] > 5
        assert line["dropped_length/stale"] == sum(lengths) / len(lengths)
    assert_nothing_lost_or_repeated("run", rows=8)


def test_at_staleness_zero_the_learner_starts_on_finished_groups(settings, monkeypatch):
    def accumulate(learner, groups, step):
        sizes.append(len(groups))
        Path("go").touch()
        original(learner, groups, step)

    settings |= {
        "reward": reward_that_holds_the_first_row_until_a_file_exists(),
        "processes": 1,
        "steps": 1,
    }
    sizes, original = [], LanguageLearner.accumulate
    monkeypatch.setattr(LanguageLearner, "accumulate", accumulate)
    in_parts = treadle.train(**settings | {"prompts_per_step": 3, "timeout": 30})
    at_once = treadle.train(**settings | {"prompts_per_step": 3, "out": "at once", "inline": True})
    assert sizes == [2]
    assert in_parts.metrics[0]["grad_norm"] == pytest.approx(
        at_once.metrics[0]["grad_norm"], rel=1e-5
    )


def test_each_token_keeps_the_version_and_log_probability_that_it_was_sampled_with(
    settings, monkeypatch
):
    def publish(weights, step, tensors):
        models[step] = tiny.model()
        models[step].load_state_dict(tensors, strict=False)
        original(weights, step, tensors)

    models, original = {}, Weights.share
    monkeypatch.setattr(Weights, "share", publish)
    settings |= {"reward": lambda completion: len(completion), "inline": True, "max_tokens": 300}
    treadle.train(**settings | {"staleness": 2, "steps": 6, "lr": 1e-3})
    mixed = [
        call
        for episode in episodes("run")
        for call in episode["calls"]
        if len(call["versions"]) > 1
    ]
    assert mixed
    for call in mixed:
        expected = torch.empty(len(call["tokens"]))
        for first, version in call["versions"]:
            expected[first:] = tiny.stock_logprobs(
                models[version], call["context"], call["tokens"]
            )[first:]
        assert expected.tolist() == pytest.approx(call["logprobs"], abs=1e-4)


@pytest.mark.parametrize("kind", ["reward", "task"])
@pytest.mark.parametrize("bound", [0, 2])
def test_a_deterministic_run_depends_on_neither_timing_nor_resuming(settings, kind, bound):
    async def task(episode, row):
        reply = await episode.chat(row["prompt"])
        while zlib.crc32(reply.text.encode()) % 2 and len(reply.messages) < 6:
            await asyncio.sleep(random.expovariate(50))
            reply = await episode.chat([*reply.messages, {"role": "user", "content": "more"}])
        return len(set(reply.text))

    code = {"reward": erratic_reward()} if kind == "reward" else {"task": task}
    del settings["reward"]
    settings |= code | {"deterministic": True, "staleness": bound, "dtype": "bfloat16"}
    settings |= {"processes": 3}
    if bound:
        del settings["lr"]
    treadle.train(**settings | {"steps": 10, "out": "whole"})
    treadle.train(
        **settings | {"steps": 5, "eval_data": "held-out.jsonl", "eval_every": 2, "processes": 1}
    )
    assert not same_weights("run", "whole")
    treadle.resume("run", steps=10, **code)
    assert same_checkpoints("run", "whole")
    assert {staleness(episode) for episode in episodes("run") if episode["step"] > bound} == {bound}


@pytest.mark.parametrize("processes", [1, 8])
def test_a_task_whose_process_crashes_leaves_a_deterministic_run_as_it_was(settings, processes):
    async def task(episode, row):
        reply = await episode.chat(row["prompt"])
        if row["prompt"] > "say d" and not (marker := Path(row["prompt"])).exists():
            marker.touch()
            os._exit(1)
        return len(
            set((await episode.chat([*reply.messages, {"role": "user", "content": "more"}])).text)
        )

    settings |= {
        "reward": [],
        "task": task,
        "deterministic": True,
        "steps": 4,
        "processes": processes,
    }
    del settings["lr"]
    crashed = treadle.train(**settings, group_timeout=60)
    assert len(list(Path().glob("say *"))) == 4
    assert same_weights(crashed, treadle.train(**settings | {"out": "calm", "processes": 1}))


def test_the_batch_sizes_of_a_deterministic_run_do_not_depend_on_where_its_parts_are(monkeypatch):
    transformers.LlamaConfig(
        hidden_size=512, intermediate_size=1536, num_hidden_layers=30
    ).save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    files, hardware = ModelFiles.find("large"), Hardware(torch.device("cpu"), torch.float32)

    def plan(free, **process_role):
        monkeypatch.setattr(Hardware, "memory", lambda _: (free, 8 * 10**9))
        role = ProcessRole(**process_role, deterministic=True)
        return MemoryPlan.of(Needs(files, hardware, role, LearnerSettings(), longest=300))

    alone = plan(7 * 10**9)
    assert 256 < alone.pack_tokens == plan(10**9, samples=False, versions=5).pack_tokens < 1536
    assert alone.cache_tokens == plan(10**9, learns=False, neighbours=3).cache_tokens


def test_an_evaluation_that_was_cut_short_is_made_up_for(settings, monkeypatch):
    def evaluate(rollouts, split, rows, version, timeout):
        if version == 2:
            raise treadle.Interrupted(2)
        return original(rollouts, split, rows, version, timeout)

    original = RolloutManager.evaluate
    with monkeypatch.context() as patch, pytest.raises(treadle.Interrupted):
        patch.setattr(RolloutManager, "evaluate", evaluate)
        treadle.train(**settings, eval_data="held-out.jsonl", eval_every=2)
    assert [line["step"] for line in treadle.resume("run").metrics if "eval_reward" in line] == [
        0,
        2,
        3,
    ]


def test_each_step_says_where_its_time_went_and_the_summary_names_the_remedy(settings):
    async def slow(completion):
        # Before the run has a folder, the reward is only tried.
        await asyncio.sleep(1 if Path("run").exists() else 0)
        return len(completion)

    run = treadle.train(**settings | {"reward": slow})
    for line in run.metrics:
        parts = sum(
            line[f"{kind}_seconds"] for kind in ("sample", "reward", "learn", "weights", "wait")
        )
        assert 0 < line["reward_seconds"] < parts <= line["step_seconds"]
    assert "The bottleneck is waiting for rewards. --staleness 2" in run.summary()


def test_a_full_disk_is_a_clear_error_and_spares_the_last_checkpoint(settings, monkeypatch):
    settings |= {"deterministic": True}

    def fill_the_disk(line):
        def save_file(tensors, path, metadata):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

        patch.setattr(shards, "save_file", save_file)

    with (
        monkeypatch.context() as patch,
        pytest.raises(treadle.RunFailed, match="The disk that holds run is full"),
    ):
        treadle.train(**settings, checkpoint_every=1, keep_checkpoints=1, on_step=fill_the_disk)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001"]
    treadle.resume("run")
    assert same_weights("run", treadle.train(**settings | {"out": "whole"}))
