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
# Some models also put tags around the answer.
AROUND_ANSWER = re.compile(r"<\|(?:START|END)_(?:RESPONSE|TEXT)\|>|<\|(?:begin|end)_of_solution\|>")

# The harmony format of gpt-oss has a message for each channel, and only the channel "final" holds the answer.
HARMONY_MESSAGE = re.compile(r"\s*(?:<\|start\|>assistant)?(?: to=\S+)?<\|channel\|>")
HARMONY_FINAL = re.compile(r"<\|channel\|>final\b.{0,40}?<\|message\|>")
HARMONY_END = re.compile(r"<\|(?:return|end|start)\|>")

THOUGHT_KEYS = (
    "reasoning_content",
    "reasoning",
    "thinking",
)  # of a message that holds its thoughts apart
TAG_NAME = re.compile(r"think|thought|reasoning|channel|inner_(?:pre|suf)fix", re.IGNORECASE)


class ThoughtFormat(NamedTuple):
    """What the chat template tells about a reply's thoughts."""

    starts_in_thoughts: bool = False  # the template has written the opening tag
    marks: tuple[str, str] = ("<think>", "</think>")  # what opens them, and what the answer follows

    @property
    def tags(self) -> dict[str, str]:
        """The closing tag for each opening one. A prompt may have asked for other tags than the template's."""
        opening, closing = self.marks
        return THOUGHT_TAGS | {opening: closing}


USUAL_FORMAT = ThoughtFormat()


def after_thoughts(text: str, thought_format: ThoughtFormat = USUAL_FORMAT) -> str | None:
    """Return what follows the last thoughts, or None if they never end. A text without thoughts is returned whole."""
    if HARMONY_MESSAGE.match(text) or HARMONY_FINAL.search(text):
        return _final_channel(text)

    tags = thought_format.tags
    any_tag = "|".join(re.escape(tag) for pair in tags.items() for tag in pair)
    answer_start = 0
    is_thinking = thought_format.starts_in_thoughts
    closing_tag = None  # unknown where the template opened the thoughts
    for tag in re.finditer(any_tag, text):
        is_opening = tag[0] in tags
        if is_thinking:
            if not is_opening and closing_tag in (None, tag[0]):
                is_thinking = False
                answer_start = tag.end()
        elif _is_quoted(text[answer_start : tag.start()], text[tag.end() :]):
            continue
        elif is_opening:
            is_thinking = True
            closing_tag = tags[tag[0]]
        else:  # a template that we were not told of has opened them
            answer_start = tag.end()

    if is_thinking:
        return None
    answer = AROUND_ANSWER.sub("", text[answer_start:])
    if answer == text:
        return text
    # The gap after a tag goes, and the indentation of code stays.
    return re.sub(r"\A(?:\s*\n| (?=\S))", "", answer).rstrip()


def without_answer_tags(reply: str) -> str:
    """Some templates, and many prompts, have the model put what follows its thoughts between these tags."""
    tagged = re.fullmatch(r"\s*<answer>(.*)</answer>\s*", reply, re.DOTALL)
    return tagged[1] if tagged else reply


def without_thoughts(message: Message, thought_format: ThoughtFormat = USUAL_FORMAT) -> Message:
    """Return a message as its reader would see it. Only the assistant has thoughts."""
    if message["role"] != "assistant":
        return message
    visible = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
    visible["content"] = after_thoughts(message["content"], thought_format) or ""
    return visible


def names_thought_tags(pattern: str, thought_format: ThoughtFormat) -> bool:
    """Say whether a regular expression is about the tags themselves, as `</?think>` is."""
    if any(mark in pattern.replace("\\", "") for mark in thought_format.marks):
        return True
    pattern = re.sub(r"\(\?P<\w+>|\(\?<[=!]", "(", pattern)  # these brackets are syntax
    bracketed = re.findall(r"(?:<|◁|\\\[)[^<>\s]*", pattern)
    return any(TAG_NAME.search(text) for text in bracketed)


def _final_channel(text: str) -> str | None:
    *earlier, last = HARMONY_FINAL.split(text)
    if not earlier:
        return None
    return HARMONY_END.split(last)[0]


def _is_quoted(before: str, after: str) -> bool:
    """Say whether a tag stands in a code block or a string, as it does in a program that handles such tags."""
    if before.count("```") % 2 and after.count("```") % 2:
        return True
    line_before = before.rpartition("\n")[2]
    line_after = after.partition("\n")[0]
    for quote in "\"`'":
        is_between = line_before.count(quote) % 2 and line_after.count(quote) % 2
        # Two apostrophes, as in "it's 4</think>It's 5", quote nothing.
        is_apostrophe = quote == "'" and not (
            line_before.endswith(quote) or line_after.startswith(quote)
        )
        if is_between and not is_apostrophe:
            return True
    return False
