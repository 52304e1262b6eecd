"""Tunes a controller: it searches the numbers, chooses among finalists, and tests the winner."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from treadle.algorithms.estimates import paired_estimate
from treadle.config.files import FROM_PYTHON, refuse_placeholders
from treadle.config.paths import locate_code
from treadle.config.tuning import ControllerRecipe, SearchSettings
from treadle.config.validation import validate
from treadle.console.terminal import Terminal
from treadle.control.settings import EnvSettings
from treadle.domains.control.finding import CONTROLLER as CONTROLLER_NAME
from treadle.errors import RunFailed, UserError
from treadle.launch.studies.budget import Budget
from treadle.launch.studies.controller_numbers import Axis, axes_of, numbers_of
from treadle.launch.studies.controller_search import (
    ControllerSearch,
    Numbers,
    Played,
    load_controller,
    play_all,
    rank,
)
from treadle.launch.studies.fingerprints import refuse_another_search, study_fingerprints
from treadle.launch.studies.given import (
    choose_study_folder,
    with_numbers_read,
    without_arguments,
    working_in,
    write_settings,
)
from treadle.launch.studies.placing import open_pool
from treadle.launch.studies.pools import InProcessPool, Pool
from treadle.launch.studies.space import read_space
from treadle.launch.studies.study import Study
from treadle.runtime.settings import omit, pick, user_path
from treadle.runtime.storage.study import CONTROLLER, StudyFolder
from treadle.tasks.functions import name_of

DEFAULT_TRIALS = 200
# A rare violation shows only in many episodes.
DEFAULT_EPISODES = 8
DEFAULT_EPISODES_WITH_LIMIT = 32
# The finalists and the test play so many times a trial's episodes.
VALIDATION_FACTOR = 8
TEST_FACTOR = 16
# The test plays a seed's first episodes, as `treadle eval` does, and the finalists later ones.
FIRST_VALIDATION_EPISODE = 10**9
# No generation or round of finalists has many more jobs than this.
MOST_JOBS = 12
# These apply to a recipe's training, or are set by the command itself.
UNUSED_SETTINGS = ("seeds", "prune", "workers", "max_workers", "learners", "tensor_parallel")


def tune_controller(values: Mapping[str, Any], home: Path, search: SearchSettings) -> Study:
    """Tune the `controller` among the values, whose path starts at `home`."""
    values = {**values, "controller": _located(values["controller"], home)}
    recipe = _checked_recipe(values)
    folder = choose_study_folder(recipe, CONTROLLER)
    values = with_numbers_read(with_numbers_read(values, recipe), search)
    controller = load_controller(recipe.controller)
    axes, held = axes_of(controller, read_space(search.search))
    original = numbers_of(controller)
    # One episode shows a mistake before anything is written.
    (first,) = play_all(InProcessPool(), recipe, [original], range(1))
    if "error" in first:
        raise RunFailed(first["error"])

    episodes = recipe.episodes or DEFAULT_EPISODES
    if recipe.episodes is None and recipe.cost_limit is not None:
        episodes = DEFAULT_EPISODES_WITH_LIMIT
    with working_in(folder, values):
        budget = Budget(search, DEFAULT_TRIALS, _begin(folder, values, recipe, original))
        with open_pool(recipe, folder.path, MOST_JOBS, may_be_in_process=True) as pool:
            _announce(folder, axes, budget, episodes)
            numbers_search = ControllerSearch(folder, recipe, axes, held, episodes)
            numbers_search.run(pool, budget)
            tuned = _choose(pool, recipe, [original, *numbers_search.finalists()], episodes)
            test = _test(pool, recipe, original, tuned, episodes)
        _conclude(folder, values, recipe, tuned, test)
    return Study(folder.path)


def _located(controller: Any, home: Path) -> Any:
    """Return a controller's name with an absolute path. A class or function stays as it is."""
    if callable(controller):
        return controller
    if str(controller).startswith(FROM_PYTHON):
        raise UserError(
            f"This search's controller ({name_of(controller)}) was given in Python, so its folder "
            "does not hold it. Pass it again: treadle.resume(FOLDER, controller=...)."
        )
    match = CONTROLLER_NAME.fullmatch(str(controller))
    if not match:
        raise UserError(f"controller cannot be {controller!r}. Write FILE.py:NAME.")
    function = locate_code(match["function"], lambda name: (home / user_path(name)).resolve())
    return function + (match["arguments"] or "")


