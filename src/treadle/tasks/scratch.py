"""Work folders for users' code.

A child process keeps them all in its scratch folder, which is removed however the process ends.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SCRATCH_VARIABLE = "TREADLE_SCRATCH"
REMOVE_SCRATCH_SCRIPT = (
    f'chmod -R u+rwx "${SCRATCH_VARIABLE}" 2> /dev/null; rm -rf "${SCRATCH_VARIABLE}"'
)


@contextmanager
def work_folder() -> Iterator[Path]:
    """Make an empty folder that only this user can enter, and remove it when the block ends."""
    scratch = os.environ.get(SCRATCH_VARIABLE)
    if scratch:
        Path(scratch).mkdir(mode=0o700, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="treadle-work-", dir=scratch))
    try:
        yield folder
    finally:
        remove_folder(folder)


def remove_folder(folder: Path) -> None:
    """Remove a folder, whatever a program has left in it.

    This takes a shell, because `shutil.rmtree` fails on a folder that is nested a thousand deep.
    """
    if folder.exists():
        subprocess.run(
            ["/bin/sh", "-c", REMOVE_SCRATCH_SCRIPT],
            env={"PATH": os.defpath, SCRATCH_VARIABLE: str(folder)},
            capture_output=True,
        )
