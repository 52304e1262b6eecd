"""Lets a script run commands in Treadle's sandbox. `sandbox_relay.py` is the other side."""

import asyncio
import base64
from collections.abc import Coroutine
from typing import Any

WRITE_SCRIPT = 'mkdir -p "$(dirname "$0")" && base64 -d > "$0"'
READ_SCRIPT = '[ -f "$0" ] && head -c "$1" < "$0" | base64'
MAX_READ_BYTES = 10 * 2**20


class Relay:
    """Runs one episode, and hands each of its commands to Treadle as the answer to a call."""

    def __init__(self) -> None:
        self._answers: asyncio.Queue[dict[str, Any] | BaseException] = asyncio.Queue()
        self._waiting: list[asyncio.Future[dict[str, Any]]] = []

    async def begin(self, episode: Coroutine[Any, Any, dict[str, Any]]) -> dict[str, Any]:
        """Start the episode, and return its first command or its result."""
        self._episode = asyncio.create_task(self._play(episode))
        return await self._next_answer()

    async def resume(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """Take the outcome of the last command, and return the next one or the result."""
        waiting = self._waiting.pop(0)
        if not waiting.cancelled():
            waiting.set_result(outcome)
        return await self._next_answer()

    async def _play(self, episode: Coroutine[Any, Any, dict[str, Any]]) -> None:
        try:
            self._answers.put_nowait({"result": await episode})
        except (Exception, SystemExit) as error:
            self._answers.put_nowait(error)

    async def _next_answer(self) -> dict[str, Any]:
        answer = await self._answers.get()
        if isinstance(answer, BaseException):
            raise answer
        return answer

    async def run(
        self,
        sandbox: str,
        argv: list[str],
        *,
        stdin: str = "",
        workdir: str = ".",
        variables: dict[str, str] | None = None,
        seconds: float | None = None,
    ) -> dict[str, Any]:
        """Run a program in the sandbox of this name, which is made on first use."""
        command = {
            "argv": argv,
            "stdin": stdin,
            "workdir": workdir,
            "variables": variables or {},
            "seconds": seconds,
        }
        outcome = asyncio.get_running_loop().create_future()
        self._waiting.append(outcome)
        self._answers.put_nowait({"sandbox": sandbox, "command": command})
        return await outcome

    async def write(self, sandbox: str, path: str, content: bytes) -> None:
        """Write a file from inside the sandbox, where a link can lead nowhere else."""
        encoded = base64.b64encode(content).decode()
        outcome = await self.run(sandbox, ["sh", "-c", WRITE_SCRIPT, path], stdin=encoded)
        if outcome["exit_code"] != 0:
            raise PermissionError(13, outcome["stderr"].strip(), path)

    async def read(self, sandbox: str, path: str, max_bytes: int | None = None) -> bytes:
        """Read a file, or its first `max_bytes`."""
        limit = MAX_READ_BYTES + 1 if max_bytes is None else min(max_bytes, MAX_READ_BYTES + 1)
        outcome = await self.run(sandbox, ["sh", "-c", READ_SCRIPT, path, str(limit)])
        if outcome["exit_code"] != 0:
            raise FileNotFoundError(2, "No such file", path)
        content = base64.b64decode(outcome["stdout"])
        if len(content) > MAX_READ_BYTES:
            raise OSError(27, "File too large", path)
        return content
