"""Text to SQL. A query is right if the database gives it the same result as the row's own query."""

from pathlib import Path

import treadle

# This reads the file, changes nothing, and stops a query that runs for too long.
run_query = treadle.sql_tool(Path(__file__).with_name("shop.db"), rows=1000)


def result_of(query: str) -> list[str]:
    """Return a query's rows, without the names of the columns and in a fixed order."""
    _, *rows = run_query(query).splitlines()
    return sorted(rows)


def same_result(completion: str, answer: str) -> bool:
    """Run the model's query and the row's. One that the database refuses is wrong."""
    expected = result_of(answer)
    try:
        return result_of(completion) == expected
    except treadle.ToolError:
        return False
