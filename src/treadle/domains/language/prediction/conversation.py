"""A conversation with a model in a terminal."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from treadle.config.files import StrPath
from treadle.console.terminal import Terminal
from treadle.console.text import sanitise
from treadle.domains.language.prediction.model import LanguageModel, ModelSetup
from treadle.errors import UserError
from treadle.lm.prediction.forms import Prediction
from treadle.tasks.messages import Message
from treadle.tasks.prompt_templates import parse_template

START_AGAIN = "/new"
QUIT = ("/quit", "/exit", "/bye")
COMMAND = re.compile(r"/[a-z?]+")
# What an untrained model may write in one reply, unless `max_tokens` is set.
REPLY_TOKENS = 1024


def converse(model: StrPath, settings: Mapping[str, Any]) -> None:
    """Answer each line of standard input on standard output, until the input ends."""
    with Terminal() as terminal:
        setup = ModelSetup(model, settings, terminal.warn)
        if setup.usage is None and "max_tokens" not in settings:
            setup.recipe = setup.recipe.model_copy(update={"max_tokens": REPLY_TOKENS})
        loaded = LanguageModel(setup, terminal)
    with loaded, suppress(EOFError):
        _Conversation(loaded, setup, Terminal()).run()


class _Conversation:
    """Reads the user's messages and shows the replies."""

    def __init__(self, model: LanguageModel, setup: ModelSetup, terminal: Terminal) -> None:
        self._model = model
        self._terminal = terminal
        self._has_form = setup.form is not None
        self._columns: list[str] = []
        if setup.prompt_template:
            self._columns = list(dict.fromkeys(parse_template(setup.prompt_template).columns))
        # A model that learned from a table has never seen an earlier turn, and is misled by one.
        is_from_table = self._columns or (setup.usage and setup.usage.prompt_column)
        self._remembers = not (is_from_table or self._has_form)
        self._history: list[Message] = []
        self._is_interactive = sys.stdin.isatty()
        self._shown = ""

    def run(self) -> None:
        """Go on until the user quits. The end of the input raises EOFError."""
        if self._is_interactive:
            # Importing this gives `input` line editing and a history.
            with suppress(ImportError):
                import readline  # noqa: F401
            memory = "Each message is answered by itself."
            if self._remembers:
                memory = f"{START_AGAIN} starts another conversation."
            self._terminal.say(
                f"{self._model.description}. {memory} /quit or Ctrl-D ends it.", "dim"
            )
        while True:
            text = self._read_message()
            if text.strip() in QUIT:
                return
            if text.strip() == START_AGAIN:
                self._history = []
            elif COMMAND.fullmatch(text.strip()):
                self._terminal.say(f"{START_AGAIN} forgets the conversation, and /quit ends it.")
            elif text.strip():
                self._answer(text)

    def _read_message(self) -> str:
        """Return a line, or for a template of several columns a line for each, as JSON."""
        if len(self._columns) < 2:
            return self._read_line("")
        cells = {}
        for column in self._columns:
            cells[column] = self._read_line(column)
            if COMMAND.fullmatch(cells[column].strip()):
                return cells[column]
        return json.dumps(cells)

    def _read_line(self, name: str) -> str:
        return input(f"{sanitise(name)}> " if self._is_interactive else "")

    def _answer(self, text: str) -> None:
        messages = [*self._history, {"role": "user", "content": text}]
        self._shown = ""
        # A reply that must have a form may yet be replaced, so it is not shown as it is written.
        streams = self._is_interactive and not self._has_form
        try:
            prediction = self._model.chat(messages, self._show_so_far if streams else None)
        except UserError as error:
            self._terminal.warn(str(error))
            return
        except KeyboardInterrupt:
            if not self._is_interactive:
                raise
            print()
            return
        self._show(prediction)
        if self._remembers and prediction.text:
            self._history = [*messages, {"role": "assistant", "content": prediction.text}]

    def _show_so_far(self, text: str) -> None:
        if text.startswith(self._shown):
            print(sanitise(text.removeprefix(self._shown)), end="", flush=True)
            self._shown = text

    def _show(self, prediction: Prediction) -> None:
        """Print the answer, unless it was shown as it was written, and anything to know of it."""
        print("" if self._shown else sanitise(prediction.text), flush=True)
        if prediction.problem:
            advice = f" {START_AGAIN} forgets the earlier turns." if self._history else ""
            self._terminal.warn(f"{prediction.problem.capitalize()}.{advice}")
        elif self._has_form and self._is_interactive:
            self._terminal.say(f"confidence {prediction.confidence:.3g}", "dim")
