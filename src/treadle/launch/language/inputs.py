"""Reads and checks all that a run is given, before anything slow happens."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.errors import UserError
from treadle.gateway.episodes import listen
from treadle.launch.layers import overlay
from treadle.launch.recipe import EvalRecipe, LanguageRecipe
from treadle.launch.recipe_file import read_recipe
from treadle.launch.recipe_paths import tables_in, with_absolute_paths
from treadle.launch.validation import validate
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN
from treadle.runtime.settings import user_path
from treadle.tasks.data.examples import (
    Example,
    find_column,
    no_column,
    to_demonstrations,
    to_examples,
    to_task_examples,
)
from treadle.tasks.data.load import data_names, load_rows
from treadle.tasks.data.pictures import IMAGE_COLUMNS, check_images, locate_images, row_images
from treadle.tasks.data.rows import PlacedRow
from treadle.tasks.messages import images_in
from treadle.tasks.processes.protocol import Pool
from treadle.tasks.scoring import UserCode, local_pool
from treadle.tasks.settings import DataSettings, MixedTask, RewardSettings, ScoringSettings

if TYPE_CHECKING:
    from treadle.lm.models import ModelFiles

EVAL = "eval"  # the name of an only evaluation set

Examples = dict[str, list[Example]]  # by split


class RowSet(NamedTuple):
    split: str
    data: Any
    task: str = ""


def imitates(recipe: LanguageRecipe | EvalRecipe) -> bool:
    return isinstance(recipe, LanguageRecipe) and recipe.algorithm == "sft"


def tasks_of(recipe: LanguageRecipe | EvalRecipe) -> dict[str, MixedTask]:
    """A mix's tasks start from the recipe's settings. Without a mix there is one, which has no name."""
    keys = {*ScoringSettings.model_fields, *DataSettings.model_fields} - {"data"}
    shared, tasks = {key: getattr(recipe, key) for key in keys}, {}
    tables, distils = (recipe.tasks, recipe.advantage == "none") if isinstance(recipe, LanguageRecipe) else ({}, False)
    for name, table in (tables or {"": {}}).items():
        values = overlay(shared, table)
        if distils and not (values["reward"] or values["task"]):
            values["reward"] = ["none"]
        values |= with_absolute_paths({"command": values.get("command")})  # it runs in another folder
        tasks[name] = validate(MixedTask, values, dict.fromkeys(table, f"tasks.{name}"))
    return tasks


def row_sets(recipe: LanguageRecipe | EvalRecipe) -> list[RowSet]:
    if isinstance(recipe, EvalRecipe):
        return [RowSet(EVAL, recipe.data)]
    if not recipe.tasks:
        return [RowSet(TRAIN, recipe.data), *(RowSet(*named) for named in _held_out(recipe.eval_data).items())]
    if recipe.eval_data is not None or (recipe.data is not None and not imitates(recipe)):
        raise UserError("Each of several tasks has its own data and eval_data. Move them into its [tasks.NAME].")
    tasks = tasks_of(recipe)
    for name in tasks:
        if name in ("", TRAIN) or tasks[name].data is None:
            raise UserError(f"tasks.{name}: a task needs data, and a name other than '{TRAIN}'.")
    training = [RowSet(TRAIN, task.data, name) for name, task in tasks.items()]
    held_out = [RowSet(name, task.eval_data, name) for name, task in tasks.items() if task.eval_data is not None]
    return [*([RowSet(TRAIN, recipe.data)] if imitates(recipe) else training), *held_out]


def _held_out(data: Any) -> dict[str, Any]:
    if len(names := data_names(data)) > 1:
        stems = [Path(name).stem for name in names]
        data = {s if stems.count(s) == 1 else f"{s}_{i + 1}": names[i] for i, s in enumerate(stems)}
    elif not isinstance(data, Mapping):
        data = {} if data is None else {EVAL: data}
    return {f"{EVAL}_{TRAIN}" if name == TRAIN else str(name): own for name, own in data.items()}


@contextmanager
def checked_inputs(
    recipe: LanguageRecipe | EvalRecipe, sets: list[RowSet] | None = None
) -> Iterator[tuple[Examples, UserCode]]:
    """The examples of each split, and the user's code, running."""
    tasks, examples, judged = tasks_of(recipe), dict[str, list[Example]](), list[Example]()
    _refuse_idle_settings(recipe, tasks)
    for split, data, name in row_sets(recipe) if sets is None else sets:
        settings = tasks.get(name, recipe).part(DataSettings)
        key = "data" if split == TRAIN or isinstance(recipe, EvalRecipe) else "eval_data"
        rows = load_rows(data, settings, key=key, held_out=split != TRAIN)
        settings = settings.model_copy(update={"image_column": _image_column(recipe, rows, settings.image_column)})
        if split == TRAIN and imitates(recipe):
            examples[split] = _with_checked_images(to_demonstrations(rows, settings), settings)
            continue
        plays = tasks[name].task or tasks[name].command
        own = _with_checked_images(to_task_examples(rows, settings) if plays else to_examples(rows, settings), settings)
        own = [replace(example, task=name) for example in own] if name else own
        examples.setdefault(split, []).extend(own)
        judged += own
    with closing(user_code(recipe, needed=bool(judged))) as code:
        code.check(judged)
        yield examples, code


