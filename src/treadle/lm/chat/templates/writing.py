"""Writes prompts and replies as text, in a model's chat template."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from treadle.errors import BadRequest
from treadle.lm.chat.templates.prerendered import Prerendered
from treadle.lm.chat.templates.template import QUESTION, THOUGHT, Template, any_of, between, said
from treadle.lm.chat.templates.thoughts import ThoughtFormat, without_thoughts
from treadle.lm.chat.templates.turns import TurnFormat
from treadle.lm.chat.tool_formats import ToolFormat, as_plain_text
from treadle.lm.settings import PromptSettings
from treadle.tasks.chat import ChatRequest
from treadle.tasks.messages import IMAGE_MARK, Message, as_messages, images_in

THINKING_SWITCHES = ("enable_thinking", "thinking")  # template variables


class Writer:
    """The messages of its errors continue "the prompt ..." or "the transcript ..."."""

    def __init__(
        self,
        tokenizer: Any,
        settings: PromptSettings,
        end_texts: Collection[str],
        image_token: str | None,
    ) -> None:
        """`image_token` is None for a model that is used for text only."""
        self._settings = settings
        self._end_texts = end_texts
        self._sees = image_token is not None
        self.template = Template(tokenizer, settings.chat_template_kwargs, sees=self._sees)
        self.thoughts = ThoughtFormat.find(self.template)
        self.turns = TurnFormat.find(self.template, self.thoughts)
        self.prerendered = Prerendered(self.template, self.turns, end_texts)
        self._ends = any_of(end_texts)

        # The tokens that only the template may put into a prompt.
        self.reserved = {*self.turns.markers, *filter(None, [tokenizer.bos_token, image_token])}
        self.reserved |= set(end_texts) & self.template.marker_ids.keys()
        self._reserved = any_of(self.reserved)
        self._reserved_or_special = any_of(self.reserved | self.template.special)

    @cached_property
    def tool_format(self) -> ToolFormat:
        has_parser = bool(getattr(self.template.tokenizer, "response_template", None))
        return ToolFormat.find(self.template.apply, self._end_texts, has_parser=has_parser)

    @property
    def answer_end(self) -> str | None:
        """The end token with which the template ends an answer, if it has one."""
        return next((end for end in self.turns.answer_ends if end in self._end_texts), None)

    def is_plain(self, chat: ChatRequest) -> bool:
        """Whether the prompt goes to the model as it is, after any system message."""
        wants_plain = self._settings.plain_text or not self.template.source
        if not wants_plain or not isinstance(chat.prompt, str) or chat.tools:
            return False
        has_system = bool(chat.system or self._settings.system)
        return (
            not has_system or self._rendered_place(chat) is None
        )  # in rendered text it needs a turn of its own

    def prompt(self, chat: ChatRequest) -> str:
        if self.is_plain(chat):
            return "\n\n".join(
                filter(None, (chat.system or self._settings.system, str(chat.prompt)))
            )
        if is_prefilled(chat):
            return self._conversation(
                chat, add_generation_prompt=False, continue_final_message=True
            )
        return self._conversation(chat, add_generation_prompt=True)

    def opens_thoughts(self, chat: ChatRequest, prompt: str) -> bool:
        """Whether a reply to this prompt begins in the middle of its thoughts."""
        thoughts = self.thoughts
        if prompt.rstrip().endswith(thoughts.opening):
            return True
        if self.is_plain(chat) or not self.turns.generation_prompt:
            return False
        begun = between(prompt, self.turns.generation_prompt).lstrip()
        return begun.startswith(thoughts.opening) and thoughts.closing not in begun

    def finished_reply(self, chat: ChatRequest, prompt: str, reply: Message) -> str | None:
        """The reply as the template writes it after `prompt`, if it does, up to its end token."""
        try:
            whole = self._conversation(
                replace(chat, prompt=[*as_messages(chat.prompt), reply], continues=False)
            )
        except BadRequest:
            return None
        if not whole.startswith(prompt) or whole == prompt:
            return None
        text = whole[len(prompt) :]
        end = self._ends.search(text)
        return text[: end.end()] if end else text

    def needs_thinking_on(self, chat: ChatRequest, reply: Message) -> bool:
        """Whether the reply has thoughts that its prompt leaves no room for, although nobody has turned them off."""
        if (
            self.thoughts.closing not in self.turns.preamble
            or self.is_plain(chat)
            or self._is_thinking_off(chat)
        ):
            return False
        thinking = self.thoughts.split(reply)
        return bool(
            thinking and thinking.thoughts
        ) and self.thoughts.closing in self.thoughts.preamble(self.prompt(chat))

    def lesson(self, chat: ChatRequest, reply: Message) -> tuple[str, str, str | None]:
        """What supervised learning teaches: the prompt, the reply's text, and the token that ends it, if one is known.

        A reply with thoughts is taught after the prompt that asks for them. If the template has no switch for that,
        the prompt loses its empty thoughts.
        """
        if self.needs_thinking_on(chat, reply):
            chat = replace(
                chat, template_kwargs=chat.template_kwargs | dict.fromkeys(THINKING_SWITCHES, True)
            )
        prompt = self.prompt(chat)
        given, given_end = self._without_end(reply["content"])
        reply = reply | {"content": given}
        if self.is_plain(chat):
            return prompt, self._plain_reply(prompt, reply), given_end
        preamble = self.thoughts.preamble(prompt)
        before_preamble = prompt.removesuffix(preamble)
        if self._rendered_place(chat) == len(as_messages(chat.prompt)) - 1 and not reply.get(
            "tool_calls"
        ):
            is_begun = not before_preamble.rstrip().endswith(self.turns.generation_prompt.strip())
            if given_end or is_begun:  # the reply is rendered too
                return prompt, self._plain_reply(prompt, reply), given_end or self._usual_end(reply)

        is_closed = self.thoughts.closing in preamble
        thinking = self.thoughts.split(reply)
        if thinking and (not thinking.thoughts or (is_closed and self._is_thinking_off(chat))):
            reply = without_thoughts(reply, thinking)
            thinking = None
        text, end = self._cut_at_end(self._reply_with_thoughts(chat, before_preamble, reply), reply)
        if is_closed and thinking:
            return before_preamble, text, end
        return prompt, self.thoughts.after_preamble(preamble, text), end

    def without_framing(self, text: str) -> str:
        """A finished reply's text, without what the template puts around every answer, such as "</assistant>"."""
        closing = self._ends.split(self.turns.reply_closing)[0]
        text = text.removesuffix(closing).removesuffix(self._reserved.sub("", closing).rstrip())
        for marker in self.template.markers.findall(closing):
            text = text.removesuffix(marker)
        if self.thoughts.has_channels and self.thoughts.closing in self.template.marker_ids:
            return text.removeprefix(self.thoughts.closing)
        return text

    def defused(self, text: str) -> str:
        """Text that cannot begin or end a turn: a space of no width breaks up each marker."""
        return self._reserved.sub(lambda found: _broken(found[0]), text)

    def _is_thinking_off(self, chat: ChatRequest) -> bool:
        variables = self.template.variables | chat.template_kwargs
        return any(variables.get(name) is False for name in THINKING_SWITCHES)

    def _plain_reply(self, prompt: str, reply: Message) -> str:
        """The reply as the row has it, without a second tag where the prompt has opened the thoughts."""
        text = reply["content"]
        thinking = self.thoughts.split(reply)
        if thinking and thinking.answer == text:  # its thoughts are in a field
            text = thinking.written + text
        preamble = self.thoughts.preamble(prompt)
        if preamble.strip() == self.thoughts.opening and text.lstrip().startswith(
            self.thoughts.opening
        ):
            return self.thoughts.after_opening(preamble, text)
        return text

    def _reply_with_thoughts(self, chat: ChatRequest, prompt: str, reply: Message) -> str:
        """Many templates drop the thoughts from a finished reply, although the model must write them."""
        text = self._reply_text(chat, prompt, reply)
        thinking = self.thoughts.split(reply)
        if thinking is None:
            return text
        bare = without_thoughts(reply, thinking)
        if THOUGHT in self._reply_text(chat, prompt, bare | {"thinking": THOUGHT}):
            after_empty = self.thoughts.without_empty_thoughts(
                text
            )  # some put those before the real ones
            if after_empty.startswith(self.thoughts.opening):
                return after_empty
            # Command R would write them within the tags of its answer.
            before_thoughts, opening, _ = text.partition(self.thoughts.opening)
            if self.thoughts.field or not (
                opening and self.template.markers.search(before_thoughts)
            ):
                return text
        answer = self.thoughts.without_empty_thoughts(self._reply_text(chat, prompt, bare))
        written = thinking.written if self.thoughts.has_channels else self.defused(thinking.written)
        return written + answer

    def _reply_text(self, chat: ChatRequest, prompt: str, reply: Message) -> str:
        """All that the template writes for the reply. `prompt` has no tags of thoughts at its end."""
        whole = self._conversation(
            replace(chat, prompt=[*as_messages(chat.prompt), reply], continues=False)
        )
        if whole.startswith(prompt) and whole != prompt:
            return whole[len(prompt) :]

        # The template writes earlier messages in another way once a reply follows, or does not begin a reply quite as
        # it asks for one. So the reply is written after a sample question, where its start can be found.
        whole = self._conversation(
            replace(chat, prompt=[said("user", QUESTION), reply], continues=False)
        )
        text = between(whole, QUESTION)
        start = len(commonprefix([text, self.turns.reply_opening]))  # noqa: RUF071 (they are not paths)
        for marker in self.template.markers.finditer(text):
            if marker.start() < start < marker.end():
                start = marker.start()
        if not text[start:]:
            raise BadRequest("has a reply that the model's chat template leaves out")
        return text[start:]

    def _cut_at_end(self, text: str, reply: Message) -> tuple[str, str | None]:
        end = self._ends.search(text)
        if end:
            return text[: end.start()], end[0]
        if self.turns.answer_ends:
            return text, self._usual_end(reply)
        return text.removesuffix(self.turns.reply_closing), None

    def _usual_end(self, reply: Message) -> str | None:
        if (
            reply.get("tool_calls")
            and self.tool_format.is_native
            and self.turns.call_end in self._end_texts
        ):
            return self.turns.call_end
        return self.answer_end

    def _without_end(self, text: str) -> tuple[str, str | None]:
        """Data that was prepared for another trainer often has end tokens after each answer. It gives the first."""
        first_end = None
        while text.rstrip().endswith(tuple(self._end_texts)):
            first_end = next(end for end in self._end_texts if text.rstrip().endswith(end))
            text = text.rstrip().removesuffix(first_end)
        return text, first_end

    def _rendered_place(self, chat: ChatRequest) -> int | None:
        """The place of the first question, if its text is a rendered prompt. An HTTP client's text never is."""
        messages = as_messages(chat.prompt)
        place = 1 if messages[0]["role"] == "system" else 0
        if (
            chat.id
            or place == len(messages)
            or messages[place]["role"] != "user"
            or not self.template.source
        ):
            return None
        text = messages[place]["content"]
        if self.prerendered.recognises(text):
            return place
        if not self._settings.plain_text:
            self.prerendered.refuse_foreign(text)
        return None

    def _conversation(self, chat: ChatRequest, **options: Any) -> str:
        place = self._rendered_place(chat)
        if place is None:
            return self._apply(chat, **options)

        # The template writes what stands around the rendered text: a system message, tools, and later turns.
        messages = as_messages(chat.prompt)
        rendered = self.prerendered.as_prompt(messages[place]["content"])
        stand_in = [*messages[:place], said("user", QUESTION), *messages[place + 1 :]]
        head, _, tail = self._apply(replace(chat, prompt=stand_in), **options).partition(QUESTION)
        system = self._settings.with_system(chat.with_system(stand_in))[0]["content"]
        if (
            rendered.startswith(self.turns.head) and system not in rendered
        ):  # it has no system message of its own
            rendered = head + rendered.removeprefix(self.turns.head)
        if place == len(messages) - 1:
            return rendered
        if not tail.startswith(self.turns.reply_opening):
            raise BadRequest(
                "is already rendered by the chat template, so that no message can be added to it"
            )
        return rendered.removesuffix(self.thoughts.preamble(rendered)) + tail.removeprefix(
            self.turns.reply_opening
        )

    def _apply(self, chat: ChatRequest, **options: Any) -> str:
        given = chat.with_system(as_messages(chat.prompt))
        messages = [self._prepared(message) for message in given]
        if is_prefilled(chat):  # the model goes on from its very text, thoughts included
            messages[-1] = self._defused_within(given[-1])
        if not self._sees and images_in(messages):
            raise BadRequest(
                "has an image, and this model is used for text only. Choose one that sees"
            )
        messages = self._settings.with_system(messages)
        tools = self._defused_within(list(chat.tools))
        uses_tools = tools or any(
            message["role"] == "tool" or message.get("tool_calls") for message in messages
        )
        if uses_tools and not self.tool_format.is_native:
            messages = as_plain_text(messages, tools, takes_system=self.turns.takes_system)
            return self.template.apply(messages, chat.template_kwargs, **options)
        return self.template.apply(messages, chat.template_kwargs, tools=tools or None, **options)

    def _prepared(self, message: Message) -> Message:
        if message["role"] == "assistant":
            message = self.thoughts.for_template(message)
        if message["role"] == "tool":
            content = self._reserved_or_special.sub(
                lambda found: _broken(found[0]), message["content"]
            )
            message = message | {"content": content}
            if (
                message.get("images") and not self._sees
            ):  # the tool's doing, which must not end the episode
                message |= {"content": content.replace(IMAGE_MARK, "[image]"), "images": []}
        return self._defused_within(message)

    def _defused_within(self, value: Any) -> Any:
        """A template also writes a message's thoughts, and the names and arguments of its calls."""
        if isinstance(value, str):
            return self.defused(value)
        if isinstance(value, list):
            return [self._defused_within(item) for item in value]
        if isinstance(value, dict):
            return {
                self._defused_within(key): self._defused_within(item) for key, item in value.items()
            }
        return value


def _broken(token: str) -> str:
    return f"{token[0]}\u200b{token[1:]}"


def is_prefilled(chat: ChatRequest) -> bool:
    last = as_messages(chat.prompt)[-1]
    return chat.continues and last["role"] == "assistant" and not last.get("tool_calls")
