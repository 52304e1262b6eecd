"""Trains one recipe with several seeds, reports on them together, and chooses the model to use."""

import math
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from treadle.algorithms.seed_statistics import interquartile_mean
from treadle.config.recipe import ControlRecipe, Recipe
from treadle.console.studies import seed_line
from treadle.console.terminal import Terminal
from treadle.domains.registry import domain_of_model
from treadle.errors import RunFailed, UserError
from treadle.launch.first_checks import check_run_settings
from treadle.launch.recipes import load_recipes
from treadle.launch.single_run import OnStep, train_run
from treadle.launch.studies.fingerprints import study_fingerprints
from treadle.launch.studies.given import (
    choose_study_folder,
    holds_work,
    with_numbers_read,
    working_in,
    write_settings,
)
from treadle.launch.studies.placing import check_placing, open_pool, settings_of_a_run
from treadle.launch.studies.pools import Job, Outcome
from treadle.launch.studies.study import Study
from treadle.runtime.settings import pick
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.study import SEEDS, StudyFolder

# Each control run validates on episodes of its own. To be compared, all play those of this seed.
CHOOSING_SEED = 2**40
VERDICT_KEYS = ("kind", "message", "remedy", "within_limit")

# What is known of one seed's run, as `study.json` has it.
SeedResult = dict[str, Any]


class SeedRuns:
    """The runs of one recipe with several seeds, in one study's folder."""

    def __init__(
        self, folder: StudyFolder, values: Mapping[str, Any], seeds: Sequence[int]
    ) -> None:
        """`values` are the settings that all of the runs share."""
        self.folder = folder
        self._values = values
        self._seeds = seeds
        self._fingerprints = study_fingerprints(values)
        # A run that has ended under other settings, code or data is resumed, and looks at them.
        self._results: dict[int, SeedResult] = {}
        if folder.exists() and folder.read().get("fingerprints") == self._fingerprints:
            for result in folder.read()["seeds"]:
                if result["seed"] in seeds and "error" not in result:
                    self._results[result["seed"]] = result

    @property
    def seeds_left(self) -> list[int]:
        """Return the seeds whose runs have not ended."""
        return [seed for seed in self._seeds if seed not in self._results]

    def job(self, seed: int, on_step: OnStep | None = None) -> Job:
        """Return the job that trains a seed, from its checkpoint if it has one."""
        out = self.folder.path / _run_name(seed)
        own = {"seed": seed, "out": str(out), "resume": True}
        return partial(_train_seed, {**self._values, **own}, on_step)

    def record(self, seed: int, outcome: Outcome) -> SeedResult:
        """Store how a seed's job has ended."""
        result = {"seed": seed, "run": _run_name(seed)}
        self._results[seed] = result | (outcome.value or {"error": outcome.error})
        self.save()
        return self._results[seed]

    def save(self) -> None:
        """Write the report. It gets its figures when all runs have ended."""
        results = [self._results[seed] for seed in sorted(self._results)]
        report = {"kind": SEEDS, "fingerprints": self._fingerprints, "seeds": results}
        if not self.seeds_left:
            report |= _figures([result for result in results if "error" not in result])
        self.folder.write(report)


def train_seeds(
    stages: Mapping[str, Recipe], values: Mapping[str, Any], on_step: OnStep | None
) -> Study:
    """Train the recipe's `seeds`. `stages` are the checked form of the given `values`."""
    recipe = list(stages.values())[-1]
    assert recipe.seeds
    seeds = range(recipe.seed, recipe.seed + recipe.seeds)
    folder = choose_study_folder(recipe, SEEDS)
    for stage in stages.values():
        check_run_settings(stage)
    check_placing(recipe)
    if on_step:
        if (recipe.parallel or 1) > 1 or recipe.joins:
            raise UserError(
                "on_step is called in this process, so the seeds have to run here, one at a time. "
                "Remove parallel and ray, or on_step."
            )
        recipe = recipe.model_copy(update={"parallel": 1})

    values = with_numbers_read(values, recipe)
    with working_in(folder, values):
        earlier = {
            path: path.read_text() for path in (folder.report, folder.recipe) if path.exists()
        }
        runs = SeedRuns(folder, settings_of_a_run(values, recipe), seeds)
        runs.save()
        write_settings(folder.recipe, values)
        try:
            _train_all(runs, recipe, on_step)
        except UserError:
            _undo(folder, earlier)
            raise

    results = folder.read()["seeds"]
    if all("error" in result for result in results):
        raise RunFailed(f"Every seed failed. Seed {results[0]['seed']}: {results[0]['error']}")
    return Study(folder.path)


