"""`metrics.jsonl` as columns. After the first time, only what has been added is read."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.json

from treadle.dashboard.runs import StoredRun, json_objects

RUNS_IN_MEMORY = 64
LARGEST = 1e100  # so that no sum or square overflows

Columns = dict[str, np.ndarray]  # each as long as `step`, with NaN where a line has no number


class History(NamedTuple):
    columns: Columns
    problems: list[str]


def history(run: StoredRun) -> History:
    return _reader(run.within(run.folder.metrics.path)).read()


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self._columns, self._damaged = _parse(b"")
        self._offset, self._ending = (
            0,
            b"",
        )  # of what is in the columns: where it ends, and its last line

    def read(self) -> History:
        with self._lock, self._path.open("rb") as file:
            file.seek(self._offset - len(self._ending))
            if file.read(len(self._ending)) != self._ending:  # a resume has rewound it
                self._forget()
            file.seek(self._offset)
            text = file.read()
            end = text.rfind(b"\n") + 1
            last = text.rfind(b"\n", 0, max(0, end - 1)) + 1  # that line may yet get its evaluation
            if last:
                columns, damaged = _parse(memoryview(text)[:last])
                self._columns, self._damaged = (
                    _joined([self._columns, columns]),
                    self._damaged + damaged,
                )
                self._offset, self._ending = (
                    self._offset + last,
                    text[text.rfind(b"\n", 0, last - 1) + 1 : last],
                )
            columns, damaged = _parse(text[last:end])
            columns, damaged = _joined([self._columns, columns]), self._damaged + damaged
        problems = (
            [f"metrics.jsonl has damaged lines ({damaged:,} in all), which are left out."]
            if damaged
            else []
        )
        if text[end:].strip():
            problems.append(
                "The last line of metrics.jsonl is half-written, and left out. Resuming removes it."
            )
        return History(columns, problems)


_reader = lru_cache(RUNS_IN_MEMORY)(_Reader)


def _parse(text: bytes | memoryview) -> tuple[Columns, int]:
    """And how many lines were of no use."""
    try:
        table = pyarrow.json.read_json(pyarrow.BufferReader(text))
        table = table.cast(pyarrow.schema(dict.fromkeys(table.column_names, "double")), safe=False)
        (batch,) = table.combine_chunks().to_batches()
        values = batch.to_tensor(
            null_to_nan=True, row_major=False
        ).to_numpy()  # a column's own would import pandas
        columns, count = dict(zip(table.column_names, values.T, strict=True)), table.num_rows
    except (
        pyarrow.ArrowException,
        ValueError,
    ):  # it gives up at the first damage, so this goes line by line
        lines = [line for line in bytes(text).split(b"\n") if line.strip()]
        rows = [{k: v for k, v in row.items() if _is_number(v)} for row in json_objects(lines)]
        keys = dict.fromkeys(key for row in rows for key in row)
        columns, count = (
            {key: np.array([row.get(key) for row in rows], float) for key in keys},
            len(lines),
        )
    columns = {
        key: np.where(abs(values) < LARGEST, values, np.nan) for key, values in columns.items()
    }
    if "step" not in columns:
        return {"step": np.empty(0)}, count
    has_step = ~np.isnan(columns["step"])
    kept = slice(None) if has_step.all() else has_step  # which saves a copy
    return {key: values[kept] for key, values in columns.items()}, count - int(has_step.sum())


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < LARGEST


def _joined(parts: Sequence[Columns]) -> Columns:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {
        key: np.concatenate(
            [part[key] if key in part else np.full(len(part["step"]), np.nan) for part in parts]
        )
        for key in keys
    }


def between(columns: Columns, first: int | None, last: int | None) -> Columns:
    steps = columns["step"]
    start = 0 if first is None else np.searchsorted(steps, first)
    end = len(steps) if last is None else np.searchsorted(steps, last, "right")
    return {key: values[start:end] for key, values in columns.items()}


def amounts(columns: Columns, key: str) -> np.ndarray:
    """With 0 where there is none."""
    return np.nan_to_num(columns.get(key, np.zeros(len(columns["step"]))))


def progress(columns: Columns, axis: str) -> np.ndarray:
    """How far the run had got at each line, in steps, in seconds of training, or in what it had sampled."""
    if axis == "time":
        return amounts(columns, "step_seconds").cumsum()
    if axis == "tokens" and "env_steps" in columns:
        return amounts(columns, "env_steps")
    if axis == "tokens":  # a run that only imitates has no rollouts
        episodes = amounts(columns, "episodes" if "loss" in columns else "rollouts")
        return (episodes * amounts(columns, "completion_tokens")).cumsum()
    return columns["step"]
