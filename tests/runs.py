"""Reads run folders as their users would."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file


def episodes(run, split="train"):
    with closing(sqlite3.connect(Path(run) / "episodes.db")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("SELECT * FROM episodes WHERE split = ? ORDER BY id", (split,))
        return [dict(row) | json.loads(row["detail"]) for row in rows]


def same_weights(first, second):
    first, second = (load_file(Path(run) / "model/model.safetensors") for run in (first, second))
    return all(torch.equal(first[name], second[name]) for name in first)


def warned(run, text):
    return sum(text in warning for warning in run.warnings)
