"""Reads `metrics.jsonl` as columns. After the first time, only what has been added is read."""

import threading
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.json

from treadle.dashboard.runs import StoredRun, json_objects

RUNS_IN_MEMORY = 64
# Larger values are left out, so that no sum or square overflows.
MAX_MAGNITUDE = 1e100

# Each column is as long as `step`, and has NaN where a line has no number for it.
Columns = dict[str, np.ndarray]


class MetricsTable(NamedTuple):
    """A run's metrics, and a message for each kind of line that had to be left out."""

    columns: Columns
    problems: list[str]


class _ParsedLines(NamedTuple):
    """The columns of some lines, and the number of those lines that were of no use."""

    columns: Columns
    damaged: int


def read_metrics(run: StoredRun) -> MetricsTable:
    """Return all the metrics that a run has logged so far."""
    return _cached_reader(run.checked_path(run.folder.metrics.path)).read()


def between(columns: Columns, first: int | None, last: int | None) -> Columns:
    """Return the lines from step `first` to step `last`, both included. None is no limit."""
    steps = columns["step"]
    start = 0
    end = len(steps)
    if first is not None:
        start = int(np.searchsorted(steps, first))
    if last is not None:
        end = int(np.searchsorted(steps, last, side="right"))
    return {key: values[start:end] for key, values in columns.items()}


def column_or_zeros(columns: Columns, key: str) -> np.ndarray:
    """Return a column with 0 wherever it has no value, so that it can be summed."""
    if key not in columns:
        return np.zeros(len(columns["step"]))
    return np.nan_to_num(columns[key])


def column_or_nans(columns: Columns, key: str) -> np.ndarray:
    """Return a column, which is all NaN if no line has that key."""
    if key not in columns:
        return np.full(len(columns["step"]), np.nan)
    return columns[key]


def progress(columns: Columns, axis: str) -> np.ndarray:
    """Return how far the run had got at each line: in steps, seconds, or what it had sampled."""
    if axis == "step":
        return columns["step"]
    if axis == "time":
        return column_or_zeros(columns, "step_seconds").cumsum()
    if "env_steps" in columns:
        return column_or_zeros(columns, "env_steps")
    if "loss" in columns:
        # A run that only imitates has no rollouts.
        episodes = column_or_zeros(columns, "episodes")
    else:
        episodes = column_or_zeros(columns, "rollouts")
    return (episodes * column_or_zeros(columns, "completion_tokens")).cumsum()


class _MetricsReader:
    """Reads one growing file. It keeps all lines but the last, which may yet get an evaluation."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._forget()

    def read(self) -> MetricsTable:
        """Return the file's metrics, parsing only the lines that are not kept."""
        with self._lock:
            text = self._read_new_bytes()
            whole_lines_end = text.rfind(b"\n") + 1
            last_line_start = _start_of_line(text, whole_lines_end)
            if last_line_start > 0:
                self._keep(text, last_line_start)
            last_line = _parse(text[last_line_start:whole_lines_end])
            parsed = _concatenate(self._kept, last_line)

        problems = []
        if parsed.damaged:
            problems.append(
                f"metrics.jsonl has damaged lines ({parsed.damaged:,} in all), which are left out."
            )
        if text[whole_lines_end:].strip():
            problems.append(
                "The last line of metrics.jsonl is half-written, and left out. Resuming removes it."
            )
        return MetricsTable(parsed.columns, problems)

    def _forget(self) -> None:
        self._kept = _parse(b"")
        self._kept_bytes = 0
        self._last_kept_line = b""

    def _read_new_bytes(self) -> bytes:
        with self._path.open("rb") as file:
            file.seek(self._kept_bytes - len(self._last_kept_line))
            if file.read(len(self._last_kept_line)) != self._last_kept_line:
                # A resume has rewound the file.
                self._forget()
            file.seek(self._kept_bytes)
            return file.read()

    def _keep(self, text: bytes, end: int) -> None:
        """Keep the lines of `text[:end]`."""
        self._kept = _concatenate(self._kept, _parse(memoryview(text)[:end]))
        self._kept_bytes += end
        self._last_kept_line = text[_start_of_line(text, end) : end]


@lru_cache(RUNS_IN_MEMORY)
def _cached_reader(path: Path) -> _MetricsReader:
    return _MetricsReader(path)


def _start_of_line(text: bytes, end: int) -> int:
    """Return where the line begins whose line break comes just before `end`."""
    return text.rfind(b"\n", 0, max(0, end - 1)) + 1


def _parse(text: bytes | memoryview) -> _ParsedLines:
    """Parse whole lines. One that is not a JSON object with a step counts as damaged."""
    try:
        columns, line_count = _parse_with_arrow(text)
    except (pyarrow.ArrowException, ValueError):
        # Arrow is fast, but gives up at the first damage.
        columns, line_count = _parse_line_by_line(bytes(text))
    if "step" not in columns:
        return _ParsedLines({"step": np.empty(0)}, damaged=line_count)

    for key, values in columns.items():
        columns[key] = np.where(abs(values) < MAX_MAGNITUDE, values, np.nan)
    has_step = ~np.isnan(columns["step"])
    if not has_step.all():
        columns = {key: values[has_step] for key, values in columns.items()}
    return _ParsedLines(columns, damaged=line_count - int(has_step.sum()))


def _parse_with_arrow(text: bytes | memoryview) -> tuple[Columns, int]:
    """Return the columns and the number of lines."""
    table = pyarrow.json.read_json(pyarrow.BufferReader(text))
    all_doubles = pyarrow.schema(dict.fromkeys(table.column_names, "double"))
    (batch,) = table.cast(all_doubles, safe=False).combine_chunks().to_batches()
    # Converting each column by itself would import pandas. The shape is [lines, columns].
    values = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
    return dict(zip(table.column_names, values.T, strict=True)), table.num_rows


def _parse_line_by_line(text: bytes) -> tuple[Columns, int]:
    """Return the columns and the number of lines, damaged ones included."""
    lines = [line for line in text.split(b"\n") if line.strip()]
    rows = list(json_objects(lines))
    columns: Columns = {}
    for index, row in enumerate(rows):
        for key, value in row.items():
            if not _is_number(value):
                continue
            if key not in columns:
                columns[key] = np.full(len(rows), np.nan)
            columns[key][index] = value
    return columns, len(lines)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < MAX_MAGNITUDE


def _concatenate(earlier: _ParsedLines, later: _ParsedLines) -> _ParsedLines:
    columns = {}
    for key in earlier.columns | later.columns:
        parts = [column_or_nans(earlier.columns, key), column_or_nans(later.columns, key)]
        columns[key] = np.concatenate(parts)
    return _ParsedLines(columns, damaged=earlier.damaged + later.damaged)
