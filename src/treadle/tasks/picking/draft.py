"""Holds one task's rows and settings while the missing settings are picked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.tasks.data.load import load_rows
from treadle.tasks.data.plain_tables import cell_text
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.data.turns import messages_in
from treadle.tasks.settings import MixedTask

# Rows with one of these columns are scored by running code, which only the user may ask for.
TEST_COLUMNS = ("test", "tests", "test_list", "test_cases")
FLAGS = ("0", "1", "0.0", "1.0", "true", "false", "yes", "no")


@dataclass
class Picks:
    """What was picked for one task's rows."""

    # Ordinary settings, none of which the user gave.
    values: dict[str, Any] = field(default_factory=dict)
    # What to tell the model. It is empty unless the rows are bare inputs.
    instruction: str = ""
    # The columns that are neither in the prompt nor the answer.
    unused_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # For episodes from `treadle rollout`: JSON that says how their rows were read and prompted.
    usage: str = ""


class Draft:
    """The user's settings for a task, with what has been picked so far."""

    def __init__(self, given: MixedTask, *, imitates: bool, is_held_out: bool) -> None:
        self.given = given
        self.imitates = imitates
        self.is_held_out = is_held_out
        self.picks = Picks()
        self.rows = self.load(given.model_copy(update={"skip_incomplete": False}))
        self.prompt_columns: Sequence[str] = ()
        self.answer_column: str | None = None

    @property
    def settings(self) -> MixedTask:
        """The given settings and the picked ones together."""
        return self.given.model_copy(update=self.picks.values)

    def load(self, settings: MixedTask) -> RowSequence:
        """Read the rows as those settings say."""
        return load_rows(settings.data, settings, held_out=self.is_held_out)

    def set(self, **values: Any) -> None:
        """Record each value, unless that setting has one."""
        for key, value in values.items():
            if getattr(self.settings, key) in (None, []) and value not in (None, []):
                self.picks.values[key] = value

    def has_chats(self) -> bool:
        """Return whether the prompts are lists of messages."""
        if self.settings.prompt_template:
            return False
        first = self.rows[0].row
        cells = [messages_in(first.lookup(column)) for column in self.prompt_columns]
        return any(isinstance(cell, list | tuple) for cell in cells)

    def has_tests(self) -> bool:
        """Return whether the rows bring tests for a reply's code."""
        first = self.rows[0].row
        cells = [cell_text(first, column) for column in self.rows.columns_among(TEST_COLUMNS)]
        # A `test` of 0 or 1 only says which rows someone has held out.
        return any(cell.casefold() not in FLAGS for cell in cells)
