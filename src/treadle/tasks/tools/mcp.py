"""An MCP server's tools, through the official SDK."""

import asyncio
import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.errors import ToolError, require
from treadle.runtime.redaction import remember
from treadle.tasks.chat import tool_schema
from treadle.tasks.images import opened

if TYPE_CHECKING:
    from treadle.tasks.tools.functions import Tool

INVALID_PARAMS = -32602  # JSON-RPC's
TOOL_FAILED = (-32603, 0)  # in a server that is still well


class MCP:
    """Give it to `episode.run` among the tools. `server` is a URL, or a command that speaks over standard input.

    Each episode gets a connection of its own, and with a command a process, unless `shared`: then each of the
    processes that run tasks keeps one. `tools` picks some by name, and `env` adds to a command's environment.
    """

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        tools: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        shared: bool = False,
    ) -> None:
        require("mcp", "An MCP server")
        self._server, self._wanted, self._env, self._is_shared = server, tools, env, shared
        remember({"task_options": {"server": server, "env": dict(env or {})}})  # errors quote them
        self._shared: _Connection | None = None

    async def _connect(self, resources: AsyncExitStack) -> list["Tool"]:
        connection = (
            self._shared
            if self._shared and not self._shared.holder.done()
            else _Connection(self._target())
        )
        if self._is_shared:
            self._shared = connection
        else:
            resources.push_async_callback(connection.close)
        awaited: list[asyncio.Future[Any]] = [connection.listed, connection.holder]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if not connection.listed.done():
            raise RuntimeError(
                f"the MCP server {self._server} did not start"
            ) from connection.holder.exception()
        tools = {tool.name: tool for tool in connection.listed.result()}
        if missing := set(self._wanted or ()) - tools.keys():
            raise ValueError(
                f"the MCP server has no tool '{min(missing)}'. It has: {', '.join(tools)}"
            )
        return [tools[name] for name in self._wanted or tools]

    def _target(self) -> Any:
        from mcp import StdioServerParameters

        if isinstance(self._server, str) and self._server.startswith(("http://", "https://")):
            return self._server
        program, *arguments = (
            shlex.split(self._server) if isinstance(self._server, str) else map(str, self._server)
        )
        return StdioServerParameters(
            command=program, args=arguments, env=dict(self._env) if self._env else None
        )


class _Connection:
    """Held by a task of its own, because the SDK's client must be left in the task that entered it."""

    def __init__(self, target: Any) -> None:
        self.listed: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
        self._ending = asyncio.Event()
        self.holder = asyncio.create_task(self._hold(target))

    async def _hold(self, target: Any) -> None:
        from mcp import Client

        from treadle.tasks.tools.functions import Tool

        async with Client(target) as client:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            schemas = [
                tool_schema(own.name, own.description, own.input_schema)
                for page in pages
                for own in page.tools
            ]
            self.listed.set_result(
                [Tool(own, partial(self._call, client, own["function"]["name"])) for own in schemas]
            )
            await self._ending.wait()

    async def _call(self, client: Any, name: str, arguments: dict[str, Any]) -> Any:
        from mcp import MCPError

        try:
            result = await client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == INVALID_PARAMS:
                raise ToolError(error.message) from None
            if error.code not in TOOL_FAILED:
                self._ending.set()  # a shared one is made anew for the next episode
            raise
        parts = [_content(part) for part in result.content]
        text, images = (
            "\n".join(p for p in parts if isinstance(p, str)),
            [p for p in parts if not isinstance(p, str)],
        )
        if result.is_error:
            raise ToolError(text)
        if images:
            return [text, *images]
        return (
            text
            if parts or result.structured_content is None
            else json.dumps(result.structured_content)
        )

    async def close(self) -> None:
        self._ending.set()
        if not self.listed.done():
            self.holder.cancel()
        await asyncio.gather(self.holder, return_exceptions=True)


def _content(part: Any) -> Any:
    """Text, or an image."""
    if part.type == "image":
        with suppress(ValueError):  # such as SVG
            return opened(f"data:,{part.data}")
    own = getattr(part, "resource", part)
    return getattr(
        own, "text", f"[{part.type} {own.uri}]" if hasattr(own, "uri") else f"[{part.type}]"
    )
