"""Logs with one line of JSON for each step, such as `metrics.jsonl`."""

import json
import math
import os
from pathlib import Path

from treadle.runtime.groups import Metrics
from treadle.runtime.storage import atomic


class StepLog:
    """A JSON Lines file whose lines each have a `step`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[Metrics]:
        """Return the complete lines. A kill can leave the last one unfinished."""
        if not self.path.exists():
            return []
        *complete, _unfinished = self.path.read_text().split("\n")
        return [json.loads(line) for line in complete]

    def append(self, line: Metrics) -> None:
        """Add a line at the end."""
        with self.path.open("ab") as file:
            file.write(_encode(line))

    def extend_last(self, last: Metrics, added: Metrics) -> None:
        """Add keys to the last line, which is `last`. It is done in place, so no kill loses it."""
        old = _encode(last)
        new = _encode(last | added)
        with self.path.open("r+b") as file:
            line_start = file.seek(0, os.SEEK_END) - len(old)
            # Grow the file first, so that a full disk shows before the line is touched.
            file.write(b" " * (len(new) - len(old)))
            file.seek(line_start)
            file.write(new)
            file.truncate()

    def rewind(self, step: float) -> None:
        """Remove the lines after a step, and an unfinished line."""
        self.replace([line for line in self.read() if line["step"] <= step])

    def replace(self, lines: list[Metrics]) -> None:
        """Make these lines the whole log."""
        atomic.write_text(self.path, "".join(_encode(line).decode() for line in lines))


def _encode(line: Metrics) -> bytes:
    """Return a line as strict JSON, which has null in place of NaN and infinity."""
    strict = dict(line)
    for key, value in line.items():
        if isinstance(value, float) and not math.isfinite(value):
            strict[key] = None
    return json.dumps(strict).encode() + b"\n"
