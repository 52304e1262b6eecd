"""Text that has been through a chat template before Treadle gets it."""

import re
from collections.abc import Collection

from treadle.errors import BadRequest
from treadle.lm.chat.templates.template import Template, any_of
from treadle.lm.chat.templates.turns import TurnFormat

# How the well-known families of templates begin a conversation, and how they ask for a reply.
KNOWN_START = re.compile(
    r"\s*(<\|[^<>\s]+>|<\uff5c[^<>\s]+>|<s>|<bos>|<BOS_TOKEN>|<start_of_turn>|\[INST\]|\[SYSTEM_PROMPT\]|\[gMASK\])"
)
KNOWN_REPLY = re.compile(
    r"<\|(im_start|start_header_id|start_of_role|header_start|start)\|>assistant|<[|\uff5c][Aa]ssistant[|\uff5c]>"
    r"|(<start_of_turn>|<\|turn>)model|\[/INST\]|<\|CHATBOT_TOKEN\|>"
)
LONGEST_START = 30  # characters. Further on, a template's first line may hold the date


class Prerendered:
    def __init__(self, template: Template, turns: TurnFormat, end_texts: Collection[str]) -> None:
        self._turns = turns
        self._end_texts = tuple(end_texts)
        self._bos = template.tokenizer.bos_token or ""
        self._has_markers = bool(template.markers.search(turns.reply_opening))
        starts = []
        for head in (turns.head, turns.system_head, turns.head.rstrip().rpartition("\n")[2]):
            first_line = self._without_bos(head).partition("\n")[0].rstrip()
            marker = template.markers.match(first_line)
            starts.append(marker[0] if marker else first_line[:LONGEST_START])
        self._starts = tuple(filter(None, starts))

    def recognises(self, text: str) -> bool:
        """Whether the model's own template wrote this text. A question may also just quote its markers."""
        reply_opening = self._turns.reply_opening.strip()
        if not reply_opening:
            return False
        asks_for_reply = text.rstrip().endswith(
            (reply_opening, self._turns.generation_prompt.strip())
        )
        if not self._has_markers:
            # A dialogue in plain words, such as "User: ... Assistant: ...", may well be what a question is about.
            return self._starts_alike(text) and asks_for_reply
        if self._starts_alike(text):
            return reply_opening in text or self._lacks_generation_prompt(text)
        return text.rstrip().endswith(reply_opening)

    def as_prompt(self, text: str) -> str:
        """Restores what a spreadsheet or a script may have trimmed: the BOS token, and the request for a reply."""
        turns = self._turns
        if self._bos and turns.head.startswith(self._bos):
            text = self._bos + re.sub(rf"\A\s*({re.escape(self._bos)})+", "", text)
        trimmed = text.rstrip()
        for ending in (turns.generation_prompt + turns.preamble, turns.generation_prompt):
            if trimmed.endswith(ending.strip()):
                return trimmed + ending.removeprefix(ending.rstrip())
        if turns.reply_opening.strip() not in text:
            return trimmed.removesuffix(turns.question_closing.rstrip()) + turns.reply_opening
        if trimmed.endswith(self._end_texts):
            raise BadRequest(
                "is already rendered by the chat template, and ends with a finished turn. "
                "Cut it where the reply begins, or render it with add_generation_prompt=True"
            )
        return text

    def refuse_foreign(self, text: str) -> None:
        """Call it for text that is not in the model's own template."""
        reply_marker = KNOWN_START.match(text) and KNOWN_REPLY.search(text)
        if reply_marker:
            raise BadRequest(
                f"was rendered by another model's chat template: it has {reply_marker[0]!r} where this model has "
                f"{self._turns.generation_prompt.strip()!r}. Give the messages or the bare question instead, "
                "or set plain_text to use the text as it is"
            )

    def exchanges(self, transcript: str) -> list[tuple[str, str]]:
        """Each reply of a whole conversation: the text before it, and the reply up to the end of its turn."""
        turns = self._turns
        opening = turns.generation_prompt
        if not opening.strip() or turns.reply_opening.strip() not in transcript:
            self.refuse_foreign(transcript)
            raise BadRequest(
                "is text without a reply in the model's chat template. Give messages, or a prompt and an answer"
            )
        ending = any_of([*self._end_texts, turns.next_turn.rstrip()])
        exchanges = []
        position = 0
        while opening in transcript[position:]:
            start = transcript.index(opening, position) + len(opening)
            end = ending.search(transcript, start)
            position = end.start() if end else len(transcript)
            reply = transcript[start:position]
            if end and end[0] in self._end_texts:
                reply += end[0]
            if reply.strip():
                exchanges.append((transcript[:start], reply))
        if not exchanges:
            raise BadRequest("ends where a reply should begin, and the row has no answer")
        return exchanges

    def _starts_alike(self, text: str) -> bool:
        has_bos = bool(self._bos) and text.lstrip().startswith(self._bos)
        return has_bos or text.lstrip().startswith(self._starts)

    def _lacks_generation_prompt(self, text: str) -> bool:
        closing = self._turns.question_closing.strip()
        return bool(closing) and text.rstrip().endswith(closing) and not KNOWN_REPLY.search(text)

    def _without_bos(self, text: str) -> str:
        return re.sub(rf"\A\s*({re.escape(self._bos)})*\s*", "", text)
