"""The public function `merge`, which finds the base that several models share and joins them."""

import filecmp
import json
import os
import shutil
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.config.files import StrPath, read_recipe
from treadle.console.terminal import Terminal
from treadle.domains.language.model_names import model_name
from treadle.errors import UserError, did_you_mean
from treadle.lm.model.pins import TOKENIZER_FILES, pinning_models, revision_of, tokenizer_files
from treadle.runtime.settings import user_path
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import RunFolder, run_of


def merge(
    models: Sequence[StrPath], out: StrPath, *, method: str = "ram", base: StrPath | None = None
) -> Path:
    """Join models that were trained from one base into a new folder, by `ram` or their `average`.

    Runs say what their base is. Other models need `base`.
    """
    if isinstance(models, str | os.PathLike) or len(models) < 2:
        raise UserError("Merging takes two or more runs or models.")
    target = user_path(out).resolve()
    if not RunFolder(target).is_empty():
        raise UserError(f"{out} is in use. Choose a new or empty folder.")
    names = [model_name(os.fspath(model)) for model in models]

    # These are slow to import.
    import torch

    from treadle.algorithms.merging import MERGES
    from treadle.domains.language.merged_companions import MergedCompanions
    from treadle.lm.model.merging import Merger, StoredModel

    if method not in MERGES:
        hint = did_you_mean(method, MERGES)
        raise UserError(f"There is no method '{method}'.{hint} Choose {' or '.join(MERGES)}.")

    revisions = {name: _recorded_revisions(name) for name in names}
    with pinning_models(ChainMap(*revisions.values())):
        folders = [_local_folder(name) for name in names]
        base_name = _common_base(names, base)
        base_folder = _local_folder(base_name)
        base_revision = revision_of(base_name)
    _refuse_other_revisions(revisions, base_name, base_folder)

    stored = [
        StoredModel(folder, os.fspath(model)) for folder, model in zip(folders, models, strict=True)
    ]
    # The merge gets the first one's dtype, so that the least is lost to rounding.
    finest_first = sorted(stored, key=lambda model: torch.finfo(model.dtype).eps)
    finest = finest_first[0]
    merger = Merger(StoredModel(base_folder, base_name), finest_first)
    companions = MergedCompanions(stored, Terminal().warn)
    record = {
        "method": method,
        "base": base_name,
        "revisions": {base_name: base_revision} if base_revision else {},
        "models": names,
        "usages": companions.usages_as_json(),
    }
    with atomic.new_folder(target, f".{target.name}.draft") as draft:
        merger.write(draft, MERGES[method])
        for file in tokenizer_files(finest.folder):
            shutil.copyfile(file, draft / file.name)
        companions.write(draft, finest)
        (draft / "merge.json").write_text(json.dumps(record, indent=2))
    return user_path(out)


def _recorded_revisions(name: str) -> dict[str, str]:
    """Return the commit of each Hub model that this one came from. `main` may have moved since."""
    revisions: dict[str, str] = {}
    for folder in map(Path, [name, *_ancestors(name)]):
        origin = run_of(folder) if folder.is_absolute() else None
        if origin:
            run, _ = origin
            revisions |= run.model_revisions()
        elif (folder / "merge.json").exists():
            revisions |= json.loads((folder / "merge.json").read_bytes()).get("revisions", {})
    return revisions


def _refuse_other_revisions(
    revisions: Mapping[str, Mapping[str, str]], base: str, base_folder: Path
) -> None:
    """Refuse models from commits of the base with other weights. A new model card does no harm."""
    commits = {name: recorded[base] for name, recorded in revisions.items() if base in recorded}
    for commit in set(commits.values()):
        with pinning_models({base: commit}):
            folder = _local_folder(base)
        if not _have_same_weights(str(folder), str(base_folder)):
            origins = "; ".join(f"{name} comes from commit {commits[name][:7]}" for name in commits)
            raise UserError(
                "Only models with one base can be merged, "
                f"and {base} has changed on the Hub: {origins}."
            )


def _common_base(names: list[str], given: StrPath | None) -> str:
    """Return the given base, or else the nearest one, if every model's history agrees with it.

    Where a model's history is unknown, only its weights can speak against a base.
    """
    histories = {name: _ancestors(name) for name in names}
    histories = {name: ancestors for name, ancestors in histories.items() if ancestors}
    if given is not None:
        candidates = [model_name(os.fspath(given), "base")]
    elif histories:
        candidates = next(iter(histories.values()))
    else:
        raise UserError(
            "None of these is a run's model, so their base is not known. Name it with --base."
        )

    for candidate in candidates:
        if all(_is_among(candidate, ancestors) for ancestors in histories.values()):
            return candidate
    origins = "; ".join(f"{name} comes from {histories[name][-1]}" for name in histories)
    if given is None:
        raise UserError(f"Only models with one base can be merged: {origins}.")
    raise UserError(f"Only models with one base, here {candidates[0]}, can be merged: {origins}.")


def _is_among(model: str, others: Sequence[str]) -> bool:
    return any(_have_same_weights(model, other) for other in others)


def _ancestors(name: str) -> list[str]:
    """Return what a model was trained from, what that came from, and so on, without adapters."""
    ancestors: list[str] = []
    parent = _parent(Path(name))
    while parent and parent not in ancestors:
        ancestors.append(parent)
        parent = _parent(Path(parent))
    return [model for model in ancestors if not Path(model, "adapter_config.json").exists()]


def _parent(model: Path) -> str | None:
    for file, key in (("merge.json", "base"), ("adapter_config.json", "base_model_name_or_path")):
        if (model / file).exists():
            return json.loads((model / file).read_bytes())[key]
    # Any other name is a Hub id.
    if not model.is_absolute():
        return None

    # A run's model is in `model`, and that of one of several policies in `model/NAME`.
    for run in map(RunFolder, model.parents[:2]):
        if not (run.is_run() and run.model in (model, model.parent)):
            continue
        recipe = read_recipe(run.recipe)
        policy = recipe.get("policies", {}).get(model.name, {})
        start = policy.get("model") or recipe.get("model", "")
        earlier_run = RunFolder(Path(start))
        if earlier_run.is_run():
            return str(earlier_run.model)
        return start
    return None


def _have_same_weights(first: str, second: str) -> bool:
    """Return whether two models are one, or copies. One that is gone may have been a copy."""
    if first == second or _is_gone(first) or _is_gone(second):
        return True
    first_files = sorted(_local_folder(first).glob("*.safetensors"))
    second_files = sorted(_local_folder(second).glob("*.safetensors"))
    if len(first_files) != len(second_files):
        return False
    pairs = zip(first_files, second_files, strict=True)
    return all(filecmp.cmp(one, other, shallow=False) for one, other in pairs)


def _is_gone(name: str) -> bool:
    return Path(name).is_absolute() and not Path(name).exists()


def _local_folder(name: str) -> Path:
    """Return the folder of a model's whole weights, and download them if it is a Hub id."""
    # This is slow to import.
    import huggingface_hub

    if Path(name, "adapter_config.json").exists():
        raise UserError(
            f"{name} is an adapter. Give its run, or whole weights from: "
            f"treadle export {name} --out DIR"
        )
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute():
        raise UserError(f"The base {name} is gone. Name its new place with --base.")
    try:
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision_of(name),
            allow_patterns=["model*.safetensors*", *TOKENIZER_FILES],
        )
    except Exception as error:
        # The errors of the Hub's client have no common base class.
        raise UserError(
            f"{name} is not a folder here, and the Hub did not serve it: {error}"
        ) from None
    return Path(folder)
