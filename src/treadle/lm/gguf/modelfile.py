"""Writes the Modelfile from which Ollama makes a model.

Ollama's templates are in Go's language, so the model's own is of no use to it. The Go template is
put together from what the model's own writes around the texts of sample conversations.
"""

import re
from collections.abc import Callable, Iterable, Mapping

from treadle.lm.gguf.prompts import Prompts
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.usage import Usage
from treadle.lm.templates.template import ANSWER, FOLLOW_UP, QUESTION, SYSTEM, chat_message
from treadle.tasks.messages import Message
from treadle.tasks.prompt_templates import parse_template

# What Ollama fills in for the samples' texts.
VARIABLES = {SYSTEM: ".System", QUESTION: "$question"}
SAMPLE_TEXT = re.compile(f"({SYSTEM}|{QUESTION})")
FIND_THE_QUESTION = [
    '$question := ""',
    "$isFirst := true",
    "range .Messages",
    'if eq .Role "user"',
    "$question = .Content",
    'else if eq .Role "assistant"',
    "$isFirst = false",
    "end",
    "end",
]
GO_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}
# A Modelfile has no escapes. This would end a value, and Ollama drops unprintable characters.
END_OF_VALUE = re.compile(r'"""\s*[\r\n]')

# The statements of a Go template, without their braces.
Actions = list[str]


def modelfile(
    gguf_name: str,
    files: ModelFiles,
    usage: Usage,
    *,
    added_start: str,
    settings: Mapping[str, float],
    warn: Callable[[str], None],
) -> str:
    """Return a Modelfile's text. Ollama itself puts `added_start` before each prompt."""
    template = _GoTemplate(files, usage, added_start)
    if template.forgets_earlier_turns:
        warn(
            "The chat template's turns cannot be written for Ollama, so there the model sees only "
            "the last message of a conversation."
        )
    lines = [
        f"FROM ./{gguf_name}",
        "",
        "# The template holds the run's system prompt. A SYSTEM line would take its place.",
        f'TEMPLATE """{_lay_out(template.actions())}"""',
        "",
        *(f"PARAMETER {name} {value}" for name, value in settings.items()),
    ]
    for stop in usage.stop:
        if END_OF_VALUE.search(stop) or not re.sub(r"[\t\r\n]", "", stop).isprintable():
            warn(f"A Modelfile cannot hold the stop string {stop!r}. Send it with each request.")
        else:
            lines.append(f'PARAMETER stop """{stop}"""')
    return "\n".join(lines) + "\n"


class _GoTemplate:
    """A Go template that writes text messages as the model's own template does."""

    def __init__(self, files: ModelFiles, usage: Usage, added_start: str) -> None:
        self._added_start = added_start
        self._usage = usage
        self._filling = Prompts(files, usage)
        self._plain = Prompts(files, usage.model_copy(update={"prompt_template": None}))
        self._turns = self._find_turns()
        has_turns = bool(self._plain.write(*_conversation(replies=1)))
        self.forgets_earlier_turns = has_turns and self._turns is None

    def actions(self) -> Actions:
        """Return the whole template."""
        if self._turns is None:
            return [*FIND_THE_QUESTION, *self._one_question()]
        return [
            *FIND_THE_QUESTION,
            "if $isFirst",
            *self._one_question(),
            "else",
            *self._several_turns(*self._turns),
            "end",
        ]

    def _one_question(self) -> Actions:
        """Write a lone question, in the run's prompt template unless it is in that already."""
        question = _conversation(replies=0)
        as_it_is = self._either_system(lambda system: self._plain.write(*system, *question))
        if self._filling.sample() == self._plain.sample():
            return as_it_is
        filled_in = self._either_system(lambda system: self._filling.write(*system, *question))

        texts = parse_template(str(self._usage.prompt_template)).texts
        # Go measures a text in bytes.
        start_size = len(texts[0].encode())
        end_size = len(texts[-1].encode())
        # Go's templates cannot subtract, but a text without its first n bytes is n shorter.
        end_position = f"(len (slice $question {end_size}))"
        is_filled_in = (
            f"and (ge (len $question) {start_size + end_size}) "
            f"(eq (slice $question 0 {start_size}) {_go_string(texts[0])}) "
            f"(eq (slice $question {end_position}) {_go_string(texts[-1])})"
        )
        return [f"if {is_filled_in}", *as_it_is, "else", *filled_in, "end"]

    def _several_turns(self, before_reply: str, after_reply: str, ending: str) -> Actions:
        def opening(system: list[Message]) -> str:
            return self._plain.write(*system, *_conversation(replies=1)).partition(QUESTION)[0]

        return [
            *self._either_system(opening),
            "range .Messages",
            'if eq .Role "user"',
            ".Content",
            'else if eq .Role "assistant"',
            _go_string(before_reply),
            ".Content",
            _go_string(after_reply),
            "end",
            "end",
            _go_string(ending),
        ]

    def _find_turns(self) -> tuple[str, str, str] | None:
        """Return the texts before and after a reply, and at the end, if every turn has the same."""
        prompt = self._plain.write(*_conversation(replies=1))
        parts = re.fullmatch(f"(.*){QUESTION}(.*){ANSWER}(.*){FOLLOW_UP}(.*)", prompt, re.DOTALL)
        if parts is None:
            return None
        opening, before_reply, after_reply, ending = parts.groups()
        turn = before_reply + ANSWER + after_reply + FOLLOW_UP
        if self._plain.write(*_conversation(replies=2)) != opening + QUESTION + 2 * turn + ending:
            return None
        # Some templates put the system message into the last turn.
        with_system = self._plain.write(chat_message("system", SYSTEM), *_conversation(replies=1))
        if with_system and not with_system.endswith(QUESTION + turn + ending):
            return None
        return before_reply, after_reply, ending

    def _either_system(self, write: Callable[[list[Message]], str]) -> Actions:
        """Write a prompt's start with the client's system message, or else with the default."""
        with_default = self._translate(write([]))
        with_given = self._translate(write([chat_message("system", SYSTEM)]))
        if not with_given:
            return with_default
        return ["if .System", *with_given, "else", *with_default, "end"]

    def _translate(self, prompt: str) -> Actions:
        pieces = SAMPLE_TEXT.split(prompt.removeprefix(self._added_start))
        return [VARIABLES.get(piece) or _go_string(piece) for piece in pieces if piece]


def _conversation(*, replies: int) -> list[Message]:
    turn = [chat_message("assistant", ANSWER), chat_message("user", FOLLOW_UP)]
    return [chat_message("user", QUESTION), *turn * replies]


def _go_string(text: str) -> str:
    """Quote a text on one line. Go runs nothing in it, and it never has three quotes in a row."""
    characters = []
    for character in text:
        if character in GO_ESCAPES:
            characters.append(GO_ESCAPES[character])
        elif character.isprintable():
            characters.append(character)
        else:
            characters.append(f"\\U{ord(character):08x}")
    return '"' + "".join(characters) + '"'


def _lay_out(actions: Iterable[str]) -> str:
    """Put each action on an indented line. The dashes make Go skip the white space between."""
    lines = [""]
    depth = 0
    for action in actions:
        keyword = action.split()[0]
        if keyword in ("else", "end"):
            depth -= 1
        lines.append("  " * depth + "{{- " + action + " }}")
        if keyword in ("if", "else", "range"):
            depth += 1
    return "\n".join(lines)
