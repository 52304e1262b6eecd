"""Stages are runs, each from the last one's model. The last has the run folder itself, and the others lie within it."""

from collections.abc import Iterator, Mapping

from treadle.config.files import stored_values, without_rows, write_recipe
from treadle.config.recipe import ControlRecipe, LanguageRecipe, Recipe
from treadle.domains.language.inputs import checked_inputs, model_name
from treadle.errors import UserError
from treadle.lm.model.usage import PROMPT_KEYS
from treadle.lm.settings import LoraSettings
from treadle.runtime.folder import RunFolder, refuse_newer_format

FINISHED = ".finished"


def each_stage(
    stages: Mapping[str, Recipe], folder: RunFolder
) -> Iterator[tuple[str, Recipe, RunFolder]]:
    """Those that are left to do. Asking for the next one marks the last as finished."""
    first, *later = stages.values()
    if not later:
        yield "", first, folder
        return
    _check_all(stages)
    if folder.plan.exists() and not first.resume:
        raise UserError(
            f"{folder.path} already holds a run. Add --resume to continue it, or choose another --out."
        )
    refuse_newer_format(RunFolder(folder.plan.parent).metadata(), folder.path)
    tables = [{"name": name} | _as_planned(recipe) for name, recipe in stages.items()]
    own = [
        {key: value for key, value in table.items() if key not in ("model", "stages")}
        for table in tables
    ]
    folder.plan.parent.mkdir(parents=True, exist_ok=True)
    folder.make_private()
    write_recipe(
        folder.plan,
        {key: tables[0][key] for key in tables[0].keys() & {"model"}} | {"stages": own},
        {},
    )

    before: tuple[Recipe, RunFolder] | None = None
    for place, (name, recipe) in enumerate(stages.items(), 1):
        home = folder if place == len(stages) else RunFolder(folder.plan.parent / name)
        if home is folder or not (home.path / FINISHED).exists():
            start = _start(recipe, *before) if before else {}
            yield name, recipe.model_copy(update={"out": str(home.path), **start}), home
        if home is not folder:
            (home.path / FINISHED).touch()
        before = recipe, home


def _as_planned(recipe: Recipe) -> dict[str, object]:
    """Settings that a stage takes over from its starting model stay unset, so that it does so after a resume too."""
    values = without_rows(stored_values(recipe))
    inherited = {*PROMPT_KEYS, "eval"} - recipe.model_fields_set
    return {key: value for key, value in values.items() if key not in inherited}


def stages_after(name: str, stages: Mapping[str, Recipe]) -> list[Recipe]:
    """Return the stages that follow the named one. A run without stages has none."""
    names = list(stages)
    return [stages[later] for later in names[names.index(name) + 1 :]] if name in stages else []


def _check_all(stages: Mapping[str, Recipe]) -> None:
    """So that a late stage's mistake costs no early one's time."""
    if controls := {
        name: recipe for name, recipe in stages.items() if isinstance(recipe, ControlRecipe)
    }:
        from treadle.domains.control.inputs import checked_stages

        list(checked_stages(controls))
    for name, recipe in stages.items():
        if not isinstance(recipe, LanguageRecipe):
            continue
        with checked_inputs(recipe, later_stages=stages_after(name, stages)) as inputs:
            model_name(recipe.model)
            from treadle.domains.language.methods import checked_methods  # slow

            checked_methods(recipe, *inputs)


def _start(recipe: Recipe, before: Recipe, home: RunFolder) -> Mapping[str, object]:
    """An adapter of the same shape is trained further, so that the last one still fits the first model."""
    if isinstance(recipe, ControlRecipe):
        return recipe.following(str(home.model.resolve()))
    assert isinstance(before, LanguageRecipe)
    is_alike = (recipe.lora_rank, recipe.lora) == (before.lora_rank, before.lora)
    if home.adapter.exists() and is_alike and not recipe.policies:  # which inherit lora_rank
        return {"model": str(home.adapter.resolve()), "lora_rank": 0, "lora": LoraSettings()}
    return {"model": str(home.model.resolve())}
