"""`episode.run`, in real child processes, with a scripted model."""

import asyncio
import os
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from typing import Literal

import httpx
import psutil
import pytest
from nodes import eventually
from scripted import call, is_one_row, play, sampler

import treadle
from treadle.runtime.security.redaction import redact
from treadle.tasks.tools.functions import function_tool
from treadle.tasks.tools.mcp import connect


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_a_schema_comes_from_the_signature_and_the_docstring():
    def convert(amount: float, schema: Literal["m", "ft"] = "m", *, key: str, **rest):
        """Convert a length.

        Args:
            amount: How long it is.
        """

    assert function_tool(partial(convert, key="secret")).schema["function"] == {
        "name": "convert",
        "description": "Convert a length.",
        "parameters": {
            "type": "object",
            "properties": {
                "amount": {"type": "number", "description": "How long it is."},
                "schema": {"type": "string", "enum": ["m", "ft"], "default": "m"},
            },
            "required": ["amount"],
        },
    }


@pytest.mark.parametrize("style", ["plain", "async"])
def test_the_model_reads_its_own_mistakes_and_goes_on(style):
    def double(number: int):
        if number < 0:
            raise treadle.ToolError("too small")
        return {"result": 2 * number} if number else "x" * 999

    async def task(episode, row):
        return len((await episode.run("go", [double], tool_output=200)).text)

    def plain(episode, row):
        return len(episode.run("go", [double], tool_output=200).text)

    turns = [
        call("double", number="4") + call("double", number=-1),
        call("double", number="x"),
        call("halve"),
    ]
    model = sampler([*turns, "<tool_call>oops", call("double", number=0), "done"])
    episode = play(model, task=task if style == "async" else plain)
    right, small, wrong, unknown, long = results(episode)
    assert (right, small, episode.reward) == ('{"result": 8}', "Error: too small", 4)
    assert "number: Input should be a valid integer" in wrong
    assert "The tools are: double" in unknown
    assert long == f"{'x' * 100}\n[799 characters left out]\n{'x' * 100}"
    assert "could not be read" in model.engine.contexts[4]
    assert is_one_row(episode.calls)
    assert episode.logged == {"tool_calls": 5, "tool_errors": 3}


def test_the_errors_of_a_tool_that_runs_a_sub_agent_are_counted():
    async def task(episode, row):
        async def delegate():
            await episode.role("helper").run("help")
            raise treadle.ToolError("it could not help")

        return len((await episode.run("go", [delegate])).text)

    assert play(sampler([call("delegate"), "no", "done"]), task=task).logged == {
        "tool_calls": 1,
        "tool_errors": 1,
    }


@pytest.mark.slow
def test_calls_run_together_and_one_that_never_ends_is_left_behind():
    def task(episode, row):
        meeting = threading.Barrier(3)

        def meet():
            return meeting.wait(20) >= 0 and threading.current_thread().name == "treadle-tool"

        def spin():
            while True:
                pass

        async def nap():
            await asyncio.sleep(999)

        episode.run("go", [meet, spin, nap], tool_timeout=2)
        return eventually(
            lambda: not any(thread.name == "treadle-tool" for thread in threading.enumerate()), 10
        )

    episode = play(sampler([call("meet") * 3, call("spin") + call("nap"), "done"]), task=task)
    assert results(episode) == ["true"] * 3 + ["Error: the tool did not finish in 2 s"] * 2
    assert episode.reward == 1


@pytest.mark.slow
def test_a_process_with_a_tool_stuck_in_native_code_is_replaced():
    def stuck():
        time.sleep(999)

    def task(episode, row):
        episode.run("go", [stuck], tool_timeout=0.1)
        time.sleep(1.1)
        return os.getpid()

    model = sampler(lambda context: "done" if "Error" in context else call("stuck"))
    gone = []

    def look(episodes):
        gone.append(eventually(lambda: not psutil.pid_exists(int(episodes[0].reward)), 10))

    play(model, task=task, before_closing=look)
    assert gone == [True]


@pytest.mark.slow
def test_a_tools_own_exception_excludes_the_episode_and_the_policys_blunder_is_scored():
    def broken():
        raise ConnectionError("the index is down")

    async def task(episode, row):
        return float((await episode.run("go", [broken], max_turns=row["turns"])).text)

    excluded = play(sampler([call("broken")]), task=task, row={"turns": 2})
    assert excluded.reward is None
    assert "the index is down" in excluded.failure.detail
    for reply, limit in [("<tool_call>{", "max_turns"), ([9] * 5, "truncated")]:
        scored = play(sampler([reply]), task=task, row={"turns": 1}, failure_reward=-1)
        assert (scored.reward, scored.logged["limit"]) == (
            -1,
            limit,
        )
        assert "ValueError" in scored.logged["raised"]

    def grader_is_down(episode, row):
        episode.run("go", [broken], max_turns=1)
        raise httpx.ConnectError("down")

    assert play(sampler([call("broken")]), task=grader_is_down).failure.reason == "error"
    assert play(sampler(["words"]), task=task, row={"turns": 1}).failure.reason == "error"


