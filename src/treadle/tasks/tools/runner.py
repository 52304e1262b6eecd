"""Runs a reply's tool calls, and turns their results into messages for the model."""

import asyncio
import copy
import json
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from treadle.errors import ToolError
from treadle.tasks.chat import Schema, ToolCall
from treadle.tasks.events import kinds
from treadle.tasks.events.log import EventLog
from treadle.tasks.functions import name_of
from treadle.tasks.images import image_source, is_image
from treadle.tasks.messages import IMAGE_MARK, Message
from treadle.tasks.tools.functions import Tool, function_tool
from treadle.tasks.tools.mcp import MCP, connect


@dataclass(frozen=True)
class ToolRunner:
    """Runs the tools of one `episode.run`, within its limits."""

    tools: dict[str, Tool]
    stop_names: set[str]
    timeout: float  # seconds
    output_limit: int  # characters
    # The episode's diagnostics, where calls and errors are counted.
    logged: dict[str, Any]
    log: EventLog

    @property
    def schemas(self) -> tuple[Schema, ...]:
        """The descriptions of the tools that the model is shown."""
        return tuple(tool.schema for tool in self.tools.values())

    def has_stop_tool(self, calls: Sequence[ToolCall | kinds.ToolCall]) -> bool:
        """Say whether one of these calls ends the loop."""
        return any(call.name in self.stop_names for call in calls)

    async def run(
        self, calls: Sequence[ToolCall], events: Sequence[kinds.ToolCall]
    ) -> list[Message]:
        """Run all calls at once, as their events' verdicts say, and return a message for each."""
        tasks = [
            asyncio.create_task(self._run_one(call, event))
            for call, event in zip(calls, events, strict=True)
        ]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _run_one(self, call: ToolCall, event: kinds.ToolCall) -> Message:
        self.logged["tool_calls"] += 1
        try:
            result = await self._call_tool(event)
        except ToolError as error:
            self.logged["tool_errors"] += 1
            self.log.complete(event.step, error=str(error))
            return _tool_message(call, f"Error: {error}", self.output_limit)
        except Exception as error:
            self.log.complete(event.step, error=f"{type(error).__name__}: {error}")
            raise
        message = _tool_message(call, result, self.output_limit)
        self.log.complete(event.step, result=message["content"])
        return message

    async def _call_tool(self, call: kinds.ToolCall) -> Any:
        if call.verdict == "blocked":
            raise ToolError(call.error)
        arguments = call.arguments if call.rewritten is None else call.rewritten
        if call.name not in self.tools:
            raise ToolError(
                f"there is no tool '{call.name}'. The tools are: {', '.join(self.tools)}"
            )
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                # A tool may change its arguments in place.
                return await self.tools[call.name].call(copy.deepcopy(arguments))
        except TimeoutError:
            if deadline.expired():
                raise ToolError(f"the tool did not finish in {self.timeout:g} s") from None
            raise


class EpisodeTools:
    """Prepares the tools for each `run` of an episode. MCP servers stay connected in between."""

    def __init__(self, resources: AsyncExitStack, logged: dict[str, Any], log: EventLog) -> None:
        self._resources = resources
        self._logged = logged
        self._log = log
        self._server_tools: dict[MCP, list[Tool]] = {}

    async def runner(
        self,
        tools: Sequence[Any],
        stop_tools: Collection[Any],
        *,
        timeout: float,
        output_limit: int,
    ) -> ToolRunner:
        """Return a runner for the arguments of `episode.run`."""
        self._logged.setdefault("tool_calls", 0)
        self._logged.setdefault("tool_errors", 0)

        if isinstance(stop_tools, str):
            stop_tools = [stop_tools]
        # A stop tool that is given as a function need not be among `tools` too.
        stop_functions = [tool for tool in stop_tools if callable(tool) and tool not in tools]
        tools_by_name: dict[str, Tool] = {}
        for source in [*tools, *stop_functions]:
            for tool in await self._tools_of(source):
                if tools_by_name.setdefault(tool.name, tool) is not tool:
                    raise ValueError(f"two tools are called '{tool.name}'")

        stop_names = {tool if isinstance(tool, str) else name_of(tool) for tool in stop_tools}
        unknown = stop_names - tools_by_name.keys()
        if unknown:
            raise ValueError(
                f"stop_tools names '{min(unknown)}', and the tools are: {', '.join(tools_by_name)}"
            )
        return ToolRunner(tools_by_name, stop_names, timeout, output_limit, self._logged, self._log)

    async def _tools_of(self, source: Any) -> list[Tool]:
        if isinstance(source, Tool):
            return [source]
        if not isinstance(source, MCP):
            self._log.tool_functions.append(source)
            return [function_tool(source)]
        if source not in self._server_tools:
            self._server_tools[source] = await connect(source, self._resources)
        return self._server_tools[source]


def _tool_message(call: ToolCall, result: Any, limit: int) -> Message:
    items = result if isinstance(result, list | tuple) else [result]
    images = [image_source(item) for item in items if is_image(item)]
    if images:
        text = "\n".join(str(item) for item in items if not is_image(item))
    elif isinstance(result, str):
        text = result
    else:
        text = json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
    # Half of a Unicode character could not be tokenised.
    text = _shortened(text, limit).encode(errors="replace").decode()

    message = call.answered(text)
    if images:
        message["content"] = text.replace(IMAGE_MARK, "") + IMAGE_MARK * len(images)
        message["images"] = images
    return message


def _shortened(text: str, limit: int) -> str:
    """Cut out the middle of a long text. The end stays, since errors come last."""
    if len(text) <= limit:
        return text
    head_length = limit // 2
    tail_length = limit - head_length
    note = f"[{len(text) - limit:,} characters left out]"
    return f"{text[:head_length]}\n{note}\n{text[-tail_length:]}"
