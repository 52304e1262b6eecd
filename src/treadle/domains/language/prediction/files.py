"""Answers every row of a file, and writes the rows again with their answers.

The file is read three times, and never held in memory: to check it, to answer it, and to write it.
"""

import itertools
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from treadle.config.files import StrPath
from treadle.config.prediction import FileSettings
from treadle.config.validation import validate
from treadle.console.progress import RowProgress
from treadle.console.terminal import Terminal
from treadle.console.text import count
from treadle.domains.language.model_names import model_name
from treadle.domains.language.prediction.journal import Journal
from treadle.domains.language.prediction.model import EMPTY_PROMPT, LanguageModel, ModelSetup
from treadle.domains.language.prediction.tally import Tally
from treadle.errors import UserError
from treadle.lm.model.pins import weight_files
from treadle.lm.prediction.forms import JsonForm
from treadle.provenance.fingerprints import digest
from treadle.provenance.named_files import file_digest
from treadle.runtime.settings import omit, pick, user_path
from treadle.runtime.system.signals import StopRequest
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.images import check_images
from treadle.tasks.data.load import HEADER_WORDS
from treadle.tasks.data.rows import column_key
from treadle.tasks.data.streaming import RowStream
from treadle.tasks.data.writing import RowWriter
from treadle.tasks.messages import images_in
from treadle.tasks.prompt_templates import parse_template

# These settings say where the model computes. A command may go on with others than it began with.
HARDWARE_SETTINGS = {"device", "device_memory", "engine", "cache_tokens", "server"}
CONFIDENCE_DIGITS = 4


