"""`evaluations/`: what `treadle eval` has measured of a run's model, kept for the dashboard."""

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from treadle.runtime.security.redaction import redact
from treadle.runtime.storage import atomic

SUMMARY_FILE = "summary.json"
ROWS_FILE = "rows.jsonl"


class Evaluations:
    """A run's evaluations. Each is a folder that is named by its time, and never changes.

    A summary has these keys:
        time: When the evaluation ended, in ISO 8601.
        step: The step whose weights were scored, or null if that is not known.
        scored_on: The data or the environment, and any settings that were given, in words.
        result: What `treadle.evaluate` returned.

    A language model's evaluation has a line for each episode, with its `row`, `place`, `prompt`,
    `answer`, `reply`, `reward`, `is_right` and `end_reason`. A control policy's has none.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(
        self,
        result: Mapping[str, Any],
        rows: Iterable[Mapping[str, Any]],
        *,
        step: int | None,
        scored_on: str,
    ) -> Path:
        """Store an evaluation without its secrets, and return its folder."""
        now = datetime.now(UTC)
        summary = {
            "time": now.isoformat(timespec="seconds"),
            "step": step,
            "scored_on": scored_on,
            "result": dict(result),
        }
        folder = self.path / f"{now:%Y%m%d-%H%M%S-%f}"
        with atomic.new_folder(folder, f".{folder.name}.draft") as draft:
            (draft / SUMMARY_FILE).write_text(json.dumps(redact(summary), indent=2, default=str))
            with (draft / ROWS_FILE).open("w") as file:
                file.writelines(json.dumps(redact(dict(row))) + "\n" for row in rows)
        return folder

    def names(self) -> list[str]:
        """Return the names of the stored evaluations, oldest first."""
        return sorted(summary.parent.name for summary in self.path.glob(f"[0-9]*/{SUMMARY_FILE}"))

    def summary(self, name: str) -> dict[str, Any]:
        """Return the summary of the evaluation with one of those names."""
        return dict(json.loads((self.path / name / SUMMARY_FILE).read_text()))

    def rows(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield the scored episodes of the evaluation with one of those names."""
        with (self.path / name / ROWS_FILE).open() as file:
            yield from map(json.loads, file)
