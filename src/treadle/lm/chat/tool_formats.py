"""How tools are shown to a model, and how its calls are read."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from treadle.tasks.chat import Schema, tool_schema
from treadle.tasks.messages import Message, images_in

PROBE_TOOL = tool_schema(
    "probe_tool", "Probes.", {"type": "object", "properties": {"probe_key": {"type": "string"}}}
)
PROBE_VALUE = "probe_value"
PROBE_ARGUMENTS = {"probe_key": PROBE_VALUE}
PROBE_CALL: dict[str, Any] = {
    "type": "function",
    "id": "a1b2c3d4e",
    "function": {"name": "probe_tool", "arguments": PROBE_ARGUMENTS},
}
INSTRUCTIONS = """\
You can call these tools:
{tools}
To call one, write: <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call>"""


class Parsed(NamedTuple):
    text: str
    calls: list[tuple[str, dict[str, Any]]]  # names and arguments
    reasoning: str | None = None


@dataclass(frozen=True)
class JsonCalls:
    """Each call is a JSON object between two marks, which may be empty."""

    opening: str = "<tool_call>"
    closing: str = "</tool_call>"
    arguments_key: str = "arguments"

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        body = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.opening}{body}{self.closing}"

    def parse(self, text: str) -> Parsed:
        """Raises ValueError, or one of its like, for a call that cannot be read."""
        mark = re.compile(
            rf"{re.escape(self.opening.strip())}\s*" if self.opening else r'\A\s*(?=\{\s*"name")'
        )
        prose, calls = "", []
        while found := mark.search(text):
            call, end = json.JSONDecoder().raw_decode(text, found.end())
            calls.append((call["name"], call.get(self.arguments_key, {})))
            prose, rest, closing = (
                prose + text[: found.start()],
                text[end:].lstrip(),
                self.closing.strip(),
            )
            text = (
                "" if closing.startswith(rest) else rest.removeprefix(closing)
            )  # the token limit may cut the mark
        return Parsed((prose + text).strip() if calls else text, calls)


@dataclass(frozen=True)
class ToolFormat:
    is_native: bool  # the chat template shows tools and calls itself
    json_calls: JsonCalls | None  # None if only the tokenizer can read them

    @classmethod
    def find(
        cls, apply: Callable[..., str], end_texts: Collection[str], *, has_parser: bool
    ) -> "ToolFormat":
        """By letting the template write a call. `apply` raises ValueError if the template refuses."""
        asking = {"role": "user", "content": "Hi"}
        calling = {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}
        try:
            before = apply([asking], tools=[PROBE_TOOL], add_generation_prompt=True)
            after = apply([asking, calling], tools=[PROBE_TOOL], add_generation_prompt=False)
        except ValueError:
            return TEXT_FORMAT
        written = after[len(commonprefix([before, after])) :]  # noqa: RUF071 (they are not paths)
        json_calls = _marks(written, end_texts)
        shows_both = "probe_tool" in before and PROBE_VALUE in written
        return cls(True, json_calls) if shows_both and (json_calls or has_parser) else TEXT_FORMAT


TEXT_FORMAT = ToolFormat(False, JsonCalls())


def _marks(written: str, end_texts: Collection[str]) -> JsonCalls | None:
    if not (found := re.search(r'\{\s*"name":\s*"probe_tool"', written)):
        return None
    try:
        call, end = json.JSONDecoder().raw_decode(written, found.start())
    except ValueError:
        return None
    key = next((key for key, value in call.items() if value == PROBE_ARGUMENTS), None)
    opening = re.search(
        r"(?:[^\n]*\S\s*)?\Z", written[: found.start()]
    )  # its last line, after any empty thoughts
    closing = re.split("|".join(map(re.escape, end_texts)) or r"\Z", written[end:])[0].rstrip()
    return JsonCalls(opening[0].lstrip(), closing, key) if key and opening else None


def as_plain_text(
    messages: Sequence[Message], tools: Sequence[Schema], *, takes_system: bool
) -> list[Message]:
    """For a template that knows no tools: they join the system message, and their results are the user's."""
    plain: list[Message] = []
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = [plain.pop()] if before["role"] == "tool" else []
            result = f"<tool_result>{message['content']}</tool_result>"
            content = "\n".join([*(own["content"] for own in earlier), result])
            plain.append(_with_images({"role": "user", "content": content}, [*earlier, message]))
        elif calls := message.get("tool_calls"):
            written = [
                JsonCalls().write(call["function"]["name"], call["function"]["arguments"])
                for call in calls
            ]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(
                rest | {"content": "\n".join(filter(None, [message["content"], *written]))}
            )
        else:
            plain.append(message)
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    own = [plain.pop(0)] if plain[0]["role"] == "system" else []
    content = "\n\n".join(
        [*(message["content"] for message in own), INSTRUCTIONS.format(tools=listing)]
    )
    if plain and not takes_system:  # so they stand before the first question
        first = plain[0] | {"content": f"{content}\n\n{plain[0]['content']}"}
        return [_with_images(first, [*own, plain[0]]), *plain[1:]]
    return [_with_images({"role": "system", "content": content}, own), *plain]


def _with_images(message: Message, sources: list[Message]) -> Message:
    return message | {"images": images} if (images := images_in(sources)) else message
