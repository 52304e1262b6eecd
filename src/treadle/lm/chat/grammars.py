"""Holds a reply to a tool call or a JSON schema, when a client demands one."""

import json
import re
from functools import cached_property
from typing import Any

import torch

from treadle.errors import BadRequest
from treadle.lm.chat.rendering import Renderer
from treadle.tasks.chat import ChatRequest, Schema

SPACING = {"x-guidance": {"whitespace_pattern": r"[ \n]{1,12}"}}  # or it may never get past a space


class Constraint:
    """One generation's place in its grammar."""

    def __init__(self, matcher: Any, tokens: int) -> None:
        """A model may have more logits than its tokenizer has `tokens`."""
        self._matcher, self._tokens = matcher, tokens

    def take(self, token: int) -> bool:
        return token < self._tokens and self._matcher.try_consume_tokens([token]) == 1

    def narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        allowed = torch.nn.functional.pad(allowed, (0, len(logits) - len(allowed))).to(
            logits.device
        )
        return logits.masked_fill(allowed == 0, -torch.inf)


class Grammars:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    @cached_property
    def _vocabulary(self) -> Any:
        import llguidance.hf

        return llguidance.hf.from_tokenizer(
            self._renderer.tokenizer, eos_token=sorted(self._renderer.end_tokens)
        )

    def constraint(self, chat: ChatRequest) -> Constraint | None:
        if not chat.must_call and chat.json_schema is None:
            return None
        from llguidance import LLMatcher

        field = "tool_choice" if chat.must_call else "response_format"
        rule = self._call(chat) if chat.must_call else _json(chat.json_schema or {})
        try:
            matcher = LLMatcher(
                self._vocabulary, LLMatcher.grammar_from_lark(f"start: {rule}"), log_level=0
            )
        except ValueError as error:
            raise BadRequest(
                f"{field} cannot be enforced with this model's tokenizer: {error}"
            ) from None
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error() or matcher.is_stopped():
            raise BadRequest(
                f"{field} cannot be enforced: {matcher.get_error()[:300] or 'nothing fits the schema'}"
            )
        return Constraint(matcher, self._vocabulary.vocab_size)

    def _call(self, chat: ChatRequest) -> str:
        if not (form := self._renderer.tool_format.json_calls):
            raise BadRequest(
                "tool_choice cannot be enforced, because this model does not write its calls in JSON"
            )
        options = []
        for function in (
            tool["function"] for tool in chat.tools if tool["function"]["name"] in chat.must_call
        ):
            start = (
                f'{form.opening}{{"name": {json.dumps(function["name"])}, "{form.arguments_key}": '
            )
            arguments = {"type": "object", "additionalProperties": False} | function["parameters"]
            options.append(
                f'{self._literal(start)} " "? {_json(arguments)} {self._literal("}" + form.closing)}'
            )
        return " | ".join(options)

    def _literal(self, text: str) -> str:
        """A grammar knows the tokenizer's added tokens by number only."""
        added = {
            name: token
            for name, token in self._renderer.tokenizer.get_added_vocab().items()
            if name in text
        }
        pattern = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"
        pieces = filter(None, re.split(f"({pattern})", text.rstrip(" ")))
        return " ".join(
            f"<[{added[piece]}]>" if piece in added else json.dumps(piece) for piece in pieces
        )


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(schema | SPACING)}"