def _checked_recipe(values: Mapping[str, Any]) -> ControllerRecipe:
    refuse_placeholders(values)
    for key in values.keys() & UNUSED_SETTINGS:
        raise UserError(f"{key} does not apply to tuning a controller. Remove it.")
    recipe = validate(ControllerRecipe, omit(values, SearchSettings.model_fields))
    if recipe.env is None:
        raise UserError("A controller brings no environment. Pass --env.")
    recipe.check_scale()
    return recipe


def _begin(
    folder: StudyFolder, values: Mapping[str, Any], recipe: ControllerRecipe, original: Numbers
) -> float:
    """Write the report that the search goes on from, and return the seconds that it has taken."""
    fingerprints = study_fingerprints(values)
    report: dict[str, Any] = {
        "kind": CONTROLLER,
        "fingerprints": fingerprints,
        "cost_limit": recipe.cost_limit,
        "original": original,
        "seconds": 0.0,
        "generations": [],
    }
    if folder.exists() and folder.read()["generations"]:
        refuse_another_search(folder, fingerprints)
        report |= pick(folder.read(), ["seconds", "generations"])
    folder.write(report)
    write_settings(folder.recipe, values)
    return report["seconds"]


def _announce(folder: StudyFolder, axes: Sequence[Axis], budget: Budget, episodes: int) -> None:
    terminal = Terminal()
    names = ", ".join(axis.name for axis in axes)
    terminal.say(f"Tuning {names} for {budget}, each of {episodes} episodes; into {folder.path}")
    for axis in axes:
        if axis.start == 0 and not axis.within:
            terminal.warn(
                f"{axis.name} is 0, which says nothing of its size, so it moves in steps of about "
                f"1. Give its range, as in --search {axis.name}=0:100."
            )


def _choose(
    pool: Pool, recipe: ControllerRecipe, finalists: Sequence[Numbers], episodes: int
) -> Numbers:
    """Return the best of the finalists, on more episodes that they all share."""
    distinct = [own for index, own in enumerate(finalists) if own not in finalists[:index]]
    count = VALIDATION_FACTOR * episodes
    Terminal().say(f"Playing {len(distinct)} finalists on {count} new episodes.")
    numbers = range(FIRST_VALIDATION_EPISODE, FIRST_VALIDATION_EPISODE + count)
    played = play_all(pool, recipe, distinct, numbers)
    return max(played, key=partial(rank, cost_limit=recipe.cost_limit))["numbers"]


def _test(
    pool: Pool, recipe: ControllerRecipe, original: Numbers, tuned: Numbers, episodes: int
) -> dict[str, Any]:
    """Play the original numbers, and any tuned ones, on episodes that have chosen nothing."""
    count = TEST_FACTOR * episodes
    Terminal().say(f"Testing on {count} fresh episodes.")
    sides = {"original": original}
    if tuned != original:
        sides["tuned"] = tuned
    played = play_all(pool, recipe, list(sides.values()), range(count))

    test: dict[str, Any] = {"episodes": count, "gain": None}
    for side, result in zip(sides, played, strict=True):
        test[side] = omit(result, ["numbers", "returns"])
    if len(played) == 2 and all("returns" in result for result in played):
        pairs = zip(played[0]["returns"], played[1]["returns"], strict=True)
        gains = [after - before for before, after in pairs]
        test["gain"] = paired_estimate({"episodes": gains})._asdict()
    return test


def _conclude(
    folder: StudyFolder,
    values: Mapping[str, Any],
    recipe: ControllerRecipe,
    tuned: Numbers,
    test: dict[str, Any],
) -> None:
    """Write the numbers to use, which are the user's own unless the tuned ones have held up."""
    report = folder.read()

    def rank_in_test(side: str) -> tuple[int, float, float]:
        # The test is not a choice among many, so it goes by the cost itself, without a margin.
        played: Played = test[side] | {"cost_bound": test[side].get("cost")}
        return rank(played, recipe.cost_limit)

    side = max((side for side in ("original", "tuned") if side in test), key=rank_in_test)
    best = tuned if side == "tuned" else report["original"]
    if recipe.cost_limit is not None:
        test["within_limit"] = "cost" in test[side] and test[side]["cost"] <= recipe.cost_limit

    # Arguments that were given with the controller stay, also those that are no numbers.
    arguments = getattr(load_controller(recipe.controller), "keywords", {}) | best
    function = without_arguments(recipe.controller)
    name = function if isinstance(function, str) else name_of(function)
    call = f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
    shared = pick(values, [*EnvSettings.model_fields, "cost_limit"])
    write_settings(folder.best, {"controller": call, **shared})
    folder.write(report | {"tuned": tuned, "test": test, "best": best, "controller": call})
