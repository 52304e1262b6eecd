"""Turns what a user calls a model (a Hub id, a folder or a run) into that model's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.files import read_recipe
from treadle.config.paths import tables_in
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.study import StudyFolder

if TYPE_CHECKING:
    from treadle.lm.model.loading import ModelFiles


def model_name(name: str | None, key: str = "model", *, several: bool = False) -> str:
    """Return what transformers is asked for: a Hub id, or a folder's absolute path.

    `key` is the setting that gave the name. With `several`, the folder may hold several policies.
    """
    if not name:
        raise UserError("No model is set. Pass --model with a Hub id or a folder.")
    path = user_path(name)
    StudyFolder(path).refuse_as_model()
    run = RunFolder(path)
    if run.is_run():
        if not run.model.exists():
            raise UserError(
                f"The run {name} has not written its model yet. "
                f"Wait for it to end. If it was killed: treadle resume {name}"
            )
        path = run.model

    holds_policies = (path / "metrics.json").exists() and not any(path.glob("*config.json"))
    if holds_policies and not several:
        models = sorted(str(file.parent) for file in path.glob("*/tokenizer_config.json"))
        if len(models) > 1:
            raise UserError(
                f"{key}: {name} has a model for each policy. Name one: {', '.join(models)}."
            )
        if models:
            path = Path(models[0])

    has_only_gguf = any(path.glob("*.gguf")) and not any(path.glob("*config.json"))
    if has_only_gguf or (path.suffix == ".gguf" and path.is_file()):
        raise UserError(
            f"{key}: {name} is GGUF, which llama.cpp and Ollama load. "
            "Name the run that it came from."
        )
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or name.startswith((".", "/", "~", "runs/")) or name.count("/") > 1:
        raise UserError(f"{key}: there is no folder {name}. Give a model's folder or a Hub id.")
    return name


def model_files(
    name: str, moved_base: str | None = None, processor_kwargs: Mapping[str, Any] = {}
) -> "ModelFiles":
    """Read all but the weights of a model whose name `model_name` has returned."""
    # This imports transformers, which is slow.
    from treadle.lm.model.loading import ModelFiles

    if moved_base is None:
        moved_base = _base_in_its_run(Path(name))
    return ModelFiles.find(name, moved_base, processor_kwargs)


def _base_in_its_run(adapter: Path) -> str | None:
    """Return where an adapter's base is now, if the adapter lies in its run's folder.

    The adapter itself names its base by the path that it had in training.
    """
    # A run's adapter is in `adapter`, and that of one of several policies in `adapter/NAME`.
    for run in map(RunFolder, adapter.parents[:2]):
        if not (adapter.is_relative_to(run.adapter) and run.is_run()):
            continue
        stored = read_recipe(run.recipe)
        start = stored.get("model")
        if adapter != run.adapter:
            start = tables_in(stored, "policies").get(adapter.name, {}).get("model", start)
        if not (start and Path(start).is_dir()):
            continue
        start_folder = Path(model_name(start))
        if (start_folder / "adapter_config.json").exists():
            return _base_in_its_run(start_folder)
        return str(start_folder)
    return None
