"""The real trackers, each writing to a local folder."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treadle


def test_trackers_get_each_step_of_a_run_and_its_resumption(settings, tmp_path, monkeypatch):
    for name in ("TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "trackers"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    script = (
        f"import treadle; treadle.train(**{settings!r}, eval_data=['x'], log_to='tensorboard,wandb,trackio')\n"
        "treadle.resume('run', steps=4)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
    rewards = {line["step"]: line["reward"] for line in treadle.Run(Path("run")).metrics[1:]}

    board = EventAccumulator("run/tensorboard").Reload()
    assert {event.step: event.value for event in board.Scalars("reward")} == pytest.approx(rewards)
    assert [event.step for event in board.Scalars("eval_reward")] == [0, 3, 4]

    with closing(sqlite3.connect("trackers/treadle.db")) as database:
        logged = [(step, json.loads(values)) for step, values in database.execute("SELECT step, metrics FROM metrics")]
    assert {step: values["reward"] for step, values in logged if "reward" in values} == pytest.approx(rewards)

    written = b"".join(path.read_bytes() for path in Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert all(repr(reward)[:8].removesuffix(".0").encode() in written for reward in rewards.values())
    assert b"logprob_gap" in written
