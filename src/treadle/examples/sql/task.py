"""Text to SQL. A query is right if the database gives it the same result as the row's own query."""

import re
from pathlib import Path

import treadle

DATABASE = Path(__file__).with_name("shop.db")
# This reads the file, changes nothing, and stops a query that runs for too long.
run_query = treadle.sql_tool(DATABASE, rows=100_000)


def result_of(query: str, *, is_ordered: bool) -> list[str]:
    """Return a query's rows, without the names of the columns."""
    header, *rows = run_query(query).split("\n")
    if not header:
        raise treadle.ToolError("that is no query")
    if rows[-1] == "(more rows are left out)":
        raise treadle.ToolError("the result is too large to compare")
    return rows if is_ordered else sorted(rows)


def same_result(completion: str, answer: str) -> bool:
    """Run the model's query and the row's. The order of rows counts if the row's query sets one."""
    is_ordered = re.search(r"\border\s+by\b", answer, re.IGNORECASE) is not None
    # If the row's own query fails, so does this function, and the run names the row.
    expected = result_of(answer, is_ordered=is_ordered)
    query = re.sub(r"^```(sql)?|```$", "", completion.strip())
    try:
        return result_of(query, is_ordered=is_ordered) == expected
    except treadle.ToolError:
        return False
