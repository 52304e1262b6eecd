"""Finds out how a chat template writes a model's thoughts, and moves thoughts into that form.

A preamble is the tags of thoughts with which a prompt ends: `<think>` opens the thoughts for the
model, and `<think></think>` leaves them empty.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from treadle.lm.templates.template import (
    ANSWER,
    QUESTION,
    THOUGHT,
    ChatTemplate,
    between,
    chat_message,
    common_prefix,
)
from treadle.tasks.chat import THINK_TAGS
from treadle.tasks.messages import Message

THINK_OPENING, THINK_CLOSING = THINK_TAGS
# The keys under which a message can hold its thoughts.
FIELDS = ("reasoning_content", "thinking", "reasoning")
OTHER_TAGS = [
    ("[THINK]", "[/THINK]"),  # Mistral
    ("◁think▷", "◁/think▷"),  # Kimi-VL
    ("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),  # Kimi K3
    ("<|channel>thought", "<channel|>"),  # Gemma
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
]
# For example, <thought>, </reasoning> or <seed:think>.
XML_TAG = re.compile(
    r"""</?(?P<name>
        (?:\w+[:|])?                    # a namespace
        \w*(?:think|thought|reason)[\w:]*
    )>""",
    re.VERBOSE,
)
LONGEST_PREAMBLE = 100  # characters


class SplitReply(NamedTuple):
    """A reply's thoughts and its answer.

    `tagged_thoughts` is all that stands before the answer, in the template's tags.
    """

    thoughts: str
    answer: str
    tagged_thoughts: str


@dataclass(frozen=True)
class ThoughtSyntax:
    """How one template writes thoughts.

    They stand between two tags or, as in gpt-oss, in a channel: a message of their own before the
    answer's.

    Attributes:
        opening: What stands before the thoughts.
        closing: What the answer follows. With channels, it also begins a reply without thoughts.
        separator: All that stands between the thoughts and the answer.
        has_channels: The thoughts are a message of their own.
        field: The key from which the template takes a message's thoughts, if it has one.
        is_named: The template names these tags, so its prompts may open the thoughts.
    """

    opening: str
    closing: str
    separator: str
    has_channels: bool = False
    field: str | None = None
    is_named: bool = False

    @classmethod
    def find(cls, template: ChatTemplate) -> "ThoughtSyntax":
        """Find a template's format by letting it write a reply with thoughts in each field."""
        question = chat_message("user", QUESTION)
        prompt = template.probe(question, add_generation_prompt=True)
        # Some templates put their tags together from pieces, so only a prompt shows them whole.
        source = prompt + template.source
        opening, closing = _tags_in(source)
        is_named = opening in source or closing in source

        for field in FIELDS:
            whole = template.probe(question, chat_message("assistant", ANSWER, **{field: THOUGHT}))
            separator = between(whole, THOUGHT, ANSWER).strip()
            if closing in separator:
                return cls(opening, closing, separator=closing, field=field, is_named=is_named)
            if not separator:
                continue
            # The template reads this field, but does not write any of the known tags.
            before_thoughts = between(whole, prompt, THOUGHT).strip()
            if not before_thoughts:
                continue
            answer_only = template.probe(question, chat_message("assistant", ANSWER))
            before_answer = between(answer_only, prompt, ANSWER).strip()
            if before_answer and separator.endswith(before_answer):
                return cls(
                    before_thoughts, before_answer, separator, has_channels=True, field=field
                )
            return cls(before_thoughts, closing=separator, separator=separator, field=field)
        return cls(opening, closing, separator=closing, is_named=is_named)

    def markers(self, template: ChatTemplate) -> list[str]:
        """Return the template's markers that stand around thoughts."""
        return template.markers.findall(self.opening + self.separator)

    def split(self, reply: Message) -> SplitReply | None:
        """Find a reply's thoughts in a field or at the start of its content, or return None."""
        content = reply["content"]
        for field in FIELDS:
            thoughts = reply.get(field)
            if isinstance(thoughts, str) and thoughts.strip():
                return SplitReply(thoughts, content, self.write(thoughts))

        # A sampled reply lacks the opening tag if its prompt had it.
        if self.is_named and not content.lstrip().startswith((self.opening, THINK_OPENING)):
            content = f"{self.opening}\n{content}"
        for opening, separator in [(self.opening, self.separator), THINK_TAGS]:
            pattern = rf"\s*{re.escape(opening)}(?P<thoughts>.*?){re.escape(separator)}\s*"
            match = re.match(pattern, content, re.DOTALL)
            if match is None:
                continue
            thoughts = match["thoughts"].strip()
            answer = content[match.end() :]
            if opening == self.opening:
                return SplitReply(thoughts, answer, match[0])
            return SplitReply(thoughts, answer, self.write(thoughts))
        return None

    def leading(self, text: str, *, is_open: bool) -> str:
        """Return the finished thoughts that a sampled text begins with, tags included.

        `is_open` says that the prompt has opened them.
        """
        thoughts, closing, _ = text.partition(self.closing)
        if closing and (is_open or thoughts.lstrip().startswith(self.opening)):
            return thoughts + closing
        return ""

    def from_channels(self, text: str, template: ChatTemplate) -> tuple[str, str]:
        """Return the thoughts and the answer in the messages that stand before a tool call.

        Only one of the two has text, because gpt-oss's template refuses a call with both.
        """
        thoughts = template.markers.split(between(text, self.opening))[0]
        if thoughts:
            return thoughts, ""
        return "", template.markers.split(between(text, self.closing))[0]

    def write(self, thoughts: str) -> str:
        """Put thoughts in the template's tags."""
        if self.has_channels:
            return f"{self.opening}{thoughts}{self.separator}"
        text = f"{self.opening}\n{thoughts.strip()}\n{self.closing}"
        if self.closing == THINK_CLOSING:
            text += "\n\n"
        return text

    def for_template(self, reply: Message) -> Message:
        """Return the reply with its thoughts where the template expects them."""
        split = self.split(reply)
        if split is None:
            if self.has_channels:
                return reply | {"content": reply["content"].lstrip().removeprefix(self.closing)}
            return reply
        answer = without_thoughts(reply, split)
        if self.field:
            return answer | {self.field: split.thoughts}
        return answer | {"content": split.tagged_thoughts + split.answer}

    def preamble(self, prompt: str) -> str:
        """Return the preamble that the prompt ends with, or ""."""
        if self.has_channels:
            return ""
        pattern = rf"({re.escape(self.opening)}\s*)?({re.escape(self.closing)}\s*)?\Z"
        match = re.search(pattern, prompt[-LONGEST_PREAMBLE:])
        if match is None:
            return ""
        return match[0]

    def without_empty_thoughts(self, text: str) -> str:
        """Remove both tags, or the closing one alone, from the start of a reply's text.

        Many templates begin a reply that has no thoughts in that way.
        """
        pattern = rf"\A\s*({re.escape(self.opening)}\s*)?{re.escape(self.closing)}\s*"
        return re.sub(pattern, "", text)

    def after_preamble(self, preamble: str, text: str) -> str:
        """Return what is left to write of a reply's text when its prompt ends with `preamble`."""
        if not preamble:
            return text
        rest = text.removeprefix(preamble)
        if self.closing in preamble:
            if text.startswith(preamble):
                return rest
            return self.without_empty_thoughts(text)
        if self.closing in rest and not rest.lstrip().startswith(self.opening):
            return rest
        return self.after_opening(preamble, rest)

    def after_opening(self, preamble: str, text: str) -> str:
        """Return what is left to write of a reply's text when `preamble` opened the thoughts."""
        text = text.lstrip()
        if text.startswith(self.opening):
            return text.removeprefix(common_prefix(preamble, text))
        if text.startswith(self.closing):
            return text
        # The reply has no thoughts, so the model has to close them at once.
        if preamble.endswith("\n"):
            return f"\n{self.closing}\n\n{text}"
        return self.closing + text


def without_thoughts(reply: Message, split: SplitReply) -> Message:
    """Return the reply with only its answer."""
    other_fields = {key: value for key, value in reply.items() if key not in FIELDS}
    return other_fields | {"content": split.answer}


def _tags_in(source: str) -> tuple[str, str]:
    """Return the opening and closing tags that a template names, or else those of <think>."""
    for opening, closing in [THINK_TAGS, *OTHER_TAGS]:
        if opening in source or closing in source:
            return opening, closing
    tag = XML_TAG.search(source)
    if tag:
        return f"<{tag['name']}>", f"</{tag['name']}>"
    return THINK_TAGS
