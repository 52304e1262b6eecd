"""Writes a given reply as the model would have to write it, for supervised learning.

Applying the template to the whole conversation is not enough. A template writes a finished reply as
history, and often drops its thoughts or changes the tags with which the prompt ended.
"""

from dataclasses import replace
from typing import NamedTuple

from treadle.errors import BadRequest
from treadle.lm.templates.template import (
    QUESTION,
    THOUGHT,
    between,
    chat_message,
    common_prefix,
)
from treadle.lm.templates.thoughts import without_thoughts
from treadle.lm.templates.writing import PromptWriter
from treadle.tasks.chat import ChatRequest
from treadle.tasks.messages import Message, as_messages

# The template variables that turn thinking on and off.
THINKING_SWITCHES = ("enable_thinking", "thinking")


class SupervisedPair(NamedTuple):
    """A prompt, the reply that is trained on after it, and the reply's end token if it is known."""

    prompt: str
    reply: str
    end: str | None

    def with_lead_in_prompt(self, lead: str) -> "SupervisedPair":
        """Move the reply's given beginning into the prompt, so that only the rest is trained on."""
        if not lead.strip():
            return self
        if lead not in self.reply:
            # The template may have trimmed it.
            lead = lead.strip()
        if lead not in self.reply:
            return self
        split_at = self.reply.index(lead) + len(lead)
        return SupervisedPair(self.prompt + self.reply[:split_at], self.reply[split_at:], self.end)


