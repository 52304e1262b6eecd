"""Writes prompts as text, in a model's chat template."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

from treadle.errors import BadRequest
from treadle.lm.settings import PromptSettings
from treadle.lm.templates.prerendered import PrerenderedText
from treadle.lm.templates.roles import ANY_ORDER, RoleOrder
from treadle.lm.templates.template import QUESTION, ChatTemplate, any_of, between, chat_message
from treadle.lm.templates.thoughts import ThoughtSyntax
from treadle.lm.templates.tool_formats import ToolFormat, as_plain_text
from treadle.lm.templates.turns import TurnFormat
from treadle.tasks.chat import ChatRequest
from treadle.tasks.messages import IMAGE_MARK, Message, as_messages, images_in

ZERO_WIDTH_SPACE = "\u200b"


class PromptWriter:
    """Turns a chat request into the text of its prompt.

    For an ordinary request, `prompt` adds the system message, escapes the markers in each message,
    and applies the template. The texts of its errors continue a sentence that begins with "the
    prompt" or "the transcript".
    """

    def __init__(
        self,
        tokenizer: Any,
        settings: PromptSettings,
        end_texts: Collection[str],
        image_token: str | None,
    ) -> None:
        """`image_token` is None for a model that is used for text only."""
        self._settings = settings
        self._has_vision = image_token is not None
        self.end_texts = tuple(end_texts)
        self.end_pattern = any_of(end_texts)
        self.template = ChatTemplate(
            tokenizer, settings.chat_template_kwargs, has_vision=self._has_vision
        )
        self.thoughts = ThoughtSyntax.find(self.template)
        self.turns = TurnFormat.find(self.template, self.thoughts)
        self.prerendered = PrerenderedText(self.template, self.turns, end_texts)

        # Only the template may put these tokens into a prompt.
        self._reserved = set(self.turns.markers)
        self._reserved.update(filter(None, [tokenizer.bos_token, image_token]))
        self._reserved.update(end for end in end_texts if end in self.template.marker_ids)
        self._reserved_pattern = any_of(self._reserved)
        self._reserved_or_special_pattern = any_of(self._reserved | self.template.special)

    # Prompts.

    def prompt(self, chat: ChatRequest) -> str:
        """Return the text after which the model is to write its reply."""
        if self.is_plain(chat):
            paragraphs = (self._system_text(chat), str(chat.prompt))
            return "\n\n".join(filter(None, paragraphs))
        if is_prefilled(chat):
            return self._write(chat, add_generation_prompt=False, continue_final_message=True)
        return self._write(chat, add_generation_prompt=True)

    def is_plain(self, chat: ChatRequest) -> bool:
        """Return whether the prompt goes to the model as it is, after any system message."""
        if self.template.source and not self._settings.plain_text:
            return False
        if not isinstance(chat.prompt, str) or chat.tools:
            return False
        if not self._system_text(chat):
            return True
        # In text that is already rendered, a system message needs a turn of its own.
        return self.prerendered_index(chat) is None

    def _system_text(self, chat: ChatRequest) -> str | None:
        return chat.system or self._settings.system

    def _write(self, chat: ChatRequest, **options: Any) -> str:
        """Return the text of a conversation. `options` are those of `apply_chat_template`."""
        index = self.prerendered_index(chat)
        if index is None:
            return self._apply_template(chat, **options)
        return self._write_around_prerendered(chat, index, **options)

    def _apply_template(self, chat: ChatRequest, **options: Any) -> str:
        messages = self._messages_for_template(chat)
        order = self._order_for(chat, messages)
        messages = order.with_system_in_place(messages)
        tools = self._escape_nested(list(chat.tools))
        uses_tools = bool(tools) or any(map(_is_call_or_result, messages))
        if uses_tools and not self.tool_format.is_native:
            messages = as_plain_text(messages, tools, takes_system=self.turns.takes_system)
        else:
            options["tools"] = tools or None
        return self.template.apply(order.without_repeats(messages), chat.template_kwargs, **options)

    def _order_for(self, chat: ChatRequest, messages: list[Message]) -> RoleOrder:
        """Return the rules to fit the messages to. Most go to the template as they are."""
        # An HTTP client cannot know the template's rules. Only its requests have an id.
        if chat.id:
            return self._role_order
        # The transcripts of such clients have several system messages, and none may get lost.
        has_later_system = any(message["role"] == "system" for message in messages[1:])
        if has_later_system and not self._role_order.shows_later_system:
            return self._role_order
        return ANY_ORDER

    @cached_property
    def _role_order(self) -> RoleOrder:
        return RoleOrder.find(self.template)

    def _messages_for_template(self, chat: ChatRequest) -> list[Message]:
        given = chat.with_system(as_messages(chat.prompt))
        messages = [self._prepare(message) for message in given]
        if is_prefilled(chat):
            # The model goes on from this very text, so its thoughts stay where they are.
            messages[-1] = self._escape_nested(given[-1])
        if not self._has_vision and images_in(messages):
            raise BadRequest(
                "has an image, and this model is used for text only. Choose one that sees"
            )
        return self._settings.with_system(messages)

    def _prepare(self, message: Message) -> Message:
        if message["role"] == "assistant":
            message = self.thoughts.for_template(message)
        elif message["role"] == "tool":
            message = self._prepare_tool_result(message)
        return self._escape_nested(message)

    # Escaping, so that no message can begin or end a turn.

    def escape(self, text: str) -> str:
        """Break up each marker of turns, so that the tokenizer reads it as ordinary text."""
        return self._reserved_pattern.sub(_break_marker, text)

    def _escape_nested(self, value: Any) -> Any:
        """Escape every text in a value. A template also writes thoughts, and a call's arguments."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, list):
            return [self._escape_nested(item) for item in value]
        if isinstance(value, dict):
            return {
                self._escape_nested(key): self._escape_nested(item) for key, item in value.items()
            }
        return value

    # Replies.

    @property
    def answer_end(self) -> str | None:
        """The end token with which the template ends an answer, if it has one."""
        return next((end for end in self.turns.answer_ends if end in self.end_texts), None)

    def hidden_markers(self) -> dict[str, int]:
        """Return the markers that a reply's text leaves out, with their token ids.

        A reply keeps its tags, such as <think>, also where they are special tokens.
        """
        hidden = set(self._reserved)
        for name in ("pad_token", "unk_token", "sep_token", "cls_token", "mask_token"):
            hidden.add(getattr(self.template.tokenizer, name))
        hidden -= set(self.thoughts.markers(self.template))
        return {text: token for text, token in self.template.marker_ids.items() if text in hidden}

    def without_framing(self, text: str) -> str:
        """Remove what the template puts around every finished answer, such as "</assistant>"."""
        closing = self.end_pattern.split(self.turns.reply_closing)[0]
        visible_closing = self._reserved_pattern.sub("", closing).rstrip()
        text = text.removesuffix(closing).removesuffix(visible_closing)
        for marker in self.template.markers.findall(closing):
            text = text.removesuffix(marker)
        if self.thoughts.has_channels and self.thoughts.closing in self.template.marker_ids:
            return text.removeprefix(self.thoughts.closing)
        return text

    def opens_thoughts(self, chat: ChatRequest, prompt: str) -> bool:
        """Return whether a reply to this prompt begins in the middle of its thoughts."""
        thoughts = self.thoughts
        if prompt.rstrip().endswith(thoughts.opening):
            return True
        if self.is_plain(chat) or not self.turns.generation_prompt:
            return False
        reply_so_far = between(prompt, self.turns.generation_prompt).lstrip()
        return reply_so_far.startswith(thoughts.opening) and thoughts.closing not in reply_so_far

    def conversation_with(self, chat: ChatRequest, reply: Message) -> str:
        """Return the text of the request's conversation with a finished reply at its end."""
        messages = [*as_messages(chat.prompt), reply]
        return self._write(replace(chat, prompt=messages, continues=False))

    def finished_reply(self, chat: ChatRequest, prompt: str, reply: Message) -> str | None:
        """Return the reply as the template writes it after `prompt`, up to its end token.

        Return None if the template refuses the reply, or changes the prompt once a reply follows.
        """
        try:
            whole = self.conversation_with(chat, reply)
        except BadRequest:
            return None
        if not whole.startswith(prompt) or whole == prompt:
            return None
        text = whole.removeprefix(prompt)
        end = self.end_pattern.search(text)
        if end is None:
            return text
        return text[: end.end()]

    # Tools.

    @cached_property
    def tool_format(self) -> ToolFormat:
        """How this model is shown tools, and how it writes calls."""
        return ToolFormat.find(self.template, self.end_texts)

    def _prepare_tool_result(self, message: Message) -> Message:
        content = self._reserved_or_special_pattern.sub(_break_marker, message["content"])
        if message.get("images") and not self._has_vision:
            # The image is the tool's doing, so it must not end the episode.
            return message | {"content": content.replace(IMAGE_MARK, "[image]"), "images": []}
        return message | {"content": content}

    # Questions that are already rendered.

    def prerendered_index(self, chat: ChatRequest) -> int | None:
        """Return the index of the first question if its text is a rendered prompt, or else None."""
        # Only an HTTP client's request has an id, and its text is never taken as rendered.
        if chat.id or not self.template.source:
            return None
        messages = as_messages(chat.prompt)
        index = 1 if messages[0]["role"] == "system" else 0
        if index == len(messages) or messages[index]["role"] != "user":
            return None
        text = messages[index]["content"]
        if self.prerendered.recognises(text):
            return index
        if not self._settings.plain_text:
            self.prerendered.refuse_foreign(text)
        return None

    def _write_around_prerendered(self, chat: ChatRequest, index: int, **options: Any) -> str:
        """Let the template add a system message, tools and later turns to a rendered question."""
        messages = as_messages(chat.prompt)
        rendered = self.prerendered.as_prompt(messages[index]["content"])

        # The template writes the conversation with a sample question in the rendered one's place.
        sample = [*messages[:index], chat_message("user", QUESTION), *messages[index + 1 :]]
        sample_text = self._apply_template(replace(chat, prompt=sample), **options)
        head, _, tail = sample_text.partition(QUESTION)

        # The text gets the system message unless it has one of its own.
        system = self._settings.with_system(chat.with_system(sample))[0]["content"]
        if rendered.startswith(self.turns.head) and system not in rendered:
            rendered = head + rendered.removeprefix(self.turns.head)
        if index == len(messages) - 1:
            return rendered

        if not tail.startswith(self.turns.reply_opening):
            raise BadRequest(
                "is already rendered by the chat template, so that no message can be added to it"
            )
        later_turns = tail.removeprefix(self.turns.reply_opening)
        return rendered.removesuffix(self.thoughts.preamble(rendered)) + later_turns


def is_prefilled(chat: ChatRequest) -> bool:
    """Return whether the model is to continue the request's last message, which is its own."""
    last = as_messages(chat.prompt)[-1]
    return chat.continues and last["role"] == "assistant" and not last.get("tool_calls")


def _is_call_or_result(message: Message) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


def _break_marker(match: re.Match[str]) -> str:
    marker = match[0]
    return marker[0] + ZERO_WIDTH_SPACE + marker[1:]
