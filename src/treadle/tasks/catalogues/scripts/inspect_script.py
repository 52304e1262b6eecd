"""Plays the samples of an Inspect task, each as an evaluation in a process of its own."""

import difflib
import io
import math
import random
import statistics
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import inspect_ai
import inspect_providers
from inspect_ai import Task, eval_async, list_tasks
from inspect_ai._eval.loader import load_tasks
from inspect_ai._eval.task.util import task_run_dir
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.scorer import includes, value_to_float
from inspect_ai.solver import solver
from relayed_sandbox import Relay

# An evaluation opens no socket and no database, and its log is only read for the scores.
QUIETLY: dict[str, Any] = {"ctl_server": False, "log_realtime": False, "log_format": "json"}
DOCKER_FILES = ("Dockerfile", "*compose.y*ml")
# Inspect reads any other text as 0, with a warning.
WORDS_WITH_A_VALUE = ("C", "I", "P", "N", "yes", "no", "true", "false")


def load(task: str, arguments: dict[str, Any], model_roles: dict[str, str]) -> "InspectTask":
    """Load the one task that `task` names, with the arguments of its function."""
    _warm_up()
    # A task that shuffles must give the same rows to a resumed run.
    random.seed(0)
    try:
        tasks = load_tasks([task], arguments)
    except PrerequisiteError as error:
        sys.exit(f"Inspect cannot load {task}: {error.message}{_nearest_task(task)}")
    if not tasks:
        sys.exit(f"Inspect finds no task '{task}'. Write FILE.py@TASK or PACKAGE/TASK.")
    if len(tasks) > 1:
        names = ", ".join(other.name for other in tasks)
        sys.exit(f"{task} has several tasks: {names}. Write FILE.py@TASK.")
    if not tasks[0].scorer:
        sys.exit(f"The task {task} has no scorer, so it gives no reward.")
    return InspectTask(tasks[0], model_roles)


def _nearest_task(task: str) -> str:
    """Return a sentence that suggests a task of the same file, if it has none of this name."""
    file, _, name = task.partition("@")
    if not name or not Path(file).is_file():
        return ""
    names = [found.name for found in list_tasks(file, absolute=True, root_dir=Path.cwd())]
    if not names or name in names:
        return ""
    (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
    return f" Did you mean '{nearest}'?"


def _warm_up() -> None:
    """Evaluate nothing, once. Inspect then imports what would take a second in every episode."""

    @solver
    def do_nothing() -> Any:
        async def solve(state: Any, _: Any) -> Any:
            return state

        return solve

    task = Task([Sample("Hello")], solver=do_nothing(), scorer=includes())
    with tempfile.TemporaryDirectory() as log_folder, redirect_stdout(io.StringIO()):
        inspect_ai.eval(
            task, model="treadle/warm-up", display="none", log_dir=log_folder, **QUIETLY
        )


class InspectTask(Relay):
    """The methods that Treadle calls."""

    def __init__(self, task: Any, model_roles: dict[str, str]) -> None:
        super().__init__()
        self._task = task
        self._model_roles = model_roles

    def check(self) -> None:
        """Refuse a task that the sandbox cannot stand in for."""
        self._refuse_an_image(self._task.sandbox)

    def rows(self) -> list[dict[str, Any]]:
        """Return the samples, which are all that is needed to play them."""
        rows = []
        for sample in self._task.dataset:
            self._refuse_an_image(sample.sandbox)
            row = sample.model_dump(mode="json", exclude_none=True, exclude={"sandbox"})
            if not isinstance(row["input"], str):
                for message in row["input"]:
                    # It is drawn anew each time, and rows are told apart by their content.
                    message.pop("id", None)
            if sample.sandbox:
                row["sandbox"] = "local"
            rows.append(row)
        return rows

    def _refuse_an_image(self, sandbox: Any) -> None:
        if sandbox is None or sandbox.type == "local":
            return
        folder = Path(task_run_dir(self._task))
        has_files = any(any(folder.glob(pattern)) for pattern in DOCKER_FILES)
        if sandbox.type != "docker" or sandbox.config is not None or has_files:
            sys.exit(
                f"The task {self._task.name} needs a '{sandbox.type}' sandbox of its own making. "
                "Treadle's has no image, and stands in only for 'local' and for plain 'docker'."
            )

    async def start(
        self, row: dict[str, Any], base_url: str, api_key: str, max_turns: int
    ) -> dict[str, Any]:
        """Begin an episode."""
        inspect_providers.start_episode(self, base_url, api_key)
        return await self.begin(self._play_row(row, max_turns))

    async def _play_row(self, row: dict[str, Any], max_turns: int) -> dict[str, Any]:
        task = self._task
        fields = {name: row[name] for name in Sample.model_fields if row.get(name) is not None}
        if fields.pop("sandbox", None) or task.sandbox:
            task.sandbox = inspect_providers.SANDBOX
        task.dataset = MemoryDataset([Sample(**fields)])
        # A model that the task names would be evaluated in the policy's place.
        task.model = None
        with tempfile.TemporaryDirectory() as log_folder:
            logs = await eval_async(
                task,
                model="treadle/policy",
                model_roles=self._model_roles or None,
                epochs=1,
                turn_limit=min(task.turn_limit or max_turns, max_turns),
                fail_on_error=False,
                score_on_error=False,
                max_retries=0,
                log_dir=log_folder,
                **QUIETLY,
            )
            return _result_of(logs[0])


def _result_of(log: Any) -> dict[str, Any]:
    """Return the scores, or why there are none. Inspect logs an error, and does not raise it."""
    if inspect_providers.episode.grades_itself:
        sys.exit(inspect_providers.SELF_GRADING)
    if not log.samples:
        return {"failure": "error", "detail": log.error.message if log.error else log.status}
    sample = log.samples[0]
    if sample.error:
        return {"failure": "error", "detail": sample.error.message}

    scores: dict[str, float] = {}
    for scorer, score in (sample.scores or {}).items():
        values = _values_by_name(scorer, score.value)
        numbers = {name: _as_number(value) for name, value in values.items()}
        if not numbers or not all(map(math.isfinite, numbers.values())):
            return {"failure": "not_a_number", "detail": f"{scorer} gave {score.value!r:.200}"}
        scores |= numbers | {scorer: statistics.fmean(numbers.values())}
    if not scores:
        return {"failure": "no_reward", "detail": "no scorer gave a score"}
    return {
        "scores": scores,
        "first_scorer": log.eval.scorers[0].name,
        "limit": sample.limit.type if sample.limit else None,
    }


def _values_by_name(scorer: str, value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {f"{scorer}/{key}": item for key, item in value.items()}
    return {scorer: value}


def _as_number(value: Any) -> float:
    if isinstance(value, str) and {value, value.lower()} & set(WORDS_WITH_A_VALUE):
        return value_to_float()(value)
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
