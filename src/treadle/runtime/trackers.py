"""Outside services that get a copy of the metrics."""

import contextvars
import importlib
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Protocol

from treadle.errors import UserError
from treadle.runtime.security.redaction import masked, redact
from treadle.runtime.storage import atomic

# The most characters that MLflow stores, with room for a prefix before a key.
MLFLOW_KEY_LENGTH = 240
MLFLOW_VALUE_LENGTH = 6000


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


class MLflow:
    """Sends metrics to MLflow.

    It uses a client of its own, and so leaves alone any run that the caller has open. MLflow picks
    its runs' ids, so a resumed run finds its entry by a tag.
    """

    def __init__(self, run: Path, config: dict[str, Any], next_step: int) -> None:
        # From its import on, MLflow would report its use to its makers.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = importlib.import_module("mlflow")
        # The caller may have started the run while it handles an exception.
        self._callers_exception = sys.exception()
        try:
            self._client = self._mlflow.MlflowClient()
            self._run_id = self._open_entry(run)
            self._log_settings(_flattened(redact(masked(config))))
        except Exception as error:
            # The errors of MLflow's stores have no common base class.
            raise UserError(
                f"log_to mlflow: {redact(str(error))}\n"
                "Check MLFLOW_TRACKING_URI. A local store needs: pip install alembic sqlalchemy"
            ) from None

    def _open_entry(self, run: Path) -> str:
        """Return the id of the run's entry, which is made if this store has none."""
        client = self._client
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "treadle")
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
        own_id = tracker_id(run)
        entries = client.search_runs([experiment_id], f"tags.treadle_id = '{own_id}'")
        if entries:
            client.update_run(entries[0].info.run_id, status="RUNNING")
            return entries[0].info.run_id
        entry = client.create_run(experiment_id, run_name=run.name, tags={"treadle_id": own_id})
        return entry.info.run_id

    def _log_settings(self, settings: Mapping[str, str]) -> None:
        """Log the settings as parameters. Those cannot change, so a resume's changes are tags."""
        entities = self._mlflow.entities
        stored = self._client.get_run(self._run_id).data
        parameters = []
        tags = []
        for key, value in settings.items():
            if key not in stored.params:
                parameters.append(entities.Param(key, value))
            elif stored.params[key] != value or f"resumed.{key}" in stored.tags:
                tags.append(entities.RunTag(f"resumed.{key}", value))
        self._client.log_batch(self._run_id, params=parameters, tags=tags, synchronous=True)

    def log(self, step: int, values: dict[str, float]) -> None:
        """Send one step's metrics from a thread, so that a slow server does not hold the run up."""
        now = int(1000 * time.time())  # milliseconds
        metrics = [
            self._mlflow.entities.Metric(_mlflow_key(key), float(value), now, step)
            for key, value in values.items()
        ]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=False)

    def close(self) -> None:
        """Send what is left, and mark the entry with how the run has ended."""
        # A run closes its trackers while any exception is on its way out.
        ending = sys.exception()
        status = "FINISHED"
        if ending is not self._callers_exception:
            status = "KILLED" if isinstance(ending, KeyboardInterrupt) else "FAILED"
        try:
            # MLflow prints the entry's address, and standard output is for a command's result.
            with redirect_stdout(sys.stderr):
                self._client.set_terminated(self._run_id, status)
        except Exception as error:
            # A server that has gone is no reason for a finished run to fail.
            print(f"log_to mlflow: {redact(str(error))}", file=sys.stderr)


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Return nested settings as MLflow's parameters, with names such as `lora.alpha`."""
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            flat[_mlflow_key(f"{prefix}{key}")] = text[:MLFLOW_VALUE_LENGTH]
    return flat


def _mlflow_key(name: str) -> str:
    """Return a name that MLflow takes: a plain relative path, with few kinds of character."""
    parts = [re.sub(r"[^\w.\- ]", "_", part).strip(". ") or "_" for part in name.split("/")]
    return "/".join(parts)[:MLFLOW_KEY_LENGTH]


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
    "mlflow": MLflow,
}
