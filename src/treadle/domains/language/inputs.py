"""Reads and checks all that a run is given, before anything slow happens."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.config.files import read_recipe
from treadle.config.layers import overlay
from treadle.config.paths import tables_in, with_absolute_paths
from treadle.config.private_paths import private_paths
from treadle.config.recipe import EvalRecipe, LanguageRecipe, Recipe, is_control
from treadle.config.validation import validate
from treadle.console.text import count
from treadle.domains.language.held_out import (
    IdentifiedRows,
    Splits,
    keep_unseen,
    to_withhold,
    withhold,
)
from treadle.domains.language.trained_rows import TrainedRows, own_models, trained_into, united
from treadle.errors import UserError
from treadle.gateway.episodes import listen
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN
from treadle.runtime.settings import user_path
from treadle.tasks.data.examples import Example, ExampleSequence, no_column
from treadle.tasks.data.identities import IdentityCollector
from treadle.tasks.data.layouts import (
    Reading,
    find_column,
    to_demonstrations,
    to_examples,
    to_task_examples,
)
from treadle.tasks.data.load import data_names, load_rows
from treadle.tasks.data.pictures import IMAGE_COLUMNS, check_images, row_images
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.messages import images_in
from treadle.tasks.processes.protocol import Pool
from treadle.tasks.scoring import UserCode, local_pool
from treadle.tasks.settings import DataSettings, MixedTask, RewardSettings, ScoringSettings

if TYPE_CHECKING:
    from treadle.lm.model.loading import ModelFiles

EVAL = "eval"  # the name of an only evaluation set

ANY_ITEM_REWARDS = (
    "exact",
    "f1",
    "math",
)  # to which an answer that is a list means any of its items
CHECKED_AT_ONCE = 2000  # rows, which are Python objects meanwhile

Examples = Mapping[str, Sequence[Example]]  # by split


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
    tables, distils = (
        (recipe.tasks, recipe.advantage == "none")
        if isinstance(recipe, LanguageRecipe)
        else ({}, False)
    )
    for name, table in (tables or {"": {}}).items():
        values = overlay(shared, table)
        if distils and not (values["reward"] or values["task"]):
            values["reward"] = ["none"]
        values |= with_absolute_paths(
            {"command": values.get("command")}
        )  # it runs in another folder
        tasks[name] = validate(MixedTask, values, dict.fromkeys(table, f"tasks.{name}"))
    return tasks


def row_sets(recipe: LanguageRecipe | EvalRecipe) -> list[RowSet]:
    if isinstance(recipe, EvalRecipe):
        return [RowSet(EVAL, recipe.data)]
    if not recipe.tasks:
        return [
            RowSet(TRAIN, recipe.data),
            *(RowSet(*named) for named in _held_out(recipe.eval_data).items()),
        ]
    if recipe.eval_data is not None or (recipe.data is not None and not imitates(recipe)):
        raise UserError(
            "Each of several tasks has its own data and eval_data. Move them into its [tasks.NAME]."
        )
    tasks = tasks_of(recipe)
    for name in tasks:
        if name in ("", TRAIN) or tasks[name].data is None:
            raise UserError(f"tasks.{name}: a task needs data, and a name other than '{TRAIN}'.")
    training = [RowSet(TRAIN, task.data, name) for name, task in tasks.items()]
    held_out = [
        RowSet(name, task.eval_data, name)
        for name, task in tasks.items()
        if task.eval_data is not None
    ]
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
    recipe: LanguageRecipe | EvalRecipe,
    sets: list[RowSet] | None = None,
    *,
    later_stages: Sequence[Recipe] = (),
    origin: RunFolder | None = None,
) -> Iterator[tuple[Splits, UserCode]]:
    """Yield the examples of each split, and the user's code, running.

    No row is both trained on and held out, nor trained on if one of `later_stages` holds it out. `origin` is the run
    that trained the model, for a model that lies elsewhere.
    """
    _refuse_idle_settings(recipe, tasks_of(recipe))
    sets = row_sets(recipe) if sets is None else sets
    splits = _read_splits(recipe, sets, later_stages, origin)

    judged_splits = [name for name in splits if name != TRAIN or not imitates(recipe)]
    judged = itertools.chain.from_iterable(splits[name] for name in judged_splits)
    with closing(user_code(recipe, needed=bool(judged_splits))) as code:
        for first in judged:
            code.check([first, *itertools.islice(judged, CHECKED_AT_ONCE)])
        yield splits, code


def _read_splits(
    recipe: LanguageRecipe | EvalRecipe,
    sets: list[RowSet],
    later_stages: Sequence[Recipe],
    origin: RunFolder | None,
) -> Splits:
    splits = Splits()
    resumed = _resumed_run(recipe)
    as_in_1_0 = resumes_release_1_0(recipe)
    training = []
    held_out = {}
    for row_set in sets:
        rows = _read_set(recipe, row_set, splits.notices, as_in_1_0=as_in_1_0)
        if row_set.split == TRAIN:
            training.append(rows)
        else:
            held_out[row_set.split] = rows

    models = [*own_models(dict(recipe)), *([str(origin.path)] if origin else [])]
    trained_before = trained_into(models, _training_identities, splits.notices)
    if resumed:  # a checkpoint counts positions among the training rows, so these stay as they were
        record = TrainedRows.read(resumed) or TrainedRows()
        trained_before = united([trained_before, record.trained])
        withheld = record.withheld
    else:
        withheld = to_withhold(
            training, [*held_out.values(), *_held_out_by(later_stages)], trained_before
        )
    withhold(training, withheld, splits)
    trained = united([trained_before, *(rows.identities for rows in training)])
    splits.record = TrainedRows(trained, withheld)

    if training:
        splits[TRAIN] = ExampleSequence.joined(rows.examples for rows in training)
    for name, rows in held_out.items():
        keep_unseen(name, rows, trained, splits)
        splits[name] = rows.examples
    if as_in_1_0:  # which scored training rows too, and showed the model none of these columns
        scored = itertools.chain.from_iterable(rows.examples for rows in held_out.values())
        has_chat_columns = any(
            example.system or example.tools or example.template_kwargs for example in scored
        )
        splits.changes_old_scores = splits.left_out > 0 or has_chat_columns
    splits.notices = list(dict.fromkeys(splits.notices))
    return splits


def _resumed_run(recipe: LanguageRecipe | EvalRecipe) -> RunFolder | None:
    """Return the recipe's folder, if it has a checkpoint to go on from."""
    if isinstance(recipe, EvalRecipe) or not (recipe.resume and recipe.out):
        return None
    folder = RunFolder(user_path(recipe.out))
    return folder if folder.checkpoints.latest() else None


