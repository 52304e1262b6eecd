"""Tells a reasoning model's answer from its thoughts."""

import re
from typing import NamedTuple

from treadle.tasks.messages import Message

# The tags that open and close thoughts, in each spelling that models use.
THOUGHT_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "<longcat_think>": "</longcat_think>",
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
}
THOUGHT_TAG_NAME = re.compile(
    r"think|thought|reasoning|channel|inner_(?:pre|suf)fix", re.IGNORECASE
)
# Some models also put tags around the answer, such as <|START_RESPONSE|>.
RESPONSE_TAG = re.compile(r"<\|(?:START|END)_(?:RESPONSE|TEXT)\|>|<\|(?:begin|end)_of_solution\|>")
# It matches blank lines or a single space at the start, but not the indentation of code.
GAP_AFTER_TAG = re.compile(r"\A(?:\s*\n| (?=\S))")

# The harmony format of gpt-oss has a message for each channel. Only "final" holds the answer, as in
# <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>
HARMONY_MESSAGE = re.compile(r"\s*(?:<\|start\|>assistant)?(?: to=\S+)?<\|channel\|>")
HARMONY_FINAL = re.compile(r"<\|channel\|>final\b.{0,40}?<\|message\|>")
HARMONY_END = re.compile(r"<\|(?:return|end|start)\|>")

# A message may also hold its thoughts apart from its content, under one of these keys.
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")


class ThoughtFormat(NamedTuple):
    """What the chat template tells about a reply's thoughts."""

    # True if the template has written the opening tag.
    starts_in_thoughts: bool = False
    # What opens the thoughts, and what the answer follows.
    marks: tuple[str, str] = ("<think>", "</think>")

    @property
    def tags(self) -> dict[str, str]:
        """Return the closing tag for each opening one.

        All known tags count, since a prompt may have asked for others than the template's.
        """
        opening, closing = self.marks
        return THOUGHT_TAGS | {opening: closing}


DEFAULT_THOUGHT_FORMAT = ThoughtFormat()


def after_thoughts(text: str, thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT) -> str | None:
    """Return what follows the last thoughts, or None if they never end.

    A text without thoughts is returned whole.
    """
    if HARMONY_MESSAGE.match(text) or HARMONY_FINAL.search(text):
        return _final_channel(text)

    answer_start = _answer_start(text, thought_format)
    if answer_start is None:
        return None
    answer = RESPONSE_TAG.sub("", text[answer_start:])
    if answer == text:
        return text
    return GAP_AFTER_TAG.sub("", answer).rstrip()


def without_answer_tags(reply: str) -> str:
    """Remove `<answer>` tags around a whole reply. Some templates and many prompts ask for them."""
    tagged = re.fullmatch(r"\s*<answer>(.*)</answer>\s*", reply, re.DOTALL)
    if tagged:
        return tagged[1]
    return reply


def bare_answer(reply: str) -> str:
    """Return a reply without its thoughts and any tags around its answer."""
    return without_answer_tags(after_thoughts(reply) or "")


def without_thoughts(
    message: Message, thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT
) -> Message:
    """Return a message as its reader would see it. Only the assistant has thoughts."""
    if message["role"] != "assistant":
        return message
    content = after_thoughts(message["content"], thought_format)
    if content is None:
        content = ""
    visible = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
    visible["content"] = content
    return visible


def mentions_thought_tags(pattern: str, thought_format: ThoughtFormat) -> bool:
    """Say whether a regular expression is about the tags themselves, as `</?think>` is."""
    unescaped = pattern.replace("\\", "")
    if any(mark in unescaped for mark in thought_format.marks):
        return True
    # The angle brackets of a named group or a lookbehind are syntax, and open no tag.
    without_syntax = re.sub(r"\(\?P<\w+>|\(\?<[=!]", "(", pattern)
    possible_tags = re.findall(r"(?:<|◁|\\\[)[^<>\s]*", without_syntax)
    return any(THOUGHT_TAG_NAME.search(tag) for tag in possible_tags)


def _answer_start(text: str, thought_format: ThoughtFormat) -> int | None:
    """Return the position after the last closing tag, or None if the text ends in thoughts."""
    closing_tags = thought_format.tags
    any_tag = "|".join(
        f"{re.escape(opening)}|{re.escape(closing)}" for opening, closing in closing_tags.items()
    )

    answer_start = 0
    is_in_thoughts = thought_format.starts_in_thoughts
    # While this is None, the template has opened the thoughts, and any closing tag ends them.
    awaited_tag = None
    for match in re.finditer(any_tag, text):
        tag = match[0]
        is_opening = tag in closing_tags
        if is_in_thoughts:
            if not is_opening and awaited_tag in (None, tag):
                is_in_thoughts = False
                answer_start = match.end()
        elif _is_quoted(before=text[answer_start : match.start()], after=text[match.end() :]):
            continue
        elif is_opening:
            is_in_thoughts = True
            awaited_tag = closing_tags[tag]
        else:
            # A template that we were not told of has opened the thoughts.
            answer_start = match.end()

    if is_in_thoughts:
        return None
    return answer_start


def _final_channel(text: str) -> str | None:
    parts = HARMONY_FINAL.split(text)
    if len(parts) == 1:
        return None
    return HARMONY_END.split(parts[-1])[0]


def _is_quoted(before: str, after: str) -> bool:
    """Say whether a tag is in a code block or a string, as in a program that handles such tags."""
    if _is_enclosed_by("```", before, after):
        return True
    line_before = before.rpartition("\n")[2]
    line_after = after.partition("\n")[0]
    if any(_is_enclosed_by(quote, line_before, line_after) for quote in ('"', "`")):
        return True
    # Two apostrophes, as in "it's 4</think>It's 5", quote nothing. So one must touch the tag.
    touches_apostrophe = line_before.endswith("'") or line_after.startswith("'")
    return touches_apostrophe and _is_enclosed_by("'", line_before, line_after)


def _is_enclosed_by(mark: str, before: str, after: str) -> bool:
    return before.count(mark) % 2 == 1 and after.count(mark) % 2 == 1
