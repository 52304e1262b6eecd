"""Whether a run folder can go on under a recipe, and what has changed since it last ran."""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.config.files import read_recipe, stored_values
from treadle.config.paths import functions_in, tables_in, with_absolute_paths
from treadle.config.recipe import Recipe, is_control
from treadle.errors import UserError
from treadle.lm.settings import PromptSettings
from treadle.provenance.fingerprints import uses_a_built_in_reward
from treadle.runtime.folder import FACTS, INPUTS, RunFolder
from treadle.runtime.redaction import masked

Stored = Mapping[str, Any]  # a run's settings, with its facts under FACTS

DECIDE_BITS = ("deterministic", "learners", "threads", "staleness")
# A fingerprint says all about these, so their files may move. It only adds to what the other settings say.
KNOWN_BY_FINGERPRINT = ("reward", "task", "env", "eval_env", "eval_data")
DECIDE_SCORES = (
    *KNOWN_BY_FINGERPRINT,
    *(
        "reward_weights",
        "reward_options",
        "task_options",
        "command",
        "tasks",
        "failure_reward",
        "max_turns",
        "roles",
    ),
    *("eval", "prompt_column", "answer_column", "image_column", "processor_kwargs", "policies"),
    *PromptSettings.model_fields,
    *("env_args", "wrappers", "max_episode_steps", "eval_env_args", "eval_episodes"),
)


def as_stored(folder: RunFolder) -> dict[str, Any]:
    return masked(with_absolute_paths(read_recipe(folder.recipe))) | {FACTS: folder.facts()}


def is_complete_without_checkpoints(folder: RunFolder, total_steps: int) -> bool:
    """Say whether a run has nothing left to do, although it could not go on. A requeued job may find it so."""
    if not folder.is_run() or folder.checkpoints.latest() or not folder.model.exists():
        return False
    return folder.state() == "finished" and _steps_logged(folder) >= total_steps


def refuse_to_start_again(folder: RunFolder) -> None:
    """Without a checkpoint a run starts from nothing, which only one that was killed before its first may do."""
    if not folder.is_run() or folder.checkpoints.latest():
        return
    damaged = folder.checkpoints.damaged()
    has_ended = folder.state() == "finished" and _steps_logged(folder)
    if not (damaged or has_ended or folder.model.exists() or folder.adapter.exists()):
        return
    problems = "".join(
        f" {checkpoint.name} is damaged: {damage}." for checkpoint, damage in damaged.items()
    )
    recipe, run = shlex.quote(str(folder.recipe)), shlex.quote(str(folder.path))
    remedy = f"start anew: treadle train {recipe} --out NEW"
    if folder.model.exists():
        remedy = (
            f"train its model further in a new run: treadle train {recipe} --model {run} --out NEW"
        )
    raise UserError(
        f"{folder.path} has no whole checkpoint to go on from, and starting again would overwrite its results."
        f"{problems} Put a checkpoint back, or {remedy}"
    )


def _steps_logged(folder: RunFolder) -> int:
    return max((line["step"] for line in folder.metrics.read()), default=0)


def refuse_changes(folder: RunFolder, recipe: Recipe, fixed: Iterable[str]) -> None:
    """Refuse a change to one of the `fixed` settings, once the run has a checkpoint."""
    if not folder.checkpoints.latest():
        return
    before = as_stored(folder)
    now = masked(stored_values(recipe))
    if recipe.steps and recipe.steps < folder.steps_saved():
        raise UserError(
            f"{folder.path} has {folder.steps_saved()} steps already. steps counts them all: raise it."
        )
    names = tables_in(before, "policies").keys()
    if names != tables_in(now, "policies").keys():
        raise UserError(
            f"{folder.path} was started with these policies: {', '.join(names) or 'none'}. "
            "Put them back, or choose another --out."
        )
    compared = [("", before, now)]
    compared += [
        (f"policies.{name}.", before["policies"][name], now["policies"][name]) for name in names
    ]
    for (section, old, new), key in itertools.product(compared, fixed):
        is_moved = key == "model" and _is_gone(old.get(key))
        if is_moved and not Path(new.get(key, "")).is_relative_to(folder.path.resolve()):
            continue
        if (old.get(key) or None) != (new.get(key) or None):  # an older run may lack a key
            raise UserError(
                f"{folder.path} was started with {section}{key} = {old.get(key)!r}, which cannot become "
                f"{new.get(key)!r}. Put it back, or choose another --out."
            )


