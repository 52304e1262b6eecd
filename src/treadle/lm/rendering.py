"""Between text and token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from treadle.lm.models import ModelFiles
from treadle.lm.settings import PromptSettings
from treadle.tasks.messages import Message, Prompt, as_messages


class CannotRender(ValueError):
    """The message continues "the prompt ..."."""


@dataclass(frozen=True)
class Rendered:
    text: str
    tokens: list[int]


class Renderer:
    def __init__(self, files: ModelFiles, settings: PromptSettings) -> None:
        self._tokenizer, self._end_tokens, self._settings = files.tokenizer, files.end_tokens, settings
        self.context = min(filter(None, (settings.max_context, files.context, 2**31)))

    def render(self, prompt: Prompt, earlier: Sequence[Rendered] = ()) -> Rendered:
        """If the prompt continues an earlier call, that call's own ids are kept, so that its prefix is shared."""
        is_plain = isinstance(prompt, str) and (self._settings.plain_text or not self._tokenizer.chat_template)
        text = "\n\n".join(filter(None, (self._settings.system, str(prompt)))) if is_plain else self._chat(prompt)
        fresh = self._tokenizer.encode(text, add_special_tokens=is_plain, verbose=False)
        for before in sorted(earlier, key=lambda before: -len(before.text)):
            if text.startswith(before.text):
                rest = self._tokenizer.encode(text[len(before.text) :], add_special_tokens=False, verbose=False)
                if self.spell(before.tokens + rest) == self.spell(fresh):  # some tokenizers add a space at a seam
                    return Rendered(text, before.tokens + rest)
        return Rendered(text, fresh)

    def continued(self, prompt: Rendered, sampled: list[int]) -> Rendered:
        return Rendered(prompt.text + self._spell_after(prompt.tokens, sampled, special=True), prompt.tokens + sampled)

    def reply_text(self, context: list[int], sampled: list[int], stop: Sequence[str]) -> str:
        """Without the end token, other special tokens or a stop string."""
        body = sampled[:-1] if sampled and sampled[-1] in self._end_tokens else sampled
        text = self._spell_after(context, body, special=False)
        return text[: min((text.find(string) for string in stop if string in text), default=len(text))]

    def conversation(self, prompt: Prompt, reply: str) -> list[Message]:
        *before, last = as_messages(prompt)
        if last["role"] == "assistant":
            return [*before, last | {"content": last["content"] + reply}]
        return [*before, last, {"role": "assistant", "content": reply}]

    def spell(self, tokens: Sequence[int], *, special: bool = True) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def _spell_after(self, context: list[int], tokens: list[int], *, special: bool) -> str:
        """Decoded alone, tokens can lose their leading space."""
        before, both = (self.spell(context[-4:] + more, special=special) for more in ([], tokens))
        return both[len(before) :] if both.startswith(before) else self.spell(tokens, special=special)

    def _chat(self, prompt: Prompt) -> str:
        if not self._tokenizer.chat_template:
            raise CannotRender(
                "is a list of messages, but the model has no chat template. "
                "Use plain-text prompts, or the model's instruction-tuned version"
            )
        messages = as_messages(prompt)
        if self._settings.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        prefilled = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        try:
            return self._tokenizer.apply_chat_template(
                messages, **options | self._settings.chat_template_kwargs | {"tokenize": False}
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise CannotRender(f"was refused by the model's chat template ({error}). Mend its messages") from None
