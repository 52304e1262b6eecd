"""Reads and checks a run's rows and starts the user's code, before anything slow happens."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.config.files import read_recipe
from treadle.config.private_paths import private_paths
from treadle.config.recipe import AUTO_HOLDOUT, EvalRecipe, LanguageRecipe, imitates, is_control
from treadle.config.tasks import tasks_of
from treadle.config.validation import validate
from treadle.console.text import count
from treadle.domains.language.held_out import (
    EVAL,
    IdentifiedRows,
    Splits,
    keep_unseen,
    to_withhold,
    withhold,
)
from treadle.domains.language.holdout import (
    keep_only_test_rows,
    plan_set_aside,
    refuse_settings_without_rows,
    take_set_aside,
    wants_rows_set_aside,
)
from treadle.domains.language.model_names import model_files, model_name
from treadle.domains.language.trained_rows import (
    SetAside,
    TrainedRows,
    models_without_provider,
    trained_into,
    union,
)
from treadle.errors import UserError
from treadle.gateway.episodes import listen
from treadle.runtime.groups import TRAIN, VALIDATION
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.catalogues.table import with_catalogue_rows
from treadle.tasks.data.best_episodes import NOT_FOR_ROLLOUTS, are_episodes, best_episodes
from treadle.tasks.data.examples import Example, ExampleSequence, missing_column_error
from treadle.tasks.data.identities import IdentityCollector
from treadle.tasks.data.images import IMAGE_COLUMNS, check_images, row_images
from treadle.tasks.data.layouts import (
    ReadOptions,
    find_column,
    to_demonstrations,
    to_examples,
    to_task_examples,
)
from treadle.tasks.data.load import data_names, load_rows
from treadle.tasks.data.sequences import RowSequence
from treadle.tasks.messages import images_in
from treadle.tasks.processes.protocol import Pool
from treadle.tasks.scoring import UserCode, local_pool
from treadle.tasks.settings import DataSettings, RewardSettings

# To these rewards, an answer that is a list means any of its items.
ANY_ITEM_REWARDS = ("exact", "f1", "math")
# So many rows are Python objects at once, while the user's code is checked against them.
CHECKED_AT_ONCE = 2000

# The examples of each split: TRAIN, and each held-out set by its name.
Examples = Mapping[str, Sequence[Example]]


class RowSet(NamedTuple):
    """Rows that a recipe names, before they are read."""

    split: str
    # A value of the setting `data` or `eval_data`.
    data: Any
    # The name of their task in a mix.
    task: str = ""


@contextmanager
def checked_inputs(
    recipe: LanguageRecipe | EvalRecipe,
    sets: list[RowSet] | None = None,
    *,
    later_stages: Sequence[LanguageRecipe] = (),
    origin: RunFolder | None = None,
) -> Iterator[tuple[Splits, UserCode]]:
    """Yield the examples of each split, and the user's code, running.

    No row is both trained on and held out, nor trained on if one of `later_stages` holds it out.
    `origin` is the run that trained the model, for a model that lies elsewhere.
    """
    if sets is None:
        sets = row_sets(recipe)
    splits = _read_splits(recipe, sets, later_stages, origin)

    # Supervised learning needs the user's code only for held-out rows.
    scored_splits = [name for name in splits if name != TRAIN or not imitates(recipe)]
    scored = itertools.chain.from_iterable(splits[name] for name in scored_splits)
    with closing(user_code(recipe, needed=bool(scored_splits))) as code:
        for first in scored:
            code.check([first, *itertools.islice(scored, CHECKED_AT_ONCE)])
        yield splits, code


def user_code(
    recipe: LanguageRecipe | EvalRecipe, start: Callable[..., Pool] = local_pool, *, needed: bool
) -> UserCode:
    """Start the recipe's rewards or tasks. If they are not `needed`, the result has none."""
    mix = tasks_of(recipe) if needed else {}
    return UserCode(
        recipe.part(RewardSettings), start, mix=mix, listen=listen, private=private_paths(recipe)
    )


