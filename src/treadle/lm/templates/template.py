"""Runs a tokenizer's chat template."""

import re
from collections.abc import Iterable, Mapping
from os.path import commonprefix
from typing import Any

from treadle.errors import BadRequest
from treadle.tasks.messages import Message, content_parts

# The texts of sample conversations. No template writes them by itself, and trimming or capitalising
# does not change them.
SYSTEM = "Probesystem"
QUESTION = "Probequestion"
THOUGHT = "Probethought"
ANSWER = "Probeanswer"
FOLLOW_UP = "Probefollowup"

# For example, <think> or [INST].
BRACKETED = re.compile(r"<.+>|\[.+\]")
NEVER_MATCHES = re.compile("(?!)")


class ChatTemplate:
    """A tokenizer's chat template, with the run's variables.

    A marker is an added token such as <|im_end|>, whether or not it is flagged as special.

    Attributes:
        source: The template's Jinja text. It is empty if the model has no template.
        special: The texts of the tokens that are flagged as special.
        marker_ids: The token id of each marker.
        markers: A pattern that finds any marker.
        takes_parts: The template reads a message's content as a list of parts, not as text.
    """

    def __init__(
        self, tokenizer: Any, variables: Mapping[str, Any] = {}, *, has_vision: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.variables = dict(variables)
        self.source = str(tokenizer.chat_template or "")

        self.special: set[str] = set()
        self.marker_ids: dict[str, int] = {}
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                self.special.add(token.content)
            if token.content.strip() and (token.special or BRACKETED.fullmatch(token.content)):
                self.marker_ids[token.content] = token_id
        self.markers = any_of(self.marker_ids)

        # The templates of vision-language models read parts.
        self.takes_parts = has_vision
        self._reply_defaults: Message = {}
        if not self._shows_content():
            self._find_another_message_format()

    @property
    def has_parser(self) -> bool:
        """True if the tokenizer can split a reply into text, thoughts and tool calls."""
        return bool(getattr(self.tokenizer, "response_template", None))

    def apply(
        self, messages: list[Message], variables: Mapping[str, Any] = {}, **options: Any
    ) -> str:
        """Return the text of a conversation. `variables` are a row's, and override the run's.

        The texts of its errors continue a sentence that begins with "the prompt".
        """
        if not self.source:
            raise BadRequest(
                "is a list of messages, but the model has no chat template. "
                "Use plain-text prompts, or the model's instruction-tuned version"
            )
        messages = [self._in_message_format(message) for message in messages]
        options = {**options, **self.variables, **variables, "tokenize": False}
        try:
            text = self.tokenizer.apply_chat_template(messages, **options)
            # Half of a Unicode character would otherwise fail later, in the tokenizer.
            text.encode()
        except Exception as error:
            # A template is a program, which a client's messages can make fail in any way.
            raise BadRequest(
                f"was refused by the model's chat template ({error}). Mend its messages"
            ) from None
        return text

    def probe(self, *messages: Message, **options: Any) -> str:
        """Return the text of a sample conversation, or "" if the template refuses it."""
        try:
            return self.apply(list(messages), **options)
        except BadRequest:
            return ""

    def _in_message_format(self, message: Message) -> Message:
        if message["role"] == "assistant":
            message = self._reply_defaults | message
        if self.takes_parts:
            parts = content_parts(message, lambda _: {"type": "image"})
            message = message | {"content": parts}
        return message

    def _shows_content(self) -> bool:
        text = self.probe(chat_message("user", QUESTION), chat_message("assistant", ANSWER))
        return QUESTION in text and ANSWER in text

    def _find_another_message_format(self) -> None:
        """Keep the first format that the template shows, or else go back to the usual one."""
        usually_takes_parts = self.takes_parts
        # Some templates drop content that is plain text.
        self.takes_parts = True
        if self._shows_content():
            return
        self.takes_parts = usually_takes_parts

        # A few refuse a reply that has no field for its thoughts.
        self._reply_defaults = {"reasoning_content": ""}
        if not self._shows_content():
            self._reply_defaults = {}


def chat_message(role: str, content: str, **fields: Any) -> Message:
    """Return a message in the form that templates take."""
    return {"role": role, "content": content, **fields}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the texts. Where several fit, it takes the longest."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    if not longest_first:
        return NEVER_MATCHES
    return re.compile("|".join(map(re.escape, longest_first)))


def between(text: str, start: str, end: str | None = None) -> str:
    """Return what follows the last `start`, up to `end`. It is empty if either is missing."""
    _, has_start, rest = text.rpartition(start)
    if not has_start:
        return ""
    if end is None:
        return rest
    inner, has_end, _ = rest.partition(end)
    if not has_end:
        return ""
    return inner


def common_prefix(first: str, second: str) -> str:
    """Return the longest text that both begin with."""
    return commonprefix([first, second])  # noqa: RUF071 (they are not paths)
