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
from treadle.runtime import atomic
from treadle.runtime.redaction import masked, redact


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
        wandb = importlib.import_module("wandb")
        # It would upload the command line, all that is printed, and the Git remote's address. Each can hold a secret.
        private = wandb.Settings(
            x_disable_meta=True, console="off", disable_git=True, save_code=False
        )
        try:
            with _outside_the_callers_sweep(wandb):
                self._run = wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "treadle"),
                    name=run.name,
                    id=_identity(run),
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
        self._run.log(values | {"step": step})

    def close(self) -> None:
        self._run.finish()


@contextmanager
def _outside_the_callers_sweep(wandb: Any) -> Iterator[None]:
    """In a sweep or a launched job, W&B gives every new run the same id. If the caller has opened it, it is theirs."""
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
    """Trackio ends the open run when another starts, but it knows that run by a context variable. Ours has its own."""

    def __init__(self, run: Path, config: dict[str, Any], next_step: int) -> None:
        self._trackio = importlib.import_module("trackio")
        self._context = contextvars.Context()
        self._run = self._context.run(
            self._trackio.init,
            project=os.environ.get("TRACKIO_PROJECT", "treadle"),
            name=f"{run.name}-{_identity(run)}",
            resume="allow",
            config=redact(masked(config)),
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def close(self) -> None:
        self._context.run(self._trackio.finish)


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
