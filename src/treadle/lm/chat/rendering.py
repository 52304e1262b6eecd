"""Turns a chat request into prompt tokens, and sampled tokens into a reply.

A plain rollout uses two methods of `Renderer`. `render` applies the chat template and tokenizes the
result, and `reply_text` decodes what was sampled. Later turns, tool calls and supervised learning
each have a section of their own below these.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from treadle.errors import BadRequest, ContextFull
from treadle.lm.chat.images import PromptImages, without_images
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.vision import ImageEncoder
from treadle.lm.settings import PromptSettings
from treadle.lm.templates.supervised import SupervisedWriter
from treadle.lm.templates.template import any_of, chat_message
from treadle.lm.templates.tool_formats import (
    PARSE_ERRORS,
    ParsedReply,
    ToolFormat,
    parse_with_tokenizer,
)
from treadle.lm.templates.writing import PromptWriter
from treadle.tasks.chat import ChatRequest
from treadle.tasks.messages import Message

# Characters in a token, on average. A longer prompt is refused without the time it takes to encode.
LONGEST_TOKEN = 100
# This many tokens at the end of a prompt are enough to hold the template's request for a reply.
PROMPT_END_TOKENS = 64
UNLIMITED_CONTEXT = 2**31


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt that is ready for the engine.

    Attributes:
        text: The prompt as the chat template writes it.
        tokens: Its token ids. Earlier replies keep the ids that were sampled, which may differ from
            those that encoding `text` gives.
        images: The images as data URLs.
        sources: The same images as the messages name them.
    """

    text: str
    tokens: list[int]
    images: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)


NO_PREFIX = RenderedPrompt(text="", tokens=[])


