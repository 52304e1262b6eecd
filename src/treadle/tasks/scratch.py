"""Work folders for users' code. A child process keeps them in one that is removed however it ends."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SCRATCH = "TREADLE_SCRATCH"
REMOVE = f'chmod -R u+rwx "${SCRATCH}" 2> /dev/null; rm -rf "${SCRATCH}"'


@contextmanager
def work_folder() -> Iterator[Path]:
    if home := os.environ.get(SCRATCH):
        Path(home).mkdir(0o700, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="treadle-work-", dir=home))
    try:
        yield folder
    finally:
        remove(folder)


def remove(folder: Path) -> None:
    """Whatever a program left in it. Python's own way fails on a folder that is nested a thousand deep."""
    if folder.exists():
        subprocess.run(
            ["/bin/sh", "-c", REMOVE],
            env={"PATH": os.defpath, SCRATCH: str(folder)},
            capture_output=True,
        )
