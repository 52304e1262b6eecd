"""Shows tools to a model, and reads its calls.

Most chat templates have a format of their own, which is found by letting the template write a
sample call. For the others, tools and calls become ordinary text.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.errors import BadRequest
from treadle.lm.templates.call_syntax import CallSyntax
from treadle.lm.templates.known_syntaxes import SYNTAXES
from treadle.lm.templates.template import ChatTemplate, chat_message, common_prefix
from treadle.tasks.chat import Schema, tool_schema
from treadle.tasks.messages import Message, images_in

# The sample tool, and a call to it.
PROBE_NAME = "probe_tool"
PROBE_VALUE = "probe_value"
PROBE_ARGUMENTS = {"probe_key": PROBE_VALUE}
PROBE_TOOL = tool_schema(
    PROBE_NAME, "Probes.", {"type": "object", "properties": {"probe_key": {"type": "string"}}}
)
PROBE_CALL: dict[str, Any] = {
    "type": "function",
    "id": "a1b2c3d4e",
    "function": {"name": PROBE_NAME, "arguments": PROBE_ARGUMENTS},
}
PROBE_CALL_START = re.compile(rf'\{{\s*"name":\s*"{PROBE_NAME}"')
UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
# The last line that is not blank, with the white space after it.
LAST_LINE = re.compile(r"(?:[^\n]*\S\s*)?\Z")
# Where a call begins if no mark opens it: at the start of a reply such as `{"name": ...`.
UNMARKED_CALL_START = re.compile(r'\A\s*(?=\{\s*"name")')
# What stands between two calls that share one pair of marks, as in a list.
NEXT_CALL_START = re.compile(r'\s*,?\s*(?=\{\s*"name")')

INSTRUCTIONS = """\
You can call these tools:
{tools}
To call one, write: <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call>"""

# A reply can hold anything, so reading its calls can fail in any of these ways.
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ParsedCall(NamedTuple):
    """One tool call that was read from a reply."""

    name: str
    arguments: dict[str, Any]


class ParsedReply(NamedTuple):
    """A reply, split into its text, its tool calls and any reasoning that stands apart."""

    text: str
    calls: list[ParsedCall]
    reasoning: str | None = None

    def check(self) -> None:
        """Raise one of `PARSE_ERRORS` unless the calls can be made and a prompt can hold them."""
        json.dumps(self, ensure_ascii=False, allow_nan=False).encode()
        for call in self.calls:
            if not (isinstance(call.name, str) and isinstance(call.arguments, dict)):
                raise TypeError("a call needs a name, and an object of arguments")


@dataclass(frozen=True)
class JsonCalls:
    """A format in which each call is a JSON object between two marks, which may be empty."""

    opening: str = "<tool_call>"
    closing: str = "</tool_call>"
    arguments_key: str = "arguments"

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        """Return the text of one call."""
        body = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.opening}{body}{self.closing}"

    def parse(self, text: str) -> ParsedReply:
        """Take the calls out of a reply. An unreadable one raises one of `PARSE_ERRORS`."""
        call_start = UNMARKED_CALL_START
        if self.opening:
            call_start = re.compile(rf"{re.escape(self.opening.strip())}\s*")
        prose = ""
        calls = []
        rest = text
        mark = call_start.search(rest)
        while mark is not None:
            call, end = json.JSONDecoder().raw_decode(rest, mark.end())
            calls.append(ParsedCall(call["name"], call.get(self.arguments_key, {})))
            prose += rest[: mark.start()]
            rest = rest[end:]
            mark = NEXT_CALL_START.match(rest)
            if mark is None:
                rest = self._after_closing(rest)
                mark = call_start.search(rest)
        if not calls:
            return ParsedReply(text, [])
        return ParsedReply((prose + rest).strip(), calls)

    def _after_closing(self, text: str) -> str:
        text = text.lstrip()
        closing = self.closing.strip()
        # The token limit may have cut the mark short.
        if closing.startswith(text):
            return ""
        return text.removeprefix(closing)


@dataclass(frozen=True)
class ToolFormat:
    """How one model is shown tools, and how it writes calls.

    Attributes:
        is_native: The chat template shows tools and calls itself.
        json_calls: The format of the calls, if each is a JSON object.
        syntax: Their syntax, if it is another known one. With neither, only the tokenizer can read
            them.
    """

    is_native: bool
    json_calls: JsonCalls | None = None
    syntax: CallSyntax | None = None

    def parse(self, text: str, tools: Sequence[Schema]) -> ParsedReply:
        """Take the calls out of a reply. An unreadable one raises one of `PARSE_ERRORS`."""
        if self.json_calls:
            return self.json_calls.parse(text)
        assert self.syntax
        parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        prose, calls = self.syntax.read(text, parameters)
        if not calls:
            return ParsedReply(text, [])
        return ParsedReply(prose.strip(), [ParsedCall(*call) for call in calls])

    @classmethod
    def find(cls, template: ChatTemplate, end_texts: Collection[str]) -> "ToolFormat":
        """Find a template's format by letting it write a sample call."""
        question = chat_message("user", "Hi")
        call = chat_message("assistant", "", tool_calls=[PROBE_CALL])
        tools = [PROBE_TOOL]
        try:
            prompt = template.apply([question], tools=tools, add_generation_prompt=True)
            whole = template.apply([question, call], tools=tools, add_generation_prompt=False)
        except BadRequest:
            return TEXT_FORMAT
        # A prompt that ends with <think> shares its "<t" with a reply that begins with <tool_call>.
        shared = UNFINISHED_TAG.sub("", common_prefix(prompt, whole))
        reply = whole.removeprefix(shared)
        if PROBE_NAME not in prompt or PROBE_VALUE not in reply:
            return TEXT_FORMAT
        syntax = _known_syntax_in(reply)
        if syntax:
            return cls(is_native=True, syntax=syntax)
        json_calls = _json_calls_in(reply, end_texts)
        if json_calls is None and not template.has_parser:
            return TEXT_FORMAT
        return cls(is_native=True, json_calls=json_calls)


