"""The file of episodes, which is also the record of how far a command has come.

A row's episodes are appended together. So a kill can only leave an unfinished row at the very end,
which the next command cuts off. Nothing else is ever removed or changed.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.domains.language.output_lock import lock_output
from treadle.domains.language.rollouts.tally import Tally
from treadle.errors import UserError
from treadle.tasks.data.episode_format import FORMAT, RolloutEpisode

LINE_START = f'{{"format":"{FORMAT}"'.encode()
ANOTHER_OUT = "Choose another --out, or remove it to start again."
# A fingerprint whose name begins so is a setting's value, as text that can be shown.
SETTING_PREFIX = "settings."


def check_destination(path: Path) -> None:
    """Refuse a name that is not for JSONL, or that of anything but an earlier file of episodes."""
    if path.suffix != ".jsonl":
        raise UserError(f"out: episodes are written as JSONL, so {path} must end in .jsonl.")
    if not os.path.lexists(path):
        return
    if path.is_file():
        with path.open("rb") as file:
            if _may_begin_an_episode(file.read(len(LINE_START))):
                return
    raise UserError(f"{path} exists, and treadle rollout did not write it. Choose another --out.")


def _may_begin_an_episode(text: bytes) -> bool:
    return LINE_START.startswith(text[: len(LINE_START)])


class EpisodeFile:
    """Appends each row's episodes as soon as they have ended. Only one process can have it open."""

    def __init__(self, path: Path, fingerprints: Mapping[str, str], rows: int) -> None:
        """Open or begin the file. `fingerprints` has one for each thing that episodes rest on."""
        self.path = path
        self.tally = Tally()
        self._fingerprints = fingerprints
        self._is_finished = bytearray(rows)  # for each row
        self.finished_rows = 0
        check_destination(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        try:
            lock_output(self._file, self.path)
            self._take_over()
        except BaseException:
            self._file.close()
            raise

    def has_row(self, number: int) -> bool:
        """Say whether a row's episodes are in the file."""
        return bool(self._is_finished[number])

    def add(self, episodes: Sequence[RolloutEpisode]) -> None:
        """Append one row's episodes."""
        self._file.write(b"".join(episode.as_line() for episode in episodes))
        self._file.flush()
        self._count(episodes)

    def close(self) -> None:
        """Put the file on the disk, and let another process go on."""
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def _take_over(self) -> None:
        """Count the rows that are finished, and cut off one that a kill left unfinished."""
        self._file.seek(0)
        intact_bytes = 0
        row: list[RolloutEpisode] = []
        for line_number, line in enumerate(self._file, start=1):
            is_whole = line.endswith(b"\n")
            try:
                episode = RolloutEpisode.model_validate(json.loads(line))
            except (ValueError, RecursionError):
                if not is_whole and _may_begin_an_episode(line):
                    break
                raise self._edited(line_number) from None
            self._refuse_other_work(episode)
            if not self._is_next(episode, row):
                raise self._edited(line_number)
            row.append(episode)
            if is_whole and len(row) == episode.sampling.samples:
                self._count(row)
                intact_bytes = self._file.tell()
                row = []
        if intact_bytes < self._file.tell():
            self._file.truncate(intact_bytes)

    def _is_next(self, episode: RolloutEpisode, row: Sequence[RolloutEpisode]) -> bool:
        """Say whether an episode can follow those of its row that have been read."""
        number = episode.row_number
        if number >= len(self._is_finished) or self.has_row(number):
            return False
        return episode.sample == len(row) and all(other.row_number == number for other in row)

    def _refuse_other_work(self, episode: RolloutEpisode) -> None:
        try:
            stored = dict(json.loads(episode.inputs))
        except (ValueError, TypeError):
            stored = {}
        changes = []
        for name in dict(self._fingerprints) | stored:
            before = stored.get(name, "unset")
            now = self._fingerprints.get(name, "unset")
            if before == now:
                continue
            if name.startswith(SETTING_PREFIX):
                setting = name.removeprefix(SETTING_PREFIX)
                changes.append(f"{setting} ({before} there, {now} now)")
            else:
                changes.append(name)
        if changes:
            raise UserError(
                f"{self.path} holds the episodes of a command that differed in its "
                f"{' and its '.join(changes)}. Undo that to go on there, or choose another --out."
            )

    def _edited(self, line_number: int) -> UserError:
        return UserError(
            f"{self.path}, line {line_number} is not as treadle rollout wrote it, so the command "
            f"cannot go on there. {ANOTHER_OUT}"
        )

    def _count(self, episodes: Sequence[RolloutEpisode]) -> None:
        self._is_finished[episodes[0].row_number] = 1
        self.finished_rows += 1
        self.tally.add(episodes)
