"""A language model that is loaded in this process, as `treadle.load` returns it."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self, overload

from treadle.config.files import StrPath
from treadle.config.prediction import ColumnSettings, FormSettings, LoadRecipe
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.domains.language.model_names import model_name
from treadle.domains.language.prediction.prompts import RowPrompts
from treadle.domains.language.usage import Warn, for_prediction, limits_of_run, usage_of
from treadle.errors import BadRequest, UserError
from treadle.lm.prediction.forms import Form, JsonForm, LabelSet, Prediction
from treadle.serving.templates import with_template
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.load import rows_of_object
from treadle.tasks.data.rows import PlacedRow
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.messages import Message, as_messages, checked_prompt, images_in

EMPTY_PROMPT = Prediction("", None, "the prompt is empty or missing")


class ModelSetup:
    """A model's name and settings, which have been checked. Making this loads nothing."""

    def __init__(self, model: StrPath, settings: Mapping[str, Any], warn: Warn) -> None:
        # This refuses a model whose folder does not exist.
        model_name(os.fspath(model))
        given = validate(LoadRecipe, limits_of_run(model) | dict(settings) | {"model": model})
        self.usage = usage_of(model)
        if given.task and self.usage is None:
            raise UserError("The model was not trained on a mix of tasks. Remove --task.")
        if self.usage and (given.task or not given.prompt_template):
            self.usage = self.usage.for_task(given.task)
        self.recipe = for_prediction(given, self.usage, warn)
        # The trained limit fits the trained answers, and may leave no room for JSON.
        self.json_tokens = max(given.max_tokens, self.recipe.max_tokens)
        self.form = form_of(self.recipe.labels, self.recipe.json_schema)

    @property
    def prompt_template(self) -> str | None:
        """The template that was given, or else the one that the model was trained with."""
        if self.recipe.prompt_template or self.usage is None:
            return self.recipe.prompt_template
        return self.usage.prompt_template

    def prompts_for(self, sample: Sequence[PlacedRow], *, has_header: bool = False) -> RowPrompts:
        """Return what builds the prompts of rows like these, which may be from under a header."""
        columns = self.recipe.part(ColumnSettings)
        return RowPrompts(
            sample, columns, self.usage, str(self.recipe.model), has_header=has_header
        )


def form_of(labels: Sequence[str], json_schema: Mapping[str, Any] | StrPath | None) -> Form | None:
    """Return the form that answers are held to, if any."""
    if labels and json_schema is not None:
        raise UserError("Both labels and json_schema are set. Keep one of them.")
    if json_schema is not None:
        return JsonForm(json_schema)
    if labels:
        return LabelSet(labels)
    return None