def resumes_release_1_0(recipe: LanguageRecipe | EvalRecipe) -> bool:
    resumed = _resumed_run(recipe)
    return resumed is not None and resumed.was_begun_in_release_1_0


def _read_set(
    recipe: LanguageRecipe | EvalRecipe,
    row_set: RowSet,
    notices: list[str],
    *,
    as_in_1_0: bool = False,
) -> IdentifiedRows:
    """Read every row once, so that a bad one shows before the run."""
    task = tasks_of(recipe).get(row_set.task, recipe)
    settings = task.part(DataSettings)
    is_held_out = row_set.split != TRAIN
    key = "eval_data" if is_held_out and isinstance(recipe, LanguageRecipe) else "data"
    rows = load_rows(row_set.data, settings, key=key, held_out=is_held_out, as_in_1_0=as_in_1_0)
    notices += rows.notices

    image_column = _image_column(rows, settings.image_column)
    if image_column and (settings.image_column or _has_eyes(recipe)):
        settings = settings.model_copy(update={"image_column": image_column})
    accepts_any_item = "json" not in task.reward and any(
        name in task.reward for name in ANY_ITEM_REWARDS
    )
    reading = Reading(row_set.task, accepts_any_item, image_column)
    are_transcripts = imitates(recipe) and not is_held_out
    if are_transcripts:
        examples = to_demonstrations(rows, settings, reading)
    elif task.task or task.command:
        examples = to_task_examples(rows, settings, reading)
    else:
        examples = to_examples(rows, settings, reading)

    collector = IdentityCollector(
        image_column, is_held_out=is_held_out, are_transcripts=are_transcripts
    )
    remarks = Counter[str]()
    first_places: dict[str, str] = {}
    for example in examples:
        images = images_in(example.prompt) or row_images(example.row, settings.image_column)
        check_images(example.place, example.row, images)
        collector.add(example)
        for remark in _remarks_on(example, recipe.system):
            remarks[remark] += 1
            first_places.setdefault(remark, example.place)
    for remark, number in remarks.items():
        notices.append(f"In {count(number, 'row')} (the first is {first_places[remark]}) {remark}.")
    return IdentifiedRows(_setting_of(row_set, key), examples, *collector.arrays())


def _remarks_on(example: Example, recipes_system: str | None) -> Iterator[str]:
    yield from example.remarks
    if example.system and recipes_system and example.system != recipes_system:
        yield "a column's system message takes the place of the setting `system`"


def _setting_of(row_set: RowSet, key: str) -> str:
    if row_set.task:
        return f"tasks.{row_set.task}.{key}"
    return key if row_set.split in (TRAIN, EVAL) else f"{key} ({row_set.split})"


