"""Temporary folders that several processes share, and that go when the last of them ends.

A process that is killed cannot clean up, so each leaves a small shell script behind to do that.
"""

import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# $1 is the folder, and $2 names this process among its users. The script waits until its standard
# input closes, which happens however the process ends. `rmdir` fails while other users are left.
# It runs in a subshell that is nobody's child, so that Ray does not kill it along with an actor.
CLEANUP_SCRIPT = """exec 3<&0
(
    read _ <&3
    rm -f "$1/users/$2"
    sleep 1
    rmdir "$1/users" && mv "$1" "$1.$2" && rm -rf "$1.$2"
) &"""
# What `ps` shows for the script.
CLEANUP_NAME = "treadle-cleanup"


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Create the folder if need be, and keep it at least until this block or this process ends."""
    user = uuid.uuid4().hex
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / "users").mkdir(exist_ok=True)
    (folder / "users" / user).touch()
    with subprocess.Popen(
        ["/bin/sh", "-c", CLEANUP_SCRIPT, CLEANUP_NAME, str(folder), user],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield folder
