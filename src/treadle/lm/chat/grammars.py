"""Constrained decoding: holds a reply to a tool call or a JSON schema, when a client demands one.

The llguidance package does the matching. This module writes its grammars, in Lark's syntax.
"""

import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from treadle.errors import BadRequest
from treadle.lm.chat.call_grammars import CallRules
from treadle.lm.chat.rendering import Renderer
from treadle.lm.templates.template import any_of
from treadle.tasks.chat import ChatRequest, Schema

# Without a limit on white space, a model may never get past it.
SPACING = {"x-guidance": {"whitespace_pattern": r"[ \n]{1,12}"}}


class GrammarConstraint:
    """Tracks how far one generation has come in its grammar."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        """`vocab_size` is the tokenizer's. A model may have more logits than that."""
        self._matcher = matcher
        self._vocab_size = vocab_size

    def take(self, token: int) -> bool:
        """Move past the token if the grammar allows it, and return whether it does."""
        if token >= self._vocab_size:
            return False
        if self._matcher.is_stopped():
            # A complete text allows only the end tokens, which the matcher would not consume.
            return self._matcher.compute_logit_bias()[token] != 0
        return self._matcher.try_consume_tokens([token]) == 1

    def narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the logits, [vocabulary], with minus infinity for each forbidden token."""
        # The matcher gives one byte for each token, which is 0 if the token is forbidden.
        bias = bytearray(self._matcher.compute_logit_bias())
        allowed = torch.frombuffer(bias, dtype=torch.uint8)
        allowed = torch.nn.functional.pad(allowed, (0, len(logits) - len(allowed)))
        return logits.masked_fill(allowed.to(logits.device) == 0, -torch.inf)


class EitherConstraint:
    """Allows what any of several grammars allows, and follows those that the tokens have kept to.

    One grammar with a choice would not do. Where a call and the JSON begin alike, as with `{"`,
    its lexer would settle on one of them too early.
    """

    def __init__(self, constraints: list[GrammarConstraint]) -> None:
        self._constraints = constraints

    def take(self, token: int) -> bool:
        """Move past the token if some grammar allows it, and return whether one does."""
        allowing = [constraint for constraint in self._constraints if constraint.take(token)]
        if allowing:
            self._constraints = allowing
        return bool(allowing)

    def narrowed(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the logits, [vocabulary], with minus infinity for what all grammars forbid."""
        each = [constraint.narrowed(logits) for constraint in self._constraints]
        return torch.stack(each).amax(dim=0)


class Grammars:
    """Builds the constraints for one model's requests."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def constraint(self, chat: ChatRequest) -> GrammarConstraint | EitherConstraint | None:
        """Return the constraint that a request asks for, or None if its reply is free."""
        if chat.must_call:
            return self._compile(self._tool_choice_rule(chat), "tool_choice")
        if chat.json_schema is None:
            return None
        answer = self._compile(_json_rule(chat.json_schema), "response_format")
        if not chat.tools:
            return answer
        any_call = self._tool_choice_rule(replace(chat, must_call=tuple(chat.tool_names)))
        return EitherConstraint([answer, self._compile(any_call, "response_format with tools")])

    @cached_property
    def _vocabulary(self) -> Any:
        import llguidance.hf

        end_tokens = sorted(self._renderer.end_tokens)
        return llguidance.hf.from_tokenizer(self._renderer.tokenizer, eos_token=end_tokens)

    def _compile(self, rule: str, request_field: str) -> GrammarConstraint:
        from llguidance import LLMatcher

        try:
            grammar = LLMatcher.grammar_from_lark(f"start: {rule}")
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        except ValueError as error:
            raise BadRequest(
                f"{request_field} cannot be enforced with this model's tokenizer: {error}"
            ) from None
        # Some faults show only when the first mask is computed.
        matcher.compute_bitmask()
        if matcher.is_error() or matcher.is_stopped():
            reason = matcher.get_error()[:300] or "nothing fits the schema"
            raise BadRequest(f"{request_field} cannot be enforced: {reason}")
        return GrammarConstraint(matcher, self._vocabulary.vocab_size)

    def _tool_choice_rule(self, chat: ChatRequest) -> str:
        """Return the rule for one call to any of the tools in `chat.must_call`."""
        rules = []
        for tool in chat.tools:
            if tool["function"]["name"] in chat.must_call:
                rules.append(self._call_rule(tool["function"]))
        return f"{self._literal_rule(self._end_of_thoughts(chat))} ({' | '.join(rules)})"

    def _end_of_thoughts(self, chat: ChatRequest) -> str:
        """Return the text that closes the thoughts, if the prompt has opened them."""
        writer = self._renderer.writer
        preamble = writer.thoughts.preamble(writer.prompt(chat) + chat.lead)
        return writer.thoughts.after_preamble(preamble, "")

    def _call_rule(self, function: Schema) -> str:
        arguments = {"type": "object", "additionalProperties": False} | function["parameters"]
        tool_format = self._renderer.tool_format
        if tool_format.syntax:
            rules = CallRules(tool_format.syntax, self._literal_rule, _json_rule)
            return rules.call(function["name"], arguments)
        json_calls = tool_format.json_calls
        if json_calls is None:
            raise BadRequest(
                "tool_choice cannot be enforced, because only this model's tokenizer knows the "
                "syntax of its calls"
            )
        name = json.dumps(function["name"])
        start = f'{json_calls.opening}{{"name": {name}, "{json_calls.arguments_key}": '
        end = "}" + json_calls.closing
        return f'{self._literal_rule(start)} " "? {_json_rule(arguments)} {self._literal_rule(end)}'

    def _literal_rule(self, text: str) -> str:
        """Return the rule for a fixed text. A grammar knows added tokens by their number only."""
        added_vocab = self._renderer.tokenizer.get_added_vocab()
        added = {name: token for name, token in added_vocab.items() if name in text}
        terms = []
        for piece in re.split(f"({any_of(added).pattern})", text.rstrip(" ")):
            if piece in added:
                terms.append(f"<[{added[piece]}]>")
            elif piece:
                terms.append(json.dumps(piece))
        return " ".join(terms)


def _json_rule(schema: Schema) -> str:
    return f"%json {json.dumps(schema | SPACING)}"