def row_sets(recipe: LanguageRecipe | EvalRecipe) -> list[RowSet]:
    """Return all the rows that a recipe names, the training rows first."""
    if isinstance(recipe, EvalRecipe):
        return [RowSet(EVAL, recipe.data)]
    if not recipe.tasks:
        return [RowSet(TRAIN, recipe.data), *_held_out_sets(recipe.eval_data)]

    training = []
    held_out = []
    for name, task in tasks_of(recipe).items():
        if name in ("", TRAIN, VALIDATION) or task.data is None:
            raise UserError(
                f"tasks.{name}: a task needs data, and a name other than '{TRAIN}' "
                f"and '{VALIDATION}'."
            )
        training.append(RowSet(TRAIN, task.data, name))
        if task.eval_data is not None:
            held_out.append(RowSet(name, task.eval_data, name))
    # Supervised learning has its transcripts at the top of the recipe, and only scores the tasks.
    if imitates(recipe):
        training = [RowSet(TRAIN, recipe.data)]
    return training + held_out


def _held_out_sets(eval_data: Any) -> list[RowSet]:
    if eval_data is None:
        return []
    files = data_names(eval_data)
    if len(files) > 1:
        named = _by_stem(files)
    elif isinstance(eval_data, Mapping):
        named = {str(name): data for name, data in eval_data.items()}
    else:
        named = {EVAL: eval_data}

    sets = []
    for name, data in named.items():
        split = f"{EVAL}_{name}" if name in (TRAIN, VALIDATION) else name
        sets.append(RowSet(split, data))
    return sets


def _by_stem(files: Sequence[str]) -> dict[str, Any]:
    """Name each file by its stem, with its place added if another has the same."""
    stems = Counter(Path(file).stem for file in files)
    named = {}
    for place, file in enumerate(files, start=1):
        name = Path(file).stem
        if stems[name] > 1:
            name = f"{name}_{place}"
        named[name] = file
    return named


def _read_splits(
    recipe: LanguageRecipe | EvalRecipe,
    sets: list[RowSet],
    later_stages: Sequence[LanguageRecipe],
    origin: RunFolder | None,
) -> Splits:
    """Read the sets, and keep the training rows and the held-out rows apart."""
    splits = Splits()
    as_in_1_0 = resumes_release_1_0(recipe)
    training = []
    held_out = {}
    for row_set in sets:
        rows = read_set(recipe, row_set, splits.notices, as_in_1_0=as_in_1_0)
        if row_set.split == TRAIN:
            training.append(rows)
        else:
            held_out[row_set.split] = rows

    models = models_without_provider(dict(recipe))
    if origin:
        models.append(str(origin.path))
    trained_before = trained_into(models, _training_identities, splits.notices)
    resumed = _resumed_run(recipe)
    if resumed:
        # A checkpoint counts positions among the training rows, so these stay as they were.
        record = TrainedRows.read(resumed)
        if record is None:
            # The same data gives the same choice again.
            assert isinstance(recipe, LanguageRecipe)
            as_begun = with_stored_holdout(recipe)
            chosen = _choose_set_aside(as_begun, training, (), trained_before, Splits())
            record = TrainedRows(set_aside=chosen)
        trained_before = union([trained_before, record.trained])
        withheld = record.withheld
        set_aside = record.set_aside
    else:
        all_held_out = [*held_out.values(), *_held_out_by(later_stages)]
        withheld = to_withhold(training, all_held_out, trained_before)
        unavailable = union([trained_before, withheld])
        set_aside = _choose_set_aside(recipe, training, later_stages, unavailable, splits)
    splits.has_eval_data = bool(held_out)
    set_aside_splits = take_set_aside(training, set_aside, splits)
    withhold(training, withheld, splits)
    trained = union([trained_before, *(rows.identities for rows in training)])
    splits.record = TrainedRows(trained, withheld, set_aside)

    if training:
        splits[TRAIN] = ExampleSequence.joined(rows.examples for rows in training)
    for name, rows in held_out.items():
        keep_unseen(name, rows, trained, splits)
        splits[name] = rows.examples
    splits.update(set_aside_splits)
    if isinstance(recipe, LanguageRecipe):
        refuse_settings_without_rows(recipe, splits)
    # Release 1.0 scored training rows too, and showed the model none of a row's chat columns.
    if as_in_1_0:
        splits.changes_old_scores = splits.left_out > 0 or _has_chat_columns(held_out.values())
    splits.notices = list(dict.fromkeys(splits.notices))
    return splits


