"""Trains each arm on each task and seed, and scores the model before and after."""

import gc
import json
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import treadle
from benchmarks.suite.arms import ANY_ADDRESS
from benchmarks.suite.remote import one_remote_worker
from benchmarks.suite.results import append_result, curve_of, key_of, read_results
from treadle.config.layers import overlay

# With `eval_every`, so many training rows are set aside for the curve.
CURVE_ROWS = 100
# The settings of an arm that also change the starting model's score.
SETTINGS_OF_START = ("dtype",)


def is_stand_in(model):
    """Say whether a model is a stand-in, which knows only the tasks' smaller variants."""
    config = Path(model) / "config.json"
    return config.is_file() and json.loads(config.read_text()).get("is_stand_in", False)


class Runner:
    """Runs one model's experiments in this process, and adds each to a results file.

    Args:
        model: The starting model.
        path: The results file.
        scratch: A folder for warmed-up models, and for runs while they last.
        keep: A folder in which the runs stay, or None to delete each when it has been scored.
    """

    def __init__(self, model, path, scratch, keep=None):
        self._model = model
        self._path = path
        self._scratch = scratch
        self._keep = keep
        self._placement = {}
        if is_stand_in(model):
            # Starting processes for the rewards would be a large part of a stand-in's run.
            self._placement["inline"] = True

    def run(self, task_name, task, arm, seed):
        """Do a run and return its result, or return None if the file already has it."""
        result = {
            "model": self._model,
            "task": task_name,
            "arm": arm.name,
            "seed": seed,
            "settings": arm.settings_for(task),
        }
        if self._is_done(result):
            return None
        print(f"Suite: {task_name}, {arm.name}, seed {seed}", file=sys.stderr)
        try:
            result |= self._measure(task, result)
        except treadle.RunFailed as error:
            # A run that gives up is a result of its method. Any other error ends the suite.
            result["error"] = str(error)
        append_result(self._path, result)
        # A model's tensors are in reference cycles, and would stay in memory beside the next one's.
        gc.collect()
        return result

    def _is_done(self, result):
        earlier = read_results(self._path).get(key_of(result))
        if earlier is None:
            return False
        if earlier["settings"] != result["settings"]:
            raise treadle.UserError(
                f"{self._path} has the arm {result['arm']} with other settings: "
                f"{earlier['settings']}. Give another --name, or another file."
            )
        return "error" not in earlier

    def _measure(self, task, result):
        start = self._starting_model(result["task"], task)
        before = self._score_before(start, task, result)
        with ExitStack() as stack:
            out = self._folder_for(result, stack)
            started = time.perf_counter()
            run = self._train(start, task, result, out)
            seconds = time.perf_counter() - started
            after = self._score(run, task, {})
            curve = curve_of(run.metrics, task.metric)
            return {
                "before": before,
                "after": after,
                "steps": curve[-1]["step"],
                "rollouts": curve[-1]["rollouts"],
                "seconds": round(seconds, 1),
                "warnings": run.warnings,
                "verdict": run.verdict,
                "curve": curve,
            }

    def _folder_for(self, result, stack):
        if self._keep is None:
            return stack.enter_context(tempfile.TemporaryDirectory(dir=self._scratch))
        name = f"{Path(self._model).name}-{result['task']}-{result['arm']}-{result['seed']}"
        return self._keep / re.sub(r"[^\w@+=.-]", "_", name)

    def _train(self, start, task, result, out):
        settings = {"model": start, "data": task.data, **task.scoring, **self._placement}
        settings = overlay(settings, result["settings"])
        if settings.get("eval_every"):
            # These are not the test rows, which must play no part in choosing a model.
            curve_rows = min(CURVE_ROWS, len(task.data) // 4)
            settings["eval_data"] = task.data[:curve_rows]
            settings["data"] = task.data[curve_rows:]
            settings.setdefault("keep_best", "last")
        with ExitStack() as stack:
            if settings.get("listen") == ANY_ADDRESS:
                settings["listen"] = stack.enter_context(one_remote_worker(settings.get("task")))
            return treadle.train(**settings, seed=result["seed"], out=out)

    def _starting_model(self, task_name, task):
        """Return the model, or for a task with a warm-up the one that all arms share."""
        if not task.warm_up:
            return self._model
        run = treadle.Run(self._scratch / f"warm-up-{task_name}")
        if not run.path.exists():
            treadle.train(model=self._model, algorithm="sft", out=run.path, **task.warm_up)
        return run.model_path

    def _score_before(self, start, task, result):
        """Return the starting model's score, from an earlier result if one has it."""
        settings = _settings_of_start(result)
        for other in read_results(self._path).values():
            is_same_task = other["model"] == self._model and other["task"] == result["task"]
            if is_same_task and "before" in other and _settings_of_start(other) == settings:
                return other["before"]
        return self._score(start, task, task.scoring | settings | {"max_tokens": task.token_limit})

    def _score(self, model, task, settings):
        """Return the greedy score and the mean reply length on the test rows.

        A run is scored with its own settings, so a token limit that it chose badly shows.
        """
        metrics = treadle.evaluate(model, data=task.test, **settings, **self._placement)
        return {
            "score": metrics[task.metric],
            "reward": metrics["reward"],
            "tokens": metrics["completion_tokens"],
            "rows": metrics["rows"],
        }


def _settings_of_start(result):
    return {key: value for key, value in result["settings"].items() if key in SETTINGS_OF_START}
