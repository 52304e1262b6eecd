"""What a remote worker gets of a recipe: the settings of sampling, the model's files, and checksums in place of code.

The worker's side trusts none of it with its machine.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from treadle.config.paths import with_functions
from treadle.config.recipe import LanguageRecipe
from treadle.config.validation import validate
from treadle.domains.language.inputs import model_name, tasks_of
from treadle.domains.language.policies import with_models
from treadle.errors import UserError
from treadle.lm.model.pins import revision_of
from treadle.lm.settings import PolicySettings, PromptSettings
from treadle.remote.protocol import Setup
from treadle.remote.settings import WorkerSettings
from treadle.runtime.redaction import masked, references_in
from treadle.runtime.settings import user_path
from treadle.tasks.pinning import sources_of

OF_A_POLICY = {"model", "processor_kwargs", "temperature", "lora_rank", "lora", "train_vision"}
OF_A_POLICY |= {*PromptSettings.model_fields, *PolicySettings.model_fields}
OF_A_POLICY -= {"image_hosts", "base_url", "api_key_variable", "staleness", "prompts_per_step"}
OF_THE_RUN = {*OF_A_POLICY, "seed", "eval", "verify", "timeout", "roles", "policies", "tasks"}
# A strategy may need a sampler or an engine of its own on the worker.
OF_THE_RUN |= {"sampling", "reuse"}
OF_A_TASK = {"task", "task_options", "failure_reward", "max_turns"}
SUFFIXES = ("json", "safetensors", "txt", "model", "jinja", "tiktoken")  # none is code or a pickle
FILE_NAME = rf"\d+/\w[\w.-]*\.({'|'.join(SUFFIXES)})"


def _checksum(file: str) -> str:
    """Hash a task's file with the user's modules that it imports, whatever line endings a checkout gave them."""
    sources = sources_of([f"{file}:task"])
    own = sources.pop(user_path(file).resolve())
    texts = [own, *(source for _, source in sorted(sources.items()))]
    return hashlib.sha256(b"\0".join(texts).replace(b"\r\n", b"\n")).hexdigest()


def _allowed(values: Mapping[str, Any]) -> dict[str, Any]:
    def only(table: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key in keys}

    def only_public(table: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
        """A worker loads the processor from files, so it has no use for a Hub token among its arguments."""
        kept = only(table, keys)
        arguments = kept.get("processor_kwargs")
        if arguments:
            shown = masked(kept)["processor_kwargs"]
            kept["processor_kwargs"] = {
                key: value for key, value in arguments.items() if value == shown[key]
            }
        return kept

    policies = {name: only_public(own, OF_A_POLICY) for name, own in values["policies"].items()}
    tasks = {name: only(own, OF_A_TASK) for name, own in values["tasks"].items()}
    return only_public(values, OF_THE_RUN) | {"policies": policies, "tasks": tasks}


def describe(
    recipe: LanguageRecipe, bases: Mapping[str, str], facts: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Path]]:
    """The settings, and the files by their names on a worker. `bases` has each model's, which may be itself."""
    places = {
        name: str(place) for place, name in enumerate(dict.fromkeys([*bases, *bases.values()]))
    }
    files = {
        f"{place}/{path.name}": path
        for name, place in places.items()
        for path in _model_files(name)
    }
    checksums: dict[str, str] = {}

    def unplaced(function: Any) -> Any:
        file, _, name = str(function).rpartition(":")
        if not file.endswith(".py"):
            return function
        checksums[checksum := _checksum(file)] = Path(file).name
        return f"{checksum}.py:{name}"

    recipe = with_models(
        recipe, lambda name, key: places[model_name(name)] if key == "model" else None
    )
    tasks = {
        name: own.model_dump(include=OF_A_TASK) if own.task else {}
        for name, own in tasks_of(recipe).items()
    }
    values = with_functions(
        _allowed(recipe.model_dump(include=OF_THE_RUN - {"tasks"}) | {"tasks": tasks}), unplaced
    )
    placed_bases = {places[own]: places[base] for own, base in bases.items()}
    return {"recipe": values, "code": checksums, "bases": placed_bases, **facts}, files


def _model_files(name: str) -> list[Path]:
    from huggingface_hub import snapshot_download

    if not (folder := Path(name)).is_dir():
        patterns = [f"*.{suffix}" for suffix in SUFFIXES]
        revision = revision_of(name)
        folder = Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    files = sorted(
        path
        for path in folder.iterdir()
        if path.is_file() and re.fullmatch(FILE_NAME, f"0/{path.name}")
    )
    if not any(path.suffix == ".safetensors" for path in files):
        raise UserError(
            f"model: remote workers load only safetensors, and {name} has none. Run: treadle export {name}"
        )
    return files


def recipe_from(setup: Setup, own: WorkerSettings) -> LanguageRecipe:
    """Its models are still the names of folders among the files."""
    own_copy = partial(_own_copy, names=setup.settings["code"], allowed=own.task)
    values = with_functions(_allowed(setup.settings["recipe"]), own_copy)
    if references_in(values):
        raise UserError(
            "The run's settings refer to this machine's environment variables, which it may not read."
        )
    if any(not re.fullmatch(FILE_NAME, name) for name in setup.files):
        raise UserError("The run offers files that are not a model's.")
    is_task = any(table.get("task") for table in values["tasks"].values())
    values["tasks"] |= {
        name: {"reward": ["none"]}
        for name, table in values["tasks"].items()
        if not table.get("task")
    }
    here = own.model_dump(include={"device", "dtype", "processes"})
    return validate(LanguageRecipe, values | here | {"inline": not is_task, "replay_routes": False})


def _own_copy(function: str, names: Mapping[str, str], allowed: Sequence[str]) -> str:
    """Also of a Gymnasium id, which can name a module to import."""
    checksum, is_file, name = function.partition(".py:")
    if not is_file:
        if ":" not in function and function not in ("gymnasium", "openenv"):
            return function
        if function not in allowed:
            raise UserError(
                f"The run's task needs {function}. If that may run here, add: --task {function}"
            )
        return function
    named = [
        found.groups() for own in allowed if (found := re.fullmatch(r"(.+\.py)(?::(\w+))?", own))
    ]
    files = [file for file, _ in named]
    for file, only in named:
        if not user_path(file).is_file():
            raise UserError(f"task: there is no file {file}. Check the path.")
        if _checksum(file) == checksum:
            if only not in (None, name) and (file, name) not in named:
                raise UserError(
                    f"The run's task is {name}, not {only}. If it may run here, add: --task {file}:{name}"
                )
            return f"{user_path(file).resolve()}:{name}"
    problem = "runs here only from your copy. Add --task FILE.py"
    if files:
        problem = f"differs from {', '.join(files)}, or imports a module that differs. Copy the run's files again"
    raise UserError(
        f"The run's task is in {names.get(checksum)} (SHA-256 {checksum[:12]}), which {problem}."
    )
