"""How a chat template begins and ends turns."""

from dataclasses import dataclass
from os.path import commonprefix

from treadle.lm.chat.templates.template import (
    ANSWER,
    FOLLOW_UP,
    QUESTION,
    SYSTEM,
    Template,
    between,
    said,
)
from treadle.lm.chat.templates.thoughts import ThoughtFormat
from treadle.lm.chat.tool_formats import PROBE_CALL, PROBE_TOOL, PROBE_VALUE


@dataclass(frozen=True)
class TurnFormat:
    """The examples are ChatML's. A text is empty where the template refused the conversation that would show it."""

    takes_system: bool  # it shows a system message
    head: (
        str  # before a first question: "<|im_start|>user\n", perhaps after a default system message
    )
    system_head: str  # before a system message: "<|im_start|>system\n"
    question_closing: str  # "<|im_end|>\n"
    reply_opening: str  # from a question to its reply: "<|im_end|>\n<|im_start|>assistant\n"
    preamble: str  # the tags of thoughts that follow that in a prompt, such as "<think>\n"
    reply_closing: str  # after a last reply: "<|im_end|>\n"
    next_turn: str  # from a reply to the next question: "<|im_end|>\n<|im_start|>user\n"
    answer_ends: tuple[
        str, ...
    ]  # the tokens at which a reply is over. There are none if that is in plain text
    call_end: str | None  # the token at which a reply with tool calls is over
    markers: frozenset[str]  # the tokens that divide a conversation into turns

    @classmethod
    def find(cls, template: Template, thoughts: ThoughtFormat) -> "TurnFormat":
        question = said("user", QUESTION)
        answer = said("assistant", ANSWER)
        prompt = template.sample(question, add_generation_prompt=True)
        with_system = template.sample(said("system", SYSTEM), question)
        reply_opening = between(prompt, QUESTION).removesuffix(thoughts.preamble(prompt))
        reply_closing = between(template.sample(question, answer), ANSWER)
        next_turn = between(
            template.sample(question, answer, said("user", FOLLOW_UP)), ANSWER, FOLLOW_UP
        )
        system_head = with_system.partition(SYSTEM)[0] if SYSTEM in with_system else ""

        markers_in = template.markers.findall
        thought_markers = set(markers_in(thoughts.opening + thoughts.separator))
        if reply_opening.strip() and reply_opening in reply_closing:
            # This template asks for another reply, whether or not it is told to.
            reply_closing = reply_closing.partition(reply_opening)[0] + "".join(
                markers_in(reply_opening)[:1]
            )
        answer_ends = _answer_ends(
            markers_in(reply_closing), markers_in(next_turn), thought_markers
        )
        call_end, result_opening = _after_calls(template, answer_ends)
        if call_end in thought_markers:
            call_end = None

        # A template's own system text may name tags, such as <answer>, that divide nothing. So only its edges count.
        markers = {
            *markers_in(system_head.partition("\n")[0]),
            *markers_in(between(with_system, SYSTEM, QUESTION))[:1],
            *markers_in(reply_opening + reply_closing + next_turn),
            *filter(None, [call_end, result_opening]),
        }
        if not thoughts.has_channels:
            markers -= thought_markers
        return cls(
            takes_system=SYSTEM in with_system,
            head=prompt.partition(QUESTION)[0] if QUESTION in prompt else "",
            system_head=system_head,
            question_closing=between(template.sample(question), QUESTION),
            reply_opening=reply_opening,
            preamble=thoughts.preamble(prompt),
            reply_closing=reply_closing,
            next_turn=next_turn,
            answer_ends=answer_ends,
            call_end=call_end,
            markers=frozenset(markers),
        )

    @property
    def ends(self) -> set[str]:
        return {*self.answer_ends, *filter(None, [self.call_end])}

    @property
    def generation_prompt(self) -> str:
        """What asks for a reply, also after a tool's result. In some templates that is the end of the question."""
        shared = commonprefix([self.question_closing, self.reply_opening])  # noqa: RUF071 (they are not paths)
        rest = self.reply_opening[len(shared) :]
        return rest if rest.strip() else self.reply_opening


def _answer_ends(
    after_last: list[str], after_earlier: list[str], thought_markers: set[str]
) -> tuple[str, ...]:
    """Takes the markers that follow a conversation's last reply, and those that follow an earlier one."""
    shared = commonprefix([after_last, after_earlier])  # noqa: RUF071 (they are not paths)
    ends = list(
        shared[-1:]
    )  # any before it close the answer's text, or one of the reply's several messages
    if not ends:
        # OLMo ends the last reply in another way than earlier ones. GLM ends a reply only with the next turn's marker.
        ends = after_last[-1:] + after_earlier[:1]
    # gpt-oss and Solar end an earlier reply with the token that also ends their thoughts, where generation must go on.
    return tuple(end for end in ends if end not in thought_markers)


def _after_calls(template: Template, answer_ends: tuple[str, ...]) -> tuple[str | None, str | None]:
    """The token that ends a reply with tool calls, and the special token that then begins their result."""
    question = said("user", QUESTION)
    one_call = said("assistant", "", tool_calls=[PROBE_CALL])
    two_calls = said("assistant", "", tool_calls=[PROBE_CALL, PROBE_CALL])
    result = said(
        "tool", FOLLOW_UP, name=PROBE_CALL["function"]["name"], tool_call_id=PROBE_CALL["id"]
    )
    closing = between(template.sample(question, one_call, tools=[PROBE_TOOL]), PROBE_VALUE).rstrip()
    to_result = between(
        template.sample(question, one_call, result, tools=[PROBE_TOOL]), PROBE_VALUE, FOLLOW_UP
    )
    if not closing:
        return None, None

    following = template.markers.match(to_result.removeprefix(closing).lstrip())
    result_opening = following[0] if following and following[0] in template.special else None
    closing_markers = template.markers.findall(closing)
    for marker in closing_markers:
        if marker in answer_ends:
            return marker, result_opening

    # A token that follows each of several calls, such as </tool_call>, does not end the reply.
    several = between(template.sample(question, two_calls, tools=[PROBE_TOOL]), QUESTION)
    for marker in closing_markers[-1:]:
        if closing.endswith(marker) and several.count(marker) <= 1:
            return marker, result_opening
    if following and answer_ends:
        return following[0], None
    return None, result_opening