def held_out_by_recipe(recipe: LanguageRecipe) -> np.ndarray:
    """Return the identities of the rows that a new run would be validated or tested on."""
    identities = [rows.identities for rows in _held_out_by([recipe])]
    if wants_rows_set_aside(recipe) and (recipe.data is not None or recipe.tasks):
        splits = _read_splits(recipe, row_sets(recipe), later_stages=(), origin=None)
        identities.append(splits.record.set_aside.identities)
    return union(identities)


def _choose_set_aside(
    recipe: LanguageRecipe | EvalRecipe,
    training: Sequence[IdentifiedRows],
    later_stages: Sequence[LanguageRecipe],
    unavailable: np.ndarray,
    splits: Splits,
) -> SetAside:
    """Choose the rows that a new run sets aside: for itself, and for the stages after it."""
    if isinstance(recipe, EvalRecipe):
        return SetAside()
    own, splits.about_holdout = plan_set_aside(recipe, training, unavailable, _check_scoring)
    reserved = []
    for stage in filter(wants_rows_set_aside, later_stages):
        sets = [row_set for row_set in row_sets(stage) if row_set.split == TRAIN]
        stage_rows = [read_set(stage, row_set, notices=[]) for row_set in sets]
        of_stage, _ = plan_set_aside(stage, stage_rows, unavailable, _check_scoring)
        reserved.append(of_stage.identities)
    return replace(own, reserved=union(reserved))


def _check_scoring(recipe: LanguageRecipe, examples: Sequence[Example]) -> None:
    with closing(user_code(recipe, needed=True)) as code:
        code.check(list(examples))


def _has_chat_columns(sets: Iterable[IdentifiedRows]) -> bool:
    examples = itertools.chain.from_iterable(rows.examples for rows in sets)
    return any(example.system or example.tools or example.template_kwargs for example in examples)


def _resumed_run(recipe: LanguageRecipe | EvalRecipe) -> RunFolder | None:
    """Return the recipe's folder, if it has a checkpoint to go on from."""
    if isinstance(recipe, EvalRecipe) or not (recipe.resume and recipe.out):
        return None
    folder = RunFolder(user_path(recipe.out))
    if not folder.checkpoints.latest():
        return None
    return folder


def with_stored_holdout(recipe: LanguageRecipe) -> LanguageRecipe:
    """Give a recipe that leaves `holdout` at its default the value of the run that it resumes."""
    resumed = _resumed_run(recipe)
    if resumed is None or recipe.holdout != AUTO_HOLDOUT:
        return recipe
    return recipe.model_copy(update={"holdout": read_recipe(resumed.recipe).get("holdout", 0)})


def resumes_release_1_0(recipe: LanguageRecipe | EvalRecipe) -> bool:
    """Return whether the recipe goes on with a run that release 1.0 began."""
    resumed = _resumed_run(recipe)
    return resumed is not None and resumed.was_begun_in_release_1_0