class SupervisedWriter:
    """Writes the prompts and replies of transcripts, in the template of a `PromptWriter`."""

    def __init__(self, writer: PromptWriter) -> None:
        self._writer = writer
        self._template = writer.template
        self._thoughts = writer.thoughts
        self._turns = writer.turns

    def write(self, chat: ChatRequest, reply: Message) -> SupervisedPair:
        """Return the texts of a request's prompt and of the reply to it.

        A reply with thoughts follows the prompt that asks for them. If the template has no switch
        for that, the prompt loses its empty thoughts.
        """
        if self.needs_thinking_on(chat, reply):
            switches = dict.fromkeys(THINKING_SWITCHES, True)
            chat = replace(chat, template_kwargs=chat.template_kwargs | switches)
        prompt = self._writer.prompt(chat)
        content, given_end = self._split_off_end(reply["content"])
        reply = reply | {"content": content}

        if self._writer.is_plain(chat):
            return SupervisedPair(prompt, self._verbatim_reply(prompt, reply), given_end)
        if self._is_prerendered(chat, prompt, reply, given_end):
            end = given_end or self._usual_end(reply)
            return SupervisedPair(prompt, self._verbatim_reply(prompt, reply), end)
        return self._write_in_template(chat, prompt, reply)

    def needs_thinking_on(self, chat: ChatRequest, reply: Message) -> bool:
        """Return whether the reply has thoughts for which the template by default has no room."""
        closing = self._thoughts.closing
        if closing not in self._turns.preamble:
            return False
        if self._writer.is_plain(chat) or self._is_thinking_off(chat):
            return False
        split = self._thoughts.split(reply)
        if split is None or not split.thoughts:
            return False
        return closing in self._thoughts.preamble(self._writer.prompt(chat))

    def _is_thinking_off(self, chat: ChatRequest) -> bool:
        variables = self._template.variables | chat.template_kwargs
        return any(variables.get(name) is False for name in THINKING_SWITCHES)

    def _is_prerendered(
        self, chat: ChatRequest, prompt: str, reply: Message, given_end: str | None
    ) -> bool:
        """Return whether the reply follows a rendered prompt, and is itself rendered already."""
        last_index = len(as_messages(chat.prompt)) - 1
        if self._writer.prerendered_index(chat) != last_index or reply.get("tool_calls"):
            return False
        if given_end:
            return True
        # If the prompt goes on past its request for a reply, it holds the reply's beginning.
        before_preamble = prompt.removesuffix(self._thoughts.preamble(prompt))
        return not before_preamble.rstrip().endswith(self._turns.generation_prompt.strip())

    def _verbatim_reply(self, prompt: str, reply: Message) -> str:
        """Return the reply as the row has it, but without an opening tag that the prompt has."""
        text = reply["content"]
        split = self._thoughts.split(reply)
        if split and split.answer == text:
            # Its thoughts are in a field.
            text = split.tagged_thoughts + text
        opening = self._thoughts.opening
        preamble = self._thoughts.preamble(prompt)
        if preamble.strip() == opening and text.lstrip().startswith(opening):
            return self._thoughts.after_opening(preamble, text)
        return text

    def _write_in_template(self, chat: ChatRequest, prompt: str, reply: Message) -> SupervisedPair:
        preamble = self._thoughts.preamble(prompt)
        before_preamble = prompt.removesuffix(preamble)
        prompt_closes_thoughts = self._thoughts.closing in preamble

        split = self._thoughts.split(reply)
        is_turned_off = prompt_closes_thoughts and self._is_thinking_off(chat)
        if split and (is_turned_off or not split.thoughts):
            reply = without_thoughts(reply, split)
            split = None

        text = self._reply_with_thoughts(chat, before_preamble, reply)
        text, end = self._cut_at_end(text, reply)
        if split and prompt_closes_thoughts:
            return SupervisedPair(before_preamble, text, end)
        return SupervisedPair(prompt, self._thoughts.after_preamble(preamble, text), end)

    def _reply_with_thoughts(self, chat: ChatRequest, prompt: str, reply: Message) -> str:
        """Return the template's text for the reply, with any thoughts that it drops put back."""
        thoughts = self._thoughts
        text = self._reply_text(chat, prompt, reply)
        split = thoughts.split(reply)
        if split is None:
            return text

        answer_only = without_thoughts(reply, split)
        with_sample_thought = self._reply_text(chat, prompt, answer_only | {"thinking": THOUGHT})
        if THOUGHT in with_sample_thought:
            # The template keeps thoughts. Some put empty ones before the real ones.
            after_empty = thoughts.without_empty_thoughts(text)
            if after_empty.startswith(thoughts.opening):
                return after_empty
            if thoughts.field or not self._has_marker_before_thoughts(text):
                return text

        answer = thoughts.without_empty_thoughts(self._reply_text(chat, prompt, answer_only))
        if thoughts.has_channels:
            return split.tagged_thoughts + answer
        return self._writer.escape(split.tagged_thoughts) + answer

    def _has_marker_before_thoughts(self, text: str) -> bool:
        """Return whether the thoughts stand within the tags of the answer, as in Command R."""
        before_thoughts, opening, _ = text.partition(self._thoughts.opening)
        return bool(opening and self._template.markers.search(before_thoughts))

    def _reply_text(self, chat: ChatRequest, prompt: str, reply: Message) -> str:
        """Return all that the template writes for the reply. `prompt` comes without a preamble."""
        whole = self._writer.conversation_with(chat, reply)
        if whole.startswith(prompt) and whole != prompt:
            return whole.removeprefix(prompt)

        # The template writes earlier messages in another way once a reply follows, or does not
        # begin a reply quite as it asks for one. So the reply is written after a sample question,
        # where its start can be found.
        sample = replace(chat, prompt=[chat_message("user", QUESTION)])
        text = between(self._writer.conversation_with(sample, reply), QUESTION)
        start = len(common_prefix(text, self._turns.reply_opening))
        # Two different markers may begin alike, and the reply must not start inside one.
        for marker in self._template.markers.finditer(text):
            if marker.start() < start < marker.end():
                start = marker.start()
        if not text[start:]:
            raise BadRequest("has a reply that the model's chat template leaves out")
        return text[start:]

    def _cut_at_end(self, text: str, reply: Message) -> tuple[str, str | None]:
        """Return the template's text for a reply up to the end of its turn, and that end token."""
        end = self._writer.end_pattern.search(text)
        if end:
            return text[: end.start()], end[0]
        if self._turns.answer_ends:
            return text, self._usual_end(reply)
        return text.removesuffix(self._turns.reply_closing), None

    def _usual_end(self, reply: Message) -> str | None:
        has_native_calls = reply.get("tool_calls") and self._writer.tool_format.is_native
        if has_native_calls and self._turns.call_end in self._writer.end_texts:
            return self._turns.call_end
        return self._writer.answer_end

    def _split_off_end(self, text: str) -> tuple[str, str | None]:
        """Return a reply without the end tokens after it, and the first of these.

        Data that was prepared for another trainer often has some after each answer.
        """
        end_texts = self._writer.end_texts
        first_end = None
        while text.rstrip().endswith(end_texts):
            text = text.rstrip()
            first_end = next(end for end in end_texts if text.endswith(end))
            text = text.removesuffix(first_end)
        return text, first_end