def _image_column(recipe: LanguageRecipe | EvalRecipe, rows: list[PlacedRow], chosen: str | None) -> str | None:
    """The one that prompts show. To a model that reads only text, a column called `image` is like any other."""
    if (column := find_column(rows, chosen, IMAGE_COLUMNS)) is None:
        if chosen:
            raise no_column(*rows[0], chosen, "Name the one with the images with --image-column.")
        return None
    for _, row in rows:
        locate_images(row, column)
    tables = (dict(recipe), *recipe.policies.values())
    models = [str(own["model"]) for own in tables if own.get("model") and not own.get("base_url")]
    if chosen or not models:
        return chosen
    return column if any(model_files(model_name(name)).processor for name in models) else None


def _with_checked_images(examples: list[Example], settings: DataSettings) -> list[Example]:
    for own in examples:
        check_images(own.place, own.row, images_in(own.prompt) or row_images(own.row, settings.image_column))
    return examples


def user_code(
    recipe: LanguageRecipe | EvalRecipe, start: Callable[..., Pool] = local_pool, *, needed: bool
) -> UserCode:
    return UserCode(recipe.part(RewardSettings), start, mix=tasks_of(recipe) if needed else {}, listen=listen)


def _refuse_idle_settings(recipe: LanguageRecipe | EvalRecipe, tasks: Mapping[str, MixedTask]) -> None:
    """A mix's shared settings may be idle for some of its tasks."""
    for_rewards = ("prompt_column", "answer_column", "reward_weights", "reward_options")
    for_players = ("failure_reward", "max_calls", "max_turns", "credit")
    if len(tasks) > 1 or imitates(recipe):
        return
    (task,) = tasks.values()
    idle = for_rewards if task.task else ("task_options", *(("max_turns",) if task.command else for_players))
    for key in idle:
        field = type(recipe).model_fields.get(key)
        if field and getattr(recipe, key) != field.get_default(call_default_factory=True):
            raise UserError(f"{key} does not apply to a run with {'a task' if task.task else 'no task'}. Remove it.")


def model_files(name: str, moved_base: str | None = None, processor_kwargs: Mapping[str, Any] = {}) -> "ModelFiles":
    """Of what `model_name` gave."""
    from treadle.lm.models import ModelFiles  # slow

    return ModelFiles.find(name, moved_base or _base_in_its_run(Path(name)), processor_kwargs)


def _base_in_its_run(adapter: Path) -> str | None:
    """An adapter names its base by the path that it had in training. The run's recipe knows where it is now."""
    for run in map(RunFolder, adapter.parents[:2]):
        if adapter.is_relative_to(run.adapter) and run.is_run():
            stored = read_recipe(run.recipe)
            own = {} if adapter == run.adapter else tables_in(stored, "policies").get(adapter.name, {})
            if (start := own.get("model", stored.get("model"))) and Path(start).is_dir():
                start = Path(model_name(start))
                return _base_in_its_run(start) if (start / "adapter_config.json").exists() else str(start)
    return None


def model_name(name: str | None, key: str = "model", *, several: bool = False) -> str:
    """What transformers is asked for: a Hub id, or a folder's absolute path. It may hold `several` policies."""
    if not name:
        raise UserError("No model is set. Pass --model with a Hub id or a folder.")
    path = user_path(name)
    if (run := RunFolder(path)).is_run():
        if not run.model.exists():
            raise UserError(f"The run {name} has not written its model yet. If it was killed: treadle resume {name}")
        path = run.model
    holds_several = (path / "metrics.json").exists() and not any(path.glob("*config.json"))
    if holds_several and not several:
        models = sorted(str(file.parent) for file in path.glob("*/tokenizer_config.json"))
        if len(models) > 1:
            raise UserError(f"{key}: {name} has a model for each policy. Name one: {', '.join(models)}.")
        path = Path(models[0]) if models else path
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1:
        raise UserError(f"{key}: there is no folder {name}. Give a model's folder or a Hub id.")
    return name
