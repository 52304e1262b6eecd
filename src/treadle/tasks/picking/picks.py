"""Goes from rows, and the settings that the user gave, to the settings that they left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import UserError
from treadle.runtime.settings import pick
from treadle.tasks.data.chat_columns import TRANSCRIPT_COLUMNS
from treadle.tasks.data.examples import Example
from treadle.tasks.data.generators import is_generated
from treadle.tasks.data.images import IMAGE_COLUMNS
from treadle.tasks.data.layouts import (
    INSTRUCTION_COLUMN,
    RENDERED_COLUMN,
    REPLY_COLUMNS,
    USUAL_PROMPTS,
    find_column,
    to_examples,
    usual_answers,
)
from treadle.tasks.data.load import data_names, load_rows
from treadle.tasks.data.plain_tables import cell_text, missing_columns
from treadle.tasks.data.rows import ANSWER_COLUMNS, column_key
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.data.turns import messages_in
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
from treadle.tasks.picking.instructions import (
    PROMPT_NAMES,
    are_bare_inputs,
    have_instruction,
    instruction_for,
)
from treadle.tasks.picking.table import Table, joining_template
from treadle.tasks.prompt_templates import PromptTemplate, parse_template
from treadle.tasks.settings import MixedTask

# The settings of a task that can be picked.
PICKED_KEYS = (
    "prompt_column",
    "prompt_template",
    "answer_column",
    "labels",
    "skip_incomplete",
    "reward",
    "reward_weights",
)
# With these, they are all that can be picked for a recipe.
PICKED_SETTINGS = (*PICKED_KEYS, "system", "max_tokens")
# Rows with one of these columns are scored by running code, which only the user may ask for.
TEST_COLUMNS = ("test", "tests", "test_list", "test_cases")
# Beside a bare input, these usual names have no better claim to be the answer than `intent` has.
LOOSE_ANSWER_COLUMNS = ("solution", "target", *REPLY_COLUMNS)
MAX_ODD_LABELS_SHOWN = 5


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


def pick_settings(
    task: MixedTask,
    *,
    imitates: bool = False,
    is_held_out: bool = False,
    saved: Mapping[str, Any] = {},
) -> Picks:
    """Return the settings that a task's rows need, beside those that it has.

    Args:
        task: The rows, and the settings that the user gave.
        imitates: The rows are for supervised learning, which can do without a reward.
        is_held_out: The rows are to be scored, and not trained on.
        saved: Settings that the model was trained with. They come first, where they fit the rows.
    """
    if task.task or task.command or task.data is None:
        return Picks()
    if any(map(is_generated, data_names(task.data))):
        return Picks()
    picker = _Picker(task, imitates, is_held_out)
    picker.take_saved(saved)
    if picker.pick_columns():
        picker.pick_for_answers()
    return picker.picks


class _Picker:
    """Picks in steps. Each step sees the user's settings with what has been picked so far."""

    def __init__(self, given: MixedTask, imitates: bool, is_held_out: bool) -> None:
        self.picks = Picks()
        self._given = given
        self._imitates = imitates
        self._is_held_out = is_held_out
        self._rows = self._load(given.model_copy(update={"skip_incomplete": False}))
        self._prompt_columns: Sequence[str] = ()
        self._answer_column: str | None = None
        # A saved template whose column these rows call otherwise.
        self._template_to_rename: PromptTemplate | None = None

    @property
    def _settings(self) -> MixedTask:
        return self._given.model_copy(update=self.picks.values)

    def _load(self, settings: MixedTask) -> RowSequence:
        return load_rows(settings.data, settings, held_out=self._is_held_out)

    def _set(self, **values: Any) -> None:
        """Record each value, unless that setting has one."""
        for key, value in values.items():
            if getattr(self._settings, key) in (None, []) and value not in (None, []):
                self.picks.values[key] = value

    def take_saved(self, saved: Mapping[str, Any]) -> None:
        """Take over the model's own settings, as far as the rows have the columns for them."""
        given = self._given
        if not (given.prompt_column or given.prompt_template):
            self._take_saved_prompt(saved)
        elif given.prompt_column and self._is_held_out and saved.get("prompt_template"):
            # The column says where the text is. The model is still scored as it was prompted.
            self._template_to_rename = parse_template(saved["prompt_template"])
            self._use_saved_template_for(given.prompt_column)
        answer_column = saved.get("answer_column")
        if answer_column and find_column(self._rows, answer_column, ()):
            self._set(answer_column=answer_column)
        if not (given.reward or given.reward_weights):
            self._set(**pick(saved, ["reward", "reward_weights"]))

    def _take_saved_prompt(self, saved: Mapping[str, Any]) -> None:
        column = saved.get("prompt_column")
        if column and find_column(self._rows, column, ()):
            self._set(prompt_column=column)
        source = saved.get("prompt_template")
        if not source:
            return
        template = parse_template(source)
        if missing_columns(template, self._rows):
            self._template_to_rename = template
        else:
            self._set(prompt_template=source)

    def _use_saved_template_for(self, column: str) -> bool:
        """Put a column into the saved template, if that takes only one. Return whether it did."""
        saved = self._template_to_rename
        if saved is None or not saved.has_one_column:
            return False
        renamed = saved._replace(columns=(column,) * len(saved.columns))
        self.picks.values |= {"prompt_column": None, "prompt_template": str(renamed)}
        self._template_to_rename = None
        return True

    # The columns.

    def pick_columns(self) -> bool:
        """Find the prompt and the answer. Return False if the reader is to say what is missing."""
        settings = self._settings
        self._prompt_columns = self._known_prompt_columns()
        is_prompt_given = settings.prompt_column or settings.prompt_template
        if is_prompt_given and not self._prompt_columns:
            return False
        self._answer_column = self._known_answer_column()
        if settings.answer_column and not self._answer_column:
            return False
        if self._imitates and self._are_transcripts():
            return bool(self._prompt_columns)

        if not self._answer_column:
            self._pick_answer_column()
        if self._answer_column and not settings.answer_column:
            self._refine_answer_column(self._answer_column)
        if self._prompt_columns:
            self._check_known_prompt()
        else:
            self._pick_prompt_columns()
        if self._template_to_rename:
            names = ", ".join(dict.fromkeys(self._template_to_rename.columns))
            self.picks.warnings.append(
                f"The model was trained on prompts that a template built from the columns {names}, "
                "and these prompts are not. Rename the columns, or give --prompt-template."
            )
        return bool(self._prompt_columns)

    def _known_prompt_columns(self) -> Sequence[str]:
        """Return the prompt's columns, if the settings name them or they have a usual name."""
        settings = self._settings
        if settings.prompt_template:
            template = parse_template(settings.prompt_template)
            if missing_columns(template, self._rows):
                return ()
            return template.columns
        column = find_column(self._rows, settings.prompt_column, USUAL_PROMPTS)
        if column is None:
            return ()
        return (column,)

    def _known_answer_column(self) -> str | None:
        """Return the answer's column, if the settings name it or it has a usual name."""
        chosen = self._settings.answer_column
        if chosen or self._prompt_columns or self._imitates:
            return find_column(self._rows, chosen, usual_answers(self._rows))
        column = find_column(self._rows, None, ANSWER_COLUMNS)
        return None if column in LOOSE_ANSWER_COLUMNS else column

    def _are_transcripts(self) -> bool:
        """Return whether supervised learning has its own way to read these rows."""
        if self._prompt_columns:
            return bool(self._rows.columns_among([*TRANSCRIPT_COLUMNS, "chosen"]))
        if self._answer_column or not self._rows.columns_among([RENDERED_COLUMN]):
            return False
        return have_instruction([cell_text(row, RENDERED_COLUMN) for _, row in self._rows[:100]])

    def _has_chats(self) -> bool:
        if self._settings.prompt_template:
            return False
        first = self._rows[0].row
        cells = [messages_in(first.lookup(column)) for column in self._prompt_columns]
        return any(isinstance(cell, list | tuple) for cell in cells)

    def _needs_answers(self) -> bool:
        rewards = self._settings.reward
        if self._imitates or not rewards:
            return True
        # By itself, `json` can also check only the form of a reply.
        if "json" in rewards and not self._prompt_columns:
            return True
        return any(name in rewards for name in ("exact", "f1", "math"))

    def _pick_answer_column(self) -> None:
        needs_answers = self._needs_answers()
        if self._prompt_columns and (self._has_chats() or not needs_answers):
            return
        if self._rows.columns_among(TEST_COLUMNS):
            return
        try:
            self._answer_column = Table(self._rows).answer_column(self._prompt_columns)
        except UserError:
            # A user's own reward may need no answer, and says so if it does.
            if needs_answers:
                raise
        self._set(answer_column=self._answer_column)

    def _refine_answer_column(self, column: str) -> None:
        """Take the answers' words, where the column has numbers for them or SQuAD's layout."""
        given = self._given
        # A user's own reward is written for the column as it stands.
        if self._has_chats() or (given.reward and not has_only(given, ANSWER_REWARDS)):
            return
        better = column
        if not given.reward:
            better = Table(self._rows).in_words(column)
        if column_key(column) == "answers":
            better = find_column(self._rows, f"{column}.text", ()) or better
        if better != column:
            self._answer_column = better
            self.picks.values["answer_column"] = better

    def _check_known_prompt(self) -> None:
        answer_column = self._answer_column
        settings = self._settings
        if not answer_column or not self._needs_answers():
            return
        if settings.prompt_template:
            if column_key(answer_column) in map(column_key, self._prompt_columns):
                raise UserError(
                    f"prompt_template shows the model the column '{answer_column}', which holds "
                    "the answer. Take it out, or name another with --answer-column."
                )
            return
        # Whoever names a reward knows the usual columns, and `instruction` brings its own input.
        (column,) = self._prompt_columns
        is_decided = settings.prompt_column or settings.reward or self._imitates
        if not (is_decided or column == INSTRUCTION_COLUMN or self._has_chats()):
            Table(self._rows).refuse_to_drop_inputs(column, answer_column)

    def _pick_prompt_columns(self) -> None:
        has_usual_answer = self._answer_column in (*ANSWER_COLUMNS, *REPLY_COLUMNS)
        if self._imitates and has_usual_answer and self._rows.columns_among([RENDERED_COLUMN]):
            # Supervised learning reads this layout by itself.
            columns = [RENDERED_COLUMN]
        else:
            columns = Table(self._rows).prompt_columns(self._answer_column)
        self._prompt_columns = columns

        if len(columns) > 1:
            self._set(prompt_template=joining_template(columns))
        elif columns and not self._use_saved_template_for(columns[0]):
            self._set(prompt_column=columns[0])

    # The reward, the labels and the instruction.

    def pick_for_answers(self) -> None:
        """Look at the answers, unless the user's own reward decides what a good reply is."""
        settings = self._settings
        if settings.reward and not has_only(settings, ANSWER_REWARDS):
            is_plain_table = bool({"prompt_column", "prompt_template"} & self.picks.values.keys())
            if is_plain_table and self._answer_column:
                self._set(skip_incomplete=True)
            return
        has_whole_prompts = any(column in PROMPT_NAMES for column in self._prompt_columns)
        if settings.reward and has_whole_prompts and not self.picks.values:
            return
        # A transcript's replies are for imitation, and need not be answers that can be checked.
        if self._imitates and self._has_chats():
            return
        if self._rows.columns_among(TEST_COLUMNS):
            return

        examples = self._sampled_examples()
        if not examples:
            return
        answer_column = self._answer_column or ""
        kind = kind_of(examples, self._prompt_columns, answer_column)
        if not (settings.reward or settings.reward_weights):
            self._pick_reward(kind, examples)
        if self._answer_column and not self._has_chats():
            self._pick_for_table(kind, examples, self._answer_column)

    def _sampled_examples(self) -> list[Example]:
        """Return examples that have an answer, as the run would read them."""
        changes: dict[str, Any] = {}
        if self._has_chats():
            changes["image_column"] = find_column(
                self._rows, self._given.image_column, IMAGE_COLUMNS
            )
        elif self._answer_column:
            changes = {"answer_column": self._answer_column, "skip_incomplete": True}
        settings = self._settings.model_copy(update=changes)
        try:
            # Some cells are read otherwise once their columns are known, such as 1,5 for 1.5.
            self._rows = self._load(settings)
            examples = sample_of(to_examples(self._rows, settings))
        except UserError:
            # Supervised learning takes some rows that rewards cannot.
            if self._imitates or self._settings.reward:
                return []
            raise
        return [example for example in examples if example.answer not in (None, "")]

    def _pick_reward(self, kind: Kind, examples: Sequence[Example]) -> None:
        try:
            self._set(**reward_for(kind, examples))
        except UserError:
            if not self._imitates:
                raise

    def _pick_for_table(self, kind: Kind, examples: Sequence[Example], answer_column: str) -> None:
        settings = self._settings
        template = PromptTemplate(("", ""), (self._prompt_columns[0],))
        if settings.prompt_template:
            template = parse_template(settings.prompt_template)
        is_bare = are_bare_inputs(examples, template, answer_column)
        # Rows that are prompts, and that can be trained on as they are, keep their usual reading.
        has_picked_columns = self.picks.values.keys() - {"reward", "reward_weights"}
        can_train = self._imitates or self._given.reward
        if can_train and not (is_bare or has_picked_columns):
            return

        if not settings.prompt_template:
            self._set(prompt_column=template.columns[0])
        self._set(answer_column=answer_column, skip_incomplete=True)
        labels: Sequence[str] = ()
        if kind is Kind.LABELS:
            labels = self._pick_labels(answer_column)
        elif kind is Kind.TAGS:
            labels = self._single_tags(answer_column)
        if is_bare:
            self._pick_instruction(kind, examples, answer_column, labels)

        used = [*template.columns, answer_column]
        if INSTRUCTION_COLUMN in template.columns:
            used += ["input", "context", "history"]
        unused = Table(self._rows).columns_besides(used)
        self.picks.unused_columns = [column.name for column in unused]

    def _pick_labels(self, column: str) -> list[str]:
        """Return the labels of all rows, since a sample may miss a rare one."""
        answers = [cell_text(row, column) for _, row in self._rows]
        self._set(labels=usual_spellings(answers))
        odd = odd_labels(answers)
        if odd:
            shown = ", ".join(map(repr, odd[:MAX_ODD_LABELS_SHOWN]))
            self.picks.warnings.append(
                f"Some values of '{column}' are unlike its other labels, such as {shown}. Each "
                "counts as a label of its own. If it is a slip, mend or empty its cells."
            )
        return self._settings.labels

    def _single_tags(self, column: str) -> list[str]:
        """Return the items that the cells of all rows are made of."""
        answers = [cell_text(row, column) for _, row in self._rows]
        if "f1" in self._settings.reward and order_counts(sample_of(answers)):
            self.picks.warnings.append(
                f"The reward f1 cannot tell all items of '{column}' apart, so their order counts. "
                "A space after each comma helps, if they are numbers."
            )
        return usual_spellings(items_of(answers))

    def _pick_instruction(
        self, kind: Kind, examples: Sequence[Example], column: str, labels: Sequence[str]
    ) -> None:
        """Ask for what the reward wants, also where the user has chosen that."""
        settings = self._settings
        if kind is Kind.LISTS and "json" in settings.reward:
            kind = Kind.JSON
        if kind is Kind.WORKED and "math" not in settings.reward:
            kind = Kind.TEXT
        self.picks.instruction = instruction_for(kind, examples, column, labels)
