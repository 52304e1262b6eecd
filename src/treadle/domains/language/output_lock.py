"""Keeps two commands from writing the same output at once."""

import fcntl
from pathlib import Path
from typing import IO

from treadle.errors import UserError


def lock_output(file: IO[bytes], out: Path) -> None:
    """Lock an open file until it is closed. `out` is the output that a refusal names."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"Another command is writing {out}. Stop it, or choose another --out."
        ) from None
