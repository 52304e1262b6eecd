"""Outside services that get a copy of the metrics."""

import contextvars
import importlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from treadle.errors import UserError
from treadle.runtime.security.redaction import masked, redact
from treadle.runtime.storage import atomic


class Tracker(Protocol):
    """A service that charts metrics.

    A tracker is made from the run's folder, its settings, and the next step to be logged. What an
    interrupted run logged from that step on is void.
    """

    def log(self, step: int, values: dict[str, float]) -> None:
        """Record one step's metrics."""

    def close(self) -> None:
        """Send what is left, and end the run's entry."""


class TensorBoard:
    """Writes TensorBoard's event files into the run folder."""

    def __init__(self, run: Path, config: dict[str, Any], next_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=next_step)

    def log(self, step: int, values: dict[str, float]) -> None:
        """Write one step's metrics, and flush them so that they show at once."""
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
        self._writer.flush()

    def close(self) -> None:
        """Close the event file."""
        self._writer.close()


class WeightsAndBiases:
    """Sends metrics to Weights & Biases.

    Its own step counter cannot go back, as the step of a resumed run does. So the step is logged as
    a metric, which every chart takes as its axis.
    """

    def __init__(self, run: Path, config: dict[str, Any], next_step: int) -> None:
        wandb = importlib.import_module("wandb")
        # By default it uploads the command line, all that is printed, and the Git remote's
        # address. Each of them can hold a secret.
        private = wandb.Settings(
            x_disable_meta=True, console="off", disable_git=True, save_code=False
        )
        try:
            with _outside_the_callers_sweep(wandb):
                self._run = wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "treadle"),
                    name=run.name,
                    id=tracker_id(run),
                    resume="allow",
                    reinit="create_new",  # beside any run that the caller has open
                    dir=run,
                    config=redact(masked(config)),
                    settings=private,
                )
        except wandb.Error as error:
            raise UserError(
                f"log_to wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        """Send one step's metrics."""
        self._run.log({**values, "step": step})

    def close(self) -> None:
        """Finish the run in Weights & Biases."""
        self._run.finish()


@contextmanager
def _outside_the_callers_sweep(wandb: Any) -> Iterator[None]:
    """Let a run that starts in this block have its own id.

    In a sweep or a launched job, W&B gives every new run the same id. If the caller has a run open
    already, that id is theirs.
    """
    if wandb.run is None:
        yield
        return
    shared = wandb.setup().settings
    sweep_id = shared.sweep_id
    is_launched = shared.launch
    shared.sweep_id = None
    shared.launch = False
    try:
        yield
    finally:
        shared.sweep_id = sweep_id
        shared.launch = is_launched


class Trackio:
    """Sends metrics to Trackio.

    Trackio ends the open run when another starts, and finds the open one in a context variable.
    This run lives in a context of its own, so that it leaves the caller's run alone.
    """

    def __init__(self, run: Path, config: dict[str, Any], next_step: int) -> None:
        self._trackio = importlib.import_module("trackio")
        self._context = contextvars.Context()
        self._run = self._context.run(
            self._trackio.init,
            project=os.environ.get("TRACKIO_PROJECT", "treadle"),
            name=f"{run.name}-{tracker_id(run)}",
            resume="allow",
            config=redact(masked(config)),
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        """Send one step's metrics."""
        self._run.log(values, step=step)

    def close(self) -> None:
        """Finish the run in Trackio."""
        self._context.run(self._trackio.finish)


def tracker_id(run: Path) -> str:
    """Return an id that a run keeps when it is resumed. A new run at the same path gets another."""
    path = run / "tracker-id.txt"
    if not path.exists():
        atomic.write_text(path, secrets.token_hex(4))
    return path.read_text().strip()


# Each name is also the package that it needs.
TRACKERS: dict[str, Callable[[Path, dict[str, Any], int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "trackio": Trackio,
}
