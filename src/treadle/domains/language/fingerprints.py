"""Fingerprints of a language run's rows and models, so that a resume can tell what has changed."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.config.policies import policies_of
from treadle.config.recipe import EvalRecipe, LanguageRecipe
from treadle.domains.language.image_files import ImageFiles
from treadle.domains.language.inputs import Examples
from treadle.domains.language.model_names import model_files, model_name
from treadle.errors import UserError
from treadle.lm.model.pins import current_pins, tokenizer_files, weight_files
from treadle.provenance.changes import changed_weights
from treadle.provenance.fingerprints import digest
from treadle.provenance.named_files import file_digest
from treadle.runtime.groups import TRAIN
from treadle.runtime.storage.folder import INPUTS, RunFolder
from treadle.tasks.data.examples import Example


def fingerprints(recipe: LanguageRecipe, examples: Examples, images: ImageFiles) -> dict[str, Any]:
    """Return the metadata that says which rows and which models a run has.

    The rows' image files are recorded in `images`.
    """
    held_out = [
        f"{name} {rows_digest(rows, images)}" for name, rows in examples.items() if name != TRAIN
    ]
    inputs: dict[str, dict[str, str]] = {
        "rows": {},
        "revisions": dict(current_pins().revisions),
        "weights": {},
        "tokenizers": {},
    }
    if held_out:
        inputs["rows"]["eval_data"] = digest(held_out)

    # Policies often share a base, whose weights are read only once.
    weight_digests: dict[Path, str] = {}
    for label, folder in _model_folders(recipe).items():
        if folder not in weight_digests:
            weight_digests[folder] = digest(map(file_digest, weight_files(folder)))
        inputs["weights"][label] = weight_digests[folder]
        # An adapter's configuration holds its base's path, which may move.
        files = [path for path in tokenizer_files(folder) if path.name != "adapter_config.json"]
        inputs["tokenizers"][label] = digest(map(file_digest, files))
    return {"data_sha256": rows_digest(examples.get(TRAIN, []), images), INPUTS: inputs}


def refuse_another_base(
    folder: RunFolder, recipe: LanguageRecipe, metadata: Mapping[str, Any]
) -> None:
    """Refuse to go on from a checkpoint that builds on weights which have since been replaced."""
    if not folder.steps_saved():
        return
    for label in changed_weights(folder.metadata(), metadata):
        if "teacher" not in label and _needs_its_starting_weights(recipe):
            raise UserError(
                f"The weights of the {label} are not the ones that {folder.path} was started with, "
                "and its checkpoint builds on those. "
                "Put them back, or start a new run with treadle train and another --out."
            )


def _needs_its_starting_weights(recipe: LanguageRecipe) -> bool:
    """Return False only for a run that trains every weight, and is not held to its start."""
    if recipe.policies or recipe.lora_rank or recipe.kl_coef:
        return True
    files = model_files(model_name(recipe.model))
    return bool(files.adapter or files.processor)


def _model_folders(recipe: LanguageRecipe) -> dict[str, Path]:
    """Return each model that is a folder, by what messages call it. A Hub id has a revision."""
    names: dict[str, str] = {}
    for name, policy in policies_of(recipe).items():
        if not policy.settings.base_url:
            names.update(_labelled_models(policy.recipe, suffix=f" of {name}"))
    if not names:
        names.update(_labelled_models(recipe, suffix=""))
    return {label: Path(name) for label, name in names.items() if Path(name).is_dir()}


def _labelled_models(recipe: LanguageRecipe | EvalRecipe, suffix: str) -> Iterator[tuple[str, str]]:
    """Yield the label and the name of a policy's model and teacher, and of any adapter's base."""
    for key in ("model", "teacher"):
        given = getattr(recipe, key, None)
        if not given:
            continue
        files = model_files(model_name(os.fspath(given), key))
        if files.adapter:
            yield f"{key}{suffix}", files.adapter
            yield f"{key}'s base{suffix}", files.base
        else:
            yield f"{key}{suffix}", files.base


def rows_digest(examples: Iterable[Example], images: ImageFiles) -> str:
    """Return a fingerprint of the rows in their order, and record their image files."""
    total = hashlib.sha256()
    for example in examples:
        text = json.dumps(example.row, default=_describe_object, skipkeys=True)
        # An image counts by its content and not by its path, so that the project can move.
        for file in example.image_files:
            text = text.replace(json.dumps(file), "") + images.record(file)
        total.update(text.encode())
    return total.hexdigest()


def _describe_object(value: Any) -> str:
    """Return text for a value that JSON cannot hold. Rows that come from Python may have any."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if hasattr(value, "tolist"):
        return str(value.tolist())
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    # An address, and the order of a set, differ from one process to the next.
    if " at 0x" in repr(value) or isinstance(value, set):
        return type(value).__name__
    return repr(value)
