"""The tools of a Model Context Protocol server, through the official SDK."""

import asyncio
import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from treadle.errors import ToolError, UserError, require
from treadle.runtime.security.redaction import remember
from treadle.tasks.chat import tool_schema
from treadle.tasks.images import open_image
from treadle.tasks.tools.functions import Tool

# JSON-RPC's error codes for wrong arguments, and for a tool that failed in a healthy server.
INVALID_PARAMS = -32602
TOOL_FAILED = (-32603, 0)
# These are the SDK's own limits. A server may keep a response open for long.
CONNECT_SECONDS = 30
READ_SECONDS = 300


class MCP:
    """An MCP server, to give to `episode.run` among the tools.

    `server` is a URL, or a command that speaks over standard input. Each episode gets a new
    connection, and with a command a new process. If the server is `shared`, each of the processes
    that run tasks keeps one instead. `tools` picks some tools by name, and `env` adds to a
    command's environment. A URL's server gets the `headers` with each request, and `auth` is any
    `httpx2.Auth`, such as one of the SDK's OAuth providers.
    """

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        tools: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        auth: Any = None,
        shared: bool = False,
    ) -> None:
        require("mcp", "An MCP server")
        if (headers or auth) and not _is_url(server):
            raise UserError("MCP: headers and auth need a URL. Give a command its secrets in env.")
        self.server = server
        self.headers = _checked_headers(headers or {})
        self.auth = auth
        self.tool_names = tools
        self.env = env
        self.is_shared = shared
        self.shared_connection: McpConnection | None = None
        # Errors quote these, so any secret in them has to be known, to be redacted.
        remember({"task_options": {"server": server, "env": dict(env or {})}})
        # Any header may be a credential, whatever its name.
        remember({"task_options": {"api_keys": self.headers}})


def _is_url(server: str | Sequence[str]) -> bool:
    return isinstance(server, str) and server.startswith(("http://", "https://"))


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Refuse a value that cannot be sent, since the HTTP client's error would quote it."""
    for name, value in headers.items():
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise UserError(f"MCP: the header {name} must be one line of ASCII text.")
    return {name: value.strip() for name, value in headers.items()}


async def connect(server: MCP, resources: AsyncExitStack) -> list[Tool]:
    """Return a server's tools. A connection that is not shared is closed with `resources`."""
    connection = server.shared_connection
    if connection is None or connection.task.done():
        connection = McpConnection(server)
    if server.is_shared:
        server.shared_connection = connection
    else:
        resources.push_async_callback(connection.close)

    awaited: list[asyncio.Future[Any]] = [connection.tools, connection.task]
    await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
    if not connection.tools.done():
        cause = connection.task.exception()
        problem = "did not start"
        if _is_url(server.server):
            problem = "did not start a session. Check the address, and any headers that it needs"
        raise RuntimeError(f"the MCP server {server.server} {problem}") from cause

    tools = {tool.name: tool for tool in connection.tools.result()}
    if not server.tool_names:
        return list(tools.values())
    missing = set(server.tool_names) - tools.keys()
    if missing:
        raise ValueError(f"the MCP server has no tool '{min(missing)}'. It has: {', '.join(tools)}")
    return [tools[name] for name in server.tool_names]


async def _client_target(server: MCP, resources: AsyncExitStack) -> Any:
    """Return what the SDK's client connects to: an HTTP transport, or a command's description."""
    import httpx2
    from mcp import StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    if _is_url(server.server):
        timeout = httpx2.Timeout(CONNECT_SECONDS, read=READ_SECONDS)
        http = httpx2.AsyncClient(headers=server.headers, auth=server.auth, timeout=timeout)
        await resources.enter_async_context(http)
        return streamable_http_client(str(server.server), http_client=http)
    if isinstance(server.server, str):
        words = shlex.split(server.server)
    else:
        words = [str(word) for word in server.server]
    program, *arguments = words
    env = dict(server.env) if server.env else None
    return StdioServerParameters(command=program, args=arguments, env=env)


class McpConnection:
    """An open connection to a server.

    A separate asyncio task holds it, because the SDK's client must be left in the task that
    entered it, and a shared connection outlives the episode that opened it.
    """

    def __init__(self, server: MCP) -> None:
        self.tools: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
        self._should_close = asyncio.Event()
        self.task = asyncio.create_task(self._stay_connected(server))

    async def close(self) -> None:
        """End the connection, also if it is still being made."""
        self._should_close.set()
        if not self.tools.done():
            self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)

    async def _stay_connected(self, server: MCP) -> None:
        from mcp import Client

        async with AsyncExitStack() as resources:
            target = await _client_target(server, resources)
            # The model reads a result as text, whether or not it fits the tool's output schema.
            client = Client(target, validate_tool_results=False)
            await resources.enter_async_context(client)
            tools = []
            for listed in await _list_tools(client):
                schema = tool_schema(listed.name, listed.description, listed.input_schema)
                tools.append(Tool(schema, partial(self._call_tool, client, listed.name)))
            self.tools.set_result(tools)
            await self._should_close.wait()

    async def _call_tool(self, client: Any, name: str, arguments: dict[str, Any]) -> Any:
        from mcp import MCPError

        try:
            result = await client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == INVALID_PARAMS:
                raise ToolError(error.message) from None
            if error.code not in TOOL_FAILED:
                # The connection is broken. If it is shared, the next episode makes a new one.
                self._should_close.set()
            raise
        return _tool_output(result)


async def _list_tools(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _tool_output(result: Any) -> Any:
    """Return a result as a Python tool would: as text, or as a list of text and images."""
    parts = [_text_or_image(part) for part in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    images = [part for part in parts if not isinstance(part, str)]
    if result.is_error:
        raise ToolError(text)
    if images:
        return [text, *images]
    if not parts and result.structured_content is not None:
        return json.dumps(result.structured_content)
    return text


def _text_or_image(part: Any) -> Any:
    if part.type == "image":
        # An image that cannot be opened, such as SVG, is only mentioned.
        with suppress(ValueError):
            return open_image(f"data:,{part.data}")
    content = getattr(part, "resource", part)
    if hasattr(content, "text"):
        return content.text
    if hasattr(content, "uri"):
        return f"[{part.type} {content.uri}]"
    return f"[{part.type}]"
