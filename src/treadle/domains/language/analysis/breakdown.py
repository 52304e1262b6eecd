"""Breaks a score down by the values of a column."""

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from treadle.algorithms.estimates import estimate, paired_estimate
from treadle.domains.language.scored_rows import ScoredRows
from treadle.tasks.data.examples import Example, missing_column_error
from treadle.tasks.data.plain_tables import cell_text

# A column with more different numbers than this is divided into ranges of equally many rows.
MOST_NUMBERS = 12
RANGES = 5


def refuse_missing_columns(examples: Sequence[Example], columns: Iterable[str]) -> None:
    """Refuse a column that no row has."""
    for column in columns:
        rows = (example.row for example in examples)
        if not any(column in row or row.lookup(column) is not None for row in rows):
            first = examples[0]
            raise missing_column_error(first.place, first.row, column, "Check --by.")


def breakdown(rows: ScoredRows, column: str, before: ScoredRows | None) -> list[dict[str, Any]]:
    """Return the score for each of a column's values, and any gain over an earlier model."""
    cells = [cell_text(example.row, column).strip() for example in rows.examples]
    parts = []
    for value, indices in _indices_by_value(cells).items():
        score = estimate({"": [rows.row_rewards[index] for index in indices]})
        part = {"value": value, "rows": len(indices), "reward": score.mean}
        part["interval"] = score.interval
        if before is not None:
            gains = [rows.row_rewards[index] - before.row_rewards[index] for index in indices]
            part["gain"] = paired_estimate({"": gains})._asdict()
        parts.append(part)
    return parts


def _indices_by_value(cells: Sequence[str]) -> dict[str, list[int]]:
    """Group the rows. Numbers come in their own order, and texts by how many rows have them."""
    by_value = defaultdict(list)
    for index, cell in enumerate(cells):
        by_value[cell].append(index)
    numbers = _as_numbers(value for value in by_value if value)
    if not numbers:
        return dict(sorted(by_value.items(), key=lambda item: (-len(item[1]), item[0])))

    if len(numbers) <= MOST_NUMBERS:
        grouped = {value: by_value[value] for value in sorted(numbers, key=numbers.__getitem__)}
    else:
        grouped = _in_ranges(cells, numbers)
    if "" in by_value:
        grouped[""] = by_value[""]
    return grouped


def _as_numbers(values: Iterable[str]) -> dict[str, float]:
    """Return the number that each text is, or nothing unless all are numbers."""
    try:
        numbers = {value: float(value) for value in values}
    except ValueError:
        return {}
    return numbers if all(map(math.isfinite, numbers.values())) else {}


def _in_ranges(cells: Sequence[str], numbers: dict[str, float]) -> dict[str, list[int]]:
    filled = sorted((numbers[cell], index) for index, cell in enumerate(cells) if cell)
    edges = statistics.quantiles([number for number, _ in filled], n=RANGES)
    by_range = defaultdict(list)
    for number, index in filled:
        by_range[bisect.bisect_left(edges, number)].append(index)
    return {f"{cells[rows[0]]} to {cells[rows[-1]]}": rows for rows in by_range.values()}
