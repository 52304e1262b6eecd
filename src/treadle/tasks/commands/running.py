"""Runs a command to its end, in the sandbox or outside it, and leaves none of its processes behind."""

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
from typing import IO, Any
from urllib.parse import urlsplit

import psutil

from treadle.tasks.commands import environment
from treadle.tasks.commands.bridge import Bridge
from treadle.tasks.commands.needs import Needs, without_shims
from treadle.tasks.commands.view import HOME, View
from treadle.tasks.episode import Episode
from treadle.tasks.sandbox import bwrap
from treadle.tasks.scratch import SCRATCH, work_folder

OPT_OUT = "To run the command with all your own rights instead, pass --command-isolation none."
ENDING_SECONDS = 10  # for the kernel to end a sandbox's processes

_viewing = threading.Lock()


@dataclass(frozen=True)
class Command:
    """A command line, and what it may see and reach."""

    line: str
    variables: tuple[str, ...]
    readable: tuple[Path, ...]
    private: tuple[Path, ...]
    has_network: bool
    is_sandboxed: bool


async def run_outside(
    command: Command, words: Sequence[str], episode: Episode, **streams: Any
) -> int:
    """Return the exit status."""
    with work_folder() as scratch:
        environment.write_codex_settings(scratch / "codex", episode)
        variables = _variables(command, episode, {"CODEX_HOME": str(scratch / "codex")})
        process = psutil.Popen(
            words, cwd=episode.folder, env=variables, stdin=subprocess.DEVNULL, **streams
        )
        try:
            await asyncio.to_thread(process.wait)
        finally:
            _kill_all(process, episode.api_key)
    return int(process.returncode)


async def run_inside(
    command: Command, words: Sequence[str], episode: Episode, **streams: Any
) -> int:
    """Return the exit status. Afterwards the episode's folder is safe for a reward to read."""
    view, search_path = await asyncio.to_thread(_view_of, command)
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(work_folder())
        user = bwrap.lend(episode.folder)
        walled = [
            *bwrap.namespaces(user, network=command.has_network),
            *bwrap.temporary_folders(scratch),
        ]
        walled += [*view.mounts(), *_home(scratch, user, episode)]
        walled += ["--bind", str(episode.folder), bwrap.WORK, "--chdir", bwrap.WORK]
        info = stack.enter_context(tempfile.TemporaryFile())
        walled += [
            "--remount-ro",
            "/dev",
            "--remount-ro",
            "/",
            "--info-fd",
            str(info.fileno()),
            "--",
        ]
        walled += [*bwrap.as_user(user), "prlimit", "--core=0", "--"]
        inherited = [info.fileno()]
        if not command.has_network:
            bridge = stack.enter_context(
                contextlib.closing(Bridge(urlsplit(episode.base_url).port or 80))
            )
            walled += bridge.entry_words()
            inherited.append(bridge.inside.fileno())

        home = {"HOME": HOME, "USER": "agent", "CODEX_HOME": f"{HOME}/.codex", "PATH": search_path}
        variables = _variables(command, episode, home)
        process = subprocess.Popen(
            [*walled, *without_shims(words)],
            env=variables,
            stdin=subprocess.DEVNULL,
            pass_fds=inherited,
            **streams,
        )
        try:
            await asyncio.to_thread(process.wait)
        finally:
            process.kill()
            process.wait()
            _wait_until_empty(info)
    await asyncio.to_thread(_remove_traps, episode.folder)
    return process.returncode


def _variables(command: Command, episode: Episode, places: dict[str, str]) -> dict[str, str]:
    named = environment.named_variables(command.variables)
    basic = environment.basic_variables(is_sandboxed=command.is_sandboxed)
    return basic | places | named | environment.gateway_variables(episode, named)


def _view_of(command: Command) -> tuple[View, str]:
    """Return the view and its PATH. They are made once in each process, by the first episode that needs them."""
    with _viewing:
        return _cached_view(command)


@cache
def _cached_view(command: Command) -> tuple[View, str]:
    bwrap.require_bubblewrap(OPT_OUT)
    needs = Needs(
        without_shims(shlex.split(command.line)), environment.basic_variables(is_sandboxed=True)
    )
    scratch = Path(os.environ[SCRATCH])  # which is removed when this process ends
    scratch.mkdir(0o700, exist_ok=True)
    skeleton = Path(tempfile.mkdtemp(prefix="view-", dir=scratch))
    return View(skeleton, needs, command.readable, command.private), needs.search_path


def _home(scratch: Path, user: int | None, episode: Episode) -> list[str]:
    """Make an empty home folder and an account, which many programs insist on. Return the words that mount them."""
    home = scratch / "home"
    home.mkdir()
    environment.write_codex_settings(home / ".codex", episode)
    for path in (home, *home.rglob("*")) if user else ():
        os.chown(path, user or -1, -1)
    user_id = user or os.getuid()
    group_id = user or os.getgid()
    accounts = {
        "passwd": f"agent:x:{user_id}:{group_id}::{HOME}:/bin/bash\n",
        "group": f"agent:x:{group_id}:\n",
    }
    words = ["--bind", str(home), HOME]
    for name, text in accounts.items():
        (scratch / name).write_text(text)
        (scratch / name).chmod(0o644)
        words += ["--ro-bind", str(scratch / name), f"/etc/{name}"]
    return words


def _wait_until_empty(info: IO[bytes]) -> None:
    """Bubblewrap returns while what the command left running is still being ended. The first process ends last."""
    info.seek(0)
    with contextlib.suppress(psutil.NoSuchProcess, ValueError):  # it has ended, or never started
        first = psutil.Process(json.load(info)["child-pid"])
        deadline = time.monotonic() + ENDING_SECONDS
        while first.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the command's processes did not end within {ENDING_SECONDS} s")
            time.sleep(0.001)


def _remove_traps(root: Path) -> None:
    """A reward reads the folder with the user's rights. A link could lead it to the answers, or a pipe hang it."""
    root = root.resolve()
    root.chmod(0o700)
    links = []
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in (*folders, *files)):
            if path.is_symlink():
                links.append(path)
            elif path.is_dir():
                path.chmod(0o700)  # or it could not be searched
            elif not path.is_file():
                path.unlink()
    for link in links:
        target = link.readlink()
        if target.is_relative_to(bwrap.WORK):
            link.unlink()
            link.symlink_to(root / target.relative_to(bwrap.WORK))
    for link in [link for link in links if not Path(os.path.realpath(link)).is_relative_to(root)]:
        link.unlink()


def _kill_all(process: psutil.Process, key: str) -> None:
    """What it left running is no longer its child, and is known by the episode's key."""
    members = [process]
    with contextlib.suppress(psutil.Error):
        members += process.children(recursive=True)
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if (
                other.create_time() >= process.create_time()
                and other.environ().get("OPENAI_API_KEY") == key
            ):
                members.append(other)
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()
