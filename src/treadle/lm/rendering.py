"""Between text and token ids."""

import contextlib
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from treadle.errors import BadRequest, ContextFull
from treadle.lm.models import ModelFiles
from treadle.lm.settings import PromptSettings
from treadle.lm.tool_formats import Parsed, ToolFormat, as_plain_text
from treadle.lm.vision import Eyes
from treadle.tasks.chat import ChatRequest
from treadle.tasks.images import inlined
from treadle.tasks.messages import IMAGE_MARK, Message, as_messages, content_parts, images_in

RETRY_IMAGE_SECONDS = 60
LONGEST_TOKEN = 100  # characters, on average. A longer prompt is refused without the time that encoding it takes


@dataclass(frozen=True)
class Rendered:
    text: str  # as the template writes it
    tokens: list[int]  # with earlier replies as they were sampled, which may be spelt otherwise
    images: list[str] = field(default_factory=list)  # data URLs
    sources: list[str] = field(default_factory=list)  # as the messages name them


class Renderer:
    def __init__(self, files: ModelFiles, settings: PromptSettings, eyes: Eyes | None = None) -> None:
        self._eyes, self._failures = eyes, dict[str, tuple[float, str]]()  # by source: until when, and why
        self.tokenizer, self.end_tokens, self._settings = files.tokenizer, files.end_tokens, settings
        self.context = min(filter(None, (settings.max_context, files.context, 2**31)))
        self._end_texts = list(filter(None, (self.spell([token]) for token in sorted(self.end_tokens))))
        specials = [own.content for own in self.tokenizer.added_tokens_decoder.values() if own.special]
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")

    @cached_property
    def tool_format(self) -> ToolFormat:
        has_parser = bool(getattr(self.tokenizer, "response_template", None))
        return ToolFormat.find(self._apply, self._end_texts, has_parser=has_parser)

    def render(self, chat: ChatRequest, earlier: Sequence[Rendered] = ()) -> Rendered:
        """If the prompt continues an earlier call, that call's own ids are kept, so that its prefix is shared."""
        if is_plain := self._is_plain(chat):
            text = "\n\n".join(filter(None, (self._settings.system, str(chat.prompt))))
        else:
            prefilled = is_prefilled(chat)
            text = self._chat(chat, add_generation_prompt=not prefilled, continue_final_message=prefilled)
        text += chat.lead
        if len(text) > LONGEST_TOKEN * self.context:
            raise ContextFull(f"has {len(text):,} characters, and the context holds {self.context} tokens")
        lacks_start = bool(self._eyes and not text.startswith(self.tokenizer.bos_token or ""))  # as processors decide
        special = is_plain or lacks_start
        fresh = self._encode(text, special=special)
        try:
            sources = images_in(chat.prompt) if self._eyes else []
            for before in sorted(earlier, key=lambda before: -len(before.text)):
                if text.startswith(before.text) and sources[: len(before.sources)] == before.sources:
                    start, rest = self._encode(before.text, special=special), self._encode(text[len(before.text) :])
                    if self.spell(start + rest) == self.spell(fresh):  # some tokenizers add a space at a seam
                        new = list(map(self.inlined, sources[len(before.sources) :]))
                        return Rendered(text, before.tokens + self._shown(rest, new), before.images + new, sources)
            images = list(map(self.inlined, sources))
            return Rendered(text, self._shown(fresh, images), images, sources)
        except ValueError as error:
            raise BadRequest(f"has an image that {error}") from None

    def inlined(self, source: str) -> str:
        """An address may show another picture each time. One that hangs must not hold up each episode in turn."""
        self._failures = {name: own for name, own in self._failures.items() if own[0] > time.monotonic()}
        if source not in self._failures:
            try:
                return inlined(source, self._settings.image_hosts)
            except ValueError as error:
                self._failures[source] = time.monotonic() + RETRY_IMAGE_SECONDS, str(error)
        raise ValueError(self._failures[source][1])

    def _shown(self, tokens: list[int], images: list[str]) -> list[int]:
        """With each image in the place that the template left for it."""
        if not (self._eyes and images):
            return tokens
        if tokens.count(self._eyes.token) != len(images):
            raise ValueError("the chat template has no place for")
        spellings = map(self._eyes.spell, images)
        return [own for token in tokens for own in (next(spellings) if token == self._eyes.token else [token])]

    def continuations(self, chat: ChatRequest, prompt: Rendered, sampled: list[int], reply: Message) -> list[Rendered]:
        """The texts that stand for these tokens in a later prompt. A template writes a tool call in its own way."""
        texts = [self._spell_after(prompt.tokens, sampled, special=True)]
        if sampled[-1] in self.end_tokens and (reply.get("tool_calls") or reply["content"] != reply["content"].strip()):
            with contextlib.suppress(BadRequest):
                texts.append(self._written(chat, prompt, reply))
        tokens = prompt.tokens + sampled
        return [replace(prompt, text=prompt.text + text, tokens=tokens) for text in dict.fromkeys(texts)]

    def demonstrated(self, chat: ChatRequest, prompt: Rendered, reply: Message) -> list[int]:
        """What the model would have to sample to give this reply."""
        if self._is_plain(chat):
            return [*self._encode(reply["content"]), *sorted(self.end_tokens)[:1]]
        return self._encode(self._written(chat, prompt, reply))

    def _is_plain(self, chat: ChatRequest) -> bool:
        wants_plain = self._settings.plain_text or not self.tokenizer.chat_template
        return isinstance(chat.prompt, str) and not chat.tools and wants_plain

    def _written(self, chat: ChatRequest, prompt: Rendered, reply: Message) -> str:
        """By the template, up to its end token."""
        whole = self._chat(replace(chat, prompt=[*as_messages(chat.prompt), reply]), add_generation_prompt=False)
        if not whole.startswith(prompt.text) or whole == prompt.text:
            raise BadRequest("has a reply that the chat template writes otherwise than it asks for one")
        text = whole[len(prompt.text) :]
        return text[: max((text.rfind(end) + len(end) for end in self._end_texts if end in text), default=None)]

    def reply_text(self, context: list[int], sampled: list[int], stop: Sequence[str], *, special: bool = False) -> str:
        """Without the end token or a stop string."""
        body = sampled[:-1] if sampled and sampled[-1] in self.end_tokens else sampled
        text = self._spell_after(context, body, special=special)
        return text[: min((text.find(string) for string in stop if string in text), default=len(text))]

    def read_calls(
        self, chat: ChatRequest, context: list[int], sampled: list[int], stop: Sequence[str]
    ) -> Parsed | None:
        """None if the reply has a call that cannot be read."""
        form = self.tool_format
        try:
            if form.is_native and getattr(self.tokenizer, "response_template", None):
                prefix = _without_images(context)
                message = self.tokenizer.parse_response(sampled, prefix=prefix, tools=list(chat.tools))
                calls = [(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
                reasoning = next(filter(None, map(message.get, ("reasoning_content", "thinking", "reasoning"))), None)
                parsed = Parsed(message.get("content") or "", calls, reasoning)
            else:
                assert form.json_calls
                parsed = form.json_calls.parse(self.reply_text(context, sampled, stop, special=True))
            json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()  # or no later prompt could hold it
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        is_sound = all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in parsed.calls)
        return parsed._replace(text=self._special.sub("", parsed.text)) if is_sound else None

    def spell(self, tokens: Sequence[int], *, special: bool = True) -> str:
        ids = _without_images(tokens)
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def _encode(self, text: str, *, special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def _spell_after(self, context: list[int], tokens: list[int], *, special: bool) -> str:
        """Decoded alone, tokens can lose their leading space."""
        before, both = (self.spell(context[-4:] + more, special=special) for more in ([], tokens))
        return both[len(before) :] if both.startswith(before) else self.spell(tokens, special=special)

    def _chat(self, chat: ChatRequest, **options: Any) -> str:
        messages = [self._defused(m) if m["role"] == "tool" else m for m in as_messages(chat.prompt)]
        if not self._eyes and images_in(messages):
            raise BadRequest("has an image, and this model is used for text only. Choose one that sees")
        messages = self._settings.with_system(messages)
        uses_tools = chat.tools or any(m["role"] == "tool" or m.get("tool_calls") for m in messages)
        if uses_tools and not self.tool_format.is_native:
            return self._apply(as_plain_text(messages, chat.tools), **options)
        return self._apply(messages, tools=list(chat.tools) or None, **options)

    def _defused(self, result: Message) -> Message:
        """A tool's output stays text, and cannot end a turn: a space of no width breaks up each special token."""
        content = self._special.sub(lambda found: _broken(found[0]), result["content"])
        if result.get("images") and not self._eyes:  # the tool's doing, which must not end the episode
            return result | {"content": content.replace(IMAGE_MARK, "[image]"), "images": []}
        return result | {"content": content}

    def _in_parts(self, message: Message, eyes: Eyes) -> Message:
        """As the templates of models that see want it."""
        message = message | {"content": message["content"].replace(eyes.placeholder, _broken(eyes.placeholder))}
        return message | {"content": content_parts(message, lambda _: {"type": "image"})}

    def _apply(self, messages: list[Message], **options: Any) -> str:
        """The messages of its errors continue "the prompt ..."."""
        if not self.tokenizer.chat_template:
            raise BadRequest(
                "is a list of messages, but the model has no chat template. "
                "Use plain-text prompts, or the model's instruction-tuned version"
            )
        messages = [self._in_parts(message, self._eyes) for message in messages] if self._eyes else messages
        try:
            options |= self._settings.chat_template_kwargs | {"tokenize": False}
            (text := self.tokenizer.apply_chat_template(messages, **options)).encode()
        except Exception as error:  # a template is a program, which a client's messages can fail in any way
            raise BadRequest(f"was refused by the model's chat template ({error}). Mend its messages") from None
        return text


def _broken(token: str) -> str:
    return f"{token[0]}\u200b{token[1:]}"


def _without_images(tokens: Sequence[int]) -> list[int]:
    return [token for token in tokens if token >= 0]


def is_prefilled(chat: ChatRequest) -> bool:
    last = as_messages(chat.prompt)[-1]
    return chat.continues and last["role"] == "assistant" and not last.get("tool_calls")
