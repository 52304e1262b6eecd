"""Runs the commands of a catalogue's own process in the sandbox.

The process answers a call either with a command, whose result the next call brings, or with the
episode's result. `scripts/relayed_sandbox.py` is the other side.
"""

import asyncio
import errno
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from treadle.errors import EpisodeFailed
from treadle.runtime.security.redaction import redact
from treadle.tasks.catalogues.own_process import OwnProcess
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode
from treadle.tasks.mistakes import is_caused_by_policy
from treadle.tasks.sandbox import bwrap
from treadle.tasks.sandbox.mounting import MountingSandbox

MAX_COMMAND_SECONDS = 50
MEMORY_MB = 4096
OUTPUT_KB = 16 * 1024
# The sandbox joins the two output streams. This holds the second back until after a mark.
SPLIT_STREAMS_SCRIPT = """
exec 3>&1
errors=$("$@" 2>&1 1>&3 3>&-; status=$?; printf .; exit $status)
status=$?
printf '%s%s' "$0" "${errors%.}"
exit $status
"""


async def play_in(process: OwnProcess, episode: Episode, row: Row) -> dict[str, Any]:
    """Have the script play an episode, run the commands that it asks for, and return its result."""
    with ExitStack() as stack:
        # They are made on first use, since most tasks run no command.
        sandboxes: dict[str, _RelayedSandbox] = {}
        async with process.episode() as remote:
            answer = await remote.call(
                "start",
                row=dict(row),
                base_url=episode.base_url,
                api_key=episode.api_key,
                max_turns=episode.max_turns,
            )
            while "command" in answer:
                name = answer["sandbox"]
                if name not in sandboxes:
                    sandboxes[name] = _RelayedSandbox(stack)
                outcome = await asyncio.to_thread(sandboxes[name].run, **answer["command"])
                answer = await remote.call("resume", outcome=outcome)

    result = answer["result"]
    if "failure" in result:
        error = RuntimeError(redact(result["detail"]))
        if is_caused_by_policy(error, episode._state.mistake):
            # The catalogue has failed on a limit or on a broken reply, and that is scored.
            raise error
        raise EpisodeFailed(result["failure"], str(error))
    return result


class _RelayedSandbox:
    """A sandbox whose /tmp lasts from one command to the next, as a container's does."""

    def __init__(self, stack: ExitStack) -> None:
        bwrap.require_bubblewrap("This task's commands never run without one.")
        sandbox = MountingSandbox(memory_mb=MEMORY_MB, output_kb=OUTPUT_KB)
        self._sandbox = stack.enter_context(sandbox)
        self._mounts = {"/tmp": sandbox.new_folder()} if bwrap.can_mount("/tmp") else {}

    def run(
        self,
        argv: list[str],
        stdin: str,
        workdir: str,
        variables: dict[str, str],
        seconds: float | None,
    ) -> dict[str, Any]:
        """Run a program, and return its `stdout`, `stderr`, `exit_code` and `limit`."""
        mark = secrets.token_hex(16)
        try:
            result = self._sandbox.run_with(
                ["/bin/sh", "-c", SPLIT_STREAMS_SCRIPT, mark, *argv],
                mounts=self._mounts,
                workdir=str(Path(bwrap.WORK_FOLDER) / workdir),
                variables=variables,
                seconds=min(seconds or MAX_COMMAND_SECONDS, MAX_COMMAND_SECONDS),
                stdin=stdin,
            )
        except ValueError as error:
            # The model has written a null character, which no argument can hold.
            return _not_started(str(error))
        except OSError as error:
            if error.errno != errno.E2BIG:
                raise
            return _not_started("The command is too long. Keep it under 128 KB.")
        stdout, _, stderr = result.output.partition(mark)
        return {
            "stdout": stdout,
            "stderr": stderr,
            "exit_code": result.exit_code,
            "limit": result.limit,
        }


def _not_started(reason: str) -> dict[str, Any]:
    """Return the outcome of a command that could not start, with a shell's exit code for that."""
    return {"stdout": "", "stderr": reason, "exit_code": 126, "limit": None}
