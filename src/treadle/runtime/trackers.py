"""Outside services that get a copy of the metrics."""

import importlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from treadle.runtime import atomic


class Tracker(Protocol):
    """It is made from the run's folder, its settings, and the step from which earlier values are void."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, run: Path, config: dict[str, Any], next_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=next_step)

    def log(self, step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Its own step cannot go back as a resumed run's does, so ours is a metric, which is every chart's axis."""

    def __init__(self, run: Path, config: dict[str, Any], next_step: int) -> None:
        project = os.environ.get("WANDB_PROJECT", "treadle")
        self._run = importlib.import_module("wandb").init(
            project=project, name=run.name, id=_identity(run), resume="allow", dir=run, config=config
        )
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def close(self) -> None:
        self._run.finish()


class Trackio:
    def __init__(self, run: Path, config: dict[str, Any], next_step: int) -> None:
        self._trackio, project = importlib.import_module("trackio"), os.environ.get("TRACKIO_PROJECT", "treadle")
        self._run = self._trackio.init(
            project=project, name=f"{run.name}-{_identity(run)}", resume="allow", config=config
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def close(self) -> None:
        self._trackio.finish()


def _identity(run: Path) -> str:
    """The same for a run and its resumptions, and another for a new run at the same path."""
    if not (path := run / "tracker-id.txt").exists():
        atomic.write_text(path, secrets.token_hex(4))
    return path.read_text().strip()


# Each name is also the package that it needs.
TRACKERS: dict[str, Callable[[Path, dict[str, Any], int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "trackio": Trackio,
}
