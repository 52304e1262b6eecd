"""Picks the settings that say where a row has its prompt and its answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import UserError
from treadle.runtime.settings import pick
from treadle.tasks.data.chat_columns import TRANSCRIPT_COLUMNS
from treadle.tasks.data.layouts import (
    INSTRUCTION_COLUMN,
    RENDERED_COLUMN,
    REPLY_COLUMNS,
    USUAL_PROMPTS,
    find_column,
    usual_answers,
)
from treadle.tasks.data.plain_tables import cell_text, missing_columns
from treadle.tasks.data.rows import ANSWER_COLUMNS, column_key
from treadle.tasks.picking.answers import ANSWER_REWARDS, has_only
from treadle.tasks.picking.draft import Draft
from treadle.tasks.picking.instructions import have_instruction
from treadle.tasks.picking.table import Table, joining_template
from treadle.tasks.prompt_templates import PromptTemplate, parse_template

# Beside a bare input, these usual names have no better claim to be the answer than `intent` has.
LOOSE_ANSWER_COLUMNS = ("solution", "target", *REPLY_COLUMNS)


class ColumnPicker:
    """Finds the columns of a draft's rows, and records them in the draft."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        # A saved template whose column these rows call otherwise.
        self._template_to_rename: PromptTemplate | None = None

    def take_saved(self, saved: Mapping[str, Any]) -> None:
        """Take over the model's own settings, as far as the rows have the columns for them."""
        draft = self._draft
        given = draft.given
        if not (given.prompt_column or given.prompt_template):
            self._take_saved_prompt(saved)
        elif given.prompt_column and draft.is_held_out and saved.get("prompt_template"):
            # The column says where the text is. The model is still scored as it was prompted.
            self._template_to_rename = parse_template(saved["prompt_template"])
            self._use_saved_template_for(given.prompt_column)
        answer_column = saved.get("answer_column")
        if answer_column and find_column(draft.rows, answer_column, ()):
            draft.set(answer_column=answer_column)
        if not (given.reward or given.reward_weights):
            draft.set(**pick(saved, ["reward", "reward_weights"]))

    def _take_saved_prompt(self, saved: Mapping[str, Any]) -> None:
        draft = self._draft
        column = saved.get("prompt_column")
        if column and find_column(draft.rows, column, ()):
            draft.set(prompt_column=column)
        source = saved.get("prompt_template")
        if not source:
            return
        template = parse_template(source)
        if missing_columns(template, draft.rows):
            self._template_to_rename = template
        else:
            draft.set(prompt_template=source)

    def _use_saved_template_for(self, column: str) -> bool:
        """Put a column into the saved template, if that takes only one. Return whether it did."""
        saved = self._template_to_rename
        if saved is None or not saved.has_one_column:
            return False
        renamed = saved._replace(columns=(column,) * len(saved.columns))
        self._draft.picks.values |= {"prompt_column": None, "prompt_template": str(renamed)}
        self._template_to_rename = None
        return True

    def pick_columns(self) -> bool:
        """Find the prompt and the answer. Return False if the reader is to say what is missing."""
        draft = self._draft
        settings = draft.settings
        draft.prompt_columns = self._known_prompt_columns()
        is_prompt_given = settings.prompt_column or settings.prompt_template
        if is_prompt_given and not draft.prompt_columns:
            return False
        draft.answer_column = self._known_answer_column()
        if settings.answer_column and not draft.answer_column:
            return False
        if draft.imitates and self._are_transcripts():
            return bool(draft.prompt_columns)

        if not draft.answer_column:
            self._pick_answer_column()
        if draft.answer_column and not settings.answer_column:
            self._refine_answer_column(draft.answer_column)
        if draft.prompt_columns:
            self._check_known_prompt()
        else:
            self._pick_prompt_columns()
        if self._template_to_rename:
            names = ", ".join(dict.fromkeys(self._template_to_rename.columns))
            draft.picks.warnings.append(
                f"The model was trained on prompts that a template built from the columns {names}, "
                "and these prompts are not. Rename the columns, or give --prompt-template."
            )
        return bool(draft.prompt_columns)

    def _known_prompt_columns(self) -> Sequence[str]:
        """Return the prompt's columns, if the settings name them or they have a usual name."""
        draft = self._draft
        settings = draft.settings
        if settings.prompt_template:
            template = parse_template(settings.prompt_template)
            if missing_columns(template, draft.rows):
                return ()
            return template.columns
        column = find_column(draft.rows, settings.prompt_column, USUAL_PROMPTS)
        if column is None:
            return ()
        return (column,)

    def _known_answer_column(self) -> str | None:
        """Return the answer's column, if the settings name it or it has a usual name."""
        draft = self._draft
        chosen = draft.settings.answer_column
        if chosen or draft.prompt_columns or draft.imitates:
            return find_column(draft.rows, chosen, usual_answers(draft.rows))
        column = find_column(draft.rows, None, ANSWER_COLUMNS)
        return None if column in LOOSE_ANSWER_COLUMNS else column

    def _are_transcripts(self) -> bool:
        """Return whether supervised learning has its own way to read these rows."""
        draft = self._draft
        if draft.prompt_columns:
            return bool(draft.rows.columns_among([*TRANSCRIPT_COLUMNS, "chosen"]))
        if draft.answer_column or not draft.rows.columns_among([RENDERED_COLUMN]):
            return False
        return have_instruction([cell_text(row, RENDERED_COLUMN) for _, row in draft.rows[:100]])

    def _needs_answers(self) -> bool:
        draft = self._draft
        rewards = draft.settings.reward
        if draft.imitates or not rewards:
            return True
        # By itself, `json` can also check only the form of a reply.
        if "json" in rewards and not draft.prompt_columns:
            return True
        return any(name in rewards for name in ("exact", "f1", "math"))

    def _pick_answer_column(self) -> None:
        draft = self._draft
        needs_answers = self._needs_answers()
        if draft.prompt_columns and (draft.has_chats() or not needs_answers):
            return
        if draft.has_tests():
            return
        try:
            draft.answer_column = Table(draft.rows).answer_column(draft.prompt_columns)
        except UserError:
            # A user's own reward may need no answer, and says so if it does.
            if needs_answers:
                raise
        draft.set(answer_column=draft.answer_column)

    def _refine_answer_column(self, column: str) -> None:
        """Take the answers' words, where the column has numbers for them or SQuAD's layout."""
        draft = self._draft
        given = draft.given
        # A user's own reward is written for the column as it stands.
        if draft.has_chats() or (given.reward and not has_only(given, ANSWER_REWARDS)):
            return
        better = column
        if not given.reward:
            better = Table(draft.rows).in_words(column)
        if column_key(column) == "answers":
            better = find_column(draft.rows, f"{column}.text", ()) or better
        if better != column:
            draft.answer_column = better
            draft.picks.values["answer_column"] = better

    def _check_known_prompt(self) -> None:
        draft = self._draft
        answer_column = draft.answer_column
        settings = draft.settings
        if not answer_column or not self._needs_answers():
            return
        if settings.prompt_template:
            if column_key(answer_column) in map(column_key, draft.prompt_columns):
                raise UserError(
                    f"prompt_template shows the model the column '{answer_column}', which holds "
                    "the answer. Take it out, or name another with --answer-column."
                )
            return
        # Whoever names a reward knows the usual columns, and `instruction` brings its own input.
        (column,) = draft.prompt_columns
        is_decided = settings.prompt_column or settings.reward or draft.imitates
        if not (is_decided or column == INSTRUCTION_COLUMN or draft.has_chats()):
            Table(draft.rows).refuse_to_drop_inputs(column, answer_column)

    def _pick_prompt_columns(self) -> None:
        draft = self._draft
        has_usual_answer = draft.answer_column in (*ANSWER_COLUMNS, *REPLY_COLUMNS)
        if draft.imitates and has_usual_answer and draft.rows.columns_among([RENDERED_COLUMN]):
            # Supervised learning reads this layout by itself.
            columns = [RENDERED_COLUMN]
        else:
            columns = Table(draft.rows).prompt_columns(draft.answer_column)
        draft.prompt_columns = columns

        if len(columns) > 1:
            draft.set(prompt_template=joining_template(columns))
        elif columns and not self._use_saved_template_for(columns[0]):
            draft.set(prompt_column=columns[0])
