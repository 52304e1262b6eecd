"""Handles text that has been through a chat template before Treadle gets it.

Many data sets hold such text. Applying the template again would put one prompt inside another.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from treadle.errors import BadRequest
from treadle.lm.templates.template import ChatTemplate, any_of
from treadle.lm.templates.turns import TurnFormat

# How the well-known families of templates begin a conversation. \uff5c is a full-width bar.
KNOWN_START = re.compile(
    r"""\s*(
        <\|[^<>\s]+>                # ChatML and Llama 3: <|im_start|>, <|begin_of_text|>
      | <\uff5c[^<>\s]+>            # DeepSeek
      | <s> | <bos> | <BOS_TOKEN>
      | <start_of_turn>             # Gemma
      | \[INST\] | \[SYSTEM_PROMPT\]  # Mistral
      | \[gMASK\]                   # GLM
    )""",
    re.VERBOSE,
)
# How they ask for a reply.
KNOWN_REPLY = re.compile(
    r"""
        <\|(im_start|start_header_id|start_of_role|header_start|start)\|>assistant
      | <[|\uff5c][Aa]ssistant[|\uff5c]>    # <|assistant|>
      | (<start_of_turn>|<\|turn>)model     # Gemma
      | \[/INST\]                           # Mistral
      | <\|CHATBOT_TOKEN\|>                 # Command
    """,
    re.VERBOSE,
)
# Only this many characters of a template's first line are compared, since the date may follow.
LONGEST_START = 30


class RenderedExchange(NamedTuple):
    """One reply of a rendered conversation, up to the end of its turn, and all text before it."""

    prompt: str
    reply: str


class PrerenderedText:
    """Recognises, completes and splits text that a model's own chat template wrote."""

    def __init__(
        self, template: ChatTemplate, turns: TurnFormat, end_texts: Collection[str]
    ) -> None:
        self._turns = turns
        self._end_texts = tuple(end_texts)
        self._bos = template.tokenizer.bos_token or ""
        self._has_markers = bool(template.markers.search(turns.reply_opening))

        # A text may begin with the default system message, with another, or with the question.
        question_head = turns.head.rstrip().rpartition("\n")[2]
        heads = (turns.head, turns.system_head, question_head)
        starts = [self._start_of(head, template) for head in heads]
        self._starts = tuple(filter(None, starts))

    def recognises(self, text: str) -> bool:
        """Return whether the model's template wrote the text. A question may just quote markers."""
        reply_opening = self._turns.reply_opening.strip()
        if not reply_opening:
            return False
        if not self._has_markers:
            # A plain dialogue, "User: ... Assistant: ...", may well be what a question is about.
            endings = (reply_opening, self._turns.generation_prompt.strip())
            return self._starts_like_template(text) and text.rstrip().endswith(endings)
        if self._starts_like_template(text):
            return reply_opening in text or self._lacks_generation_prompt(text)
        return text.rstrip().endswith(reply_opening)

    def as_prompt(self, text: str) -> str:
        """Restore what a spreadsheet or a script may have trimmed from a rendered prompt.

        That is the BOS token at its start, and the request for a reply at its end.
        """
        turns = self._turns
        if self._bos and turns.head.startswith(self._bos):
            leading_bos = rf"\A\s*({re.escape(self._bos)})+"
            text = self._bos + re.sub(leading_bos, "", text)
        trimmed = text.rstrip()
        for ending in (turns.generation_prompt + turns.preamble, turns.generation_prompt):
            if trimmed.endswith(ending.strip()):
                trailing_space = ending.removeprefix(ending.rstrip())
                return trimmed + trailing_space
        if turns.reply_opening.strip() not in text:
            return trimmed.removesuffix(turns.question_closing.rstrip()) + turns.reply_opening
        if trimmed.endswith(self._end_texts):
            raise BadRequest(
                "is already rendered by the chat template, and ends with a finished turn. "
                "Cut it where the reply begins, or render it with add_generation_prompt=True"
            )
        return text

    def refuse_foreign(self, text: str) -> None:
        """Refuse a text in another model's template. Call it only for unrecognised text."""
        if not KNOWN_START.match(text):
            return
        reply_marker = KNOWN_REPLY.search(text)
        if reply_marker:
            raise BadRequest(
                f"was rendered by another model's chat template: it has {reply_marker[0]!r} where "
                f"this model has {self._turns.generation_prompt.strip()!r}. Give the messages or "
                "the bare question instead, or set plain_text to use the text as it is"
            )

    def exchanges(self, transcript: str) -> list[RenderedExchange]:
        """Split a whole rendered conversation into its replies, each with its prompt."""
        turns = self._turns
        opening = turns.generation_prompt
        if not opening.strip() or turns.reply_opening.strip() not in transcript:
            self.refuse_foreign(transcript)
            raise BadRequest(
                "is text without a reply in the model's chat template. Give messages, or a prompt "
                "and an answer"
            )
        turn_end = any_of([*self._end_texts, turns.next_turn.rstrip()])
        exchanges = []
        position = 0
        while opening in transcript[position:]:
            start = transcript.index(opening, position) + len(opening)
            end = turn_end.search(transcript, start)
            position = end.start() if end else len(transcript)
            reply = transcript[start:position]
            if end and end[0] in self._end_texts:
                reply += end[0]
            if reply.strip():
                exchanges.append(RenderedExchange(transcript[:start], reply))
        if not exchanges:
            raise BadRequest("ends where a reply should begin, and the row has no answer")
        return exchanges

    def _start_of(self, head: str, template: ChatTemplate) -> str:
        """Return what a text that has this head begins with, apart from the BOS token."""
        without_bos = re.sub(rf"\A\s*({re.escape(self._bos)})*\s*", "", head)
        first_line = without_bos.partition("\n")[0].rstrip()
        marker = template.markers.match(first_line)
        if marker:
            return marker[0]
        return first_line[:LONGEST_START]

    def _starts_like_template(self, text: str) -> bool:
        text = text.lstrip()
        if self._bos and text.startswith(self._bos):
            return True
        return text.startswith(self._starts)

    def _lacks_generation_prompt(self, text: str) -> bool:
        """Return whether the text ends with its first question, and asks for no reply."""
        closing = self._turns.question_closing.strip()
        if not closing:
            return False
        return text.rstrip().endswith(closing) and not KNOWN_REPLY.search(text)