def read_set(
    recipe: LanguageRecipe | EvalRecipe,
    row_set: RowSet,
    notices: list[str],
    *,
    as_in_1_0: bool = False,
) -> IdentifiedRows:
    """Read every row of a set once, so that a bad one shows before the run."""
    task = tasks_of(recipe).get(row_set.task, recipe)
    settings = task.part(DataSettings)
    is_held_out = row_set.split != TRAIN
    key = "data"
    if is_held_out and isinstance(recipe, LanguageRecipe):
        key = "eval_data"
    test_rows_of = recipe.test_rows_of if isinstance(recipe, EvalRecipe) else None
    # Generated rows are other ones when they are held out, and a run's test rows are not those.
    are_new = is_held_out and not test_rows_of
    data = with_catalogue_rows(row_set.data, task, held_out=are_new)
    rows = load_rows(data, settings, key=key, held_out=are_new, as_in_1_0=as_in_1_0)
    notices += rows.notices

    image_column = _image_column(rows, settings.image_column)
    # To a model that reads only text, a column called `image` is like any other.
    if image_column and (settings.image_column or _has_a_vision_model(recipe)):
        settings = settings.model_copy(update={"image_column": image_column})
    has_any_item_reward = any(name in task.reward for name in ANY_ITEM_REWARDS)
    accepts_any_item = has_any_item_reward and "json" not in task.reward
    reading = ReadOptions(row_set.task, accepts_any_item, image_column)

    are_transcripts = imitates(recipe) and not is_held_out
    read_for_scoring = partial(to_examples, rows, settings, reading)
    if task.task or task.command:
        read_for_scoring = partial(to_task_examples, rows, settings, reading)
    about_episodes = ""
    if are_episodes(rows):
        if not are_transcripts:
            raise UserError(f"{key}: {NOT_FOR_ROLLOUTS}")
        examples, about_episodes = best_episodes(rows, recipe.pass_threshold)
    elif are_transcripts:
        examples = to_demonstrations(rows, settings, reading)
    else:
        examples = read_for_scoring()

    collector = IdentityCollector(
        image_column, is_held_out=is_held_out, are_transcripts=are_transcripts
    )
    remarks = _Remarks(recipe.system)
    for example in examples:
        images = images_in(example.prompt) or row_images(example.row, settings.image_column)
        check_images(example.place, example.row, images)
        collector.add(example)
        remarks.add(example)
    notices += remarks.notices()
    name = _setting_of(row_set, key)
    identified = IdentifiedRows(
        name, examples, *collector.arrays(), read_for_scoring, row_set.task, image_column
    )
    identified.about_episodes = about_episodes
    if test_rows_of:
        keep_only_test_rows(identified, test_rows_of)
    return identified


class _Remarks:
    """Counts what there is to say about single rows, so that each thing is said once."""

    def __init__(self, recipe_system: str | None) -> None:
        self._recipe_system = recipe_system
        self._rows = Counter[str]()
        self._first_places: dict[str, str] = {}

    def add(self, example: Example) -> None:
        """Count the remarks on one row."""
        remarks = list(example.remarks)
        if example.system and self._recipe_system and example.system != self._recipe_system:
            remarks.append("a column's system message takes the place of the setting `system`")
        for remark in remarks:
            self._rows[remark] += 1
            self._first_places.setdefault(remark, example.place)

    def notices(self) -> list[str]:
        """Return a sentence for each remark."""
        return [
            f"In {count(rows, 'row')} (the first is {self._first_places[remark]}) {remark}."
            for remark, rows in self._rows.items()
        ]


def _setting_of(row_set: RowSet, key: str) -> str:
    """Return what messages call a set."""
    if row_set.task:
        return f"tasks.{row_set.task}.{key}"
    if row_set.split in (TRAIN, EVAL):
        return key
    return f"{key} ({row_set.split})"


def _image_column(rows: RowSequence, chosen: str | None) -> str | None:
    column = find_column(rows, chosen, IMAGE_COLUMNS)
    if chosen and column is None:
        place, row = rows[0]
        raise missing_column_error(
            place, row, chosen, "Name the one with the images with --image-column."
        )
    return column


def _has_a_vision_model(recipe: LanguageRecipe | EvalRecipe) -> bool:
    names = models_without_provider(dict(recipe))
    return any(model_files(model_name(name)).processor for name in names)


def _held_out_by(stages: Sequence[LanguageRecipe]) -> Iterator[IdentifiedRows]:
    for stage in stages:
        for row_set in row_sets(stage):
            if row_set.split != TRAIN:
                yield read_set(stage, row_set, notices=[])


def _training_identities(stored: Mapping[str, Any]) -> np.ndarray:
    """Read the training rows that a stored recipe names, for a run that keeps no record of them."""
    if is_control(stored) or not (stored.get("data") or stored.get("tasks")):
        return union([])
    recipe = validate(LanguageRecipe, stored)
    sets = [row_set for row_set in row_sets(recipe) if row_set.split == TRAIN]
    return union([read_set(recipe, row_set, [], as_in_1_0=True).identities for row_set in sets])
