"""Stages are runs, each of which starts from the model of the one before.

The last stage has the run's folder itself. The others have folders within it, beside the plan: a
recipe of all the stages, from which a run that was stopped early is resumed.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from treadle.config.files import stored_values, without_rows, write_recipe
from treadle.config.recipe import Recipe
from treadle.domains.registry import domain_of_recipe
from treadle.errors import UserError
from treadle.runtime.settings import omit, pick
from treadle.runtime.storage.folder import RunFolder, refuse_newer_format

# A stage that has run to its end has a file of this name in its folder.
FINISHED = ".finished"


class Stage(NamedTuple):
    """One stage, ready to run."""

    name: str
    recipe: Recipe
    folder: RunFolder


def each_stage(stages: Mapping[str, Recipe], folder: RunFolder) -> Iterator[Stage]:
    """Yield the stages that are left to do. Asking for the next marks one as finished."""
    first_name, *later_names = stages
    first = stages[first_name]
    if not later_names:
        yield Stage(first_name, first, folder)
        return

    domain_type = domain_of_recipe(first)
    domain_type.check_stage_inputs(stages)
    if folder.plan.exists() and not first.resume:
        raise UserError(
            f"{folder.path} already holds a run. "
            "Add --resume to continue it, or choose another --out."
        )
    _write_plan(stages, folder)

    previous: Stage | None = None
    for name, recipe in stages.items():
        is_last = name == later_names[-1]
        stage_folder = folder if is_last else RunFolder(folder.plan.parent / name)
        finished_marker = stage_folder.path / FINISHED
        if is_last or not finished_marker.exists():
            changes = {"out": str(stage_folder.path)}
            if previous:
                changes.update(domain_type.start_after(recipe, previous.recipe, previous.folder))
            yield Stage(name, recipe.model_copy(update=changes), stage_folder)
        if not is_last:
            finished_marker.touch()
        previous = Stage(name, recipe, stage_folder)


def _write_plan(stages: Mapping[str, Recipe], folder: RunFolder) -> None:
    refuse_newer_format(RunFolder(folder.plan.parent).metadata(), folder.path)
    tables = [{"name": name} | _planned_values(recipe) for name, recipe in stages.items()]
    plan = pick(tables[0], ["model"])
    plan["stages"] = [omit(table, ["model", "stages"]) for table in tables]
    folder.plan.parent.mkdir(parents=True, exist_ok=True)
    folder.make_private()
    write_recipe(folder.plan, plan, {})


def _planned_values(recipe: Recipe) -> dict[str, Any]:
    """Return a stage's settings. Those that it inherits stay unset, also for after a resume."""
    inherited = set(domain_of_recipe(recipe).inherited_settings) - recipe.model_fields_set
    return omit(without_rows(stored_values(recipe)), inherited)