def _image_column(rows: RowSequence, chosen: str | None) -> str | None:
    column = find_column(rows, chosen, IMAGE_COLUMNS)
    if chosen and column is None:
        place, row = rows[0]
        raise no_column(place, row, chosen, "Name the one with the images with --image-column.")
    return column


def _has_eyes(recipe: LanguageRecipe | EvalRecipe) -> bool:
    """To a model that reads only text, a column called `image` is like any other."""
    return any(model_files(model_name(name)).processor for name in own_models(dict(recipe)))


def _held_out_by(stages: Sequence[Recipe]) -> list[IdentifiedRows]:
    found = []
    for stage in stages:
        if isinstance(stage, LanguageRecipe):
            found += [
                _read_set(stage, row_set, [])
                for row_set in row_sets(stage)
                if row_set.split != TRAIN
            ]
    return found


def _training_identities(stored: Mapping[str, Any]) -> np.ndarray:
    """Read the training rows that the stored recipe of a run without a record names."""
    if is_control(stored) or not (stored.get("data") or stored.get("tasks")):
        return united([])
    recipe = validate(LanguageRecipe, stored)
    sets = [row_set for row_set in row_sets(recipe) if row_set.split == TRAIN]
    return united([_read_set(recipe, row_set, [], as_in_1_0=True).identities for row_set in sets])


def user_code(
    recipe: LanguageRecipe | EvalRecipe, start: Callable[..., Pool] = local_pool, *, needed: bool
) -> UserCode:
    mix = tasks_of(recipe) if needed else {}
    return UserCode(
        recipe.part(RewardSettings), start, mix=mix, listen=listen, private=private_paths(recipe)
    )


def _refuse_idle_settings(
    recipe: LanguageRecipe | EvalRecipe, tasks: Mapping[str, MixedTask]
) -> None:
    """A mix's shared settings may be idle for some of its tasks."""
    for_rewards = ("prompt_column", "answer_column", "reward_weights", "reward_options")
    for_players = ("failure_reward", "max_calls", "max_turns", "credit")
    if len(tasks) > 1 or imitates(recipe):
        return
    (task,) = tasks.values()
    idle = (
        for_rewards
        if task.task
        else ("task_options", *(("max_turns",) if task.command else for_players))
    )
    for key in idle:
        field = type(recipe).model_fields.get(key)
        if field and getattr(recipe, key) != field.get_default(call_default_factory=True):
            raise UserError(
                f"{key} does not apply to a run with {'a task' if task.task else 'no task'}. Remove it."
            )


def model_files(
    name: str, moved_base: str | None = None, processor_kwargs: Mapping[str, Any] = {}
) -> "ModelFiles":
    """Of what `model_name` gave."""
    from treadle.lm.model.loading import ModelFiles  # slow

    return ModelFiles.find(name, moved_base or _base_in_its_run(Path(name)), processor_kwargs)


def _base_in_its_run(adapter: Path) -> str | None:
    """An adapter names its base by the path that it had in training. The run's recipe knows where it is now."""
    for run in map(RunFolder, adapter.parents[:2]):
        if adapter.is_relative_to(run.adapter) and run.is_run():
            stored = read_recipe(run.recipe)
            own = (
                {}
                if adapter == run.adapter
                else tables_in(stored, "policies").get(adapter.name, {})
            )
            if (start := own.get("model", stored.get("model"))) and Path(start).is_dir():
                start = Path(model_name(start))
                return (
                    _base_in_its_run(start)
                    if (start / "adapter_config.json").exists()
                    else str(start)
                )
    return None


def model_name(name: str | None, key: str = "model", *, several: bool = False) -> str:
    """What transformers is asked for: a Hub id, or a folder's absolute path. It may hold `several` policies."""
    if not name:
        raise UserError("No model is set. Pass --model with a Hub id or a folder.")
    path = user_path(name)
    if (run := RunFolder(path)).is_run():
        if not run.model.exists():
            raise UserError(
                f"The run {name} has not written its model yet. If it was killed: treadle resume {name}"
            )
        path = run.model
    holds_several = (path / "metrics.json").exists() and not any(path.glob("*config.json"))
    if holds_several and not several:
        models = sorted(str(file.parent) for file in path.glob("*/tokenizer_config.json"))
        if len(models) > 1:
            raise UserError(
                f"{key}: {name} has a model for each policy. Name one: {', '.join(models)}."
            )
        path = Path(models[0]) if models else path
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1:
        raise UserError(f"{key}: there is no folder {name}. Give a model's folder or a Hub id.")
    return name
