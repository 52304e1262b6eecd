"""Runs a command to its end, in the sandbox or outside it, and leaves no process of it behind."""

import asyncio
import contextlib
import json
import os
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

import psutil

from treadle.tasks.commands import environment, known_clients
from treadle.tasks.commands.dependencies import CommandDependencies, without_shims
from treadle.tasks.commands.filesystem import AGENT_HOME, SandboxFilesystem
from treadle.tasks.commands.forwarding import PortForwarder
from treadle.tasks.episode import Episode
from treadle.tasks.sandbox import bwrap
from treadle.tasks.scratch import SCRATCH_VARIABLE, work_folder

OPT_OUT = "To run the command with all your own rights instead, pass --command-isolation none."
# The kernel gets this long to end a sandbox's processes.
ENDING_SECONDS = 10

_filesystem_lock = threading.Lock()


@dataclass(frozen=True)
class AgentCommand:
    """A command line, and what it may see and reach."""

    line: str
    variables: tuple[str, ...]  # the names of the user's variables that it gets
    readable: tuple[Path, ...]
    private: tuple[Path, ...]
    has_network: bool
    is_sandboxed: bool


async def run_unsandboxed(
    command: AgentCommand,
    words: Sequence[str],
    episode: Episode,
    *,
    stdout: IO[bytes],
    stderr: IO[bytes],
) -> int:
    """Run `words` in the episode's folder with the user's rights, and return the exit status."""
    with work_folder() as scratch:
        known_clients.write_settings(scratch, episode, is_sandboxed=False)
        process = psutil.Popen(
            words,
            cwd=episode.folder,
            env=_all_variables(command, episode, known_clients.client_variables(scratch, episode)),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )
        try:
            await asyncio.to_thread(process.wait)
        finally:
            _kill_with_descendants(process, episode.api_key)
    return int(process.returncode)


async def run_in_sandbox(
    command: AgentCommand,
    words: Sequence[str],
    episode: Episode,
    *,
    stdout: IO[bytes],
    stderr: IO[bytes],
) -> int:
    """Run `words` in a sandbox, and return the exit status.

    Afterwards the episode's folder is safe for a reward to read.
    """
    filesystem = await asyncio.to_thread(_filesystem_for, command)
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(work_folder())
        # Bubblewrap writes the id of the sandbox's first process into this file.
        info_file = stack.enter_context(tempfile.TemporaryFile())
        arguments = _prepare_sandbox(command, episode, filesystem, scratch, info_file)
        inherited = [info_file.fileno()]
        if not command.has_network:
            forwarder = PortForwarder(urlsplit(episode.base_url).port or 80)
            stack.callback(forwarder.close)
            arguments += forwarder.entry_arguments()
            inherited.append(forwarder.sandbox_end.fileno())

        sandbox_variables = known_clients.client_variables(Path(AGENT_HOME), episode) | {
            "HOME": AGENT_HOME,
            "USER": "agent",
            "PATH": filesystem.search_path,
        }
        process = subprocess.Popen(
            [*arguments, *without_shims(words)],
            env=_all_variables(command, episode, sandbox_variables),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=inherited,
        )
        try:
            await asyncio.to_thread(process.wait)
        finally:
            process.kill()
            process.wait()
            _wait_until_empty(info_file)
    await asyncio.to_thread(_make_safe_to_read, episode.folder)
    return process.returncode


def _all_variables(
    command: AgentCommand, episode: Episode, overrides: dict[str, str]
) -> dict[str, str]:
    basic = environment.basic_variables(is_sandboxed=command.is_sandboxed)
    named = environment.named_variables(command.variables)
    return basic | overrides | named | environment.gateway_variables(episode, named)


def _filesystem_for(command: AgentCommand) -> SandboxFilesystem:
    """Return a command's file system, which the first episode in each process builds."""
    with _filesystem_lock:
        return _build_filesystem(command)


@cache
def _build_filesystem(command: AgentCommand) -> SandboxFilesystem:
    bwrap.require_bubblewrap(OPT_OUT)
    words = without_shims(shlex.split(command.line))
    dependencies = CommandDependencies(words, environment.basic_variables(is_sandboxed=True))
    # The scratch folder is removed when this process ends.
    scratch = Path(os.environ[SCRATCH_VARIABLE])
    scratch.mkdir(mode=0o700, exist_ok=True)
    skeleton = Path(tempfile.mkdtemp(prefix="view-", dir=scratch))
    return SandboxFilesystem(skeleton, dependencies, command.readable, command.private)


