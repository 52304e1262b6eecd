"""Runs a tokenizer's chat template."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.errors import BadRequest
from treadle.tasks.messages import Message, content_parts

# The texts of sample conversations. No template writes them of itself, or changes them by trimming or capitalising.
SYSTEM = "Probesystem"
QUESTION = "Probequestion"
THOUGHT = "Probethought"
ANSWER = "Probeanswer"
FOLLOW_UP = "Probefollowup"

BRACKETED = re.compile(r"<.+>|\[.+\]")


def said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of these texts that stands at a place. With no texts, it never matches."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def between(text: str, start: str, end: str | None = None) -> str:
    """What follows the last `start`, up to `end`. It is empty if either is missing."""
    _, has_start, rest = text.rpartition(start)
    if not has_start:
        return ""
    if end is None:
        return rest
    inner, has_end, _ = rest.partition(end)
    return inner if has_end else ""


class Template:
    def __init__(
        self, tokenizer: Any, variables: Mapping[str, Any] = {}, *, sees: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.variables = dict(variables)
        self.source = str(tokenizer.chat_template or "")

        # A marker is an added token such as <|im_end|>. Some tokenizers do not flag theirs as special.
        added = tokenizer.added_tokens_decoder
        self.special = {token.content for token in added.values() if token.special}
        self.marker_ids: dict[str, int] = {
            token.content: number
            for number, token in added.items()
            if token.content.strip() and (token.special or BRACKETED.fullmatch(token.content))
        }
        self.markers = any_of(self.marker_ids)

        # The templates of models that see read a list of parts, and some of them drop content that is plain text.
        # A few others refuse a reply that has no field for its thoughts. The first way that works is kept.
        for takes_parts, reply_defaults in [
            (sees, {}),
            (True, {}),
            (sees, {"reasoning_content": ""}),
            (sees, {}),
        ]:
            self.takes_parts = takes_parts
            self._reply_defaults = reply_defaults
            if self._shows_content():
                break

    def apply(
        self, messages: list[Message], variables: Mapping[str, Any] = {}, **options: Any
    ) -> str:
        """`variables` are a row's own, over the run's. The messages of its errors continue "the prompt ..."."""
        if not self.source:
            raise BadRequest(
                "is a list of messages, but the model has no chat template. "
                "Use plain-text prompts, or the model's instruction-tuned version"
            )
        messages = [
            self._reply_defaults | own if own["role"] == "assistant" else own for own in messages
        ]
        if self.takes_parts:
            messages = [_in_parts(message) for message in messages]
        options |= {**self.variables, **variables, "tokenize": False}
        try:
            text = self.tokenizer.apply_chat_template(messages, **options)
            text.encode()  # half of a Unicode character would fail later, in the tokenizer
        except (
            Exception
        ) as error:  # a template is a program, which a client's messages can fail in any way
            raise BadRequest(
                f"was refused by the model's chat template ({error}). Mend its messages"
            ) from None
        return text

    def sample(self, *messages: Message, **options: Any) -> str:
        """What the template writes for a sample conversation, or nothing if it refuses that."""
        try:
            return self.apply(list(messages), **options)
        except BadRequest:
            return ""

    def _shows_content(self) -> bool:
        text = self.sample(said("user", QUESTION), said("assistant", ANSWER))
        return QUESTION in text and ANSWER in text


def _in_parts(message: Message) -> Message:
    return message | {"content": content_parts(message, lambda _: {"type": "image"})}