TEXT_FORMAT = ToolFormat(is_native=False, json_calls=JsonCalls())


def _known_syntax_in(reply: str) -> CallSyntax | None:
    """Return the known syntax in which a reply holds the sample call, if there is one."""
    for syntax in SYNTAXES.values():
        # Reading ignores white space, in which alone some syntaxes differ.
        end_of_head = syntax.head.replace("$name", PROBE_NAME).rpartition("$id")[2]
        if end_of_head not in reply and not syntax.head_pattern:
            continue
        with suppress(*PARSE_ERRORS):
            _, calls = syntax.read(reply, {})
            if calls == [(PROBE_NAME, PROBE_ARGUMENTS)]:
                return syntax
    return None


def _json_calls_in(reply: str, end_texts: Collection[str]) -> JsonCalls | None:
    """Return the format in which a reply holds the sample call, or None if that is not JSON."""
    start = PROBE_CALL_START.search(reply)
    if start is None:
        return None
    try:
        call, end = json.JSONDecoder().raw_decode(reply, start.start())
    except ValueError:
        return None
    arguments_key = next((key for key, value in call.items() if value == PROBE_ARGUMENTS), None)
    # Only the last line opens the call. Empty thoughts may stand before it.
    opening = LAST_LINE.search(reply[: start.start()])
    if not arguments_key or opening is None:
        return None
    closing = reply[end:]
    if end_texts:
        closing = re.split("|".join(map(re.escape, end_texts)), closing)[0]
    return JsonCalls(opening[0].lstrip(), closing.rstrip(), arguments_key)


def parse_with_tokenizer(
    tokenizer: Any, context: list[int], sampled: list[int], tools: Sequence[Schema]
) -> ParsedReply:
    """Read a reply with the parser that comes with the model's tokenizer."""
    message = tokenizer.parse_response(sampled, prefix=context, tools=list(tools))
    calls = []
    for call in message.get("tool_calls") or ():
        calls.append(ParsedCall(call["function"]["name"], call["function"]["arguments"]))
    reasoning = None
    for key in ("reasoning_content", "thinking", "reasoning"):
        if message.get(key):
            reasoning = message[key]
            break
    return ParsedReply(message.get("content") or "", calls, reasoning)


def as_plain_text(
    messages: Sequence[Message], tools: Sequence[Schema], *, takes_system: bool
) -> list[Message]:
    """Rewrite a conversation for a template that knows no tools.

    The tools join the system message, calls become text, and results come from the user.
    """
    plain: list[Message] = []
    previous_role = ""
    for message in messages:
        if message["role"] == "tool":
            result = _result_as_text(message)
            if previous_role == "tool":
                result = _joined(plain.pop(), result, "\n")
            plain.append(result)
        elif message.get("tool_calls"):
            plain.append(_calls_as_text(message))
        else:
            plain.append(message)
        previous_role = message["role"]
    if not tools:
        return plain
    return _with_instructions(plain, tools, takes_system=takes_system)


def _result_as_text(message: Message) -> Message:
    result = chat_message("user", f"<tool_result>{message['content']}</tool_result>")
    return _with_images_of([message], result)


def _calls_as_text(message: Message) -> Message:
    lines = []
    if message["content"]:
        lines.append(message["content"])
    for call in message["tool_calls"]:
        lines.append(JsonCalls().write(call["function"]["name"], call["function"]["arguments"]))
    without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
    return without_calls | {"content": "\n".join(lines)}


def _with_instructions(
    messages: list[Message], tools: Sequence[Schema], *, takes_system: bool
) -> list[Message]:
    """Describe the tools in the system message or, if there can be none, in the first question."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system = chat_message("system", INSTRUCTIONS.format(tools=listing))
    if messages[0]["role"] == "system":
        system = _joined(messages[0], system, "\n\n")
        messages = messages[1:]
    if messages and not takes_system:
        return [_joined(system, messages[0], "\n\n"), *messages[1:]]
    return [system, *messages]


def _joined(first: Message, second: Message, separator: str) -> Message:
    """Return the second message, with the first one's text and images before its own."""
    content = f"{first['content']}{separator}{second['content']}"
    return _with_images_of([first, second], second | {"content": content})


def _with_images_of(sources: list[Message], message: Message) -> Message:
    images = images_in(sources)
    if not images:
        return message
    return message | {"images": images}
