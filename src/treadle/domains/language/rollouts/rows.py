"""Reads the rows to roll out, and marks those that a recipe or a run holds out."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.config.tasks import tasks_of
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
from treadle.tasks.catalogues.table import is_catalogue_task
from treadle.tasks.data.examples import Example, ExampleSequence
from treadle.tasks.data.sequences import ChainedSequence


class RolloutRow(NamedTuple):
    """One row, with what its episodes say about it."""

    number: int  # counted from 0, in its data or its job
    example: Example
    identities: list[int]
    is_held_out: bool


class RolloutRows(ChainedSequence[RolloutRow]):
    """The rows of several sets in turn. Each is built when it is asked for."""

    def __init__(self, sets: Sequence[IdentifiedRows], held_out: np.ndarray) -> None:
        """`held_out` are the identities of the rows to mark."""
        super().__init__(len(rows.examples) for rows in sets)
        self._sets = sets
        self._is_held_out = [rows.among(held_out) for rows in sets]

    def _build(self, part_index: int, offset: int) -> RolloutRow:
        rows = self._sets[part_index]
        # Training rows have their identities in the order of the rows.
        start, end = np.searchsorted(rows.owners, [offset, offset + 1])
        return RolloutRow(
            number=self._starts[part_index] + offset,
            example=rows.examples[offset],
            identities=rows.identities[start:end].tolist(),
            is_held_out=bool(self._is_held_out[part_index][offset]),
        )


class RolloutInputs:
    """A command's rows and the user's code, both checked, and the recipe with its picks."""

    def __init__(self, plan: RolloutPlan, terminal: Terminal) -> None:
        """Read the rows and start the code. A server may have no rows of its own."""
        # This refuses a model whose folder does not exist.
        models = local_models(plan.recipe)
        picked = with_picks(plan.recipe, usage_of(plan.recipe.model))
        picked.recipe = for_training(picked.recipe, None, terminal.warn)
        notices = list(picked.warnings)

        sets: list[IdentifiedRows] = []
        recipe = picked.recipe
        if recipe.data is not None or recipe.tasks or not plan.destination.serve:
            named = [row_set for row_set in row_sets(recipe) if row_set.split == TRAIN]
            sets = [read_set(recipe, row_set, notices) for row_set in named]
        self._held_out = held_out_rows(plan, models, notices)
        for notice in dict.fromkeys(notices):
            terminal.warn(notice)

        self.rows = RolloutRows(sets, self._held_out)
        self.examples = ExampleSequence.joined(rows.examples for rows in sets)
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

    def read_sent_rows(self, rows: list[dict[str, Any]], task: str) -> list[RolloutRow]:
        """Read and check rows that a client has sent for a task, as the recipe's own would be."""
        names = list(self.code.reward_specs)
        if not task and len(names) == 1:
            (task,) = names
        if task not in names:
            if names == [""]:
                raise UserError("task: this server has only the one that it was started with.")
            raise UserError(f"task: name one of the mix: {', '.join(names)}.")
        # A catalogue's row may hold a script to run, or name files and containers.
        if is_catalogue_task(tasks_of(self.recipe)[task].task):
            raise UserError("A catalogue's task plays only the server's rows. Send row_numbers.")

        notices: list[str] = []
        identified = read_set(self.recipe, RowSet(TRAIN, rows, task), notices)
        if len(identified.examples) != len(rows):
            raise UserError(f"Some of the rows cannot be used. {' '.join(notices)}")
        for example in identified.examples:
            if example.image_files:
                raise UserError(f"{example.place} names a file. Send an image as a data URL.")
        self._check(identified.examples)
        return list(RolloutRows([identified], self._held_out))

    def _check(self, examples: Sequence[Example]) -> None:
        unchecked = iter(examples)
        for first in unchecked:
            self.code.check([first, *itertools.islice(unchecked, CHECKED_AT_ONCE)])
