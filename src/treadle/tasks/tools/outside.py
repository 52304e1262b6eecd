"""Follows the tool calls of an outside agent, which runs its tools itself, and applies hooks.

The agent is shown a reply without its blocked calls, and with its rewritten arguments. When it
sends that reply back within its next request, the model's own is put in its place. So the model
reads what it wrote and why a call was blocked, and the next turn continues the same tokens.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.errors import BadRequest, LimitReached
from treadle.tasks import chat
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.events.kinds import ToolCall
from treadle.tasks.events.log import EventLog
from treadle.tasks.messages import Message, as_messages
from treadle.tasks.tools.hooks import Hook, apply_hooks


class _AlteredTurn(NamedTuple):
    """A turn that the agent saw differently from the model."""

    # The length and the last message of the conversation that the agent sent.
    position: int
    previous: Message
    # What the agent got.
    shown: Message
    # The replies before it, whose calls were all blocked, each followed by its errors.
    hidden: list[Message]
    # The calls that the model wrote in the reply that was shown, and the errors of blocked ones.
    calls: list[chat.ToolCall]
    errors: list[Message]

    def is_at(self, messages: list[Message], position: int) -> bool:
        """Say whether the message at this position is the agent's copy of the shown reply."""
        message = messages[position]
        if message["role"] != "assistant" or _call_ids(message) != _call_ids(self.shown):
            return False
        if message.get("tool_calls"):
            return True
        # A reply without calls has no id, so it is known by its place and its text.
        if position != self.position or messages[position - 1] != self.previous:
            return False
        return message["content"].strip() == self.shown["content"].strip()


class OutsideAgent:
    """Stands between the gateway and the model calls of one episode."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        # The steps of the tool calls whose results have not come yet, by the calls' ids.
        self._waiting_steps: dict[str, int] = {}
        self._altered_turns: list[_AlteredTurn] = []

    def expect_results(self, reply: Reply) -> None:
        """Note that the agent is about to run a reply's tool calls."""
        for call, event in zip(reply.tool_calls, self._log.tool_calls_of(reply), strict=True):
            self._waiting_steps[call.id] = event.step

    def record_results(self, request: ChatRequest) -> None:
        """Complete the events of the tool calls whose results a request brings."""
        # A hosted model may use an id twice, and then the latest result is the one that is awaited.
        for message in reversed(as_messages(request.prompt)):
            if message["role"] != "tool":
                continue
            step = self._waiting_steps.pop(str(message.get("tool_call_id")), None)
            if step is not None:
                self._log.complete(step, result=message["content"])

    async def ask_with_hooks(
        self,
        request: ChatRequest,
        hooks: Sequence[Hook],
        call_model: Callable[[ChatRequest], Awaitable[Reply]],
    ) -> Reply:
        """Return the reply to show the agent. If all its calls are blocked, the model goes on."""
        sent = as_messages(request.prompt)
        messages = self._as_the_model_saw(sent)
        hidden: list[Message] = []
        while True:
            reply = await call_model(replace(request, prompt=[*messages, *hidden]))
            try:
                events = await apply_hooks(hooks, reply, self._log)
            except LimitReached:
                raise
            except Exception as error:
                # The log has the traceback. With this error, the agent does not try again.
                raise BadRequest("The task's hook on tool calls failed.") from error
            allowed, errors = self._split(reply.tool_calls, events)
            if allowed or not errors:
                break
            # The response's id belongs to the reply that the agent gets.
            reply.id = ""
            hidden += [reply.messages[-1], *errors]

        shown = reply.messages[-1]
        if allowed != reply.tool_calls:
            shown = shown | {"tool_calls": [call.in_message() for call in allowed]}
        if hidden or allowed != reply.tool_calls:
            turn = _AlteredTurn(len(sent), sent[-1], shown, hidden, reply.tool_calls, errors)
            self._altered_turns.append(turn)
        elif messages == sent:
            return reply
        return replace(reply, tool_calls=allowed, messages=[*sent, shown])

    def _split(
        self, calls: list[chat.ToolCall], events: list[ToolCall]
    ) -> tuple[list[chat.ToolCall], list[Message]]:
        """Return the calls that the agent is to run, and a tool message for each blocked one."""
        allowed = []
        errors = []
        for call, event in zip(calls, events, strict=True):
            if event.verdict == "blocked":
                self._waiting_steps.pop(call.id, None)
                errors.append(call.answered(f"Error: {event.error}"))
            elif event.rewritten is not None:
                allowed.append(replace(call, arguments=event.rewritten))
            else:
                allowed.append(call)
        return allowed, errors

    def _as_the_model_saw(self, sent: list[Message]) -> list[Message]:
        """Return the agent's conversation with each altered turn as it really was."""
        messages: list[Message] = []
        position = 0
        while position < len(sent):
            message = sent[position]
            turn = self._altered_turn_at(sent, position)
            position += 1
            if turn is None:
                messages.append(message)
                continue

            messages += turn.hidden
            if turn.calls:
                message = message | {"tool_calls": [call.in_message() for call in turn.calls]}
            messages.append(message)
            results = list(turn.errors)
            while position < len(sent) and sent[position]["role"] == "tool":
                results.append(sent[position])
                position += 1
            messages += _in_order_of(turn.calls, results)
        return messages

    def _altered_turn_at(self, sent: list[Message], position: int) -> _AlteredTurn | None:
        for turn in reversed(self._altered_turns):
            if turn.is_at(sent, position):
                return turn
        return None


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]


def _in_order_of(calls: list[chat.ToolCall], results: list[Message]) -> list[Message]:
    """Sort tool messages as their calls are, since most templates show no ids."""
    places = {call.id: place for place, call in enumerate(calls)}
    return sorted(
        results, key=lambda result: places.get(str(result.get("tool_call_id")), len(calls))
    )
