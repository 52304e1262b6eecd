"""Picks the reward, the labels and the instruction, by looking at the rows' answers."""

from collections.abc import Sequence
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.examples import Example
from treadle.tasks.data.images import IMAGE_COLUMNS
from treadle.tasks.data.layouts import INSTRUCTION_COLUMN, find_column, to_examples
from treadle.tasks.data.plain_tables import cell_text
from treadle.tasks.picking.answers import (
    ANSWER_REWARDS,
    Kind,
    has_only,
    items_of,
    kind_of,
    odd_labels,
    order_counts,
    reward_for,
    usual_spellings,
)
from treadle.tasks.picking.columns import sample_of
from treadle.tasks.picking.draft import Draft
from treadle.tasks.picking.instructions import PROMPT_NAMES, are_bare_inputs, instruction_for
from treadle.tasks.picking.table import Table
from treadle.tasks.prompt_templates import PromptTemplate, parse_template

MAX_ODD_LABELS_SHOWN = 5


def pick_for_answers(draft: Draft) -> None:
    """Look at the answers, unless the user's own reward decides what a good reply is."""
    settings = draft.settings
    if settings.reward and not has_only(settings, ANSWER_REWARDS):
        is_plain_table = bool({"prompt_column", "prompt_template"} & draft.picks.values.keys())
        if is_plain_table and draft.answer_column:
            draft.set(skip_incomplete=True)
        return
    has_whole_prompts = any(column in PROMPT_NAMES for column in draft.prompt_columns)
    if settings.reward and has_whole_prompts and not draft.picks.values:
        return
    # A transcript's replies are for imitation, and need not be answers that can be checked.
    if draft.imitates and draft.has_chats():
        return
    if draft.has_tests():
        return

    examples = _sampled_examples(draft)
    if not examples:
        return
    answer_column = draft.answer_column or ""
    kind = kind_of(examples, draft.prompt_columns, answer_column)
    if not (settings.reward or settings.reward_weights):
        _pick_reward(draft, kind, examples)
    if draft.answer_column and not draft.has_chats():
        _pick_for_table(draft, kind, examples, draft.answer_column)


def _sampled_examples(draft: Draft) -> list[Example]:
    """Return examples that have an answer, as the run would read them."""
    changes: dict[str, Any] = {}
    if draft.has_chats():
        changes["image_column"] = find_column(draft.rows, draft.given.image_column, IMAGE_COLUMNS)
    elif draft.answer_column:
        changes = {"answer_column": draft.answer_column, "skip_incomplete": True}
    settings = draft.settings.model_copy(update=changes)
    try:
        # Some cells are read otherwise once their columns are known, such as 1,5 for 1.5.
        draft.rows = draft.load(settings)
        examples = sample_of(to_examples(draft.rows, settings))
    except UserError:
        # Supervised learning takes some rows that rewards cannot.
        if draft.imitates or draft.settings.reward:
            return []
        raise
    return [example for example in examples if example.answer not in (None, "")]


def _pick_reward(draft: Draft, kind: Kind, examples: Sequence[Example]) -> None:
    try:
        draft.set(**reward_for(kind, examples))
    except UserError:
        if not draft.imitates:
            raise


def _pick_for_table(
    draft: Draft, kind: Kind, examples: Sequence[Example], answer_column: str
) -> None:
    settings = draft.settings
    template = PromptTemplate(("", ""), (draft.prompt_columns[0],))
    if settings.prompt_template:
        template = parse_template(settings.prompt_template)
    is_bare = are_bare_inputs(examples, template, answer_column)
    # Rows that are prompts, and that can be trained on as they are, keep their usual reading.
    has_picked_columns = draft.picks.values.keys() - {"reward", "reward_weights"}
    can_train = draft.imitates or draft.given.reward
    if can_train and not (is_bare or has_picked_columns):
        return

    if not settings.prompt_template:
        draft.set(prompt_column=template.columns[0])
    draft.set(answer_column=answer_column, skip_incomplete=True)
    labels: Sequence[str] = ()
    if kind is Kind.LABELS:
        labels = _pick_labels(draft, answer_column)
    elif kind is Kind.TAGS:
        labels = _single_tags(draft, answer_column)
    if is_bare:
        _pick_instruction(draft, kind, examples, answer_column, labels)

    used = [*template.columns, answer_column]
    if INSTRUCTION_COLUMN in template.columns:
        used += ["input", "context", "history"]
    unused = Table(draft.rows).columns_besides(used)
    draft.picks.unused_columns = [column.name for column in unused]


def _pick_labels(draft: Draft, column: str) -> list[str]:
    """Return the labels of all rows, since a sample may miss a rare one."""
    answers = [cell_text(row, column) for _, row in draft.rows]
    draft.set(labels=usual_spellings(answers))
    odd = odd_labels(answers)
    if odd:
        shown = ", ".join(map(repr, odd[:MAX_ODD_LABELS_SHOWN]))
        draft.picks.warnings.append(
            f"Some values of '{column}' are unlike its other labels, such as {shown}. Each "
            "counts as a label of its own. If it is a slip, mend or empty its cells."
        )
    return draft.settings.labels


def _single_tags(draft: Draft, column: str) -> list[str]:
    """Return the items that the cells of all rows are made of."""
    answers = [cell_text(row, column) for _, row in draft.rows]
    if "f1" in draft.settings.reward and order_counts(sample_of(answers)):
        draft.picks.warnings.append(
            f"The reward f1 cannot tell all items of '{column}' apart, so their order counts. "
            "A space after each comma helps, if they are numbers."
        )
    return usual_spellings(items_of(answers))


def _pick_instruction(
    draft: Draft, kind: Kind, examples: Sequence[Example], column: str, labels: Sequence[str]
) -> None:
    """Ask for what the reward wants, also where the user has chosen that."""
    settings = draft.settings
    if kind is Kind.LISTS and "json" in settings.reward:
        kind = Kind.JSON
    if kind is Kind.MEASURES or (kind is Kind.WORKED and "math" not in settings.reward):
        kind = Kind.TEXT
    draft.picks.instruction = instruction_for(kind, examples, column, labels)