class Renderer:
    """Applies one model's chat template and tokenizer.

    The texts of its errors continue a sentence that begins with "the prompt" or "the transcript".
    """

    def __init__(
        self, files: ModelFiles, settings: PromptSettings, image_encoder: ImageEncoder | None = None
    ) -> None:
        self.tokenizer = files.tokenizer
        self.end_tokens = files.end_tokens
        # The most tokens that a prompt and its reply may have together.
        self.context = min(filter(None, (settings.max_context, files.context, UNLIMITED_CONTEXT)))
        self._vocab_size = getattr(files.config.get_text_config(), "vocab_size", None)
        self._images = PromptImages(image_encoder, settings.image_hosts)

        self._end_token_by_text: dict[str, int] = {}
        for token in sorted(self.end_tokens):
            text = self.decode([token])
            if text:
                self._end_token_by_text[text] = token
        self._end_texts = tuple(self._end_token_by_text)
        self._supervised_end_tokens = self.end_tokens

        self.writer = PromptWriter(
            self.tokenizer, settings, self._end_texts, self._images.placeholder
        )
        self.supervised_writer = SupervisedWriter(self.writer)

        hidden_markers = self.writer.hidden_markers()
        self._hidden_pattern = any_of(hidden_markers)
        self._hidden_tokens = set(hidden_markers.values())

    # From a request to prompt tokens.

    def render(self, chat: ChatRequest, earlier: Sequence[RenderedPrompt] = ()) -> RenderedPrompt:
        """Return the prompt for a request.

        `earlier` are the episode's earlier calls, from `continuations`. A prompt that continues one
        of them keeps that call's token ids, so that the two share their prefix.
        """
        text = self.writer.prompt(chat) + chat.lead
        return self._tokenize(chat, text, earlier)

    def _tokenize(
        self, chat: ChatRequest, text: str, earlier: Sequence[RenderedPrompt]
    ) -> RenderedPrompt:
        if len(text) > LONGEST_TOKEN * self.context:
            raise ContextFull(
                f"has {len(text):,} characters, and the context holds {self.context} tokens"
            )
        add_special_tokens = self._needs_special_tokens(chat, text)
        tokens = self._encode(text, add_special_tokens=add_special_tokens)
        sources = self._images.sources_in(chat.prompt)

        longest_first = sorted(earlier, key=lambda prefix: len(prefix.text), reverse=True)
        for prefix in longest_first:
            has_same_images = sources[: len(prefix.sources)] == prefix.sources
            if not (has_same_images and text.startswith(prefix.text)):
                continue
            prefix_tokens = self._encode(prefix.text, add_special_tokens=add_special_tokens)
            new_tokens = self._encode(text.removeprefix(prefix.text))
            # Some tokenizers add a space where a text is cut in two.
            if self.decode(prefix_tokens + new_tokens) == self.decode(tokens):
                return self._extend(prefix, text, new_tokens, sources)
        return self._extend(NO_PREFIX, text, tokens, sources)

    def _needs_special_tokens(self, chat: ChatRequest, text: str) -> bool:
        """Return whether the tokenizer is to add the BOS token.

        A chat template writes that token itself. Plain text gets it from the tokenizer, and so do
        the prompts of a vision-language model, as they would from its processor.
        """
        is_plain = self.writer.is_plain(chat)
        bos = self.tokenizer.bos_token
        if not bos:
            return is_plain
        if text.startswith(bos):
            return False
        return is_plain or self._images.are_supported

    def _extend(
        self, prefix: RenderedPrompt, text: str, new_tokens: list[int], sources: list[str]
    ) -> RenderedPrompt:
        """Add tokens and their images to a prefix. `text` and `sources` are the whole prompt's."""
        try:
            new_images = [self.inlined(source) for source in sources[len(prefix.sources) :]]
            new_tokens = self._images.insert(new_images, new_tokens)
        except ValueError as error:
            raise BadRequest(f"has an image that {error}") from None
        return RenderedPrompt(text, prefix.tokens + new_tokens, prefix.images + new_images, sources)

    def inlined(self, source: str) -> str:
        """Return the image at a path or an address as a data URL, or raise ValueError."""
        return self._images.fetch(source)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        if self._vocab_size and max(tokens, default=0) >= self._vocab_size:
            self._refuse_missing_embeddings(tokens, self._vocab_size)
        return tokens

    def _refuse_missing_embeddings(self, tokens: list[int], vocab_size: int) -> None:
        """Refuse a token that the model lacks. Many tokenizers have a few, which few texts use."""
        for token in tokens:
            if token < vocab_size:
                continue
            text = self.decode([token])
            # The markers around an image may have an embedding table of their own.
            if self._images.are_supported and text in self.writer.template.special:
                continue
            raise BadRequest(
                f"has the token {text!r}, which is number {token} in the tokenizer, but the model "
                f"has embeddings for only {vocab_size} tokens. Call "
                "resize_token_embeddings(len(tokenizer)) on the model and save it again, or use "
                "its original tokenizer"
            )

    # From sampled tokens to a reply. `context` is always the prompt's tokens.

    def reply_text(self, context: list[int], sampled: list[int], stop: Sequence[str]) -> str:
        """Return the reply, without a stop string and the tokens that end, divide or pad turns."""
        visible_tokens = [token for token in sampled if token not in self._hidden_tokens]
        text = _before_stop(self._decode_reply(context, visible_tokens), stop)

        # A stop string may itself hold a hidden token, and is then found only in the raw text.
        raw_text = self._decode_reply(context, sampled)
        stopped = _before_stop(raw_text, stop)
        if stopped != raw_text and self._hidden_pattern.search(raw_text):
            text = self._hidden_pattern.sub("", stopped)

        if self._is_finished(sampled):
            text = self.writer.without_framing(text)
        # A model can spell out markers letter by letter, and a task may pass that on as a prompt.
        if self.writer.prerendered.recognises(text):
            return self.writer.escape(text)
        return text

    def text_so_far(self, context: list[int], sampled: list[int], stop: Sequence[str]) -> str:
        """Return an unfinished reply, less what may become a stop string or is half a character."""
        text = self.reply_text(context, sampled, stop).rstrip("\N{REPLACEMENT CHARACTER}")
        longest_stop = max(map(len, stop), default=1)
        return text[: max(0, len(text) - (longest_stop - 1))]

    def stop_string(
        self, context: list[int], sampled: list[int], stop: Sequence[str]
    ) -> str | None:
        """Return the first of the stop strings that the reply holds."""
        text = self._decode_reply(context, sampled)
        return next((string for string in stop if string in text), None)

    def starts_in_thoughts(self, chat: ChatRequest, prompt: RenderedPrompt) -> bool:
        """Return whether the prompt has opened the thoughts, so that a reply lacks that tag."""
        return self.writer.opens_thoughts(chat, prompt.text.removesuffix(chat.lead))

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the exact text of the tokens, special ones included."""
        return self.tokenizer.decode(
            without_images(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def _is_finished(self, sampled: list[int]) -> bool:
        return bool(sampled) and sampled[-1] in self.end_tokens

    def _decode_reply(self, context: list[int], sampled: list[int]) -> str:
        """Decode a reply without its end token."""
        if self._is_finished(sampled):
            sampled = sampled[:-1]
        return self._decode_after(context, sampled)

    def _decode_after(self, context: list[int], tokens: list[int]) -> str:
        """Decode tokens after a little context, since alone they can lose their leading space."""
        context_end = context[-4:]
        before = self.decode(context_end)
        both = self.decode(context_end + tokens)
        if both.startswith(before):
            return both.removeprefix(before)
        return self.decode(tokens)

    # Later turns.

    def continuations(
        self, chat: ChatRequest, prompt: RenderedPrompt, sampled: list[int], reply: Message
    ) -> list[RenderedPrompt]:
        """Return a finished call's tokens, once for each text that may stand for them later.

        A later prompt holds the reply as the template writes it. That can differ from what was
        sampled, as in the spacing of a tool call. `render` uses the sampled tokens for both.
        """
        texts = [self._decode_after(prompt.tokens, sampled)]
        rewritten = self._rewritten_reply(chat, prompt, sampled, reply)
        if rewritten and rewritten not in texts:
            texts.append(rewritten)
        tokens = prompt.tokens + sampled
        return [replace(prompt, text=prompt.text + text, tokens=tokens) for text in texts]

    def _rewritten_reply(
        self, chat: ChatRequest, prompt: RenderedPrompt, sampled: list[int], reply: Message
    ) -> str | None:
        """Return the template's text for a reply, if the sampled tokens may stand in for it."""
        may_differ = (
            reply.get("tool_calls")
            or reply["content"] != reply["content"].strip()
            or self.writer.thoughts.split(reply)
        )
        has_forged_turn = not self._hidden_tokens.isdisjoint(sampled[:-1])
        if not may_differ or has_forged_turn or not self._is_finished(sampled):
            return None
        rewritten = self.writer.finished_reply(chat, prompt.text, reply)
        sampled_end = self.decode(sampled[-1:])
        other_ends = tuple(end for end in self._end_texts if end != sampled_end)
        if rewritten is None or rewritten.endswith(other_ends):
            return None
        return rewritten

    # Tool calls.

    @property
    def tool_format(self) -> ToolFormat:
        """How this model is shown tools, and how it writes calls."""
        return self.writer.tool_format

    @property
    def uses_parser(self) -> bool:
        """True if the tokenizer itself reads the replies that may hold tool calls."""
        return self.tool_format.is_native and self.writer.template.has_parser

    def read_calls(
        self, chat: ChatRequest, context: list[int], sampled: list[int], stop: Sequence[str]
    ) -> ParsedReply | None:
        """Split a reply into text and tool calls. Return None if a call cannot be read."""
        uses_parser = self.uses_parser
        try:
            if uses_parser:
                prefix = without_images(context)
                parsed = parse_with_tokenizer(self.tokenizer, prefix, sampled, chat.tools)
            else:
                parsed = self._parse_calls(chat, context, sampled, stop)
            parsed.check()
        except PARSE_ERRORS:
            return None
        return parsed._replace(text=self._hidden_pattern.sub("", parsed.text))

    def _parse_calls(
        self, chat: ChatRequest, context: list[int], sampled: list[int], stop: Sequence[str]
    ) -> ParsedReply:
        text = _before_stop(self._decode_reply(context, sampled), stop)
        # A call that the model only drafts in its thoughts is not made.
        prompt_end = self.decode(context[-PROMPT_END_TOKENS:])
        is_open = self.writer.opens_thoughts(chat, prompt_end)
        thoughts = self.writer.thoughts.leading(text, is_open=is_open)
        parsed = self.tool_format.parse(text.removeprefix(thoughts), chat.tools)
        text = thoughts + self.writer.without_framing(parsed.text).strip()
        if parsed.calls and self.writer.thoughts.has_channels:
            reasoning, answer = self.writer.thoughts.from_channels(text, self.writer.template)
            return ParsedReply(answer, parsed.calls, reasoning or None)
        return parsed._replace(text=text)

    # Supervised learning.

    def supervised_tokens(
        self, chat: ChatRequest, reply: Message, earlier: Sequence[RenderedPrompt] = ()
    ) -> tuple[RenderedPrompt, list[int]]:
        """Return the prompt, and the tokens that a model would have to sample to give the reply."""
        pair = self.supervised_writer.write(chat, reply).with_lead_in_prompt(chat.lead)
        prompt = self._tokenize(chat, pair.prompt, earlier)
        tokens = self._encode(pair.reply)
        if not self.writer.is_plain(chat):
            # Encoded alone, a text gets a leading space from some tokenizers.
            before = self._encode(pair.prompt)
            both = self._encode(pair.prompt + pair.reply)
            if both[: len(before)] == before:
                tokens = both[len(before) :]
        return prompt, [*tokens, self._supervised_end_token(pair.end)]

    def exchanges(self, transcript: str) -> list[tuple[str, Message]]:
        """Return each reply of an already rendered conversation, after the text before it."""
        exchanges = []
        for prompt, reply in self.writer.prerendered.exchanges(transcript):
            # With an end token, a reply is trained on as it stands.
            if not reply.endswith(self._end_texts):
                end_token = self._supervised_end_token(self.writer.answer_end)
                reply = reply.rstrip() + self.decode([end_token])
            exchanges.append((prompt, chat_message("assistant", reply)))
        return exchanges

    def use_adapter_end_tokens(self, files: ModelFiles) -> None:
        """End supervised replies with a token at which the base model stops.

        That token replaces a turn end which only the template has. Other programs stop an adapter
        only at its base's end tokens. Also, a base model has often never been trained on the
        template's token, which an adapter's frozen output head could then not produce.
        """
        if not files.base_end_tokens:
            return
        end_tokens = files.base_end_tokens
        if files.adapter and self.tokenizer.eos_token_id in self.end_tokens:
            end_tokens = end_tokens | {self.tokenizer.eos_token_id}
        self._supervised_end_tokens = end_tokens

    def framing_tokens(self) -> list[int]:
        """Return the tokens that every supervised reply needs: its end, and its thoughts' tags."""
        tokens = []
        thoughts = self.writer.thoughts
        if thoughts.is_named or thoughts.field:
            template = self.writer.template
            tokens = [template.marker_ids[tag] for tag in thoughts.markers(template)]
        if self.end_tokens:
            tokens.append(self._supervised_end_token(self.writer.answer_end))
        if not self._vocab_size:
            return tokens
        return [token for token in tokens if token < self._vocab_size]

    def _supervised_end_token(self, wanted: str | None) -> int:
        """Return the token that ends a supervised reply: the wanted one, if that is allowed."""
        candidates = [self.tokenizer.eos_token_id, *sorted(self.end_tokens)]
        if wanted in self._end_token_by_text:
            candidates.insert(0, self._end_token_by_text[wanted])
        for token in candidates:
            if token in self._supervised_end_tokens:
                return token
        raise BadRequest(
            "cannot be taught to end, since the model has no end token. "
            "Give its tokenizer an eos_token that the model has an embedding for"
        )


def _before_stop(text: str, stop: Sequence[str]) -> str:
    """Cut the text where the earliest stop string begins."""
    starts = [text.find(string) for string in stop if string in text]
    return text[: min(starts, default=len(text))]
