"""A command line as a task: an agent in any language, which finds the gateway in its variables."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from treadle.errors import UserError
from treadle.runtime.security.redaction import redact
from treadle.runtime.settings import user_path
from treadle.tasks.chat import Reply
from treadle.tasks.commands.environment import named_variables
from treadle.tasks.commands.known_clients import with_needed_flags
from treadle.tasks.commands.running import OPT_OUT, AgentCommand, run_in_sandbox, run_unsandboxed
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.sandbox import bwrap
from treadle.tasks.settings import ScoringSettings

COLUMN_PLACEHOLDER = re.compile(r"\{(\w+)\}")
# The fields of a `CommandResult` that rewards can ask for, as if they were columns of the row.
RESULT_COLUMNS = ("folder", "exit_code", "stderr")
# So much is kept of the end of each output stream, and so much is quoted in an error.
OUTPUT_BYTES = 100_000
STDERR_SHOWN_CHARACTERS = 2000

UNSANDBOXED_HINT = "It gets none of your variables but those in --command-env."
SANDBOX_HINT = (
    "It runs in the sandbox, where it sees its programs and its code, "
    "and reaches only the gateway. "
    "Give it more with --command-paths, --command-env or --command-network. "
    "A file that seems to hold a key has to be named too."
)


@dataclass(frozen=True)
class CommandResult:
    """What a command leaves for the rewards to score."""

    # The model's last reply, with the command's output as its text.
    reply: Reply
    folder: Path
    exit_code: int
    stderr: str

    def added_to(self, request: RewardRequest) -> RewardRequest:
        """Return the request with this result as its completion, and in its row."""
        columns = {name: getattr(self, name) for name in RESULT_COLUMNS}
        example = replace(request.example, row=Row(request.example.row | columns))
        # Token ids do not cross the gateway, so only their number is right.
        completion = Completion(self.reply, [0] * self.reply.completion_tokens)
        return replace(request, example=example, completions=[completion])


def command_of(settings: ScoringSettings, private: Sequence[Path]) -> AgentCommand:
    """Return the command that the settings describe. It must not read the `private` paths."""
    return AgentCommand(
        line=str(settings.command),
        variables=tuple(settings.command_env),
        readable=tuple(user_path(path).absolute() for path in settings.command_paths),
        private=tuple(private),
        has_network=settings.command_network,
        is_sandboxed=settings.command_isolation != "none",
    )


def check_access(command: AgentCommand) -> None:
    """Refuse a command whose variables, paths or sandbox this machine lacks."""
    named_variables(command.variables)
    for path in command.readable:
        if not path.exists():
            raise UserError(f"command_paths: there is no file or folder {path}. Check the path.")
    if command.is_sandboxed:
        bwrap.require_bubblewrap(OPT_OUT)


async def run_command(episode: Episode, row: Row, *, command: AgentCommand) -> CommandResult:
    """Run the command on one row, as a task."""
    # On a cluster, this is not the machine that checked the command at the start.
    check_access(command)
    # Columns are filled in after the line is split, and no shell reads it, so text stays text.
    words = with_needed_flags(shlex.split(command.line))
    words = [_fill_columns(word, row) for word in words]
    run = run_in_sandbox if command.is_sandboxed else run_unsandboxed

    # Output goes to files, because a process that is left behind would hold a pipe open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        for file in (stdout, stderr):
            # Under root the command runs as another user, who must be able to open /dev/stderr.
            os.fchmod(file.fileno(), 0o622)
        exit_code = await run(command, words, episode, stdout=stdout, stderr=stderr)
        output = _read_end(stdout)
        errors = _read_end(stderr)

    if not episode.replies:
        hint = SANDBOX_HINT if command.is_sandboxed else UNSANDBOXED_HINT
        raise RuntimeError(
            f"the command exited with status {exit_code}, and never called the model:\n"
            f"{redact(errors)[-STDERR_SHOWN_CHARACTERS:].strip()}\n{hint}"
        )
    episode.log(command_failed=exit_code != 0)

    last_reply = episode.replies[-1]
    # If the template opened the model's thoughts, that holds only for the model's very text.
    prints_the_reply = output.strip() == last_reply.text.strip()
    starts_in_thoughts = last_reply.starts_in_thoughts and prints_the_reply
    reply = replace(last_reply, text=output, starts_in_thoughts=starts_in_thoughts)
    return CommandResult(reply, episode.folder, exit_code, errors)


def _fill_columns(word: str, row: Row) -> str:
    def cell_text(placeholder: re.Match[str]) -> str:
        value = row[placeholder.group(1)]
        if isinstance(value, str):
            return value
        return json.dumps(value, default=str)

    return COLUMN_PLACEHOLDER.sub(cell_text, word)


def _read_end(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - OUTPUT_BYTES))
    return file.read(OUTPUT_BYTES).decode(errors="replace")
