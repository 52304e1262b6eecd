"""Lays out small tables as lines of plain text."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

INDENT = "  "
GAP = "  "


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Return a line for each row, with the first column on the left and the others on the right."""
    table = list(rows)
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = []
    for first, *others in table:
        cells = [first + " " * (widths[0] - cell_len(first))]
        for cell, width in zip(others, widths[1:], strict=True):
            cells.append(" " * (width - cell_len(cell)) + cell)
        lines.append((INDENT + GAP.join(cells)).rstrip())
    return lines
