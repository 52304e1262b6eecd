"""`merge`."""

import filecmp
import json
import os
import shutil
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.config.files import StrPath, read_recipe
from treadle.console.terminal import Terminal
from treadle.domains.language.inputs import model_name
from treadle.errors import UserError, did_you_mean
from treadle.lm.model.pins import TOKENIZER_FILES, pinning_models, revision_of, tokenizer_files
from treadle.runtime import atomic
from treadle.runtime.folder import RunFolder, run_of
from treadle.runtime.settings import user_path


def merge(
    models: Sequence[StrPath], out: StrPath, *, method: str = "ram", base: StrPath | None = None
) -> Path:
    """Join models that were trained from one base into a new folder, by `ram` or their `average`.

    Runs say what their base is. Other models need `base`.
    """
    if isinstance(models, str | os.PathLike) or len(models) < 2:
        raise UserError("Merging takes two or more runs or models.")
    if not RunFolder(target := user_path(out).resolve()).is_empty():
        raise UserError(f"{out} is in use. Choose a new or empty folder.")
    names = [model_name(os.fspath(model)) for model in models]

    import torch  # slow

    from treadle.algorithms.merging import MERGES
    from treadle.domains.language.merged_companions import MergedCompanions
    from treadle.lm.model.merging import Merger, Stored

    if method not in MERGES:
        raise UserError(
            f"There is no method '{method}'.{did_you_mean(method, MERGES)} Choose {' or '.join(MERGES)}."
        )
    records = {name: _recorded_revisions(name) for name in names}
    with pinning_models(ChainMap(*records.values())):
        folders = list(map(_downloaded, names))
        common = _common_base(names, None if base is None else model_name(os.fspath(base), "base"))
        base_folder = _downloaded(common)
        revision = revision_of(common)
    _refuse_other_revisions(records, common, base_folder)
    stored = [
        Stored(folder, os.fspath(model)) for folder, model in zip(folders, models, strict=True)
    ]
    finest_first = sorted(
        stored, key=lambda model: torch.finfo(model.dtype).eps
    )  # so that least is rounded
    merger = Merger(Stored(base_folder, common), finest_first)
    companions = MergedCompanions(stored, Terminal().warn)
    with atomic.new_folder(target, f".{target.name}.draft") as draft:
        merger.write(draft, MERGES[method])
        for file in tokenizer_files(finest_first[0].folder):
            shutil.copyfile(file, draft / file.name)
        companions.complete(draft, finest_first[0])
        record = {
            "method": method,
            "base": common,
            "revisions": {common: revision} if revision else {},
            "models": names,
            "usages": companions.usages_as_json(),
        }
        (draft / "merge.json").write_text(json.dumps(record, indent=2))
    return user_path(out)


def _recorded_revisions(name: str) -> dict[str, str]:
    """Return the commit of each Hub model that this one was made from. The Hub's main branch may have moved since."""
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
    records: Mapping[str, Mapping[str, str]], base: str, base_folder: Path
) -> None:
    """Two commits are one base if their weights are the same, as they are after a change to a model card."""
    commits = {name: revisions[base] for name, revisions in records.items() if base in revisions}
    for commit in set(commits.values()):
        with pinning_models({base: commit}):
            folder = _downloaded(base)
        if not _is_same(str(folder), str(base_folder)):
            origins = "; ".join(
                f"{name} comes from commit {own[:7]}" for name, own in commits.items()
            )
            raise UserError(
                f"Only models with one base can be merged, and {base} has changed on the Hub: {origins}."
            )


def _common_base(names: list[str], given: str | None) -> str:
    """The nearest. Where a model's history is unknown, only its weights can speak against it."""
    known = {name: line for name in names if (line := _ancestors(name))}
    if not (candidates := [given] if given else next(iter(known.values()), [])):
        raise UserError(
            "None of these is a run's model, so their base is not known. Name it with --base."
        )
    for candidate in candidates:
        if all(any(_is_same(candidate, ancestor) for ancestor in line) for line in known.values()):
            return candidate
    origins = "; ".join(f"{name} comes from {line[-1]}" for name, line in known.items())
    raise UserError(
        f"Only models with one base{f', here {given},' if given else ''} can be merged: {origins}."
    )


def _ancestors(name: str) -> list[str]:
    """What it was trained from, what that was trained from, and so on."""
    line: list[str] = []
    while (name := _parent(Path(name))) and name not in line:
        line.append(name)
    return [own for own in line if not Path(own, "adapter_config.json").exists()]


def _parent(model: Path) -> str:
    for file, key in (("merge.json", "base"), ("adapter_config.json", "base_model_name_or_path")):
        if (model / file).exists():
            return json.loads((model / file).read_bytes())[key]
    for run in map(RunFolder, model.parents[:2] if model.is_absolute() else ()):
        if run.is_run() and run.model in (model, model.parent):
            recipe = read_recipe(run.recipe)
            start = recipe.get("policies", {}).get(model.name, {}).get("model") or recipe.get(
                "model", ""
            )
            return str(earlier.model) if (earlier := RunFolder(Path(start))).is_run() else start
    return ""


def _is_same(first: str, second: str) -> bool:
    """Also if one is a copy. One that is gone may have been, so the weights have to tell."""
    if first == second or any(
        Path(name).is_absolute() and not Path(name).exists() for name in (first, second)
    ):
        return True
    ours, theirs = (sorted(_downloaded(name).glob("*.safetensors")) for name in (first, second))
    return len(ours) == len(theirs) and all(
        filecmp.cmp(a, b, shallow=False) for a, b in zip(ours, theirs, strict=True)
    )


def _downloaded(name: str) -> Path:
    import huggingface_hub

    if Path(name, "adapter_config.json").exists():
        raise UserError(
            f"{name} is an adapter. Give its run, or whole weights from: treadle export {name} --out DIR"
        )
    if Path(name).is_dir():
        return Path(name)
    if Path(name).is_absolute():
        raise UserError(f"The base {name} is gone. Name its new place with --base.")
    try:
        patterns = ["model*.safetensors*", *TOKENIZER_FILES]
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision_of(name), allow_patterns=patterns
            )
        )
    except Exception as error:  # the Hub's client has no common base class
        raise UserError(
            f"{name} is not a folder here, and the Hub did not serve it: {error}"
        ) from None
