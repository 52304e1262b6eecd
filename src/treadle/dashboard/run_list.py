"""A run's line in the list: its state, its task, and its scores."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from treadle.dashboard.outcome import heading, verdict_kind
from treadle.dashboard.runs import DAMAGE, StoredRun, explained
from treadle.dashboard.scores import held_out_scores

# Runs can be compared if these settings are equal: they have the same rows and the same scoring.
TASK_SETTING = re.compile(
    r"env|wrappers|max_episode_steps|holdout|answer_column|reward|reward_weights|task|command"
    r"|(env_ranges|observation_noise)\..+"
    r"|(env_args|eval_env_args|reward_options|task_options|tasks)\..+"
    r"|treadle\.(data_sha256|inputs\.rows\..+|inputs\.code\.(reward|task|env))"
)
TASK_OF_MIX = re.compile(r"tasks\.([^.]+)\..+")


class RunList:
    """Lists runs. It works a run's scores out again only when the run has changed."""

    def __init__(self) -> None:
        # The stamp at which each run was last read, and what was read, by the run's name.
        self._results: dict[str, tuple[str, dict[str, Any]]] = {}

    def entry(self, run: StoredRun) -> dict[str, Any]:
        """Return one run's line. That of a run which cannot be read says why."""
        try:
            summary = run.summary()
            stamp, result = self._results.get(run.name, ("", {}))
            if stamp != summary["stamp"]:
                result = _task_and_result(run, summary)
                self._results[run.name] = (summary["stamp"], result)
        except DAMAGE as error:
            return {"name": run.name, "state": "unreadable", "why": explained(error), "stamp": ""}
        return {"name": run.name, **summary, **result}


def _task_and_result(run: StoredRun, summary: Mapping[str, Any]) -> dict[str, Any]:
    settings = run.settings()
    defining = {key: value for key, value in settings.items() if TASK_SETTING.fullmatch(key)}
    task_id = hashlib.sha256(json.dumps(defining, sort_keys=True).encode()).hexdigest()[:12]
    try:
        scores = held_out_scores(run)
    except DAMAGE:
        # The run's own page says what is damaged, and its other views still open.
        scores = None
    kind = verdict_kind(run.json_object(run.folder.verdict_file), scores)
    return {
        "task": _task_name(settings),
        "task_id": task_id,
        "scores": scores.to_json() if scores else None,
        "verdict": {"kind": kind, "heading": heading(kind, summary["state"])},
    }


def _task_name(settings: Mapping[str, str]) -> str:
    """Return the environment, the tasks of a mix, or the data with what scores it."""
    if "env" in settings:
        return PurePath(settings["env"]).name
    matches = [TASK_OF_MIX.fullmatch(key) for key in settings]
    mixed_tasks = dict.fromkeys(match[1] for match in matches if match)
    if mixed_tasks:
        return f"A mix of {', '.join(mixed_tasks)}"

    # A file's folder often says more than its name does, as in orders/train.jsonl.
    sources = ["/".join(PurePath(path).parts[-2:]) for path in _values(settings, "data")]
    functions = [*_values(settings, "task"), *_values(settings, "reward")]
    name = ", ".join(sources) or "No data"
    if functions:
        name += f", scored by {', '.join(PurePath(function).name for function in functions)}"
    return name


def _values(settings: Mapping[str, str], key: str) -> list[str]:
    """Return the values of a setting that has none, one or a list of them."""
    text = settings.get(key)
    if not text:
        return []
    try:
        values = json.loads(text)
    except ValueError:
        return [text]
    if not isinstance(values, list):
        return [text]
    return [str(value) for value in values]
