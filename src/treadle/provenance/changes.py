"""Names what has changed since a run last ran.

A change that decides scores, such as another reward, means that earlier evaluations cannot be
compared with later ones. Other changes only deserve a warning. `resuming` has those that are
refused.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from treadle.config.files import read_recipe
from treadle.config.paths import functions_in, tables_in, with_absolute_paths
from treadle.config.recipe import is_control
from treadle.lm.settings import PromptSettings
from treadle.provenance.fingerprints import uses_a_built_in_reward
from treadle.runtime.security.redaction import masked
from treadle.runtime.storage.folder import INPUTS, RunFolder

# A deterministic run gives other weights if one of these changes.
ROUNDING_SETTINGS = ("deterministic", "learners", "threads", "staleness")
# A fingerprint says all about these settings, so their files may move. For any other setting, it
# only adds to what the value says.
KNOWN_BY_FINGERPRINT = ("reward", "task", "env", "eval_env", "eval_data")
SCORING_SETTINGS = (
    *KNOWN_BY_FINGERPRINT,
    "reward_weights",
    "reward_options",
    "task_options",
    "command",
    "tasks",
    "failure_reward",
    "max_turns",
    "roles",
    "eval",
    "prompt_column",
    "prompt_template",
    "answer_column",
    "image_column",
    "processor_kwargs",
    "policies",
    *PromptSettings.model_fields,
    "env_args",
    "env_ranges",
    "observation_noise",
    "wrappers",
    "max_episode_steps",
    "eval_env_args",
    "eval_episodes",
    "validation_episodes",
)


class StoredRecipe(NamedTuple):
    """A run's recipe in the form in which two can be compared."""

    settings: Mapping[str, Any]  # with absolute paths, and with secrets masked
    metadata: Mapping[str, Any]  # the `[treadle]` table, which holds the fingerprints


def read_stored_recipe(folder: RunFolder) -> StoredRecipe:
    """Return the recipe that a run last ran with."""
    settings = masked(with_absolute_paths(read_recipe(folder.recipe)))
    return StoredRecipe(settings, folder.metadata())


def scoring_changes(old: StoredRecipe, new: StoredRecipe) -> list[str]:
    """Name each change after which scores cannot be compared with earlier ones."""
    changes = []
    for key in SCORING_SETTINGS:
        if _scoring_setting_differs(old, new, key):
            changes.append(_describe(new.settings, key))
    for name in _changed_fingerprints(old.metadata, new.metadata, "files"):
        changes.append(f"file {name}")
    for name in _changed_fingerprints(old.metadata, new.metadata, "tokenizers"):
        changes.append(f"tokenizer or configuration of {name}")

    # Release 1.0 stored no fingerprints, and scored some things in another way.
    if INPUTS not in old.metadata:
        if uses_a_built_in_reward(old.settings):
            changes.append("built-in rewards of this release")
        if new.metadata.get("reads_held_out_rows_anew"):
            changes.append("eval_data as this release reads it")
    return changes


def other_changes(old: StoredRecipe, new: StoredRecipe) -> Iterator[str]:
    """Yield a warning for each change that leaves scores comparable.

    None of them is refused, since it is fair to mend a row and resume.
    """
    if old.metadata.get("data_sha256") != new.metadata.get("data_sha256"):
        warning = "The training rows have changed since this run last ran."
        if not is_control(new.settings):
            warning += " It goes on from the same position in them."
        yield warning

    yield from _setting_warnings(old.settings, new.settings)

    for key in _changed_fingerprints(old.metadata, new.metadata, "code"):
        if key not in SCORING_SETTINGS:
            yield f"The code of {_describe(new.settings, key)} has changed since this run last ran."
    for key in changed_weights(old.metadata, new.metadata):
        yield f"The weights of the {key} have changed since this run last ran."


def changed_weights(old_metadata: Mapping[str, Any], new_metadata: Mapping[str, Any]) -> list[str]:
    """Name the models whose weights are not the ones that the run last had."""
    return _changed_fingerprints(old_metadata, new_metadata, "weights")


def is_missing_folder(model: str | None) -> bool:
    """Say whether `model` names a folder that is no longer in its place."""
    return model is not None and Path(model).is_absolute() and not Path(model).exists()


def _setting_warnings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    rounding_changes = [
        key for key in ROUNDING_SETTINGS if _rounding_value(old, key) != _rounding_value(new, key)
    ]
    if old.get("deterministic") and rounding_changes:
        names = " and ".join(rounding_changes)
        yield f"You changed {names}, so the weights will differ from those of an uninterrupted run."
    if is_missing_folder(old.get("model")) and old["model"] != new.get("model"):
        yield (
            f"{new.get('model')} takes the place of {old['model']}, which is gone. "
            "It must be the same model."
        )
    if old.get("algorithm") != new.get("algorithm"):
        yield (
            f"The run was trained with {old.get('algorithm')} so far, "
            f"and goes on with {new.get('algorithm')}."
        )


def _rounding_value(settings: Mapping[str, Any], key: str) -> Any:
    """Return a setting, with 1 for a number of learners or threads that is not given."""
    if key in ("learners", "threads"):
        return settings.get(key) or 1
    return settings.get(key)


def _scoring_setting_differs(old: StoredRecipe, new: StoredRecipe, key: str) -> bool:
    """Compare a setting by its fingerprint, and by its value unless the fingerprint says all."""
    has_fingerprint = False
    for section in ("code", "rows"):
        if key in _changed_fingerprints(old.metadata, new.metadata, section):
            return True
        if key in _fingerprints(old.metadata, section):
            has_fingerprint = True
    if has_fingerprint and key in KNOWN_BY_FINGERPRINT and new.settings.get(key):
        return False
    return _scoring_value(old.settings, key) != _scoring_value(new.settings, key)


def _scoring_value(settings: Mapping[str, Any], key: str) -> Any:
    """Return a setting without what only steers training, as a task's weight or a policy's rate."""
    if key in ("tasks", "policies"):
        tables = tables_in(settings, key)
        if tables:
            return {name: _scoring_entries(table) for name, table in tables.items()}
    # A value that is empty counts as one that is not given.
    return settings.get(key) or None


def _scoring_entries(table: Mapping[str, Any]) -> dict[str, Any]:
    kept = (*SCORING_SETTINGS, "base_url")
    return {key: value for key, value in table.items() if key in kept}


def _fingerprints(metadata: Mapping[str, Any], section: str) -> dict[str, str]:
    return metadata.get(INPUTS, {}).get(section, {})


def _changed_fingerprints(
    old_metadata: Mapping[str, Any], new_metadata: Mapping[str, Any], section: str
) -> list[str]:
    """Return the names in a section whose fingerprints both recipes have, and which differ."""
    new_fingerprints = _fingerprints(new_metadata, section)
    changed = []
    for name, old_fingerprint in _fingerprints(old_metadata, section).items():
        new_fingerprint = new_fingerprints.get(name)
        if new_fingerprint is not None and new_fingerprint != old_fingerprint:
            changed.append(name)
    return changed


def _describe(settings: Mapping[str, Any], key: str) -> str:
    """Return a setting's name, with the names of the files that its code is in."""
    file_names = []
    for function in functions_in({key: settings.get(key)}):
        module, _, _ = str(function).rpartition(":")
        file_name = Path(module).name
        if module.endswith(".py") and file_name not in file_names:
            file_names.append(file_name)
    if not file_names:
        return key
    return f"{key} ({', '.join(file_names)})"
