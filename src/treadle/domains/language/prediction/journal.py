"""`OUT.partial`: the answers so far of a file that is being predicted, so that a kill loses none.

Its first line says which rows, model and settings they belong to. Each further line is one row's
number and prediction, as a JSON list. Rows end nearly in order, so neither going on nor sorting
them needs memory for more than a few.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from treadle.domains.language.output_lock import lock_output
from treadle.errors import UserError
from treadle.lm.prediction.forms import Prediction


class Journal:
    """Keeps each prediction as soon as it is made. Only one process can have it open."""

    def __init__(self, out: Path, identity: Mapping[str, str]) -> None:
        """Open or begin the journal. `identity` has a digest of each thing that answers rest on."""
        self.path = out.with_name(f"{out.name}.partial")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("a+b")
        # All rows before this one are finished, and so are the later ones in the set.
        self._first_unfinished = 0
        self._finished_later: set[int] = set()
        self.has_problems = False
        try:
            lock_output(self._file, out)
            self._take_over(dict(identity))
        except BaseException:
            self._file.close()
            raise

    def __len__(self) -> int:
        return self._first_unfinished + len(self._finished_later)

    def __contains__(self, number: int) -> bool:
        return number < self._first_unfinished or number in self._finished_later

    def add(self, number: int, prediction: Prediction) -> None:
        """Store a row's prediction."""
        self._write([number, *prediction])
        self._count(number, prediction)

    def in_order(self) -> Iterator[Prediction]:
        """Yield the predictions by their rows' numbers."""
        early: dict[int, Prediction] = {}
        next_number = 0
        with self.path.open("rb") as file:
            next(file)
            for number, prediction in map(_parse, file):
                early[number] = prediction
                while next_number in early:
                    yield early.pop(next_number)
                    next_number += 1

    def close(self) -> None:
        """Let another process go on. A journal without any answers is not kept."""
        if not len(self):
            self.remove()
        self._file.close()

    def remove(self) -> None:
        """Delete the journal."""
        self.path.unlink(missing_ok=True)

    def _take_over(self, identity: dict[str, str]) -> None:
        """Count the rows that are finished, and cut off a line that a kill left unfinished."""
        self._file.seek(0)
        first_line = self._file.readline()
        if not first_line:
            self._write(identity)
            return
        self._refuse_other_work(first_line, identity)
        intact_bytes = len(first_line)
        for line in self._file:
            try:
                self._count(*_parse(line))
            except (ValueError, TypeError):
                break
            intact_bytes += len(line)
        self._file.truncate(intact_bytes)

    def _refuse_other_work(self, first_line: bytes, identity: dict[str, str]) -> None:
        remedy = "Remove it to start again, or choose another --out."
        try:
            stored = dict(json.loads(first_line))
        except (ValueError, TypeError):
            raise UserError(f"{self.path} is in the way. {remedy}") from None
        changed = [name for name, digest in identity.items() if stored.get(name) != digest]
        if changed:
            raise UserError(
                f"{self.path} holds the answers of a command that was stopped, which differed in "
                f"its {' and its '.join(changed)}. {remedy}"
            )

    def _write(self, value: object) -> None:
        self._file.write(json.dumps(value).encode() + b"\n")
        self._file.flush()

    def _count(self, number: int, prediction: Prediction) -> None:
        self._finished_later.add(number)
        while self._first_unfinished in self._finished_later:
            self._finished_later.remove(self._first_unfinished)
            self._first_unfinished += 1
        if prediction.problem:
            self.has_problems = True


def _parse(line: bytes) -> tuple[int, Prediction]:
    if not line.endswith(b"\n"):
        raise ValueError("the line is unfinished")
    number, text, confidence, problem = json.loads(line)
    return number, Prediction(text, confidence, problem)
