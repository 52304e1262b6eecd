"""Outside services that get a copy of the metrics."""

import hashlib
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol


class Tracker(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, run: Path, config: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run / "tensorboard"))

    def log(self, step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Hosted:
    """A run of Weights & Biases or of trackio, which copies its interface."""

    def __init__(self, run: Any, finish: Callable[[], None]) -> None:
        self._run, self.close = run, finish

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)


def _identity(run: Path) -> str:
    """The same for a run and its resumptions."""
    return hashlib.sha256(bytes(run.resolve())).hexdigest()[:8]


def _wandb(run: Path, config: dict[str, Any]) -> Tracker:
    project = os.environ.get("WANDB_PROJECT", "treadle")
    started = importlib.import_module("wandb").init(
        project=project, name=run.name, id=_identity(run), resume="allow", dir=run, config=config
    )
    return Hosted(started, started.finish)


def _trackio(run: Path, config: dict[str, Any]) -> Tracker:
    trackio = importlib.import_module("trackio")
    project = os.environ.get("TRACKIO_PROJECT", "treadle")
    started = trackio.init(project=project, name=f"{run.name}-{_identity(run)}", resume="allow", config=config)
    return Hosted(started, trackio.finish)


# Each name is also the package that it needs.
TRACKERS: dict[str, Callable[[Path, dict[str, Any]], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": _wandb,
    "trackio": _trackio,
}
