"""Folders that go when their last user does, even one that is killed."""

import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Standard input closes when the user ends. The subshell is nobody's child, so Ray does not kill it with its actor.
JANITOR = """exec 3<&0
(read _ <&3; rm -f "$1/users/$2"; sleep 1; rmdir "$1/users" && mv "$1" "$1.$2" && rm -rf "$1.$2") &"""


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    name, quiet = uuid.uuid4().hex, subprocess.DEVNULL
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / "users").mkdir(exist_ok=True)
    (folder / "users" / name).touch()
    command = ["/bin/sh", "-c", JANITOR, "janitor", str(folder), name]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ):
        yield folder
