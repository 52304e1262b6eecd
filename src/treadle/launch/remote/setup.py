"""What a remote worker gets of its run: the settings of sampling, and the models' files.

It gets no code, only checksums of the task's files, and runs its own copy of those. The run's side
is `describe`. The worker's side is `recipe_from`, which trusts the run with nothing on its machine.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from treadle.config.paths import with_functions
from treadle.config.recipe import LanguageRecipe
from treadle.config.tasks import tasks_of
from treadle.config.validation import validate
from treadle.domains.language.model_names import model_name
from treadle.domains.language.policies import with_models
from treadle.domains.language.sampling import training_sampling
from treadle.errors import UserError
from treadle.lm.model.pins import revision_of
from treadle.lm.settings import PolicySettings, PromptSettings
from treadle.remote.protocol import WorkerSetup
from treadle.remote.settings import WorkerSettings
from treadle.runtime.security.redaction import masked, references_in
from treadle.runtime.settings import omit, pick, user_path
from treadle.tasks.catalogues.table import is_catalogue_task
from treadle.tasks.pinning import sources_of

# Only these settings are sent, and only these are accepted.
POLICY_KEYS = {"model", "processor_kwargs", "temperature", "lora_rank", "lora", "train_vision"}
POLICY_KEYS |= {"float32_head", *PromptSettings.model_fields, *PolicySettings.model_fields}
POLICY_KEYS -= {"image_hosts", "base_url", "api_key_variable", "staleness", "prompts_per_step"}
RUN_KEYS = {*POLICY_KEYS, "seed", "eval", "verify", "timeout", "roles", "policies", "tasks"}
# A strategy may need a sampler or an engine of its own on the worker.
RUN_KEYS |= {"sampling", "reuse"}
RUN_KEYS |= {"top_p", "top_k", "candidates", "quantize"}
TASK_KEYS = {"task", "task_options", "failure_reward", "max_turns"}

# No file with one of these endings is code or a pickle.
SUFFIXES = ("json", "safetensors", "txt", "model", "jinja", "tiktoken")
# A file's name on a worker: the number of its model, and its name in that model's folder.
FILE_NAME = rf"\d+/\w[\w.-]*\.({'|'.join(SUFFIXES)})"
# These built-in tasks run what their options name, so a worker's owner has to allow them. So it is
# with every catalogue's task.
TASKS_THAT_LOAD_CODE = ("gymnasium", "openenv")


def _checksum(file: str) -> str:
    """Hash a task's file with the user's modules that it imports, whatever their line endings."""
    sources = sources_of([f"{file}:task"])
    task_source = sources.pop(user_path(file).resolve())
    texts = [task_source, *(sources[path] for path in sorted(sources))]
    return hashlib.sha256(b"\0".join(texts).replace(b"\r\n", b"\n")).hexdigest()


def _allowed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a recipe's values that may pass between a run and a worker."""
    allowed = _without_tokens(pick(values, RUN_KEYS))
    allowed["policies"] = {
        name: _without_tokens(pick(table, POLICY_KEYS))
        for name, table in values["policies"].items()
    }
    allowed["tasks"] = {name: _allowed_of_task(table) for name, table in values["tasks"].items()}
    return allowed


def _allowed_of_task(table: Mapping[str, Any]) -> dict[str, Any]:
    allowed = pick(table, TASK_KEYS)
    if is_catalogue_task(allowed.get("task")):
        # That option names a program, which only a worker's owner may choose.
        allowed["task_options"] = omit(allowed.get("task_options", {}), ["python"])
    return allowed


def _without_tokens(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out any Hub token among the processor's arguments. A worker loads it from files."""
    arguments = values.get("processor_kwargs")
    if not arguments:
        return values
    shown = masked(values)["processor_kwargs"]
    public = {key: value for key, value in arguments.items() if value == shown[key]}
    return values | {"processor_kwargs": public}


# The run's side.


def describe(
    recipe: LanguageRecipe, bases: Mapping[str, str], about_run: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Path]]:
    """Return the settings for workers, and the models' files by the names that they have there.

    `bases` has each model's base, which is the model itself unless it is an adapter.
    """
    # A worker knows each model by a number, and not by its path here.
    models = dict.fromkeys([*bases, *bases.values()])
    numbers = {name: str(number) for number, name in enumerate(models)}
    files = {}
    for name, number in numbers.items():
        for path in _model_files(name):
            files[f"{number}/{path.name}"] = path

    def as_number(name: str, setting: str) -> str | None:
        # A worker needs no teacher.
        return numbers[model_name(name)] if setting == "model" else None

    recipe = with_models(recipe, as_number)
    values = recipe.model_dump(include=RUN_KEYS - {"tasks"})
    # A worker is not told of the loss, which this number may follow from.
    values["candidates"] = training_sampling(recipe).candidates
    values["tasks"] = {}
    for name, task in tasks_of(recipe).items():
        # Rewards are computed here, so a worker is told nothing of them.
        values["tasks"][name] = task.model_dump(include=TASK_KEYS) if task.task else {}

    # It knows each Python file by its checksum. The file's name is sent only for messages.
    file_names: dict[str, str] = {}

    def as_checksum(function: Any) -> Any:
        file, _, name = str(function).rpartition(":")
        if not file.endswith(".py"):
            return function
        checksum = _checksum(file)
        file_names[checksum] = Path(file).name
        return f"{checksum}.py:{name}"

    settings = {
        "recipe": with_functions(_allowed(values), as_checksum),
        "code": file_names,
        "bases": {numbers[model]: numbers[base] for model, base in bases.items()},
        **about_run,
    }
    return settings, files


