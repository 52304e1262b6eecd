"""What a table of texts and labels needs: a prompt from several cells, and untidy cells mended."""

from collections.abc import Collection
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.examples import missing_column_error
from treadle.tasks.data.rows import Row, column_key
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.prompt_templates import PromptTemplate


def cell_text(row: Row, column: str) -> str:
    """Return a cell as text. One that is absent is empty."""
    value = row.lookup(column)
    if value is None:
        return ""
    return answer_text(value)


def filled_template(template: PromptTemplate, row: Row) -> str:
    """Return the prompt that a template builds from a row. It is empty if all its cells are."""
    cells = [cell_text(row, column) for column in template.columns]
    if not any(cell.strip() for cell in cells):
        return ""
    return template.fill(cells)


def missing_columns(template: PromptTemplate, rows: RowSequence) -> list[str]:
    """Return the names in a template that are no column of any row."""
    keys = set(map(column_key, rows.column_names))
    return [column for column in template.columns if column_key(column) not in keys]


def refuse_missing_columns(template: PromptTemplate, rows: RowSequence) -> None:
    """Refuse a template that names anything but the rows' columns."""
    for column in missing_columns(template, rows):
        remedy = (
            "Only a column's name can stand in the braces of --prompt-template. "
            "Write a brace that is text as {{ or }}."
        )
        place, row = rows[0]
        raise missing_column_error(place, row, column, remedy)


def without_incomplete_rows(
    rows: RowSequence, prompt_columns: Collection[str], answer_columns: Collection[str]
) -> RowSequence:
    """Leave out each row whose prompt or answer is empty, and add a notice that counts them."""
    prompts = rows.columns_among(prompt_columns)
    answers = rows.columns_among(answer_columns)
    needed = [columns for columns in (prompts, answers) if columns]
    incomplete = []
    for index, (_, row) in enumerate(rows):
        if any(are_empty(row, columns) for columns in needed):
            incomplete.append(index)
    if not incomplete:
        return rows

    first = rows[incomplete[0]].place
    if len(incomplete) == len(rows):
        raise UserError(f"No row has both a prompt and an answer, from {first} on. Fill them in.")
    notice = (
        f"{len(incomplete):,} of {len(rows):,} rows are left out, because their prompt or their "
        f"answer is empty (the first is {first})."
    )
    return rows.without(incomplete, notice)


def are_empty(row: Row, columns: Collection[str]) -> bool:
    return all(_is_blank(row.lookup(column)) for column in columns)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