def _is_gone(model: str | None) -> bool:
    """A folder that is no longer in its place has to be named anew."""
    return model is not None and Path(model).is_absolute() and not Path(model).exists()


def scoring_changes(old: Stored, new: Stored) -> list[str]:
    """Name all that has changed and decides scores, so that earlier ones cannot be compared with later ones."""
    changed = []
    for key in DECIDE_SCORES:
        differs = _differs(old, new, "code", key) or _differs(old, new, "rows", key)
        is_recorded = key in _inputs(old, "code") | _inputs(old, "rows")
        if not (is_recorded and key in KNOWN_BY_FINGERPRINT and new.get(key)):
            differs = differs or _scoring_part(old, key) != _scoring_part(new, key)
        if differs:
            changed.append(_described(new, key))
    for section, kind in (("files", "file"), ("tokenizers", "tokenizer or configuration of")):
        changed += [
            f"{kind} {name}" for name in _inputs(old, section) if _differs(old, new, section, name)
        ]
    if INPUTS not in old[FACTS] and uses_a_built_in_reward(old):
        changed.append("built-in rewards of this release")
    if INPUTS not in old[FACTS] and new[FACTS].get("reads_held_out_rows_anew"):
        changed.append("eval_data as this release reads it")
    return changed


def other_changes(old: Stored, new: Stored) -> Iterator[str]:
    """Point out the changes that leave scores comparable. Mending a row and resuming is fair, so none is refused."""
    if old[FACTS].get("data_sha256") != new[FACTS].get("data_sha256"):
        place = "" if is_control(new) else " It goes on from the same position in them."
        yield f"The training rows have changed since this run last ran.{place}"
    changed_bits = [key for key in DECIDE_BITS if _bits(old, key) != _bits(new, key)]
    if old.get("deterministic") and changed_bits:
        names = " and ".join(changed_bits)
        yield f"You changed {names}, so the weights will differ from those of an uninterrupted run."
    if _is_gone(old.get("model")) and old["model"] != new.get("model"):
        yield f"{new.get('model')} takes the place of {old['model']}, which is gone. It must be the same model."
    if old.get("algorithm") != new.get("algorithm"):
        yield f"The run was trained with {old.get('algorithm')} so far, and goes on with {new.get('algorithm')}."
    for key in _inputs(old, "code"):
        if key not in DECIDE_SCORES and _differs(old, new, "code", key):
            yield f"The code of {_described(new, key)} has changed since this run last ran."
    for key in changed_weights(old[FACTS], new[FACTS]):
        yield f"The weights of the {key} have changed since this run last ran."


def changed_weights(old_facts: Mapping[str, Any], new_facts: Mapping[str, Any]) -> list[str]:
    """Name the models whose weights are not the ones that the run last had."""
    old, new = {FACTS: old_facts}, {FACTS: new_facts}
    return [key for key in _inputs(old, "weights") if _differs(old, new, "weights", key)]


def _inputs(stored: Stored, section: str) -> dict[str, str]:
    return stored[FACTS].get(INPUTS, {}).get(section, {})


def _differs(old: Stored, new: Stored, section: str, key: str) -> bool:
    """Say whether a fingerprint that both have is another one now."""
    before = _inputs(old, section).get(key)
    now = _inputs(new, section).get(key)
    return before is not None and now is not None and before != now


def _scoring_part(stored: Stored, key: str) -> Any:
    """Return a setting without what only steers training, such as a task's weight or a policy's rate."""
    tables = tables_in(stored, key) if key in ("tasks", "policies") else {}
    if not tables:
        return stored.get(key) or None
    return {
        name: {
            inner: value
            for inner, value in table.items()
            if inner in DECIDE_SCORES or inner == "base_url"
        }
        for name, table in tables.items()
    }


def _described(stored: Stored, key: str) -> str:
    """Return a setting's name, with those of the files that its code is in."""
    homes = [str(function).rpartition(":")[0] for function in functions_in({key: stored.get(key)})]
    files = dict.fromkeys(Path(home).name for home in homes if home.endswith(".py"))
    return f"{key} ({', '.join(files)})" if files else key


def _bits(stored: Stored, key: str) -> Any:
    if key in ("learners", "threads"):
        return stored.get(key) or 1
    return stored.get(key)