def _model_files(name: str) -> list[Path]:
    folder = Path(name)
    if not folder.is_dir():
        # This is slow to import.
        from huggingface_hub import snapshot_download

        patterns = [f"*.{suffix}" for suffix in SUFFIXES]
        snapshot = snapshot_download(
            name, revision=revision_of(name), allow_patterns=patterns, ignore_patterns="*/*"
        )
        folder = Path(snapshot)
    files = sorted(
        path
        for path in folder.iterdir()
        if path.is_file() and re.fullmatch(FILE_NAME, f"0/{path.name}")
    )
    if not any(path.suffix == ".safetensors" for path in files):
        raise UserError(
            f"model: remote workers load only safetensors, and {name} has none. "
            f"Run: treadle export {name}"
        )
    return files


# The worker's side.


def recipe_from(setup: WorkerSetup, settings: WorkerSettings) -> LanguageRecipe:
    """Return the recipe that a worker samples with. Its models are still named by their numbers."""
    local_copy = partial(_local_copy, file_names=setup.settings["code"], allowed=settings.task)
    values = with_functions(_allowed(setup.settings["recipe"]), local_copy)
    if references_in(values):
        raise UserError(
            "The run's settings refer to this machine's environment variables, "
            "which it may not read."
        )
    if any(not re.fullmatch(FILE_NAME, name) for name in setup.files):
        raise UserError("The run offers files that are not a model's.")

    tasks = values["tasks"]
    has_a_task = any(table.get("task") for table in tasks.values())
    for name, table in tasks.items():
        if not table.get("task"):
            tasks[name] = {"reward": ["none"]}
    values |= settings.model_dump(include={"device", "dtype", "processes"})
    values |= {"device_memory": None, "inline": not has_a_task, "replay_routes": False}
    return validate(LanguageRecipe, values)


def _local_copy(function: str, file_names: Mapping[str, str], allowed: Sequence[str]) -> str:
    """Return this machine's own name for code that the run names, if its owner has allowed it."""
    if ".py:" in function:
        checksum, _, name = function.partition(".py:")
        return _function_in_local_file(checksum, name, file_names, allowed)
    # A Gymnasium id with a colon names a module to import.
    loads_code = ":" in function or function in TASKS_THAT_LOAD_CODE
    if loads_code and function not in allowed:
        raise UserError(
            f"The run's task needs {function}. If that may run here, add: --task {function}"
        )
    return function


def _function_in_local_file(
    checksum: str, name: str, file_names: Mapping[str, str], allowed: Sequence[str]
) -> str:
    files = []
    # An entry is FILE.py, which allows all of its functions, or FILE.py:FUNCTION.
    for entry in allowed:
        match = re.fullmatch(r"(.+\.py)(?::(\w+))?", entry)
        if match is None:
            continue
        file, only_function = match.groups()
        files.append(file)
        if not user_path(file).is_file():
            raise UserError(f"task: there is no file {file}. Check the path.")
        if _checksum(file) != checksum:
            continue
        if only_function is not None and f"{file}:{name}" not in allowed:
            raise UserError(
                f"The run's task is {name}, not {only_function}. "
                f"If it may run here, add: --task {file}:{name}"
            )
        return f"{user_path(file).resolve()}:{name}"

    problem = "runs here only from your copy. Add --task FILE.py"
    if files:
        problem = (
            f"differs from {', '.join(files)}, or imports a module that differs. "
            "Copy the run's files again"
        )
    raise UserError(
        f"The run's task is in {file_names.get(checksum)} (SHA-256 {checksum[:12]}), "
        f"which {problem}."
    )
