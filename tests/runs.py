"""Reads run folders as their users would."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file

from treadle.runtime.source import RowSource
from treadle.runtime.storage.folder import RunFolder


def episodes(run, split="train"):
    with closing(sqlite3.connect(Path(run) / "episodes.db")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("SELECT * FROM episodes WHERE split = ? ORDER BY id", (split,))
        return [dict(row) | json.loads(row["detail"]) for row in rows]


def same_weights(first, second):
    first, second = (load_file(Path(run) / "model/model.safetensors") for run in (first, second))
    return all(torch.equal(first[name], second[name]) for name in first)


def same_checkpoints(first, second):
    """The float32 weights and the optimiser's state, of runs with equally many ranks."""
    first, second = (
        {
            (file.name, name): tensor
            for file in folder.glob("rank-*")
            for name, tensor in load_file(file).items()
        }
        for folder in (RunFolder(Path(run)).checkpoints.latest() for run in (first, second))
    )
    return (
        first
        and first.keys() == second.keys()
        and all(torch.equal(first[key], second[key]) for key in first)
    )


def warned(run, text):
    return sum(text in warning for warning in run.warnings)


def staleness(episode):
    """From the versions that its tokens were sampled with, not from what the run reports."""
    return (
        episode["step"]
        - 1
        - min(version for call in episode["calls"] for _, version in call["versions"])
    )


def assert_nothing_lost_or_repeated(run, rows, seed=0):
    """Each step stands once, and each row that was handed out has ended once or waits in the last checkpoint."""
    folder = RunFolder(Path(run))
    state = folder.checkpoints.state(folder.checkpoints.latest())
    assert [line["step"] for line in folder.metrics.read() if line["step"]] == list(
        range(1, state["step"] + 1)
    )
    buffer, source = state["buffer"], RowSource(rows, seed=seed)
    ended = [
        ("train", episode["row"], episode["epoch"])
        for episode in episodes(run)
        if episode["member"] == 0
    ]
    waiting = [work for _, work in buffer["again"]] + [
        group["lease"][1] for group in buffer["ended"]
    ]
    # Strategies draw a step's rows at once, and hand them out one by one.
    planned = buffer["source"].get("strategies", {}).get("planned", [])
    waiting += [("train", plan["row"], plan["epoch"]) for plan in planned]
    handed_out = [source.next() for _ in range(buffer["source"]["handed_out"])]
    assert sorted([*ended, *map(tuple, waiting)]) == sorted(handed_out)
