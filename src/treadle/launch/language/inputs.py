"""Reads and checks all that a run is given, before anything slow happens."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import UserError
from treadle.launch.recipe import EvalRecipe, LanguageRecipe
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN
from treadle.runtime.settings import user_path
from treadle.tasks.data.examples import Example, to_examples
from treadle.tasks.data.load import data_names, load_rows
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import DataSettings, RewardSettings

EVAL = "eval"  # the name of an only evaluation set

Examples = dict[str, list[Example]]  # by split


def data_by_split(recipe: LanguageRecipe) -> dict[str, Any]:
    held_out = recipe.eval_data
    if held_out is None:
        return {TRAIN: recipe.data}
    if len(names := data_names(held_out)) > 1:
        stems = [Path(name).stem for name in names]
        held_out = {s if stems.count(s) == 1 else f"{s}_{i + 1}": names[i] for i, s in enumerate(stems)}
    elif not isinstance(held_out, Mapping):
        held_out = {EVAL: held_out}
    return {TRAIN: recipe.data} | {f"{EVAL}_{TRAIN}" if n == TRAIN else str(n): data for n, data in held_out.items()}


@contextmanager
def checked_inputs(recipe: LanguageRecipe | EvalRecipe, data: Mapping[str, Any]) -> Iterator[tuple[Examples, UserCode]]:
    """The examples of each split, and the user's code, running."""
    _refuse_idle_settings(recipe)
    settings, examples = recipe.part(DataSettings), {}
    for index, (split, source) in enumerate(data.items()):
        rows = load_rows(source, settings, key="eval_data" if index else "data", held_out=split != TRAIN)
        examples[split] = [Example(*row) for row in rows] if recipe.task else to_examples(rows, settings)
    with closing(UserCode(recipe.part(RewardSettings))) as code:
        code.check([example for split in examples.values() for example in split])
        yield examples, code


def _refuse_idle_settings(recipe: LanguageRecipe | EvalRecipe) -> None:
    for_rewards = ("prompt_column", "answer_column", "reward_weights", "reward_options")
    for key in for_rewards if recipe.task else ("failure_reward", "max_calls"):
        if getattr(recipe, key) != type(recipe).model_fields[key].default:
            raise UserError(f"{key} does not apply to a run with {'a task' if recipe.task else 'no task'}. Remove it.")


def model_name(name: str | None) -> str:
    """What transformers is asked for: a Hub id, or a folder's absolute path."""
    if not name:
        raise UserError("No model is set. Pass --model with a Hub id or a folder.")
    path = user_path(name)
    if (run := RunFolder(path)).is_run():
        if not run.model.exists():
            raise UserError(f"The run {name} has not written its model yet. If it was killed: treadle resume {name}")
        path = run.model
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"model: there is no folder {name}. Give a model's folder or a Hub id.")
    return name
