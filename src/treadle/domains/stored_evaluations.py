"""Keeps what `treadle eval` has measured with the run that the model came from."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.console.terminal import Terminal
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder, run_of


class EvaluationKeeper:
    """Stores an evaluation for the dashboard, if the model is a run's that can be written to."""

    def __init__(self, model: object) -> None:
        """Note which step the model is. Make this before scoring, since the run may be going on."""
        self._run: RunFolder | None = None
        self._step: int | None = None
        # With a provider, there may be no model at all.
        if not isinstance(model, str | os.PathLike):
            return
        path = user_path(model).resolve()
        origin = run_of(path)
        run = origin.run if origin else RunFolder(path)
        if run.is_run() and os.access(run.path, os.W_OK):
            self._run = run
            self._step = run.model_metrics().get("step")

    def keep(self, result: Metrics, episodes: Iterable[Mapping[str, Any]], scored_on: str) -> None:
        """Store the result, with its episodes and the words that say what was scored."""
        run = self._run
        if run is None:
            return
        try:
            run.later_evaluations.add(result, episodes, step=self._step, scored_on=scored_on)
            run.keep_private()
        except OSError as error:
            # The score has been measured, and is not to be lost over its copy.
            Terminal().warn(f"The evaluation could not be stored in {run.path}: {error.strerror}.")
