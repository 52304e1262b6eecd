"""Writes an evaluation's rows to a file, each with its reply and its score."""

from collections.abc import Iterator
from typing import Any

from treadle.domains.language.scored_rows import ScoredRows
from treadle.tasks.data.writing import RowWriter

COLUMNS = {"reply": str, "reward": float, "is_right": bool, "end_reason": str}


def write_rows(writer: RowWriter, rows: ScoredRows, before: ScoredRows | None) -> None:
    """Write a line for each episode. The writer has inspected the rows."""
    types: dict[str, type] = dict(COLUMNS)
    if rows.recipe.samples > 1:
        types = {"sample": int} | types
    if before is not None:
        types |= {f"{name}_before": kind for name, kind in COLUMNS.items()}
    names = {name: writer.unused_name(name) for name in types}

    def lines() -> Iterator[dict[str, Any]]:
        for row, example in enumerate(rows.examples):
            for sample, episode in enumerate(rows.episodes[row]):
                values = episode._asdict() | {"sample": sample + 1}
                if before is not None:
                    # A row that was dropped early has a single episode.
                    earlier = before.episodes[row][: sample + 1][-1]
                    values |= {f"{name}_before": getattr(earlier, name) for name in COLUMNS}
                yield example.row.as_written() | {names[name]: values[name] for name in types}

    writer.write(lines(), {names[name]: kind for name, kind in types.items()})
