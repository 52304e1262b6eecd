"""A run folder, as its user sees it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.console.summary import summary
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder, refuse_newer_format


@dataclass(frozen=True)
class Run:
    """A run's folder, which `train` returns. It can be given wherever a path can."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def _folder(self) -> RunFolder:
        folder = RunFolder(user_path(self.path))
        refuse_newer_format(folder.metadata(), folder.path)
        return folder

    @property
    def model_path(self) -> Path:
        """Return the trained model's folder. Several policies each have a folder in it."""
        return self._folder.model

    @property
    def metrics(self) -> list[Metrics]:
        """Return the lines of `metrics.jsonl`: one a step, from step 0 if the run evaluates."""
        return self._folder.metrics.read()

    @property
    def warnings(self) -> list[str]:
        """Return the warnings that the run has given."""
        return [line["message"] for line in self._folder.warnings.read()]

    @property
    def verdict(self) -> dict[str, Any] | None:
        """Return what a finished run has achieved, as `verdict.json` has it, if known."""
        return self._folder.verdict() or None

    def summary(self) -> str:
        """Return what `treadle train` prints at the end."""
        return summary(self._folder)