class LanguageModel:
    """Answers prompts as the model did when it was scored. Use it from one thread at a time."""

    def __init__(self, setup: ModelSetup, terminal: Terminal) -> None:
        """Load the weights."""
        # These import torch, which is slow.
        from treadle.domains.language.build import ModelPlan, RunSetup
        from treadle.lm.engine.requests import Sampling
        from treadle.lm.prediction.predictor import Predictor
        from treadle.runtime.system.machine import ProcessRole
        from treadle.runtime.weights import Weights

        self._setup = setup
        recipe = setup.recipe
        terminal.show_activity("loading the model")
        plan = ModelPlan(recipe, {}, terminal.warn)
        with ExitStack() as stack:
            loaded = plan.load(ProcessRole(), RunSetup(), terminal.warn, stack)
            weights = Weights.as_loaded(loaded.dtype)
            sampler = loaded.build_sampler(weights)
            sampler.refresh_weights()
            sampling = Sampling(recipe.temperature, recipe.top_p, recipe.top_k)
            self._predictor: Predictor | None = Predictor(
                sampler,
                sampling,
                recipe.seed,
                is_trained=setup.usage is not None,
                json_tokens=setup.json_tokens,
            )
            self._predictor.check(setup.form)
            self._stack = stack.pop_all()
        self._renderer = plan.renderer
        self.description = plan.describe(loaded.info)

    @property
    def labels(self) -> list[str]:
        """The labels that answers are held to. There are none if any reply is allowed."""
        return list(self._setup.recipe.labels)

    @overload
    def predict(self, rows: str | Mapping[str, Any], **form: Any) -> Prediction: ...

    @overload
    def predict(self, rows: Iterable[Any], **form: Any) -> list[Prediction]: ...

    def predict(self, rows: Any, **form: Any) -> Prediction | list[Prediction]:
        """Answer one text or row, or each of many: a list of them, a data frame or a data set.

        `labels` or `json_schema` takes the place of the one that the model was loaded with.
        """
        if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
            return self.predict([rows], **form)[0]
        held_to = self._form_for(form)
        placed = list(RowSequence([rows_of_object(_as_rows(rows), "rows")]))
        if not placed:
            return []
        examples = self._setup.prompts_for(placed).examples(placed)
        chats = [(number, each.chat()) for number, each in enumerate(examples) if each]
        predictions = dict(self.answer(chats, held_to))
        return [predictions.get(number, EMPTY_PROMPT) for number in range(len(placed))]

    def chat(
        self, messages: str | Sequence[Message], on_text: Callable[[str], None] | None = None
    ) -> Prediction:
        """Answer a conversation. `on_text` is given the reply so far, after each token."""
        try:
            chat = ChatRequest(checked_prompt(messages))
            if self._setup.prompt_template:
                chat = with_template(chat, self._setup.prompt_template)
        except BadRequest as error:
            raise UserError(str(error)) from None
        except ValueError as error:
            raise UserError(f"The conversation {error}.") from None
        ((_, prediction),) = self.answer([(0, self._as_trained(chat))], self._setup.form, on_text)
        return prediction

    def answer(
        self,
        chats: Iterable[tuple[int, ChatRequest]],
        form: Form | None,
        on_text: Callable[[str], None] | None = None,
    ) -> Iterator[tuple[int, Prediction]]:
        """Take requests with ascending numbers, and yield each one's prediction as it ends."""
        if self._predictor is None:
            raise UserError("This model has been closed. Load it again.")
        self._predictor.check(form)
        instructed = ((number, self._with_instruction(chat, form)) for number, chat in chats)
        return self._predictor.answer(instructed, form, on_text)

    def close(self) -> None:
        """Free the weights, and end any server that samples."""
        self._predictor = None
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _form_for(self, given: Mapping[str, Any]) -> Form | None:
        if not given:
            return self._setup.form
        settings = validate(FormSettings, given)
        return form_of(settings.labels, settings.json_schema)

    def _as_trained(self, chat: ChatRequest) -> ChatRequest:
        """Give a lone question as text, which is how a model without turns has seen its prompts."""
        messages = as_messages(chat.prompt)
        if [message["role"] for message in messages] != ["user"] or images_in(messages):
            return chat
        return replace(chat, prompt=messages[0]["content"])

    def _with_instruction(self, chat: ChatRequest, form: Form | None) -> ChatRequest:
        """Say what is wanted to a model that has not been trained for it, nor been told."""
        if form is None or self._setup.usage is not None:
            return chat
        writer = self._renderer.writer
        if self._setup.recipe.system is not None or chat.system:
            return chat
        # A label must not be able to begin or end a turn.
        instruction = writer.escape(form.instruction)
        if writer.template.source and writer.turns.takes_system:
            return replace(chat, system=instruction)
        if isinstance(chat.prompt, str):
            return replace(chat, prompt=f"{instruction}\n\n{chat.prompt}")
        return chat


def _as_rows(items: Any) -> Any:
    """Make a text of each number or gap in a list or a pandas column. A table stays as it is."""
    if hasattr(items, "column_names") or hasattr(items, "columns"):
        return items
    if hasattr(items, "isna"):
        items = [None if is_gap else item for item, is_gap in zip(items, items.isna(), strict=True)]
    return [_as_row(item) for item in items]


def _as_row(item: object) -> object:
    if item is None or (isinstance(item, float) and math.isnan(item)):
        return ""
    if isinstance(item, int | float):
        return answer_text(item)
    return item