def _train_all(runs: SeedRuns, recipe: Recipe, on_step: OnStep | None) -> None:
    terminal = Terminal()
    seeds = runs.seeds_left
    path = runs.folder.path
    if not seeds:
        return
    with open_pool(recipe, path, len(seeds), may_be_in_process=True) as pool:
        terminal.say(
            f"Training with the seeds {', '.join(map(str, seeds))}, {pool.size} at a time; "
            f"into {path}. To watch: treadle ui {path}"
        )
        for seed, outcome in pool.run((seed, runs.job(seed, on_step)) for seed in seeds):
            # No seed would get past a mistake in the settings.
            if outcome.is_user_error:
                raise UserError(outcome.error)
            terminal.say(seed_line(runs.record(seed, outcome)))


def _undo(folder: StudyFolder, earlier: Mapping[Path, str]) -> None:
    """Take back a command that was refused: put back what a resume replaced, or leave nothing."""
    for path, text in earlier.items():
        atomic.write_text(path, text)
    has_runs = any(map(holds_work, folder.path.glob("seed-*")))
    if not earlier and not has_runs:
        shutil.rmtree(folder.path)


def _run_name(seed: int) -> str:
    return f"seed-{seed}"


def _train_seed(values: Mapping[str, Any], on_step: OnStep | None) -> SeedResult:
    """Train one run, and return what its folder says of it. This is a job."""
    stages = load_recipes(None, values)
    run = train_run(stages, on_step)
    record = RunFolder(run.path).model_metrics()
    result = {
        "score": finite_or_none(record.get("eval_reward")),
        "validation": finite_or_none(record.get("validation_reward")),
        "verdict": pick(run.verdict or {}, VERDICT_KEYS),
        "warnings": run.warnings,
    }
    recipe = list(stages.values())[-1]
    if isinstance(recipe, ControlRecipe) and result["score"] is not None:
        settings = {"seed": CHOOSING_SEED, "episodes": record["eval_episodes"]}
        # The run's folder does not hold functions from Python.
        for key, value in (("env", recipe.eval_env or recipe.env), ("encoder", recipe.encoder)):
            if callable(value):
                settings[key] = value
        if any(map(callable, recipe.wrappers)):
            settings["wrappers"] = recipe.wrappers
        played = domain_of_model(run).evaluate(run, settings)
        result["validation"] = finite_or_none(played["reward"])
    return result


def finite_or_none(score: float | None) -> float | None:
    """Return a score that can be compared with others, or None."""
    if score is None or not math.isfinite(score):
        return None
    return score


def keeps_limit(result: SeedResult) -> bool:
    """Say whether a run has kept its `cost_limit`. One without a limit has."""
    return result["verdict"].get("within_limit") is not False


def _figures(results: Sequence[SeedResult]) -> dict[str, Any]:
    """Return the figures of the runs that have finished, and the one to use."""
    if not results:
        return {}
    figures: dict[str, Any] = {}
    scores = [result["score"] for result in results if result["score"] is not None]
    if scores:
        figures["interquartile_mean"] = interquartile_mean(scores)._asdict()
        figures["worst"] = min(scores)

    # The held-out score chooses only where nothing else can, since the choice flatters it.
    candidates = [result for result in results if keeps_limit(result)] or results
    for key in ("validation", "score"):
        scored = [result for result in candidates if result[key] is not None]
        if scored:
            best = max(scored, key=lambda result: result[key])
            return figures | {"use": best["run"], "chosen_by": key}
    # Runs that learn from a log alone have only their estimates to tell them apart.
    kinds = [result["verdict"].get("kind") for result in candidates]
    for kind in ("estimated_better", "cannot_tell"):
        if kind in kinds and len(set(kinds)) > 1:
            return figures | {"use": candidates[kinds.index(kind)]["run"], "chosen_by": "estimate"}
    return figures | {"use": candidates[0]["run"], "chosen_by": None}
