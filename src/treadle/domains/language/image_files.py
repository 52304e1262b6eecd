"""Rows' image files are read as they are needed, so a run has to notice when one changes."""

import hashlib
import os
from pathlib import Path

from treadle.provenance.named_files import FINGERPRINT_DIGITS, changed_input_error
from treadle.tasks.data.examples import Example

# So much of each end of a file is read. Reading all of a large set would hold up every start.
END_BYTES = 2**16


class ImageFiles:
    """The fingerprint that each image file had when the run began."""

    def __init__(self) -> None:
        # The keys are the files' paths.
        self.fingerprints: dict[str, str] = {}

    def record(self, file: str) -> str:
        """Return a file's fingerprint, which is taken at the first call."""
        if file not in self.fingerprints:
            self.fingerprints[file] = _fingerprint(file)
        return self.fingerprints[file]

    def check(self, example: Example) -> None:
        """Stop the run if one of a row's images is no longer the one that was recorded."""
        for file in example.image_files:
            if _fingerprint(file) != self.record(file):
                raise changed_input_error(file)


def _fingerprint(file: str) -> str:
    """Return a hash of a file's two ends, or its name if it cannot be read."""
    try:
        with Path(file).open("rb") as stream:
            start = stream.read(END_BYTES)
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - END_BYTES))
            return hashlib.sha256(start + stream.read()).hexdigest()[:FINGERPRINT_DIGITS]
    except (OSError, ValueError):
        return file
