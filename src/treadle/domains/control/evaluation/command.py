"""Carries out an evaluation from its settings to its files, and puts the result together."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.config.files import StrPath
from treadle.config.recipe import PlayRecipe
from treadle.control.clip import Clip
from treadle.control.costs import MEAN_COST
from treadle.control.evaluation.figures import Cell, EpisodesByCell, player_figures
from treadle.control.logged_episodes import LoggedEpisodes
from treadle.domains.control.evaluation import remarks
from treadle.domains.control.evaluation.candidates import Candidate, find_candidates
from treadle.domains.control.evaluation.cells import play_cells, players_of
from treadle.domains.control.evaluation.conditions import (
    count_shared_wrappers,
    recipes_for,
    seeds_for,
)
from treadle.domains.control.evaluation.grid import cells_of
from treadle.domains.control.evaluation.outputs import Outputs
from treadle.domains.stored_evaluations import EvaluationKeeper
from treadle.errors import UserError
from treadle.runtime.groups import Metrics
from treadle.tasks.settings import Function


def evaluate_in_env(models: Sequence[StrPath | Function], settings: Mapping[str, Any]) -> Metrics:
    """Score policies and controllers on the same seeds. The first of several is the baseline."""
    candidates = find_candidates(models)
    recipes = recipes_for(candidates, settings)
    # The recipes differ only in what belongs to a policy.
    recipe = recipes[0]
    cells = cells_of(recipe.grid)
    _refuse_conflicts(recipe, len(candidates))
    runs = {own.name: own.saved.path for own in candidates if own.saved}
    outputs = Outputs(recipe, cells, folder=[Path(), *runs.values()][-1])
    keepers = {name: EvaluationKeeper(path) for name, path in runs.items()}

    players = {
        candidate.name: players_of(candidate, own_recipe, cells, count_shared_wrappers(recipes))
        for candidate, own_recipe in zip(candidates, recipes, strict=True)
    }
    clip = None
    if outputs.clip_path:
        clip = Clip(players[candidates[0].name][0].env_factory.frames_per_second)
    seeds = seeds_for(candidates, recipe)
    played, plot_columns = play_cells(recipe, cells, seeds, players, clip)

    results = _results(candidates, recipes, cells, played)
    for name, keeper in keepers.items():
        keeper.keep(results[name], [], _scored_on(results[name]))

    written: Metrics = outputs.write_table(played, has_cost=_has_cost(played))
    if clip:
        written |= outputs.write_clip(clip)
    if outputs.plot_path:
        worst = _index_of_worst_cell(results[candidates[-1].name])
        written |= outputs.write_plot(cells[worst], plot_columns[worst])
    if recipe.record:
        written["record"] = recipe.record
    return _whole_result(results) | written


def _refuse_conflicts(recipe: PlayRecipe, candidates: int) -> None:
    for key in ("video", "record"):
        if getattr(recipe, key) and (candidates > 1 or recipe.grid):
            raise UserError(
                f"{key} takes one policy in one environment. Name only one, and give no grid."
            )
    if recipe.episode_seeds and recipe.noise:
        raise UserError(
            "The noise on actions does not follow from an episode's seed, so episode_seeds would "
            "not play that episode again. Remove one of them."
        )


def _has_cost(played: Mapping[str, EpisodesByCell]) -> bool:
    """Return whether any step gave a cost. Some environments give one only when it is above 0."""
    for by_cell in played.values():
        if any(MEAN_COST in own.outcome.metrics for episodes in by_cell for own in episodes):
            return True
    return False


def _results(
    candidates: Sequence[Candidate],
    recipes: Sequence[PlayRecipe],
    cells: Sequence[Cell],
    played: Mapping[str, EpisodesByCell],
) -> dict[str, Metrics]:
    """Return each candidate's result by its name. Each is whole, as its run will store it."""
    baseline = candidates[0]
    has_cost = _has_cost(played)
    shared = list(remarks.comparison_warnings(played, recipes, count_shared_wrappers(recipes)))
    results = {}
    for candidate, recipe in zip(candidates, recipes, strict=True):
        by_cell = played[candidate.name]
        result: Metrics = {"name": candidate.name}
        result["conditions"] = remarks.conditions_in_words(recipe)
        if candidate is baseline:
            result |= player_figures(cells, by_cell, None, has_cost=has_cost)
        else:
            result |= player_figures(cells, by_cell, played[baseline.name], has_cost=has_cost)
            result["baseline"] = baseline.name
        if recipe.noise:
            result["noise"] = recipe.noise

        warnings = remarks.number_warnings(by_cell)
        if candidate.saved:
            warnings += remarks.training_warnings(candidate.saved)
            logged = LoggedEpisodes.read(candidate.saved.model_folder)
            outcomes = [episode.outcome for episodes in by_cell for episode in episodes]
            if logged and logged.is_comparable_with(outcomes):
                result["data_reward"] = logged.mean_return
        if len(candidates) > 1:
            warnings = [f"{candidate.name}: {warning}" for warning in warnings]
        if warnings or shared:
            result["warnings"] = warnings + shared
        results[candidate.name] = result
    return results


def _scored_on(result: Metrics) -> str:
    if "baseline" in result:
        return f"{result['conditions']}, against {result['baseline']}: {result['verdict']}"
    return result["conditions"]


def _index_of_worst_cell(result: Metrics) -> int:
    if "cells" not in result:
        return 0
    return result["cells"].index(result["worst_cell"])


def _whole_result(results: Mapping[str, Metrics]) -> Metrics:
    """Return an only candidate's result as it is, and those of several as a list."""
    first, *others = results.values()
    if not others:
        return first
    whole: Metrics = {"results": [first, *others]}
    warnings = [warning for own in results.values() for warning in own.get("warnings", [])]
    if warnings:
        whole["warnings"] = list(dict.fromkeys(warnings))
    return whole
