"""Runs a reply's tool calls."""

import asyncio
import json
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from treadle.errors import ToolError
from treadle.tasks.chat import Schema, ToolCall
from treadle.tasks.functions import name_of
from treadle.tasks.images import image_source, is_image
from treadle.tasks.messages import IMAGE_MARK, Message
from treadle.tasks.tools.functions import Tool, function_tool
from treadle.tasks.tools.mcp import MCP


@dataclass(frozen=True)
class Toolkit:
    """Those of one `episode.run`."""

    tools: dict[str, Tool]
    stop_names: set[str]
    timeout: float
    output_limit: int
    logged: dict[str, Any]  # the episode's, where calls and errors are counted

    @property
    def schemas(self) -> tuple[Schema, ...]:
        return tuple(tool.schema for tool in self.tools.values())

    def stops(self, calls: Sequence[ToolCall]) -> bool:
        return any(call.name in self.stop_names for call in calls)

    async def answer(self, calls: Sequence[ToolCall]) -> list[Message]:
        tasks = [asyncio.create_task(self._answer(call)) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, call: ToolCall) -> Message:
        self.logged["tool_calls"] += 1
        try:
            result = await self._call(call)
        except ToolError as error:
            self.logged["tool_errors"] += 1
            result = f"Error: {error}"
        items = result if isinstance(result, list | tuple) else [result]
        if images := [image_source(item) for item in items if is_image(item)]:
            result = "\n".join(str(item) for item in items if not is_image(item))
        elif not isinstance(result, str):
            result = json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
        content = _shortened(result, self.output_limit).encode(errors="replace").decode()
        message: Message = {
            "role": "tool",
            "tool_call_id": call.id,
            "name": call.name,
            "content": content,
        }
        if images:
            message |= {
                "content": content.replace(IMAGE_MARK, "") + IMAGE_MARK * len(images),
                "images": images,
            }
        return message

    async def _call(self, call: ToolCall) -> Any:
        if call.name not in self.tools:
            raise ToolError(
                f"there is no tool '{call.name}'. The tools are: {', '.join(self.tools)}"
            )
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                return await self.tools[call.name].call(call.arguments)
        except TimeoutError:
            if deadline.expired():
                raise ToolError(f"the tool did not finish in {self.timeout:g} s") from None
            raise


def _shortened(text: str, limit: int) -> str:
    """Both ends stay, since errors come last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[limit // 2 - limit :]}"


class Toolbox:
    """An episode's tools. Its servers stay connected from one `run` to the next."""

    def __init__(self, resources: AsyncExitStack, logged: dict[str, Any]) -> None:
        self._resources, self._logged, self._served = resources, logged, dict[MCP, list[Tool]]()
        logged.update({"tool_calls": 0, "tool_errors": 0} | logged)

    async def open(
        self, given: Sequence[Any], stop_tools: Collection[Any], timeout: float, limit: int
    ) -> Toolkit:
        stop_tools = [stop_tools] if isinstance(stop_tools, str) else stop_tools
        tools: dict[str, Tool] = {}
        for item in [*given, *(own for own in stop_tools if callable(own) and own not in given)]:
            if isinstance(item, MCP) and item not in self._served:
                self._served[item] = await item._connect(self._resources)
            for tool in self._served[item] if isinstance(item, MCP) else [function_tool(item)]:
                if tools.setdefault(tool.name, tool) is not tool:
                    raise ValueError(f"two tools are called '{tool.name}'")
        stop_names = {own if isinstance(own, str) else name_of(own) for own in stop_tools}
        if unknown := stop_names - tools.keys():
            raise ValueError(
                f"stop_tools names '{min(unknown)}', and the tools are: {', '.join(tools)}"
            )
        return Toolkit(tools, stop_names, timeout, limit, self._logged)
