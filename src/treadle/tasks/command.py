"""A command line as a task: an agent in any language, which finds the gateway in its environment."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from treadle.errors import UserError
from treadle.runtime.redaction import redact
from treadle.runtime.settings import user_path
from treadle.tasks.chat import Reply
from treadle.tasks.commands.environment import named_variables
from treadle.tasks.commands.running import OPT_OUT, Command, run_inside, run_outside
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.sandbox import bwrap
from treadle.tasks.settings import ScoringSettings

COLUMN = re.compile(r"\{(\w+)\}")
LEFT_COLUMNS = ("folder", "exit_code", "stderr")
OUTPUT_BYTES = 100_000  # the last ones are kept
OUTSIDE_IT = "It gets none of your variables but those in --command-env."
IN_THE_SANDBOX = (
    "It runs in the sandbox, where it sees its programs and its code, and reaches only the gateway. Give it more with "
    "--command-paths, --command-env or --command-network. A file that seems to hold a key has to be named too."
)


@dataclass(frozen=True)
class Left:
    """What a command left for its rewards."""

    reply: Reply  # its last, with the command's output as the text
    folder: Path
    exit_code: int
    stderr: str

    def shown_to(self, request: RewardRequest) -> RewardRequest:
        row = Row(request.example.row | {name: getattr(self, name) for name in LEFT_COLUMNS})
        completion = Completion(
            self.reply, [0] * self.reply.completion_tokens
        )  # ids do not cross the gateway
        return replace(request, example=replace(request.example, row=row), completions=[completion])


def command_of(settings: ScoringSettings, private: Sequence[Path]) -> Command:
    """`private` are the paths that it must not read."""
    return Command(
        line=str(settings.command),
        variables=tuple(settings.command_env),
        readable=tuple(user_path(path).absolute() for path in settings.command_paths),
        private=tuple(private),
        has_network=settings.command_network,
        is_sandboxed=settings.command_isolation != "none",
    )


def check_access(command: Command) -> None:
    """Refuse now what would stop every episode."""
    named_variables(command.variables)
    for path in command.readable:
        if not path.exists():
            raise UserError(f"command_paths: there is no file or folder {path}. Check the path.")
    if command.is_sandboxed:
        bwrap.require_bubblewrap(OPT_OUT)


async def run_command(episode: Episode, row: Row, *, command: Command) -> Left:
    """Columns are filled in after the line is split, and no shell reads it, so a row's text stays text."""
    check_access(command)  # on a cluster, this is another machine than the one that checked
    words = [
        COLUMN.sub(lambda found: _text(row[found[1]]), word) for word in shlex.split(command.line)
    ]
    run = run_inside if command.is_sandboxed else run_outside
    with (
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
    ):  # a leftover would hold a pipe open
        for stream in (stdout, stderr):
            os.fchmod(
                stream.fileno(), 0o622
            )  # or root's command, as another user, could not open /dev/stderr
        exit_code = await run(command, words, episode, stdout=stdout, stderr=stderr)
        output = _tail(stdout)
        errors = _tail(stderr)
    if not episode.replies:
        raise RuntimeError(
            f"the command exited with status {exit_code}, and never called the model:\n"
            f"{redact(errors)[-2000:].strip()}\n{IN_THE_SANDBOX if command.is_sandboxed else OUTSIDE_IT}"
        )
    episode.log(command_failed=bool(exit_code))
    reply = episode.replies[-1]
    # The template opened the thoughts of the model's text, and the command may have printed something else.
    starts_in_thoughts = reply.starts_in_thoughts and output.strip() == reply.text.strip()
    return Left(
        replace(reply, text=output, starts_in_thoughts=starts_in_thoughts),
        episode.folder,
        exit_code,
        errors,
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - OUTPUT_BYTES))
    return file.read(OUTPUT_BYTES).decode(errors="replace")