def predict_file(model: StrPath, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Write the answered file, and return what the answers came to."""
    files = validate(FileSettings, pick(settings, FileSettings.model_fields))
    if not (files.data and files.out):
        raise UserError("Name the file to answer with --data, and a new one with --out.")
    with Terminal() as terminal:
        setup = ModelSetup(model, omit(settings, FileSettings.model_fields), terminal.warn)
        stream = RowStream(files.data, files.encoding, _header_words(setup))
        return _FilePrediction(setup, stream, user_path(files.out), terminal).run()


def _header_words(setup: ModelSetup) -> set[str]:
    """Return the column names by which the file's header is told from a title above it."""
    names = [*HEADER_WORDS, setup.recipe.prompt_column]
    if setup.usage:
        names += [setup.usage.prompt_column, setup.usage.answer_column]
    if setup.prompt_template:
        names += parse_template(setup.prompt_template).columns
    return {column_key(name) for name in names if name}


class _FilePrediction:
    """One command's work on one file."""

    def __init__(self, setup: ModelSetup, stream: RowStream, out: Path, terminal: Terminal) -> None:
        self._setup = setup
        self._stream = stream
        self._terminal = terminal
        self._writer = RowWriter(out, stream.style())
        first_batch = next(stream.batches(), None)
        if first_batch is None:
            raise UserError(f"{stream.path} has no rows under the line with its columns' names.")
        sample = [row.placed for row in first_batch]
        self._prompts = setup.prompts_for(sample, has_header=stream.has_header)

    def run(self) -> dict[str, Any]:
        """Check the rows, answer those that are not finished yet, and write the file."""
        self._terminal.show_activity("checking the rows")
        identity = self._identity()
        total = self._check_rows()
        with closing(Journal(self._writer.path, identity)) as journal:
            resumed = len(journal)
            seconds = 0.0
            if resumed < total:
                seconds = self._answer_rows(journal, total)
            if file_digest(self._stream.path) != identity["data"]:
                raise UserError(
                    f"{self._stream.path} has changed while it was answered. Put it back as it "
                    f"was and repeat the command, or remove {journal.path} to start again."
                )
            self._terminal.show_activity(f"writing {self._writer.path}")
            try:
                tally = self._write(journal)
            except (UserError, OSError):
                self._terminal.say(
                    f"The answers are kept in {journal.path}. For another --out, rename that alike."
                )
                raise
            journal.remove()
        for notice in self._writer.notices:
            self._terminal.warn(notice)
        result = {"path": self._writer.path, **tally.as_json()}
        return result | {"resumed_rows": resumed, "seconds": seconds}

    def _identity(self) -> dict[str, str]:
        """Return a digest of each thing that the answers depend on."""
        recipe = self._setup.recipe
        settings = recipe.model_dump(exclude={"model", *HARDWARE_SETTINGS})
        settings["columns"] = self._prompts.settings.model_dump()
        if isinstance(self._setup.form, JsonForm):
            settings["json_schema"] = self._setup.form.schema
        name = model_name(recipe.model)
        weights = [name]
        if Path(name).is_dir():
            weights = [file_digest(file) for file in weight_files(Path(name))]
        return {
            "data": file_digest(self._stream.path),
            "model": digest(weights),
            "settings": digest([json.dumps(settings, sort_keys=True, default=str)]),
        }

    def _check_rows(self) -> int:
        """Go through the whole file, so that a bad row shows before any work. Count the rows."""
        total = 0
        remarks: dict[str, str] = {}
        for batch in self._stream.batches():
            total += len(batch)
            self._writer.inspect([row.cells for row in batch])
            for example in filter(None, self._prompts.examples([row.placed for row in batch])):
                check_images(example.place, example.row, images_in(example.prompt))
                for remark in example.remarks:
                    remarks.setdefault(remark, f"In {example.place} and perhaps later, {remark}.")
        self._writer.check_columns()
        for notice in [*self._stream.notices, *remarks.values()]:
            self._terminal.warn(notice)
        if self._prompts.notice:
            self._terminal.say(self._prompts.notice)
        return total

    def _answer_rows(self, journal: Journal, total: int) -> float:
        """Put every missing answer into the journal, and return the seconds that took."""
        terminal = self._terminal
        with LanguageModel(self._setup, terminal) as model:
            terminal.say(f"Answering {count(total, 'row')} with {model.description}")
            if len(journal):
                terminal.say(f"Going on after the {count(len(journal), 'row')} in {journal.path}")
            progress = RowProgress(terminal, total, finished=len(journal))
            started = time.perf_counter()
            try:
                with StopRequest(terminal.show_stopping) as stop_request:
                    chats = self._unfinished_chats(journal)
                    # It is called at each token, so even a long reply does not hold up a stop.
                    answers = model.answer(chats, self._setup.form, lambda _: stop_request.check())
                    for number, prediction in answers:
                        journal.add(number, prediction)
                        progress.show(len(journal))
            except KeyboardInterrupt:
                terminal.say(
                    f"Stopped after {len(journal):,} of {count(total, 'row')}. "
                    "Repeat the command to go on."
                )
                raise
            return time.perf_counter() - started

    def _unfinished_chats(self, journal: Journal) -> Iterator[tuple[int, ChatRequest]]:
        """Yield the prompts that have no answer yet. An empty one is finished on the spot."""
        numbers = itertools.count()
        for batch in self._stream.batches():
            numbered = [(next(numbers), row.placed) for row in batch]
            unfinished = {number: row for number, row in numbered if number not in journal}
            examples = self._prompts.examples(list(unfinished.values()))
            for number, example in zip(unfinished, examples, strict=True):
                if example is None:
                    journal.add(number, EMPTY_PROMPT)
                else:
                    yield number, example.chat()

    def _write(self, journal: Journal) -> Tally:
        writer = self._writer
        text_column = writer.unused_name("prediction")
        confidence_column = writer.unused_name("confidence")
        problem_column = writer.unused_name("problem")
        added: dict[str, type] = {text_column: str, confidence_column: float}
        if journal.has_problems:
            added[problem_column] = str
        tally = Tally(self._setup.recipe.labels)

        def answered_rows() -> Iterator[dict[str, Any]]:
            rows = itertools.chain.from_iterable(self._stream.batches())
            for row, prediction in zip(rows, journal.in_order(), strict=True):
                tally.add(row.placed.place, prediction)
                cells = {
                    text_column: prediction.text,
                    confidence_column: _rounded(prediction.confidence),
                    problem_column: prediction.problem,
                }
                yield row.cells | pick(cells, added)

        writer.write(answered_rows(), added)
        return tally


def _rounded(confidence: float | None) -> float | None:
    if confidence is None:
        return None
    return float(f"{confidence:.{CONFIDENCE_DIGITS}g}")