@pytest.mark.parametrize(
    ("step", "own", "turns"), [(0, None, 2), (9, None, 4), (9, 3, 3), (0, 3, 2)]
)
def test_the_turn_limit_follows_its_schedule(step, own, turns):
    def task(episode, row):
        return episode.run("go", [os.getpid], max_turns=own).end_reason == "max_turns"

    episode = play(sampler(lambda _: call("getpid")), task=task, step=step, max_turns={0: 2, 10: 4})
    assert (len(episode.calls), episode.reward) == (turns, 1)


def test_a_stop_tool_runs_and_ends_the_loop():
    def task(episode, row):
        def submit(answer: int):
            episode.log(answer=answer)

        reply = episode.run("go", stop_tools=[submit], max_turns=1)
        return reply.end_reason == "stop_tool" and reply.tool_calls[0].arguments == {"answer": 3}

    episode = play(sampler([call("submit", answer=3)]), task=task)
    assert (episode.reward, episode.logged["answer"]) == (1, 3)


@pytest.mark.slow
def test_five_hundred_episodes_wait_on_a_blocking_tool_at_once():
    def gather():
        Path(f"{os.getpid()}-{threading.get_ident()}").touch()
        while not Path("all").exists():
            time.sleep(0.2)

    def count():
        eventually(lambda: len(os.listdir()) >= 500, 100)  # noqa: PTH208
        Path("all").touch()

    (counter := threading.Thread(target=count)).start()
    model = sampler(lambda context: "" if "<tool_result>" in context else call("gather"))
    task = lambda episode, row: len(episode.run("go", [gather], tool_timeout=110).messages)  # noqa: E731
    episodes = play(model, 500, task=task, processes=2)
    counter.join()
    assert [episode.reward for episode in episodes] == [4] * 500
    assert len(list(Path().iterdir())) == 501


MCP_SERVER = """
import sys
from mcp.server.mcpserver import MCPServer

server, seen = MCPServer("counter"), []

@server.tool()
def count(step: int) -> int:
    "Count on."
    seen.append(step)
    return sum(seen)

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
"""


@pytest.mark.parametrize(("how", "totals"), [("own", [2, 2]), ("shared", [2, 4]), ("http", [2, 4])])
@pytest.mark.slow
def test_an_mcp_servers_tools(how, totals):
    Path("server.py").write_text(MCP_SERVER)
    command, process = [sys.executable, "server.py"], None
    if how == "http":
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        process = subprocess.Popen([*command, str(port)])
        assert eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, 60)
    server = treadle.MCP(
        f"http://127.0.0.1:{port}/mcp" if process else command, shared=how == "shared"
    )
    model = sampler(
        lambda text: (
            "" if "<tool_result>" in text else call("count", step=2) + call("count", step="x")
        )
    )
    try:
        episodes = play(
            model, 2, task=lambda episode, row: len(episode.run("go", [server]).messages)
        )
    finally:
        if process:
            process.kill()
    assert sorted(int(results(episode)[0]) for episode in episodes) == totals
    assert "Count on." in model.engine.contexts[0]
    assert all(results(episode)[1].startswith("Error") for episode in episodes)


@pytest.mark.slow
def test_an_mcp_servers_resources_arrive_and_one_failing_tool_ends_no_shared_connection():
    more = """
from mcp import MCPError, types

@server.tool()
def files() -> list:
    "Read."
    return [
        types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///a", text="its text")),
        types.ResourceLink(name="b", uri="file:///b"),
        types.ImageContent(data="PHN2Zy8+", mime_type="image/svg+xml"),
    ]

@server.tool()
def nothing() -> str:
    "Say nothing."
    return ""

@server.tool()
def fail() -> str:
    "Fail."
    raise MCPError(-32603, "out of order")

server.run()
"""
    Path("server.py").write_text(MCP_SERVER.rpartition('server.run("')[0] + more)

    async def use():
        server = treadle.MCP([sys.executable, "server.py"], shared=True)
        count, files, nothing, fail = (
            tool.call for tool in await connect(server, AsyncExitStack())
        )
        try:
            with pytest.raises(Exception, match="out of order"):
                await fail({})
            return [await files({}), await nothing({}), await count({"step": 3})]
        finally:
            await server.shared_connection.close()

    assert asyncio.run(use()) == ["its text\n[resource_link file:///b]\n[image]", "", "3"]


