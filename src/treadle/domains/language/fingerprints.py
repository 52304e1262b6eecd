"""Fingerprints of a language run's rows and models, so that a resume can tell what has changed."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.image_files import ImageFiles
from treadle.domains.language.inputs import Examples, model_files, model_name
from treadle.domains.language.policies import policies_of
from treadle.errors import UserError
from treadle.lm.model.pins import current_pins, tokenizer_files, weight_files
from treadle.provenance.changes import changed_weights
from treadle.provenance.fingerprints import digest
from treadle.provenance.named_files import file_digest
from treadle.runtime.folder import INPUTS, RunFolder
from treadle.runtime.groups import TRAIN
from treadle.tasks.data.examples import Example


def fingerprints(recipe: LanguageRecipe, examples: Examples, images: ImageFiles) -> dict[str, Any]:
    """Return the facts that say which rows and which models a run has. The rows' files are recorded in `images`."""
    held_out = [
        f"{name} {_rows_digest(rows, images)}" for name, rows in examples.items() if name != TRAIN
    ]
    inputs: dict[str, dict[str, str]] = {
        "rows": {"eval_data": digest(held_out)} if held_out else {},
        "revisions": dict(current_pins().revisions),
        "weights": {},
        "tokenizers": {},
    }
    digests: dict[Path, str] = {}  # policies often share a base
    for key, folder in _model_folders(recipe):
        if folder not in digests:
            digests[folder] = digest(map(file_digest, weight_files(folder)))
        inputs["weights"][key] = digests[folder]
        # An adapter's configuration holds its base's path, which may move.
        files = [path for path in tokenizer_files(folder) if path.name != "adapter_config.json"]
        inputs["tokenizers"][key] = digest(map(file_digest, files))
    return {"data_sha256": _rows_digest(examples.get(TRAIN, []), images), INPUTS: inputs}


def refuse_another_base(
    folder: RunFolder, recipe: LanguageRecipe, facts: Mapping[str, Any]
) -> None:
    """Refuse to go on from a checkpoint that only makes sense on weights which have since been replaced."""
    if not folder.steps_saved():
        return
    for key in changed_weights(folder.metadata(), facts):
        if "teacher" not in key and _needs_its_starting_weights(recipe):
            raise UserError(
                f"The weights of the {key} are not the ones that {folder.path} was started with, and its checkpoint "
                "builds on those. Put them back, or choose another --out."
            )


def _needs_its_starting_weights(recipe: LanguageRecipe) -> bool:
    """Only a run that trains every weight, and is not held to its start, has all that it needs in its checkpoint."""
    if recipe.policies or recipe.lora_rank or recipe.kl_coef:
        return True
    files = model_files(model_name(recipe.model))
    return bool(files.adapter or files.processor)


def _model_folders(recipe: LanguageRecipe) -> Iterator[tuple[str, Path]]:
    """Yield each model that is a folder, with what messages call it. A Hub id is known by its revision."""
    members = policies_of(recipe)
    recipes = {
        f" of {name}": member.recipe
        for name, member in members.items()
        if not member.settings.base_url
    }
    for whose, alone in (recipes or {"": recipe}).items():
        for key in ("model", "teacher"):
            given = getattr(alone, key, None)
            if not given:
                continue
            files = model_files(model_name(os.fspath(given), key))
            named = (
                {key: files.adapter, f"{key}'s base": files.base}
                if files.adapter
                else {key: files.base}
            )
            yield from (
                (label + whose, Path(name)) for label, name in named.items() if Path(name).is_dir()
            )


def _rows_digest(examples: Iterable[Example], images: ImageFiles) -> str:
    total = hashlib.sha256()
    for example in examples:
        text = json.dumps(example.row, default=_contents, skipkeys=True)
        for (
            file
        ) in example.image_files:  # which counts by its content, so that the project can move
            text = text.replace(json.dumps(file), "") + images.record(file)
        total.update(text.encode())
    return total.hexdigest()


def _contents(value: Any) -> str:
    """Stand in for a value that JSON cannot hold. Rows that were given in Python may have any object."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if hasattr(value, "tolist"):
        return str(value.tolist())
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return (
        type(value).__name__ if " at 0x" in repr(value) or isinstance(value, set) else repr(value)
    )
