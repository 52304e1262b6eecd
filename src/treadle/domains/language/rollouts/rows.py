"""Reads the rows to roll out, and marks those that a recipe or a run holds out."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.console.picks import pick_lines
from treadle.console.terminal import Terminal
from treadle.domains.language.held_out import IdentifiedRows
from treadle.domains.language.inputs import (
    CHECKED_AT_ONCE,
    RowSet,
    read_set,
    row_sets,
    user_code,
)
from treadle.domains.language.picking import with_picks
from treadle.domains.language.policies import local_models
from treadle.domains.language.rollouts.held_out import held_out_rows
from treadle.domains.language.rollouts.planning import RolloutPlan
from treadle.domains.language.usage import for_training, usage_of
from treadle.errors import UserError
from treadle.runtime.groups import TRAIN
from treadle.runtime.settings import omit
from treadle.tasks.data.examples import Example, ExampleSequence


class RolloutRow(NamedTuple):
    """One row, with what its episodes say about it."""

    number: int  # counted from 0, in its data or its job
    example: Example
    identities: list[int]
    is_held_out: bool


class RolloutInputs:
    """A command's rows and the user's code, both checked, and the recipe with its picks."""

    def __init__(self, plan: RolloutPlan, terminal: Terminal) -> None:
        """Read the rows and start the code. A server may have no rows of its own."""
        # This refuses a model whose folder does not exist.
        models = local_models(plan.recipe)
        picked = with_picks(plan.recipe, usage_of(plan.recipe.model))
        picked.recipe = for_training(picked.recipe, None, terminal.warn)
        notices = list(picked.warnings)

        self._sets: list[IdentifiedRows] = []
        recipe = picked.recipe
        if recipe.data is not None or recipe.tasks or not plan.destination.serve:
            sets = [row_set for row_set in row_sets(recipe) if row_set.split == TRAIN]
            self._sets = [read_set(recipe, row_set, notices) for row_set in sets]
        self._held_out = held_out_rows(plan, models, notices)
        for notice in dict.fromkeys(notices):
            terminal.warn(notice)

        self.examples = ExampleSequence.joined(rows.examples for rows in self._sets)
        if self.examples:
            picked.add_length_limit({TRAIN: self.examples})
        # A catalogue also picks how training evaluates, which has no meaning here.
        for line in pick_lines(omit(picked.values, ["eval"]), picked.unused_columns):
            terminal.say(line)
        self.recipe = picked.recipe
        self.code = user_code(self.recipe, needed=True)
        try:
            self._check(self.examples)
        except BaseException:
            self.code.close()
            raise

    def close(self) -> None:
        """Stop the user's code."""
        self.code.close()

    def rows(self) -> Iterator[RolloutRow]:
        """Yield the recipe's rows in order. Each is built when it is asked for."""
        return self._rows_of(self._sets)

    def read_sent_rows(self, rows: list[dict[str, Any]], task: str) -> list[RolloutRow]:
        """Read and check rows that a client has sent for a task, as the recipe's own would be."""
        names = list(self.code.reward_specs)
        if not task and len(names) == 1:
            (task,) = names
        if task not in names:
            if names == [""]:
                raise UserError("task: this server has only the one that it was started with.")
            raise UserError(f"task: name one of the mix: {', '.join(names)}.")

        notices: list[str] = []
        identified = read_set(self.recipe, RowSet(TRAIN, rows, task), notices)
        if len(identified.examples) != len(rows):
            raise UserError(f"Some of the rows cannot be used. {' '.join(notices)}")
        for example in identified.examples:
            if example.image_files:
                raise UserError(f"{example.place} names a file. Send an image as a data URL.")
        self._check(identified.examples)
        return list(self._rows_of([identified]))

    def _check(self, examples: Sequence[Example]) -> None:
        unchecked = iter(examples)
        for first in unchecked:
            self.code.check([first, *itertools.islice(unchecked, CHECKED_AT_ONCE)])

    def _rows_of(self, sets: Sequence[IdentifiedRows]) -> Iterator[RolloutRow]:
        numbers = itertools.count()
        for rows in sets:
            is_held_out = rows.among(self._held_out)
            # Training rows have their identities in the order of the rows.
            starts = np.searchsorted(rows.owners, np.arange(len(rows.examples) + 1))
            for index, example in enumerate(rows.examples):
                identities = rows.identities[starts[index] : starts[index + 1]].tolist()
                yield RolloutRow(next(numbers), example, identities, bool(is_held_out[index]))
