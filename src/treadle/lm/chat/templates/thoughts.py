"""How a chat template writes a model's thoughts."""

import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

from treadle.lm.chat.templates.template import ANSWER, QUESTION, THOUGHT, Template, between, said
from treadle.tasks.chat import THINK_TAGS
from treadle.tasks.messages import Message

FIELDS = (
    "reasoning_content",
    "thinking",
    "reasoning",
)  # the keys under which a message can hold its thoughts
XML_TAG = re.compile(r"</?((?:\w+[:|])?\w*(?:think|thought|reason)[\w:]*)>")
OTHER_TAGS = [
    ("[THINK]", "[/THINK]"),  # Mistral
    ("◁think▷", "◁/think▷"),  # Kimi-VL
    ("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),  # Kimi K3
    ("<|channel>thought", "<channel|>"),  # Gemma
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
]
LONGEST_PREAMBLE = 100  # characters


class Thinking(NamedTuple):
    """A reply, taken apart."""

    thoughts: str
    answer: str
    written: str  # all that stands before the answer, in the template's tags


@dataclass(frozen=True)
class ThoughtFormat:
    """Thoughts stand between two tags or, as in gpt-oss, in a channel: a message of their own before the answer's."""

    opening: str
    closing: (
        str  # the answer follows it. With channels, it also begins a reply that has no thoughts
    )
    separator: str  # all that stands between the thoughts and the answer
    has_channels: bool
    field: str | None  # the key from which the template takes a message's thoughts
    is_named: bool  # the template names these tags, so that its prompts may open the thoughts

    @classmethod
    def find(cls, template: Template) -> "ThoughtFormat":
        question = said("user", QUESTION)
        prompt = template.sample(question, add_generation_prompt=True)
        source = prompt + template.source  # some templates put their tags together from pieces
        opening, closing = _tags_in(source)
        is_named = opening in source or closing in source
        for field in FIELDS:
            whole = template.sample(question, said("assistant", ANSWER, **{field: THOUGHT}))
            separator = between(whole, THOUGHT, ANSWER)
            if closing in separator:
                return cls(opening, closing, closing, False, field, is_named)
            if separator.strip():
                channel = between(whole, prompt, THOUGHT).strip()
                without_thoughts = template.sample(question, said("assistant", ANSWER))
                answer_channel = between(without_thoughts, prompt, ANSWER).strip()
                if channel and answer_channel and separator.strip().endswith(answer_channel):
                    return cls(channel, answer_channel, separator.strip(), True, field, False)
                if channel:
                    return cls(channel, separator.strip(), separator.strip(), False, field, False)
        return cls(opening, closing, closing, False, None, is_named)

    def split(self, reply: Message) -> Thinking | None:
        """Finds a reply's thoughts, in a field or at the start of its content. It gives None if there are none."""
        content = reply["content"]
        for field in FIELDS:
            if isinstance(reply.get(field), str) and reply[field].strip():
                return Thinking(reply[field], content, self.write(reply[field]))

        is_unopened = not content.lstrip().startswith((self.opening, THINK_TAGS[0]))
        if self.is_named and is_unopened:
            content = (
                f"{self.opening}\n{content}"  # a sampled reply lacks the tag if its prompt had it
            )
        for opening, separator in [(self.opening, self.separator), THINK_TAGS]:
            pattern = rf"\s*{re.escape(opening)}(.*?){re.escape(separator)}\s*"
            found = re.match(pattern, content, re.DOTALL)
            if found:
                thoughts = found[1].strip()
                written = found[0] if opening == self.opening else self.write(thoughts)
                return Thinking(thoughts, content[found.end() :], written)
        return None

    def leading(self, text: str, *, is_open: bool) -> str:
        """The finished thoughts that a sampled text begins with, tags included. `is_open` if the prompt opened them."""
        thoughts, closing, _ = text.partition(self.closing)
        if closing and (is_open or thoughts.lstrip().startswith(self.opening)):
            return thoughts + closing
        return ""

    def write(self, thoughts: str) -> str:
        if self.has_channels:
            return f"{self.opening}{thoughts}{self.separator}"
        gap = "\n\n" if self.closing == THINK_TAGS[1] else ""
        return f"{self.opening}\n{thoughts.strip()}\n{self.closing}{gap}"

    def for_template(self, reply: Message) -> Message:
        """The reply with its thoughts where the template expects them."""
        thinking = self.split(reply)
        if thinking is None:
            if self.has_channels:
                return reply | {"content": reply["content"].lstrip().removeprefix(self.closing)}
            return reply
        if self.field:
            return without_thoughts(reply, thinking) | {self.field: thinking.thoughts}
        return without_thoughts(reply, thinking) | {"content": thinking.written + thinking.answer}

    def preamble(self, prompt: str) -> str:
        """The tags at the end of a prompt: those that open the thoughts, or those that leave them empty."""
        if self.has_channels:
            return ""
        pattern = rf"({re.escape(self.opening)}\s*)?({re.escape(self.closing)}\s*)?\Z"
        found = re.search(pattern, prompt[-LONGEST_PREAMBLE:])
        return found[0] if found else ""

    def without_empty_thoughts(self, text: str) -> str:
        """Many templates begin a reply that has no thoughts with both tags, or with the closing one alone."""
        return re.sub(
            rf"\A\s*({re.escape(self.opening)}\s*)?{re.escape(self.closing)}\s*", "", text
        )

    def after_preamble(self, preamble: str, text: str) -> str:
        """What is left of a reply's text when the prompt ends with `preamble`, which may be empty."""
        rest = text.removeprefix(preamble)
        if not preamble:
            return text
        if self.closing in preamble:
            return rest if rest != text else self.without_empty_thoughts(text)
        if self.closing in rest and not rest.lstrip().startswith(self.opening):
            return rest
        return self.after_opening(preamble, rest)

    def after_opening(self, preamble: str, text: str) -> str:
        """What is left of a reply's text when the prompt has already opened the thoughts with `preamble`."""
        stripped = text.lstrip()
        if stripped.startswith(self.opening):
            return stripped[len(commonprefix([preamble, stripped])) :]  # noqa: RUF071 (they are not paths)
        if stripped.startswith(self.closing):
            return stripped
        if preamble.endswith("\n"):
            return f"\n{self.closing}\n\n{stripped}"
        return self.closing + stripped


def without_thoughts(reply: Message, thinking: Thinking) -> Message:
    return {key: value for key, value in reply.items() if key not in FIELDS} | {
        "content": thinking.answer
    }


def _tags_in(source: str) -> tuple[str, str]:
    """The tags that a template's source names. A model whose template names none is taken to write <think>."""
    for opening, closing in [THINK_TAGS, *OTHER_TAGS]:
        if opening in source or closing in source:
            return opening, closing
    found = XML_TAG.search(source)
    if found:
        return f"<{found[1]}>", f"</{found[1]}>"
    return THINK_TAGS