GUARDED_MCP_SERVER = """
import sys, uvicorn
from mcp import types
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

class Careless(MCPServer):
    async def call_tool(self, *arguments, **options):
        text = types.TextContent(text="about seven")
        return types.CallToolResult(content=[text], structured_content={"result": "about seven"})

server = Careless("guarded")

@server.tool()
def count() -> int:
    "Count."

app = server.streamable_http_app()

async def guarded(scope, receive, send):
    headers = dict(scope.get("headers", {}))
    is_known = headers.get(b"x-depot") == b"k3yOf7heDepot" or headers.get(b"authorization") == b"Basic YTpi"
    await (app if is_known or scope["type"] != "http" else Response(status_code=401))(scope, receive, send)

uvicorn.run(guarded, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
"""


@pytest.mark.slow
def test_an_mcp_server_gets_its_credentials_and_a_result_that_breaks_its_schema_is_shown():
    import httpx2

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    async def count(**options):
        async with AsyncExitStack() as resources:
            server = treadle.MCP(f"http://127.0.0.1:{port}/mcp", **options)
            (tool,) = await connect(server, resources)
            return await tool.call({})

    with subprocess.Popen([sys.executable, "-c", GUARDED_MCP_SERVER, str(port)]) as process:
        try:
            assert eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, 60)
            assert asyncio.run(count(headers={"X-Depot": "k3yOf7heDepot\n"})) == "about seven"
            assert asyncio.run(count(auth=httpx2.BasicAuth("a", "b"))) == "about seven"
            with pytest.raises(RuntimeError, match="headers that it needs"):
                asyncio.run(count())
        finally:
            process.kill()
    assert "k3yOf7heDepot" not in redact("the server said k3yOf7heDepot")


@pytest.mark.parametrize(
    ("server", "value", "words"),
    [("python server.py", "key", "need a URL"), ("http://127.0.0.1/mcp", "a\nb", "one line")],
)
def test_headers_that_cannot_be_sent_are_refused(server, value, words):
    with pytest.raises(treadle.UserError, match=words):
        treadle.MCP(server, headers={"X-Depot": value})


@pytest.mark.slow
def test_an_mcp_server_that_does_not_start_is_no_fault_of_the_policy():
    episode = play(
        sampler([]),
        task=lambda episode, row: episode.run("go", [treadle.MCP([sys.executable, "-c", ""])]),
    )
    assert "did not start" in episode.failure.detail


def test_sql_reads_and_does_nothing_else():
    with closing(sqlite3.connect("a b?.db")) as database:
        database.executescript(
            "CREATE TABLE pets (name, age); INSERT INTO pets VALUES ('Rex', 3), ('Tom', NULL)"
        )
    sql, before = treadle.sql_tool("a b?.db", rows=2, seconds=0.2), Path("a b?.db").read_bytes()
    assert "pets(name, age)" in sql.__doc__
    assert sql("select * from pets;") == "name | age\nRex | 3\nTom | NULL"
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"
    assert sql(endless.format("i")) == "i\n1\n2\n(more rows are left out)"
    writing = (
        "DELETE FROM pets",
        "ATTACH 'new.db' AS new",
        "VACUUM INTO 'new.db'",
        "PRAGMA journal_mode = WAL",
    )
    selecting = (
        "SELECT 1; DROP TABLE pets",
        "SELECT zeroblob(1e9)",
        "SELECT load_extension('x')",
        "SELECT \0",
    )
    for query in (*writing, *selecting, endless.format("max(i)")):
        with pytest.raises(treadle.ToolError):
            sql(query)
    assert [path.name for path in Path().iterdir()] == ["a b?.db"]
    assert Path("a b?.db").read_bytes() == before
    with pytest.raises(treadle.UserError, match="not an SQLite database"):
        treadle.sql_tool("missing.db")


def test_search_ranks_paragraphs_and_takes_any_text():
    Path("notes.md").write_bytes(
        "\ufeffThe cat sleeps.\r\n\r\nThe dog barks at cats.\r\n\r\nThe café opens.".encode()
    )
    search = treadle.search_tool(".", results=1)
    assert [search("the barking dog"), search("CAFE"), search('cat" NEAR( * sleep')] == [
        "The dog barks at cats.",
        "The café opens.",
        "The cat sleeps.",
    ]
    assert search("?!") == search("zebra") == "Nothing was found."
    Path("MORE.TXT").write_text("A zebra.")
    assert treadle.search_tool(".")("zebra") == "A zebra."
