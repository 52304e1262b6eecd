"""Builds prompts from new rows, in the way that the model's training rows became prompts."""

from collections.abc import Sequence

from treadle.config.prediction import ColumnSettings
from treadle.domains.language.model_names import model_files, model_name
from treadle.errors import UserError
from treadle.lm.model.usage import Usage
from treadle.tasks.data.examples import Example, missing_column_error
from treadle.tasks.data.images import IMAGE_COLUMNS
from treadle.tasks.data.layouts import USUAL_PROMPTS, ReadOptions, find_column, to_examples
from treadle.tasks.data.plain_tables import are_empty, missing_columns
from treadle.tasks.data.rows import PlacedRow
from treadle.tasks.data.sequences import ObjectRows, RowSequence
from treadle.tasks.picking import names
from treadle.tasks.picking.table import Table
from treadle.tasks.prompt_templates import parse_template
from treadle.tasks.settings import DataSettings

# A column whose name has so many words is rather a row of data.
SENTENCE_WORDS = 4


class RowPrompts:
    """Makes an example of each row that has anything to answer."""

    def __init__(
        self,
        sample: Sequence[PlacedRow],
        given: ColumnSettings,
        usage: Usage | None,
        model: str,
        *,
        has_header: bool,
    ) -> None:
        """Find the columns among the first rows. The given settings come before the model's."""
        rows = RowSequence([ObjectRows(sample)])
        self._has_header = has_header
        # What to tell the user, if the prompt's column had to be guessed.
        self.notice = ""
        self.settings = DataSettings(
            **self._prompt_settings(rows, given, usage or Usage()),
            image_column=_image_column(rows, given.image_column, model),
        )

    def examples(self, rows: Sequence[PlacedRow]) -> list[Example | None]:
        """Return an example for each row, or None where its prompt is empty."""
        settings = self.settings
        columns = [*self._text_columns(), *filter(None, [settings.image_column])]
        is_filled = [not are_empty(row, columns) for _, row in rows]
        filled = [row for row, has_prompt in zip(rows, is_filled, strict=True) if has_prompt]
        if not filled:
            return [None] * len(rows)
        store = ObjectRows(filled)
        # In JSON, the rows of one batch may all lack a column that others have.
        store.column_names += self._text_columns()
        options = ReadOptions(image_column=settings.image_column)
        examples = iter(to_examples(RowSequence([store]), settings, options))
        return [next(examples) if has_prompt else None for has_prompt in is_filled]

    def _text_columns(self) -> Sequence[str]:
        if self.settings.prompt_template:
            return parse_template(self.settings.prompt_template).columns
        return [str(self.settings.prompt_column)]

    def _prompt_settings(
        self, rows: RowSequence, given: ColumnSettings, usage: Usage
    ) -> dict[str, str]:
        """Return either `prompt_template` or `prompt_column`."""
        if given.prompt_template and given.prompt_column:
            raise UserError("Both prompt_column and prompt_template are set. Keep one of them.")
        source = given.prompt_template or usage.prompt_template
        if not source:
            return {"prompt_column": self._text_column(rows, given, usage)}

        template = parse_template(source)
        missing = missing_columns(template, rows)
        if not missing and not given.prompt_column:
            return {"prompt_template": source}
        if template.has_one_column and not given.prompt_template:
            column = self._text_column(rows, given, usage)
            renamed = template._replace(columns=(column,) * len(template.columns))
            return {"prompt_template": str(renamed)}
        if given.prompt_column:
            return {"prompt_column": self._text_column(rows, given, usage)}
        place, row = rows[0]
        remedy = f"Prompts are built as {source!r}. Rename the columns, or give --prompt-template."
        raise missing_column_error(place, row, missing[0], remedy)

    def _text_column(self, rows: RowSequence, given: ColumnSettings, usage: Usage) -> str:
        """Return the one column that holds what is to be answered."""
        if given.prompt_column:
            if not rows.columns_among([given.prompt_column]):
                place, row = rows[0]
                raise missing_column_error(place, row, given.prompt_column, "Check the name.")
            return given.prompt_column
        if usage.prompt_column and rows.columns_among([usage.prompt_column]):
            return usage.prompt_column
        column = find_column(rows, None, USUAL_PROMPTS)
        if column is None:
            column = _guessed_column(rows, usage)
            if self._has_header:
                _refuse_missing_header(rows, column)
        if len(rows.column_names) > 1:
            self.notice = (
                f"The prompts are in the column '{column}'. --prompt-column names another."
            )
        return column


def _guessed_column(rows: RowSequence, usage: Usage) -> str:
    """Return the only column that can be the prompt, or else ask which it is."""
    table = Table(rows)
    candidates = table.columns_besides([usage.answer_column or ""])
    candidates = [each for each in candidates if not (each.is_bookkeeping or each.is_numeric)]
    if not candidates:
        place, row = rows[0]
        remedy = "None of them seems to hold texts. If one does, name it with --prompt-column."
        raise missing_column_error(place, row, usage.prompt_column or "prompt", remedy)
    columns = [column.name for column in candidates]
    if len(columns) > 1:
        columns = table.prompt_columns(find_column(rows, usage.answer_column, ()))
    if len(columns) != 1:
        raise table.prompt_question(candidates)
    return columns[0]


def _refuse_missing_header(rows: RowSequence, column: str) -> None:
    """Without a header, a file's first text would be taken for one, and never be answered."""
    is_sentence = len(names.words_of(column)) >= SENTENCE_WORDS
    if is_sentence or (len(rows.column_names) == 1 and not names.names_inputs(column)):
        raise UserError(
            f"{Table(rows).name} may begin with a row of data, and not with the names of its "
            f"columns. Add a first line such as `text`, or say that {column[:60]!r} is a name "
            "with --prompt-column."
        )


def _image_column(rows: RowSequence, given: str | None, model: str) -> str | None:
    column = find_column(rows, given, IMAGE_COLUMNS)
    if given and column is None:
        place, row = rows[0]
        raise missing_column_error(place, row, given, "Check --image-column.")
    # To a model that reads only text, a column called `image` is like any other.
    if column and (given or model_files(model_name(model)).processor):
        return column
    return None
