"""Makes a reply of a message that no model has sampled, such as a row's own answer."""

from treadle.tasks.chat import Reply, ToolCall
from treadle.tasks.data.calls import with_calls
from treadle.tasks.messages import Message


def written_reply(messages: list[Message], *, completion_tokens: int) -> Reply:
    """Return the last of the messages as rewards would get it from a model that had sampled it."""
    message = messages[-1]
    calls = []
    for number, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        calls.append(ToolCall(f"call_{number}", function["name"], function["arguments"]))
    text = with_calls(message["content"], calls)
    return Reply(text, messages, "finished", calls, completion_tokens=completion_tokens)
