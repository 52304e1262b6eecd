"""Finds out how a chat template begins and ends turns."""

from dataclasses import dataclass
from typing import NamedTuple

from treadle.lm.templates.template import (
    ANSWER,
    FOLLOW_UP,
    QUESTION,
    SYSTEM,
    ChatTemplate,
    between,
    chat_message,
    common_prefix,
)
from treadle.lm.templates.thoughts import ThoughtSyntax
from treadle.lm.templates.tool_formats import PROBE_CALL, PROBE_NAME, PROBE_TOOL, PROBE_VALUE


@dataclass(frozen=True)
class TurnFormat:
    r"""What one template writes around turns. The examples are ChatML's.

    A text is empty where the template refused the conversation that would show it.

    Attributes:
        takes_system: The template shows a system message.
        head: Before a first question, with any default system message: "<|im_start|>user\n".
        system_head: Before a system message: "<|im_start|>system\n".
        question_closing: After a last question: "<|im_end|>\n".
        reply_opening: From a question to its reply: "<|im_end|>\n<|im_start|>assistant\n".
        preamble: The tags of thoughts that follow that in a prompt, such as "<think>\n".
        reply_closing: After a last reply: "<|im_end|>\n".
        next_turn: From a reply to the next question: "<|im_end|>\n<|im_start|>user\n".
        answer_ends: The tokens at which a reply is over. There are none if it ends in plain text.
        call_end: The token at which a reply with tool calls is over.
        markers: The tokens that divide a conversation into turns.
    """

    takes_system: bool
    head: str
    system_head: str
    question_closing: str
    reply_opening: str
    preamble: str
    reply_closing: str
    next_turn: str
    answer_ends: tuple[str, ...]
    call_end: str | None
    markers: frozenset[str]

    @classmethod
    def find(cls, template: ChatTemplate, thoughts: ThoughtSyntax) -> "TurnFormat":
        """Find a template's format by letting it write sample conversations."""
        question = chat_message("user", QUESTION)
        answer = chat_message("assistant", ANSWER)
        prompt = template.probe(question, add_generation_prompt=True)
        with_system = template.probe(chat_message("system", SYSTEM), question)
        with_follow_up = template.probe(question, answer, chat_message("user", FOLLOW_UP))

        system_head = _before(with_system, SYSTEM)
        preamble = thoughts.preamble(prompt)
        reply_opening = between(prompt, QUESTION).removesuffix(preamble)
        reply_closing = _reply_closing(template, reply_opening)
        next_turn = between(with_follow_up, ANSWER, FOLLOW_UP)

        markers_in = template.markers.findall
        thought_markers = set(thoughts.markers(template))
        # gpt-oss and Solar end an earlier reply with the token that also ends their thoughts.
        # Generation must go on there.
        ends = _reply_ends(markers_in(reply_closing), markers_in(next_turn))
        answer_ends = tuple(end for end in ends if end not in thought_markers)
        call_end, result_opening = _call_markers(template, answer_ends)
        if call_end in thought_markers:
            call_end = None

        # A template's own system text may name tags, such as <answer>, that divide nothing. So only
        # the markers at its edges count.
        markers = set(markers_in(system_head.partition("\n")[0]))
        markers.update(markers_in(between(with_system, SYSTEM, QUESTION))[:1])
        markers.update(markers_in(reply_opening + reply_closing + next_turn))
        markers.update(filter(None, [call_end, result_opening]))
        if not thoughts.has_channels:
            markers -= thought_markers

        return cls(
            takes_system=SYSTEM in with_system,
            head=_before(prompt, QUESTION),
            system_head=system_head,
            question_closing=between(template.probe(question), QUESTION),
            reply_opening=reply_opening,
            preamble=preamble,
            reply_closing=reply_closing,
            next_turn=next_turn,
            answer_ends=answer_ends,
            call_end=call_end,
            markers=frozenset(markers),
        )

    @property
    def ends(self) -> set[str]:
        """The tokens at which any reply is over."""
        ends = set(self.answer_ends)
        if self.call_end:
            ends.add(self.call_end)
        return ends

    @property
    def generation_prompt(self) -> str:
        """The text that asks for a reply, also after a tool's result."""
        shared = common_prefix(self.question_closing, self.reply_opening)
        rest = self.reply_opening.removeprefix(shared)
        if rest.strip():
            return rest
        # In some templates, the end of the question is what asks for the reply.
        return self.reply_opening


class _CallMarkers(NamedTuple):
    """The token that ends a reply with tool calls, and the special token that begins a result."""

    call_end: str | None
    result_opening: str | None


def _before(text: str, word: str) -> str:
    """Return what stands before the word, or "" if the text lacks it."""
    if word not in text:
        return ""
    return text.partition(word)[0]


def _reply_closing(template: ChatTemplate, reply_opening: str) -> str:
    whole = template.probe(chat_message("user", QUESTION), chat_message("assistant", ANSWER))
    closing = between(whole, ANSWER)
    if not reply_opening.strip() or reply_opening not in closing:
        return closing
    # This template asks for another reply, whether or not it is told to. Only the first marker of
    # that request closes the turn before it.
    closing = closing.partition(reply_opening)[0]
    first_marker = template.markers.search(reply_opening)
    if first_marker:
        closing += first_marker[0]
    return closing


def _reply_ends(after_last: list[str], after_earlier: list[str]) -> list[str]:
    """Choose the end tokens from the markers after a last reply, and those after an earlier one."""
    shared = []
    for marker, other in zip(after_last, after_earlier, strict=False):
        if marker != other:
            break
        shared.append(marker)
    if shared:
        # Any before the last close the answer's text, or one of the reply's several messages.
        return shared[-1:]
    # OLMo ends the last reply in another way than earlier ones. GLM ends a reply only with the next
    # turn's marker.
    return after_last[-1:] + after_earlier[:1]


def _call_markers(template: ChatTemplate, answer_ends: tuple[str, ...]) -> _CallMarkers:
    question = chat_message("user", QUESTION)
    one_call = chat_message("assistant", "", tool_calls=[PROBE_CALL])
    two_calls = chat_message("assistant", "", tool_calls=[PROBE_CALL, PROBE_CALL])
    result = chat_message("tool", FOLLOW_UP, name=PROBE_NAME, tool_call_id=PROBE_CALL["id"])

    with_call = template.probe(question, one_call, tools=[PROBE_TOOL])
    closing = between(with_call, PROBE_VALUE).rstrip()
    if not closing:
        return _CallMarkers(call_end=None, result_opening=None)

    with_result = template.probe(question, one_call, result, tools=[PROBE_TOOL])
    before_result = between(with_result, PROBE_VALUE, FOLLOW_UP).removeprefix(closing)
    next_marker = template.markers.match(before_result.lstrip())
    result_opening = None
    if next_marker and next_marker[0] in template.special:
        result_opening = next_marker[0]

    closing_markers = template.markers.findall(closing)
    for marker in closing_markers:
        if marker in answer_ends:
            return _CallMarkers(marker, result_opening)

    if closing_markers and closing.endswith(closing_markers[-1]):
        last_marker = closing_markers[-1]
        # A token that follows each of several calls, such as </tool_call>, does not end the reply.
        with_two_calls = template.probe(question, two_calls, tools=[PROBE_TOOL])
        if between(with_two_calls, QUESTION).count(last_marker) <= 1:
            return _CallMarkers(last_marker, result_opening)

    if next_marker and answer_ends:
        # Only the marker that begins the result shows that the calls are over.
        return _CallMarkers(call_end=next_marker[0], result_opening=None)
    return _CallMarkers(call_end=None, result_opening=result_opening)
