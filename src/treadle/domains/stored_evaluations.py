"""Keeps what `treadle eval` has measured with the run that the model came from."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.config.files import StrPath
from treadle.console.terminal import Terminal
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder, run_of


def keep_evaluation(
    model: StrPath, result: Metrics, episodes: Iterable[Mapping[str, Any]], scored_on: str
) -> None:
    """Store an evaluation for the dashboard, if the model is a run's and that can be written to."""
    path = user_path(model).resolve()
    origin = run_of(path)
    run = origin.run if origin else RunFolder(path)
    if not (run.is_run() and os.access(run.path, os.W_OK)):
        return
    try:
        step = run.model_metrics().get("step")
        run.later_evaluations.add(result, episodes, step=step, scored_on=scored_on)
        run.keep_private()
    except OSError as error:
        # The score has been measured, and is not to be lost over its copy.
        Terminal().warn(f"The evaluation could not be stored in {run.path}: {error.strerror}.")
