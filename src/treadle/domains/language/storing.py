"""A language run's recipe, with the rows that no file holds."""

import json
from collections.abc import Mapping
from typing import Any

from treadle.config.files import FROM_PYTHON, stored_values
from treadle.config.recipe import LanguageRecipe
from treadle.domains.base import Warn
from treadle.domains.language.fingerprints import fingerprints, refuse_another_base
from treadle.domains.language.image_files import ImageFiles
from treadle.domains.language.inputs import EVAL, Examples, row_sets
from treadle.provenance.run_folder import store_recipe
from treadle.runtime import atomic
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN
from treadle.tasks.data.load import data_names


def store_with_rows(
    folder: RunFolder,
    recipe: LanguageRecipe,
    examples: Examples,
    images: ImageFiles,
    facts: Mapping[str, Any],
    warn: Warn,
) -> dict[str, Any]:
    """Write `recipe.toml`, and beside it any rows that were given in Python. Return the stored settings."""
    sources, files = (
        {own.split: own.data for own in row_sets(recipe) if not own.task and own.split in examples},
        {},
    )
    for index, split in enumerate(sources):
        if not data_names(sources[split]):
            try:
                text = "".join(json.dumps(example.row) + "\n" for example in examples[split])
            except (TypeError, ValueError):  # rows may hold any object
                sources[split] = FROM_PYTHON + "rows"
            else:
                files[split] = (f"data/{index}-{TRAIN if split == TRAIN else EVAL}.jsonl", text)
                sources[split] = None
    data = sources.pop(TRAIN, None)
    values = stored_values(recipe.model_copy(update={"data": data, "eval_data": sources or None}))
    for split, (name, _) in files.items():  # relative, so that the folder can be moved
        if split == TRAIN:
            values["data"] = name
        else:
            values["eval_data"][split] = name
    if sources.keys() == {EVAL}:
        values["eval_data"] = values["eval_data"][EVAL]

    facts = {**facts, **fingerprints(recipe, examples, images)}
    refuse_another_base(folder, recipe, facts)
    store_recipe(folder, recipe, values, facts, warn)
    for name, rows in files.values():
        (folder.path / name).parent.mkdir(exist_ok=True)
        atomic.write_text(folder.path / name, rows)
    return values
