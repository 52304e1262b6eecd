"""A run folder, as its user sees it."""

from dataclasses import dataclass
from pathlib import Path

from treadle.console.summary import summary
from treadle.runtime.folder import RunFolder, refuse_newer_format
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import user_path


@dataclass(frozen=True)
class Run:
    path: Path

    def __fspath__(self) -> str:
        """A run stands in for its path."""
        return str(self.path)

    @property
    def _folder(self) -> RunFolder:
        folder = RunFolder(user_path(self.path))
        refuse_newer_format(folder.metadata(), folder.path)
        return folder

    @property
    def model_path(self) -> Path:
        """For plain transformers, or for a control run `treadle.load`. Several policies each have a folder in it."""
        return self._folder.model

    @property
    def metrics(self) -> list[Metrics]:
        """The lines of `metrics.jsonl`: one for each step, after one for step 0 if there is held-out data."""
        return self._folder.metrics.read()

    @property
    def warnings(self) -> list[str]:
        return [line["message"] for line in self._folder.warnings.read()]

    def summary(self) -> str:
        """What `treadle train` prints at the end."""
        return summary(self._folder)
