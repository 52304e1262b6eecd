"""Lets a task's hooks allow, rewrite or block the tool calls of a reply."""

import copy
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.errors import ToolError
from treadle.tasks.chat import Reply
from treadle.tasks.events.kinds import ToolCall
from treadle.tasks.events.log import EventLog
from treadle.tasks.tools.threads import in_thread

Hook = Callable[[ToolCall], Any]


async def apply_hooks(hooks: Sequence[Hook], reply: Reply, log: EventLog) -> list[ToolCall]:
    """Put each of a reply's tool calls to the hooks, and return their events with the verdicts.

    The calls are taken one at a time, so that a hook sees the verdicts on the earlier ones.
    """
    if hooks:
        for call in log.tool_calls_of(reply):
            with log.excluding_on_error("hook"):
                verdict = await _verdict_on(call, hooks)
            log.complete(call.step, **verdict)
    return log.tool_calls_of(reply)


async def _verdict_on(call: ToolCall, hooks: Sequence[Hook]) -> dict[str, Any]:
    """Return the fields of the call's event that the hooks change."""
    arguments = call.arguments
    for hook in hooks:
        try:
            arguments = await _arguments_after(hook, replace(call, arguments=arguments))
        except ToolError as error:
            return {"verdict": "blocked", "error": f"the call was blocked: {error}"}
    if arguments == call.arguments:
        return {}
    return {"verdict": "rewritten", "rewritten": arguments}


async def _arguments_after(hook: Hook, call: ToolCall) -> dict[str, Any]:
    # The hook gets a copy, so that it can change the arguments in place.
    call = copy.deepcopy(call)
    if inspect.iscoroutinefunction(hook):
        returned = hook(call)
    else:
        returned = await in_thread(partial(hook, call))
    if inspect.isawaitable(returned):
        returned = await returned

    if returned is None:
        returned = call.arguments
    if not isinstance(returned, dict):
        raise TypeError(
            f"a hook returned {returned!r:.80}. Return None to allow the call, return a dictionary "
            "of arguments to rewrite it, or raise treadle.ToolError to block it"
        )
    # An outside agent gets the arguments as JSON, so any tool does.
    return json.loads(json.dumps(returned, allow_nan=False))
