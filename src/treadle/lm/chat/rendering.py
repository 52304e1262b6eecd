"""Between text and token ids."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from treadle.errors import BadRequest, ContextFull
from treadle.lm.chat.templates.template import any_of, said
from treadle.lm.chat.templates.writing import Writer
from treadle.lm.chat.tool_formats import Parsed, ToolFormat
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.vision import ImageEncoder
from treadle.lm.settings import PromptSettings
from treadle.tasks.chat import ChatRequest
from treadle.tasks.images import inlined
from treadle.tasks.messages import Message, images_in

RETRY_IMAGE_SECONDS = 60
PROMPT_END_TOKENS = 64  # enough to hold a template's request for a reply
LONGEST_TOKEN = 100  # characters, on average. A longer prompt is refused without the time that encoding it takes


@dataclass(frozen=True)
class Rendered:
    text: str  # as the template writes it
    tokens: list[int]  # with earlier replies as they were sampled, which may be spelt otherwise
    images: list[str] = field(default_factory=list)  # data URLs
    sources: list[str] = field(default_factory=list)  # as the messages name them


class Renderer:
    def __init__(
        self, files: ModelFiles, settings: PromptSettings, image_encoder: ImageEncoder | None = None
    ) -> None:
        self.tokenizer = files.tokenizer
        self.end_tokens = files.end_tokens
        self._settings = settings
        self._image_encoder = image_encoder
        self._failures: dict[
            str, tuple[float, str]
        ] = {}  # by an image's source: until when, and why
        self.context = min(filter(None, (settings.max_context, files.context, 2**31)))
        self._embedded = getattr(files.config.get_text_config(), "vocab_size", None)  # tokens
        self._teachable_ends = self.end_tokens
        self._end_ids = {
            self.decode([token]): token for token in sorted(self.end_tokens) if self.decode([token])
        }
        self.writer = Writer(
            self.tokenizer,
            settings,
            list(self._end_ids),
            image_encoder.placeholder if image_encoder else None,
        )

        # A reply's text keeps its tags, such as <think>, also where they are special tokens. It loses all others.
        thoughts = self.writer.thoughts
        markers = self.writer.template.marker_ids
        named = {
            getattr(self.tokenizer, f"{name}_token")
            for name in ("pad", "unk", "sep", "cls", "mask")
        }
        hidden = (self.writer.reserved | named) & markers.keys()
        hidden -= set(self.writer.template.markers.findall(thoughts.opening + thoughts.separator))
        self._hidden_texts = any_of(hidden)
        self._hidden_tokens = {markers[text] for text in hidden}

    @property
    def tool_format(self) -> ToolFormat:
        return self.writer.tool_format

    @property
    def uses_parser(self) -> bool:
        """Whether the tokenizer itself reads the replies that may hold tool calls."""
        return self.tool_format.is_native and bool(
            getattr(self.tokenizer, "response_template", None)
        )

    def render(self, chat: ChatRequest, earlier: Sequence[Rendered] = ()) -> Rendered:
        """If the prompt continues an earlier call, that call's own ids are kept, so that its prefix is shared."""
        return self._tokenised(chat, self.writer.prompt(chat) + chat.lead, earlier)

    def _tokenised(self, chat: ChatRequest, text: str, earlier: Sequence[Rendered]) -> Rendered:
        if len(text) > LONGEST_TOKEN * self.context:
            raise ContextFull(
                f"has {len(text):,} characters, and the context holds {self.context} tokens"
            )
        # A template writes the BOS token itself. Plain text gets it from the tokenizer, and processors do likewise.
        bos = self.tokenizer.bos_token
        if self.writer.is_plain(chat):
            special = not (bos and text.startswith(bos))
        else:
            special = bool(self._image_encoder and bos and not text.startswith(bos))
        fresh = self._encode(text, special=special)
        try:
            sources = images_in(chat.prompt) if self._image_encoder else []
            for before in sorted(earlier, key=lambda before: -len(before.text)):
                if (
                    text.startswith(before.text)
                    and sources[: len(before.sources)] == before.sources
                ):
                    start, rest = (
                        self._encode(before.text, special=special),
                        self._encode(text[len(before.text) :]),
                    )
                    if self.decode(start + rest) == self.decode(
                        fresh
                    ):  # some tokenizers add a space at a seam
                        new = list(map(self.inlined, sources[len(before.sources) :]))
                        return Rendered(
                            text,
                            before.tokens + self._shown(rest, new),
                            before.images + new,
                            sources,
                        )
            images = list(map(self.inlined, sources))
            return Rendered(text, self._shown(fresh, images), images, sources)
        except ValueError as error:
            raise BadRequest(f"has an image that {error}") from None

    def inlined(self, source: str) -> str:
        """An address may show another picture each time. One that hangs must not hold up each episode in turn."""
        self._failures = {
            name: own for name, own in self._failures.items() if own[0] > time.monotonic()
        }
        if source not in self._failures:
            try:
                return inlined(source, self._settings.image_hosts)
            except ValueError as error:
                self._failures[source] = time.monotonic() + RETRY_IMAGE_SECONDS, str(error)
        raise ValueError(self._failures[source][1])

    def _shown(self, tokens: list[int], images: list[str]) -> list[int]:
        """With each image in the place that the template left for it."""
        if not (self._image_encoder and images):
            return tokens
        if tokens.count(self._image_encoder.token) != len(images):
            raise ValueError("the chat template has no place for")
        spellings = map(self._image_encoder.placeholder_ids, images)
        return [
            own
            for token in tokens
            for own in (next(spellings) if token == self._image_encoder.token else [token])
        ]

    def continuations(
        self, chat: ChatRequest, prompt: Rendered, sampled: list[int], reply: Message
    ) -> list[Rendered]:
        """The texts that stand for these tokens in a later prompt. A template writes a tool call in its own way."""
        texts = [self._spell_after(prompt.tokens, sampled)]
        is_rewritten = (
            reply.get("tool_calls")
            or reply["content"] != reply["content"].strip()
            or self.writer.thoughts.split(reply)
        )
        has_forged_turn = not self._hidden_tokens.isdisjoint(sampled[:-1])
        if sampled[-1] in self.end_tokens and is_rewritten and not has_forged_turn:
            rewritten = self.writer.finished_reply(chat, prompt.text, reply)
            ends_otherwise = (rewritten or "").endswith(
                tuple(self._end_ids.keys() - {self.decode(sampled[-1:])})
            )
            if rewritten and not ends_otherwise:
                texts.append(rewritten)
        tokens = prompt.tokens + sampled
        return [
            replace(prompt, text=prompt.text + text, tokens=tokens) for text in dict.fromkeys(texts)
        ]

    def taught(
        self, chat: ChatRequest, reply: Message, earlier: Sequence[Rendered] = ()
    ) -> tuple[Rendered, list[int]]:
        """The prompt, and what the model would have to sample after it to give this reply."""
        prompt_text, text, end = self.writer.lesson(chat, reply)
        if chat.lead.strip():  # the reply begins with it, and only the rest is taught
            before_lead, lead, after_lead = text.partition(
                chat.lead if chat.lead in text else chat.lead.strip()
            )
            if lead:
                prompt_text += before_lead + lead
                text = after_lead
        prompt = self._tokenised(chat, prompt_text, earlier)
        tokens = self._encode(text)
        if not self.writer.is_plain(chat):
            # Encoded alone, a text gets a leading space from some tokenizers.
            before = self._encode(prompt_text)
            both = self._encode(prompt_text + text)
            if both[: len(before)] == before:
                tokens = both[len(before) :]
        return prompt, [*tokens, self._end_to_teach(end)]

    def exchanges(self, transcript: str) -> list[tuple[str, Message]]:
        """Each reply in a conversation that is already rendered, with the text before it as its prompt."""
        pairs = []
        for before, reply in self.writer.prerendered.exchanges(transcript):
            if not reply.endswith(
                tuple(self._end_ids)
            ):  # with its end token, a reply is taught as it stands
                reply = reply.rstrip() + self.decode([self._end_to_teach(self.writer.answer_end)])
            pairs.append((before, said("assistant", reply)))
        return pairs

    def teach_an_adapter(self, files: ModelFiles) -> None:
        """End taught replies with a token at which the base stops, in place of a turn end that only the template has.

        Other programs stop an adapter only at its base's end tokens. And a base model has often never been trained on
        the template's, which an adapter's frozen output head could then not produce.
        """
        if files.base_end_tokens:
            own_end = {self.tokenizer.eos_token_id} & self.end_tokens if files.adapter else set()
            self._teachable_ends = files.base_end_tokens | own_end

    def framing_tokens(self) -> list[int]:
        """Return the tokens that taught replies need whatever they say: their end, and the tags of their thoughts."""
        writer = self.writer
        tags = writer.template.markers.findall(writer.thoughts.opening + writer.thoughts.separator)
        is_thinking = writer.thoughts.is_named or writer.thoughts.field
        tokens = [writer.template.marker_ids[tag] for tag in tags if is_thinking]
        if self.end_tokens:
            tokens.append(self._end_to_teach(writer.answer_end))
        return [token for token in tokens if not self._embedded or token < self._embedded]

    def _end_to_teach(self, wanted: str | None) -> int:
        preferred = [
            self._end_ids.get(wanted or ""),
            self.tokenizer.eos_token_id,
            *sorted(self.end_tokens),
        ]
        ends = [token for token in preferred if token in self._teachable_ends]
        if not ends:
            raise BadRequest(
                "cannot be taught to end, since the model has no end token. "
                "Give its tokenizer an eos_token that the model has an embedding for"
            )
        return ends[0]

    def starts_in_thoughts(self, chat: ChatRequest, prompt: Rendered) -> bool:
        return self.writer.opens_thoughts(chat, prompt.text.removesuffix(chat.lead))

    def reply_text(self, context: list[int], sampled: list[int], stop: Sequence[str]) -> str:
        """Without a stop string, and without the tokens that end, divide or pad turns."""
        whole = self._raw_text(context, sampled, ())
        shown = self._raw_text(
            context, [token for token in sampled if token not in self._hidden_tokens], stop
        )
        stopped = _until(whole, stop)
        if stopped != whole and self._hidden_texts.search(
            whole
        ):  # the stop string may hold a hidden token
            shown = self._hidden_texts.sub("", stopped)
        if sampled and sampled[-1] in self.end_tokens:
            shown = self.writer.without_framing(shown)
        if self.writer.prerendered.recognises(
            shown
        ):  # spelt letter by letter. A task may pass it on as a prompt
            return self.writer.defused(shown)
        return shown

    def stop_string(
        self, context: list[int], sampled: list[int], stop: Sequence[str]
    ) -> str | None:
        text = self._raw_text(context, sampled, ())
        return next((string for string in stop if string in text), None)

    def _raw_text(self, context: list[int], sampled: list[int], stop: Sequence[str]) -> str:
        """Without the end token or a stop string."""
        body = sampled[:-1] if sampled and sampled[-1] in self.end_tokens else sampled
        return _until(self._spell_after(context, body), stop)

    def read_calls(
        self, chat: ChatRequest, context: list[int], sampled: list[int], stop: Sequence[str]
    ) -> Parsed | None:
        """None if the reply has a call that cannot be read."""
        form = self.tool_format
        try:
            if self.uses_parser:
                prefix = _without_images(context)
                message = self.tokenizer.parse_response(
                    sampled, prefix=prefix, tools=list(chat.tools)
                )
                calls = [
                    (c["function"]["name"], c["function"]["arguments"])
                    for c in message.get("tool_calls") or ()
                ]
                reasoning = next(
                    filter(None, map(message.get, ("reasoning_content", "thinking", "reasoning"))),
                    None,
                )
                parsed = Parsed(message.get("content") or "", calls, reasoning)
            else:
                assert form.json_calls
                # A call that the model only drafts in its thoughts is not made.
                text = self._raw_text(context, sampled, stop)
                is_open = self.writer.opens_thoughts(
                    chat, self.decode(context[-PROMPT_END_TOKENS:])
                )
                thoughts = self.writer.thoughts.leading(text, is_open=is_open)
                parsed = form.json_calls.parse(text.removeprefix(thoughts))
                parsed = parsed._replace(text=thoughts + parsed.text)
            json.dumps(
                parsed, ensure_ascii=False, allow_nan=False
            ).encode()  # or no later prompt could hold it
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
        is_sound = all(
            isinstance(name, str) and isinstance(arguments, dict)
            for name, arguments in parsed.calls
        )
        return parsed._replace(text=self._hidden_texts.sub("", parsed.text)) if is_sound else None

    def decode(self, tokens: Sequence[int]) -> str:
        ids = _without_images(tokens)
        return self.tokenizer.decode(
            ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def _encode(self, text: str, *, special: bool = False) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens=special, verbose=False)
        if self._embedded and max(tokens, default=0) >= self._embedded:
            self._refuse_missing_embeddings(tokens, self._embedded)
        return tokens

    def _refuse_missing_embeddings(self, tokens: list[int], embedded: int) -> None:
        """Many tokenizers have a few tokens that their model lacks, which does no harm until a text has one."""
        for token in tokens:
            text = self.decode([token])
            is_image_marker = (
                self._image_encoder and text in self.writer.template.special
            )  # it may have a table of its own
            if token >= embedded and not is_image_marker:
                raise BadRequest(
                    f"has the token {text!r}, which is number {token} in the tokenizer, but the model has embeddings "
                    f"for only {embedded} tokens. Call resize_token_embeddings(len(tokenizer)) on the model and save "
                    "it again, or use its original tokenizer"
                )

    def _spell_after(self, context: list[int], tokens: list[int]) -> str:
        """Decoded alone, tokens can lose their leading space."""
        before = self.decode(context[-4:])
        both = self.decode(context[-4:] + tokens)
        return both[len(before) :] if both.startswith(before) else self.decode(tokens)


def _until(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.find(string) for string in stop if string in text), default=len(text))]


def _without_images(tokens: Sequence[int]) -> list[int]:
    return [token for token in tokens if token >= 0]
