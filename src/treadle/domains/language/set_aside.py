"""Sets some of the training rows aside: test rows for the summary, and rows to validate on.

The choice depends on the rows alone, and not on the seed or their order, so that runs compare.
Copies of a prompt count as one row. One of them is scored, and none is trained on.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treadle.config.recipe import AUTO_HOLDOUT, Holdout
from treadle.console.text import count
from treadle.domains.language.held_out import IdentifiedRows
from treadle.domains.language.trained_rows import SetAside, union
from treadle.errors import UserError
from treadle.tasks.data.examples import ExampleSequence
from treadle.tasks.data.identities import IdentityCollector

# By default, nothing is set aside from fewer different rows than this.
MIN_ROWS = 100
# Scoring is dear, so the default is small: 100 test rows from 1,000 rows, and 50 more for each
# further factor of ten. Fewer rows give up a share.
USUAL_ROWS = 1000
USUAL_TEST_ROWS = 100
TEST_ROWS_FOR_EACH_TENFOLD = 50
MAX_TEST_SHARE = 0.15
# There are half as many validation rows as test rows, but at least this many if the test has them.
MIN_VALIDATION_ROWS = 20
# A task of a mix gives at least this many rows to each part, unless that is much of what it has.
MIN_ROWS_OF_A_TASK = 10
# An interval needs two rows.
MIN_ROWS_OF_A_PART = 2
# A prompt with this many times the usual number of copies is too much of the data to give up.
TOO_MANY_COPIES = 10
# Multiplying by this odd number spreads the smallest of several hashes evenly again.
SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class Sizes(NamedTuple):
    """How many different rows each part has."""

    test: int
    validation: int


def choose(
    sets: Sequence[IdentifiedRows], holdout: Holdout, unavailable: np.ndarray, *, wants_test: bool
) -> SetAside:
    """Choose rows from each task's set, other than those with an `unavailable` identity.

    If the rows are too few, the default chooses none, and a `holdout` that was given is refused.
    """
    copies_by_set = [first_copies(rows) for rows in sets]
    counts = [len(np.unique(copies)) for copies in copies_by_set]
    all_rows = sum(counts)
    if holdout == AUTO_HOLDOUT and all_rows < MIN_ROWS:
        return SetAside()
    wanted = _sizes(holdout, all_rows, wants_test=wants_test)

    test = {}
    validation = {}
    for rows, copies, row_count in zip(sets, copies_by_set, counts, strict=True):
        sizes = wanted
        if len(sets) > 1:
            sizes = _share_of(wanted, row_count / all_rows)
        scored = rows.read_for_scoring()
        order = _order_of_choice(rows, scored, copies, unavailable)
        is_too_much = len(sets) > 1 and sum(sizes) > row_count / 2 and holdout == AUTO_HOLDOUT
        if is_too_much or sum(sizes) >= row_count or sum(sizes) > len(order):
            continue
        if sizes.test:
            test[rows.task] = _identities(rows, scored, order[: sizes.test])
        validation[rows.task] = _identities(rows, scored, order[sizes.test : sum(sizes)])

    if holdout != AUTO_HOLDOUT and not validation:
        raise UserError(
            f"holdout: {sum(wanted):,} rows cannot be set aside. The data has "
            f"{count(all_rows, 'different row')}, some must be left to train on, and those that "
            "the model has been trained on do not count. Lower it, or set it to 0."
        )
    return SetAside(test, validation)


def _sizes(holdout: Holdout, rows: int, *, wants_test: bool) -> Sizes:
    if isinstance(holdout, str):
        tenfolds = max(0, math.log10(rows / USUAL_ROWS))
        grown = USUAL_TEST_ROWS + TEST_ROWS_FOR_EACH_TENFOLD * tenfolds
        test = round(min(grown, MAX_TEST_SHARE * rows))
        validation = max(test // 2, min(test, MIN_VALIDATION_ROWS))
        if not wants_test:
            test = 0
        return Sizes(test, validation)

    total = round(holdout)
    if holdout < 1:
        total = round(holdout * rows)
    validation = total
    if wants_test:
        validation = round(total / 3)
    if validation < MIN_ROWS_OF_A_PART:
        raise UserError(
            f"holdout = {holdout:g} sets aside {count(total, 'row')}, which is too few to score a "
            "model on. Give a share below 1 or a larger count, or 0 to set none aside."
        )
    return Sizes(total - validation, validation)


def _share_of(sizes: Sizes, share: float) -> Sizes:
    """Return one task's part of the sizes."""
    parts = [max(round(size * share), min(size, MIN_ROWS_OF_A_TASK)) for size in sizes]
    return Sizes(*parts)


