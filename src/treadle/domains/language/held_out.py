"""Keeps the rows that a model is trained on apart from the rows that it is scored on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from treadle.console.text import count
from treadle.domains.language.trained_rows import TrainedRows, union
from treadle.tasks.data.examples import Example, ExampleSequence

# The name of a held-out set that is the only one.
EVAL = "eval"


class Splits(dict[str, Sequence[Example]]):
    """The examples of each split, and what was found in reading them."""

    def __init__(self) -> None:
        super().__init__()
        self.notices: list[str] = []
        # What the run's folder keeps of the rows.
        self.record = TrainedRows()
        # The sets that are scored although they have only training rows.
        self.not_held_out: set[str] = set()
        # The number of training rows that were taken out of the other sets.
        self.left_out = 0
        # True if a run of release 1.0 has scored other rows so far, or other prompts.
        self.changes_old_scores = False
        # True if the user has named held-out sets.
        self.has_eval_data = False
        # What to tell the user of the rows that were set aside, or of why none were.
        self.about_holdout = ""
        # The training rows before any were set aside, if some were.
        self.before_setting_aside: Sequence[Example] | None = None

    def trained_rows(self, split: str) -> dict[str, int]:
        """Return the metric that marks a set's score as one on training rows, if it is one."""
        if split not in self.not_held_out:
            return {}
        return {"trained_rows": len(self[split])}

    @property
    def overlap(self) -> dict[str, int]:
        """Return the metrics on the training rows in an evaluation, which has one set."""
        if self.left_out:
            return {"trained_rows_left_out": self.left_out}
        (split,) = self
        return self.trained_rows(split)


@dataclass
class IdentifiedRows:
    """A set of rows with their identities: one for each whole row, and some for each prompt."""

    # What messages call the set, such as "eval_data".
    name: str
    examples: ExampleSequence
    identities: np.ndarray  # [identities]
    # The index of the example that has each identity.
    owners: np.ndarray  # [identities]
    # Returns all the rows that were read, as an evaluation reads them. Transcripts differ in that.
    read_for_scoring: Callable[[], ExampleSequence]
    task: str = ""
    image_column: str | None = None
    # For the best episodes of `treadle rollout`: a sentence on how they were chosen.
    about_episodes: str = ""

    def among(self, identities: np.ndarray) -> np.ndarray:
        """Return for each example whether it has one of the identities."""
        has_one = np.zeros(len(self.examples), bool)
        has_one[self.owners[np.isin(self.identities, identities)]] = True
        return has_one

    def describe(self, chosen: np.ndarray) -> str:
        """Return words that count the `chosen` examples, and name the first."""
        first = self.examples[int(chosen.argmax())]
        all_rows = count(len(chosen), "row")
        return f"{chosen.sum():,} of the {all_rows} of {self.name} (the first is {first.place})"

    def leave_out(self, chosen: np.ndarray) -> None:
        """Remove the examples for which `chosen` is true."""
        stays = ~chosen[self.owners]
        new_indices = np.cumsum(~chosen) - 1
        self.examples = self.examples.without(chosen.tolist())
        self.identities = self.identities[stays]
        self.owners = new_indices[self.owners[stays]]


def to_withhold(
    training: Sequence[IdentifiedRows],
    held_out: Sequence[IdentifiedRows],
    trained_before: np.ndarray,
) -> np.ndarray:
    """Return the identities of the training rows that a new run gives up to its held-out sets."""
    all_training = union([rows.identities for rows in training])
    training_rows = sum(len(rows.examples) for rows in training)
    wanted = []
    for rows in held_out:
        is_unseen = ~rows.among(trained_before)
        unseen = rows.identities[is_unseen[rows.owners]]
        cost = sum(other.among(unseen).sum() for other in training)
        has_rows_of_its_own = (is_unseen & ~rows.among(all_training)).any()
        # A set that would cost most of the training data gives up its own copies instead.
        is_too_costly = cost == training_rows or (cost > training_rows / 2 and has_rows_of_its_own)
        if not is_too_costly:
            wanted.append(unseen)
    withheld = np.intersect1d(union(wanted), all_training)
    for rows in training:
        # No task of a mix is left without rows.
        if rows.among(withheld).all():
            withheld = np.setdiff1d(withheld, rows.identities)
    return withheld


def withhold(training: Sequence[IdentifiedRows], withheld: np.ndarray, splits: Splits) -> None:
    """Leave the rows with these identities out of training."""
    for rows in training:
        overlap = rows.among(withheld)
        if overlap.any() and not overlap.all():
            splits.notices.append(
                f"{rows.describe(overlap)} are also held out, so they are left out of training."
            )
            rows.leave_out(overlap)


def keep_unseen(split: str, rows: IdentifiedRows, trained: np.ndarray, splits: Splits) -> None:
    """Leave trained rows out of a held-out set.

    Whoever names only training rows wants the score on those, and gets it under that name.
    """
    overlap = rows.among(trained)
    if overlap.all():
        splits.not_held_out.add(split)
        splits.notices.append(
            f"Every row of {rows.name} is among the model's training rows, so their score is not "
            "a held-out one. To see how the model does on new rows, keep some out of the training "
            "data."
        )
    elif overlap.any():
        splits.left_out += int(overlap.sum())
        splits.notices.append(
            f"{rows.describe(overlap)} are among the model's training rows, so they are not scored."
        )
        rows.leave_out(overlap)
