"""Tunes a recipe: it searches the settings, tests the winner, and writes the recipe to use."""

from collections.abc import Mapping
from typing import Any

from treadle.config.layers import overlay
from treadle.config.recipe import Recipe
from treadle.config.tuning import SearchSettings
from treadle.console.terminal import Terminal
from treadle.errors import UserError
from treadle.launch.studies.budget import Budget
from treadle.launch.studies.comparison import DEFAULTS, WINNER, compare_on_fresh_seeds
from treadle.launch.studies.fingerprints import refuse_another_search, study_fingerprints
from treadle.launch.studies.given import (
    choose_study_folder,
    with_numbers_read,
    working_in,
    write_settings,
)
from treadle.launch.studies.placing import check_placing, open_pool, settings_of_a_run
from treadle.launch.studies.search import Search, Trial, trial_folder
from treadle.launch.studies.space import Space, nested, read_space, value_at
from treadle.launch.studies.study import Study
from treadle.launch.studies.trial_setup import TrialSetup, checked_space, set_up_trials
from treadle.runtime.settings import pick
from treadle.runtime.storage import atomic
from treadle.runtime.storage.study import SETTINGS, StudyFolder

DEFAULT_TRIALS = 20
DEFAULT_FRESH_SEEDS = 3
# With these results of the test, the winner's settings are the ones to use.
WINNER_STANDS = ("better", "unclear", "more_reliable", "untested")


def tune_settings(recipe: Recipe, values: Mapping[str, Any], search: SearchSettings) -> Study:
    """Tune a recipe. `recipe` is the checked form of the given `values`."""
    folder = choose_study_folder(recipe, SETTINGS)
    check_placing(recipe)
    values = with_numbers_read(with_numbers_read(values, recipe), search)
    setup = set_up_trials(settings_of_a_run(values, recipe))
    space = checked_space(read_space(search.search), setup)
    if not space:
        raise UserError("This recipe leaves nothing to search by default. Give --search.")

    fresh_seeds = recipe.seeds or DEFAULT_FRESH_SEEDS
    with working_in(folder, values):
        report = _begin(folder, values, setup, space)
        budget = Budget(search, DEFAULT_TRIALS, report["seconds"])
        most_jobs = int(min(max(budget.trials, 2 * fresh_seeds), 10**6))
        with open_pool(recipe, folder.path, most_jobs, may_be_in_process=False) as pool:
            _announce(folder, report, budget, pool.size)
            winner = Search(folder, setup, space, budget, prunes=search.prune).run(pool)
            comparison = None
            if winner["number"]:
                comparison = compare_on_fresh_seeds(folder, setup, winner, fresh_seeds, pool)
        _conclude(folder, setup, winner, comparison)
    return Study(folder.path)


def _begin(
    folder: StudyFolder, values: Mapping[str, Any], setup: TrialSetup, space: Space
) -> dict[str, Any]:
    """Write the report that the search goes on from, and return it."""
    fingerprints = study_fingerprints(values)
    report: dict[str, Any] = {
        "kind": SETTINGS,
        "fingerprints": fingerprints,
        "space": {name: str(dimension) for name, dimension in space.items()},
        "defaults": {name: value_at(setup.defaults, name) for name in space},
        "length": pick(setup.values, ["env_steps", "steps", "epochs"]),
        "seconds": 0.0,
        "trials": [],
    }
    if folder.exists():
        earlier = folder.read()
        has_only_failures = all(trial["state"] == "failed" for trial in earlier["trials"])
        if not has_only_failures:
            refuse_another_search(folder, fingerprints)
            report |= pick(earlier, ["seconds", "trials"])
        elif (folder.path / "trials").exists():
            # The cause may have been mended, and there is no result to keep.
            atomic.remove_folder(folder.path / "trials")
    folder.write(report)
    write_settings(folder.recipe, values)
    return report


def _announce(folder: StudyFolder, report: Mapping[str, Any], budget: Budget, at_once: int) -> None:
    terminal = Terminal()
    length = ", ".join(f"{key} {value:,}" for key, value in report["length"].items())
    terminal.say(
        f"Searching for {budget}, {at_once} at a time, each with {length}; into {folder.path}. "
        f"To watch: treadle ui {folder.path}"
    )
    for name, dimension in report["space"].items():
        terminal.say(f"  {name}={dimension}")


def _conclude(
    folder: StudyFolder, setup: TrialSetup, winner: Trial, comparison: Mapping[str, Any] | None
) -> None:
    """Write the recipe to use, which is the user's own unless the winner has held up."""
    winner_stands = comparison is None or comparison["kind"] in WINNER_STANDS
    settings = winner["settings"] if winner_stands else {}
    use = None
    if comparison:
        use = comparison[WINNER if winner_stands else DEFAULTS]["use"]
    if use is None and winner_stands:
        use = str(trial_folder(winner["number"]))

    write_settings(folder.best, overlay(setup.values, nested(settings)))
    result = {"winner": winner["number"], "comparison": comparison, "best": settings, "use": use}
    folder.write(folder.read() | result)
