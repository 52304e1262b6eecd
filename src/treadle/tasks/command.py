"""A command line as a task: an agent in any language, which finds the gateway in its environment."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import psutil

from treadle.tasks.chat import Reply
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode
from treadle.tasks.processes.child import USERS_PATH
from treadle.tasks.rewards.calling import Completion, RewardRequest

COLUMN = re.compile(r"\{(\w+)\}")
LEFT_COLUMNS = ("folder", "exit_code", "stderr")
OUTPUT_BYTES = 100_000  # the last ones are kept


@dataclass(frozen=True)
class Left:
    """What a command left for its rewards."""

    reply: Reply  # its last, with the command's output as the text
    folder: Path
    exit_code: int
    stderr: str

    def shown_to(self, request: RewardRequest) -> RewardRequest:
        row = Row(request.example.row | {name: getattr(self, name) for name in LEFT_COLUMNS})
        completion = Completion(self.reply, [0] * self.reply.completion_tokens)  # ids do not cross the gateway
        return replace(request, example=replace(request.example, row=row), completions=[completion])


async def run_command(episode: Episode, row: Row, *, line: str) -> Left:
    """Columns are filled in after the line is split, and no shell reads it, so a row's text stays text."""
    words = [COLUMN.sub(lambda found: _text(row[found[1]]), word) for word in shlex.split(line)]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:  # a leftover would hold a pipe open
        process = psutil.Popen(
            words, cwd=episode.folder, env=_environment(episode), stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
        )
        try:
            await asyncio.to_thread(process.wait)
        finally:
            _kill_all(process, episode.api_key)
        output, errors, exit_code = _tail(stdout), _tail(stderr), int(process.returncode)
    if not episode.replies:
        raise RuntimeError(f"the command exited with status {exit_code}, and never called the model:\n{errors[-2000:]}")
    episode.log(command_failed=bool(exit_code))
    return Left(replace(episode.replies[-1], text=output), episode.folder, exit_code, errors)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _environment(episode: Episode) -> dict[str, str]:
    """The user's own keys are replaced, so that the agent cannot spend them."""
    url, key, model = episode.base_url, episode.api_key, episode.model
    direct = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1")))
    return (
        {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
        | {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": key, "OPENAI_MODEL": model}
        | {"ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "ANTHROPIC_API_KEY": key, "ANTHROPIC_MODEL": model}
        | {"PYTHONPATH": os.getenv(USERS_PATH, "")}
        | {"OPENAI_AGENTS_DISABLE_TRACING": "1", "no_proxy": direct, "NO_PROXY": direct}
    )


def _kill_all(process: psutil.Process, key: str) -> None:
    """What it left running is no longer its child, and is known by the episode's key."""
    members = [process]
    with contextlib.suppress(psutil.Error):
        members += process.children(recursive=True)
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if other.create_time() >= process.create_time() and other.environ().get("OPENAI_API_KEY") == key:
                members.append(other)
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - OUTPUT_BYTES))
    return file.read(OUTPUT_BYTES).decode(errors="replace")
