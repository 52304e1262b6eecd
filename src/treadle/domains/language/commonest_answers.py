"""Finds the answer that a model would give, if it had learned only how common each answer is."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from treadle.config.recipe import LanguageRecipe, imitates
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import as_messages
from treadle.tasks.picking.columns import sample_indices

# The answers of at most so many rows are counted.
COUNTED_ROWS = 20_000
# The other answers are rare if together they have less than this share of the rows.
RARE_SHARE = 0.25


class CommonestAnswer(NamedTuple):
    """A row that has its task's commonest answer, and the share of rows that have another."""

    example: Example
    share_of_others: float

    @property
    def are_others_rare(self) -> bool:
        """Say whether there are other answers, but so few that a score hardly shows them."""
        return 0 < self.share_of_others < RARE_SHARE


def commonest_answers(
    recipe: LanguageRecipe, rows: Sequence[Example]
) -> dict[str, CommonestAnswer]:
    """Return the commonest answer of each task whose rows have answers."""
    counts: dict[str, Counter[str]] = {}
    first_rows: dict[tuple[str, str], Example] = {}
    for index in sample_indices(len(rows), COUNTED_ROWS):
        example = rows[index]
        if example.answer is None and imitates(recipe):
            example = _with_last_reply_as_answer(example)
        if example.answer is not None:
            text = example.reference_text()
            counts.setdefault(example.task, Counter())[text] += 1
            first_rows.setdefault((example.task, text), example)

    commonest = {}
    for task, answers in counts.items():
        text = max(answers, key=answers.__getitem__)
        share_of_others = 1 - answers[text] / answers.total()
        commonest[task] = CommonestAnswer(first_rows[task, text], share_of_others)
    return commonest


def _with_last_reply_as_answer(transcript: Example) -> Example:
    last = as_messages(transcript.prompt)[-1]
    if last["role"] != "assistant" or not last["content"]:
        return transcript
    return transcript.with_answer(last["content"])
