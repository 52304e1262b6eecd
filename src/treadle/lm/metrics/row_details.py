"""What an episode's record says of its row: the expected answer, and the other columns."""

from collections.abc import Mapping
from typing import Any

from treadle.runtime.security import credentials
from treadle.runtime.security.redaction import MASK, redact
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS
from treadle.tasks.images import is_image
from treadle.tasks.messages import IMAGE_MARK, as_messages

MAX_COLUMNS = 30
# These are in characters.
MAX_ANSWER = 4000
MAX_CELL = 500
MAX_NAME = 100
LONGEST_SECRET = 12_000
# No more items of a list or a table fit into a cell.
MAX_ITEMS = MAX_CELL // 2

IMAGE = "[image]"


def row_details(example: Example | None) -> dict[str, Any]:
    """Return a row's `answer` and `columns`, as short texts. Live traffic has no row."""
    if example is None:
        return {"answer": None, "columns": {}}
    answer = None
    if example.answer is not None:
        answer = _shortened(example.reference_text(), MAX_ANSWER)

    shown_elsewhere = {_answer_column(example), _prompt_column(example)}
    names = [name for name in example.row if name not in shown_elsewhere]
    columns = {}
    for name in names[:MAX_COLUMNS]:
        columns[_shortened(name, MAX_NAME)] = _cell_text(name, example.row[name])
    return {"answer": answer, "columns": columns}


def _answer_column(example: Example) -> str | None:
    """Return the column that the answer is from, unless it could be from any of several."""
    if example.answer is None:
        return None
    names = [name for name, value in example.row.items() if value is example.answer]
    if len(names) == 1:
        return names[0]
    return next((name for name in ANSWER_COLUMNS if name in names), None)


def _prompt_column(example: Example) -> str | None:
    """Return the column that holds the prompt. A task and a template have none."""
    if not example.prompt:
        return None
    messages = as_messages(example.prompt)
    questions = [
        message["content"].replace(IMAGE_MARK, "").strip()
        for message in messages
        if message["role"] == "user"
    ]
    for name, value in example.row.items():
        if isinstance(value, str) and value.strip() in questions:
            return name
        if isinstance(value, list) and name in PROMPT_COLUMNS:
            return name
    return None


def _cell_text(name: str, value: Any) -> str:
    if value is None:
        return ""
    return _shortened(answer_text(_storable(name, value)), MAX_CELL)


def _storable(name: str, value: Any) -> Any:
    """Return the start of a value, without images and without what is a secret by its name."""
    if isinstance(value, bytes) or is_image(value):
        return IMAGE
    if isinstance(value, str):
        if value[:20].lstrip().lower().startswith("data:image/"):
            return IMAGE
        if credentials.in_named_value(name, value[:LONGEST_SECRET]):
            return MASK
        return value
    # NumPy's arrays and tensors have this attribute.
    if getattr(value, "ndim", 0) > 1:
        return f"[array of shape {tuple(value.shape)}]"
    if isinstance(value, Mapping):
        items = list(value.items())[:MAX_ITEMS]
        return {key: _storable(str(key), item) for key, item in items}
    if isinstance(value, list | tuple):
        return [_storable(name, item) for item in value[:MAX_ITEMS]]
    return value


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    # A secret that was cut in two could no longer be recognised, so it is masked first.
    masked = redact(text[: limit + LONGEST_SECRET])
    return masked[: limit - 1] + "…"
