"""A study's folder, as its user sees it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from treadle.console.studies import study_summary
from treadle.console.terminal import Terminal
from treadle.launch.run import Run
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.study import StudyFolder

Model = TypeVar("Model")


@dataclass(frozen=True)
class Study(Run):
    """What `tune` returns, and `train` with `seeds`. As a `Run`, it is the run to use."""

    @property
    def _study(self) -> StudyFolder:
        return StudyFolder(user_path(self.path))

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self._study.chosen_run())

    @property
    def report(self) -> dict[str, Any]:
        """Return all that the study has found, as `study.json` has it."""
        return self._study.read()

    def summary(self) -> str:
        """Return what the command prints at the end."""
        return study_summary(self._study)


def run_to_use(model: Model) -> Model | Path:
    """Return the run that a study has chosen. Anything but a study is returned as it is."""
    if not isinstance(model, str | os.PathLike):
        return model
    study = StudyFolder(user_path(model))
    if not study.exists():
        return model
    run = study.chosen_run()
    Terminal().say(f"Using {run}, which was chosen among the runs in {study.path}.")
    return run
