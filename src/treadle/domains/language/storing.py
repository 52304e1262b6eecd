"""A language run's recipe, with the rows that no file holds."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.config.files import FROM_PYTHON, stored_values
from treadle.config.recipe import LanguageRecipe
from treadle.domains.base import Warn
from treadle.domains.language.fingerprints import fingerprints, refuse_another_base
from treadle.domains.language.held_out import EVAL, Splits
from treadle.domains.language.image_files import ImageFiles
from treadle.domains.language.inputs import row_sets
from treadle.provenance.run_folder import store_recipe
from treadle.runtime.groups import TRAIN
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.data.load import data_names

# The key in a run's metadata for the number of rows in each split, which a model card tells.
ROW_COUNTS = "row_counts"


def store_with_rows(
    folder: RunFolder,
    recipe: LanguageRecipe,
    examples: Splits,
    images: ImageFiles,
    metadata: Mapping[str, Any],
    warn: Warn,
) -> dict[str, Any]:
    """Write `recipe.toml`, and beside it any rows from Python. Return the stored settings."""
    sources, files = _sources_and_files(recipe, examples)
    data = sources.pop(TRAIN, None)
    values = stored_values(recipe.model_copy(update={"data": data, "eval_data": sources or None}))
    # The files' names are put in afterwards, so that they stay relative and the folder can move.
    for split, file in files.items():
        if split == TRAIN:
            values["data"] = file.name
        else:
            values["eval_data"][split] = file.name
    if sources.keys() == {EVAL}:
        values["eval_data"] = values["eval_data"][EVAL]

    metadata = {**metadata, **fingerprints(recipe, examples, images)}
    metadata[ROW_COUNTS] = {split: len(rows) for split, rows in examples.items()}
    refuse_another_base(folder, recipe, metadata)
    store_recipe(folder, recipe, values, metadata, warn)
    for file in files.values():
        path = folder.path / file.name
        path.parent.mkdir(exist_ok=True)
        atomic.write_text(path, file.text)
    return values


class _RowsFile(NamedTuple):
    """A file for rows that were given in Python. Its name starts from the run's folder."""

    name: str
    text: str


def _sources_and_files(
    recipe: LanguageRecipe, examples: Splits
) -> tuple[dict[str, Any], dict[str, _RowsFile]]:
    """Return, by split, what names its rows, and the file to write for rows that have no name."""
    # A mix's tasks store their rows in their own tables.
    sets = [rows for rows in row_sets(recipe) if not rows.task and rows.split in examples]
    sources: dict[str, Any] = {}
    files = {}
    for index, (split, data, _) in enumerate(sets):
        if data_names(data):
            sources[split] = data
            continue
        rows = examples[split]
        if split == TRAIN and examples.before_setting_aside:
            # A resume and an evaluation find the rows that were set aside among these.
            rows = examples.before_setting_aside
        try:
            text = "".join(json.dumps(example.row) + "\n" for example in rows)
        except (TypeError, ValueError):
            # Rows may hold objects that JSON cannot.
            sources[split] = FROM_PYTHON + "rows"
            continue
        kind = TRAIN if split == TRAIN else EVAL
        sources[split] = None
        files[split] = _RowsFile(f"data/{index}-{kind}.jsonl", text)
    return sources, files