def first_copies(rows: IdentifiedRows) -> np.ndarray:
    """Return for each example the index of its first copy, which may be itself.

    Two examples are copies if they share an identity, directly or through others.
    """
    distinct, identity_numbers = np.unique(rows.identities, return_inverse=True)
    firsts = np.arange(len(rows.examples))
    while True:
        first_by_identity = np.full(len(distinct), len(firsts))
        np.minimum.at(first_by_identity, identity_numbers, firsts[rows.owners])
        lowered = firsts.copy()
        np.minimum.at(lowered, rows.owners, first_by_identity[identity_numbers])
        if np.array_equal(lowered, firsts):
            return firsts
        firsts = lowered[lowered]


def _order_of_choice(
    rows: IdentifiedRows, scored: ExampleSequence, copies: np.ndarray, unavailable: np.ndarray
) -> np.ndarray:
    """Return the indices of the first copies that may be chosen, in a stratified order.

    Each answer's rows are spread evenly over the order, so any stretch of it has each answer about
    as often as the data does. Unavailable rows are taken out last, and change no other's place. So
    a later stage finds the very rows that an earlier one has kept free for it.
    """
    # A row's first identity is that of the whole row, which no prompt template changes.
    _, first_positions = np.unique(rows.owners, return_index=True)
    smallest = rows.identities[first_positions]  # [examples]
    np.minimum.at(smallest, copies, smallest.copy())
    indices, copy_counts = np.unique(copies, return_counts=True)  # [different rows]
    hashes = smallest[indices] * SCRAMBLE
    answers = _answer_hashes(scored)[indices]

    by_answer = np.lexsort((hashes, answers))
    _, starts, sizes = np.unique(answers[by_answer], return_index=True, return_counts=True)
    ranks = np.arange(len(by_answer)) - np.repeat(starts, sizes)
    # Each answer starts at a random place from 0 to 1, or rare answers would all come at one end.
    offsets = (hashes[by_answer][starts] % np.uint64(2**32)) / 2**32
    places = (ranks + np.repeat(offsets, sizes)) / np.repeat(sizes, sizes)
    order = by_answer[np.argsort(places, kind="stable")]

    is_free = ~np.isin(indices, copies[rows.among(unavailable)])
    is_free &= copy_counts <= TOO_MANY_COPIES * np.median(copy_counts)
    return indices[order[is_free[order]]]


def _answer_hashes(examples: ExampleSequence) -> np.ndarray:
    hashes = np.zeros(len(examples), np.uint32)
    for index, example in enumerate(examples):
        if example.answer is not None:
            hashes[index] = zlib.crc32(example.reference_text().encode(errors="replace"))
    return hashes


def _identities(rows: IdentifiedRows, scored: ExampleSequence, indices: np.ndarray) -> np.ndarray:
    """Return the identities that these examples have as held-out rows."""
    collector = IdentityCollector(rows.image_column, is_held_out=True, are_transcripts=False)
    for index in indices.tolist():
        collector.add(scored[index])
    identities, _ = collector.arrays()
    return union([identities])


def one_of_each(rows: IdentifiedRows, identities: np.ndarray) -> np.ndarray:
    """Return for each example whether it is the first copy of a row with one of the identities."""
    is_chosen = np.zeros(len(rows.examples), bool)
    is_chosen[first_copies(rows)[rows.among(identities)]] = True
    return is_chosen


def examples_of(
    sets: Sequence[IdentifiedRows], part: Mapping[str, np.ndarray]
) -> dict[str, ExampleSequence]:
    """Return by task the examples of a part, as an evaluation reads them."""
    examples = {}
    for rows in sets:
        if rows.task not in part:
            continue
        is_chosen = one_of_each(rows, part[rows.task])
        if is_chosen.any():
            examples[rows.task] = rows.read_for_scoring().without((~is_chosen).tolist())
    return examples


def leave_out(sets: Sequence[IdentifiedRows], identities: np.ndarray) -> None:
    """Remove from each set every copy of the rows with these identities."""
    if not len(identities):
        return
    for rows in sets:
        copies = first_copies(rows)
        is_left_out = np.isin(copies, copies[rows.among(identities)])
        # No task of a mix is left without rows.
        if not is_left_out.all():
            rows.leave_out(is_left_out)
