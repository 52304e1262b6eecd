"""Fits a conversation to a template that wants one system message, or roles that take turns.

The APIs allow any order of roles, and agents use that. Messages are joined only for a template
that needs it, and always in place, so that a conversation still begins as it did a turn earlier.
"""

from dataclasses import dataclass

from treadle.lm.templates.template import (
    ANSWER,
    FOLLOW_UP,
    QUESTION,
    SYSTEM,
    ChatTemplate,
    between,
    chat_message,
)
from treadle.tasks.messages import Message, images_in


@dataclass(frozen=True)
class RoleOrder:
    """Which orders of roles one template takes.

    Attributes:
        takes_system: It shows a first system message.
        shows_later_system: It shows further system messages, though perhaps at the top.
        takes_later_system: It shows each of them where it stands.
        takes_repeats: It shows two of the user's messages in a row.
    """

    takes_system: bool
    shows_later_system: bool
    takes_later_system: bool
    takes_repeats: bool

    @classmethod
    def find(cls, template: ChatTemplate) -> "RoleOrder":
        """Find a template's rules by letting it write sample conversations."""
        system = chat_message("system", SYSTEM)
        question = chat_message("user", QUESTION)
        follow_up = chat_message("user", FOLLOW_UP)
        late = template.probe(question, chat_message("assistant", ANSWER), system, follow_up)
        repeated = template.probe(question, follow_up)
        return cls(
            takes_system=SYSTEM in template.probe(system, question),
            shows_later_system=SYSTEM in late,
            # Some templates move all system messages to the top, which changes every prefix.
            takes_later_system=SYSTEM in between(late, ANSWER, FOLLOW_UP),
            takes_repeats=QUESTION in repeated and FOLLOW_UP in repeated,
        )

    def with_system_in_place(self, messages: list[Message]) -> list[Message]:
        """Join each system message that the template would not show to the message before it.

        After a tool's result, a new message from the user would make many templates drop the
        thoughts of all earlier replies.
        """
        if self.takes_later_system:
            return messages
        fitted: list[Message] = []
        for message in messages:
            if message["role"] != "system":
                fitted.append(message)
            elif fitted and fitted[-1]["role"] != "assistant":
                fitted[-1] = _appended(fitted[-1], message)
            elif not fitted and self.takes_system:
                fitted.append(message)
            else:
                fitted.append(message | {"role": "user"})
        return fitted

    def without_repeats(self, messages: list[Message]) -> list[Message]:
        """Join neighbouring messages of the user, or of the assistant, if the template must."""
        if self.takes_repeats:
            return messages
        fitted: list[Message] = []
        for message in messages:
            is_repeat = bool(fitted) and fitted[-1]["role"] == message["role"] != "tool"
            if is_repeat and not fitted[-1].get("tool_calls"):
                fitted[-1] = _appended(fitted[-1], message)
            else:
                fitted.append(message)
        return fitted


ANY_ORDER = RoleOrder(
    takes_system=True, shows_later_system=True, takes_later_system=True, takes_repeats=True
)


def _appended(first: Message, second: Message) -> Message:
    """Return the first message, with the second one's text as a further paragraph."""
    paragraphs = filter(None, [first["content"], second["content"]])
    joined = second | first | {"content": "\n\n".join(paragraphs)}
    if second.get("images"):
        joined["images"] = images_in([first, second])
    if second.get("tool_calls"):
        joined["tool_calls"] = second["tool_calls"]
    return joined