def _prepare_sandbox(
    command: AgentCommand,
    episode: Episode,
    filesystem: SandboxFilesystem,
    scratch: Path,
    info_file: IO[bytes],
) -> list[str]:
    """Make an episode's folders in `scratch`, and return the arguments that start its sandbox."""
    user = bwrap.assign_user(episode.folder)
    arguments = bwrap.namespace_arguments(user, network=command.has_network)
    arguments += bwrap.make_temporary_folders(scratch)
    arguments += filesystem.mount_arguments()
    arguments += _make_home_and_account(scratch, user, episode)
    arguments += ["--bind", str(episode.folder), bwrap.WORK_FOLDER, "--chdir", bwrap.WORK_FOLDER]
    arguments += ["--remount-ro", "/dev", "--remount-ro", "/"]
    arguments += ["--info-fd", str(info_file.fileno()), "--"]
    arguments += bwrap.switch_user_arguments(user)
    arguments += ["prlimit", "--core=0", "--"]
    return arguments


def _make_home_and_account(scratch: Path, user: int | None, episode: Episode) -> list[str]:
    """Make a home folder and an account, which many programs insist on, and return their mounts."""
    home = scratch / "home"
    home.mkdir()
    known_clients.write_settings(home, episode, is_sandboxed=True)
    if user is None:
        user_id = os.getuid()
        group_id = os.getgid()
    else:
        user_id = user
        group_id = user
        for path in (home, *home.rglob("*")):
            os.chown(path, uid=user, gid=-1)

    arguments = ["--bind", str(home), AGENT_HOME]
    account_files = {
        "passwd": f"agent:x:{user_id}:{group_id}::{AGENT_HOME}:/bin/bash\n",
        "group": f"agent:x:{group_id}:\n",
    }
    for name, text in account_files.items():
        file = scratch / name
        file.write_text(text)
        file.chmod(0o644)
        arguments += ["--ro-bind", str(file), f"/etc/{name}"]
    return arguments


def _wait_until_empty(info_file: IO[bytes]) -> None:
    """Wait for the sandbox's first process, which ends after all others.

    Bubblewrap returns earlier, while what the command left running is still being ended.
    """
    info_file.seek(0)
    # Either error means that the process has ended, or never started.
    with contextlib.suppress(psutil.NoSuchProcess, ValueError):
        first_process = psutil.Process(json.load(info_file)["child-pid"])
        deadline = time.monotonic() + ENDING_SECONDS
        while first_process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the command's processes did not end within {ENDING_SECONDS} s")
            time.sleep(0.001)


def _make_safe_to_read(root: Path) -> None:
    """Remove special files, and links that lead out of the folder.

    A reward reads it with the user's rights. A link could lead it to the answers, and a pipe could
    make it hang.
    """
    root = root.resolve()
    root.chmod(0o700)
    links = []
    for parent, folder_names, file_names in os.walk(root):
        for name in (*folder_names, *file_names):
            path = Path(parent, name)
            if path.is_symlink():
                links.append(path)
            elif path.is_dir():
                # The command may have made it impossible to search.
                path.chmod(0o700)
            elif not path.is_file():
                path.unlink()

    # Within the sandbox the folder had another path, which absolute links still name.
    for link in links:
        target = link.readlink()
        if target.is_relative_to(bwrap.WORK_FOLDER):
            link.unlink()
            link.symlink_to(root / target.relative_to(bwrap.WORK_FOLDER))
    # All links are judged before any is removed, since one may lead through another.
    leading_out = [link for link in links if not Path(os.path.realpath(link)).is_relative_to(root)]
    for link in leading_out:
        link.unlink()


def _kill_with_descendants(process: psutil.Process, episode_key: str) -> None:
    targets = [process]
    with contextlib.suppress(psutil.Error):
        targets += process.children(recursive=True)
    # What it left running is no longer its child, but still has the episode's key.
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            started_later = other.create_time() >= process.create_time()
            if started_later and other.environ().get("OPENAI_API_KEY") == episode_key:
                targets.append(other)
    for target in targets:
        with contextlib.suppress(psutil.Error):
            target.kill()
