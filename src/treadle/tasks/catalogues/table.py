"""The catalogues by name, and what the rest of Treadle asks of them.

A catalogue's module has these functions. `options` are the recipe's `task_options`.

    async def play(episode, row, *, name, ...)   plays an episode. Its keywords are the options.
    def rows(name, options, count, held_out)     makes the rows of a run that has no `data`.
    def check(name, options)                     refuses what cannot be played. It is optional.
    def defaults(name, options)                  gives settings that suit the task. It is optional.
"""

import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeGuard

import pydantic

from treadle.errors import UserError, did_you_mean, require
from treadle.tasks.catalogues.own_process import stop_servers
from treadle.tasks.data.generators import parse_count
from treadle.tasks.functions import BUILT_IN, load_function
from treadle.tasks.settings import Function, ScoringSettings

# As `data`, this stands for the rows that the task's catalogue makes. `catalogue:N` is N of them.
ALL_ROWS = "catalogue:all"
ROWS_PREFIX = "catalogue:"


class Catalogue(NamedTuple):
    """Where a catalogue's module is. It is imported only when it is used."""

    module: str  # below `treadle.tasks.catalogues`
    example: str
    requires: str | None = None  # an optional package
    # A name may be that of a file or a folder, with `@`, `:` or `#` and more after it.
    names_a_path: bool = False
    # Its episodes call the model over HTTP.
    needs_gateway: bool = False


CATALOGUES: dict[str, Catalogue] = {
    "gem": Catalogue("gem_envs", "gem:game:GuessTheNumber-v0-easy"),
    "openenv": Catalogue("openenv_servers", "openenv:http://127.0.0.1:8000", requires="websockets"),
    "textarena": Catalogue("textarena_games", "textarena:Nim-v0", requires="textarena"),
    "verifiers": Catalogue(
        "verifiers_tasksets", "verifiers:FOLDER", names_a_path=True, needs_gateway=True
    ),
    "nemo-gym": Catalogue("nemo_gym_servers", "nemo-gym:mcqa"),
    "inspect": Catalogue(
        "inspect_tasks", "inspect:FILE.py@TASK", names_a_path=True, needs_gateway=True
    ),
    "harbor": Catalogue("harbor.task", "harbor:FOLDER", names_a_path=True),
}


def is_catalogue_task(task: object) -> TypeGuard[str]:
    """Say whether a value of the setting `task` has the form `CATALOGUE:NAME`."""
    if not isinstance(task, str):
        return False
    catalogue, colon, _ = task.partition(":")
    return bool(colon) and catalogue in CATALOGUES


def load_task(task: Function) -> Callable[..., Any]:
    """Return the function that plays an episode, whether it is a catalogue's or not."""
    if is_catalogue_task(task):
        module, name = _module_and_name(task)
        return partial(module.play, name=name)
    refuse_misspelt_catalogue(task)
    return load_function(task, "task")


def refuse_misspelt_catalogue(task: Function | None) -> None:
    """Refuse a task that names no code, if it looks as if it were meant for a catalogue."""
    if not isinstance(task, str) or is_catalogue_task(task) or task in BUILT_IN["task"]:
        return
    first_part, colon, name = task.partition(":")
    if not first_part.isidentifier() or ".py:" in task:
        return
    if name.isidentifier() and importlib.util.find_spec(first_part):
        return
    if first_part in CATALOGUES:
        raise _missing_name(first_part)
    hint = did_you_mean(first_part, CATALOGUES)
    may_be_code = not colon or name.isidentifier()
    if hint or not may_be_code:
        raise UserError(
            f"task: there is no catalogue '{first_part}'.{hint} "
            f"Choose from {', '.join(CATALOGUES)}, or write FILE.py:FUNCTION."
        )


def refuse_to_run_inline(task: str) -> None:
    """Refuse a catalogue's task that works only in a process of its own."""
    catalogue, _, _ = task.partition(":")
    if CATALOGUES[catalogue].needs_gateway:
        raise UserError(
            f"{task} needs the gateway, which cannot answer a task that runs inline. Remove inline."
        )


def check_catalogue_task(task: str, options: Mapping[str, Any]) -> None:
    """Refuse a task that cannot be played, and install what it needs."""
    module, name = _checked_module_and_name(task, options)
    try:
        if hasattr(module, "check"):
            module.check(name, dict(options))
    finally:
        # The episodes are played in other processes, which start their own.
        stop_servers()


def defaults_of(task: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a catalogue's task has, unless the user gives others."""
    module, name = _checked_module_and_name(task, options)
    defaults: dict[str, Any] = {"data": ALL_ROWS}
    if hasattr(module, "defaults"):
        defaults |= module.defaults(name, dict(options))
    return defaults


def with_catalogue_rows(data: Any, settings: ScoringSettings, *, held_out: bool) -> Any:
    """Return the rows that `catalogue:all` or `catalogue:N` stands for, and other data as it is."""
    if not (isinstance(data, str) and data.startswith(ROWS_PREFIX)):
        return data
    if not is_catalogue_task(settings.task):
        raise UserError(
            f"The rows {data} are made by a task of the form CATALOGUE:NAME, and none is set. "
            "Name other rows, such as a file or seeds:1000."
        )
    count = None
    if data != ALL_ROWS:
        count = parse_count(data.removeprefix(ROWS_PREFIX), "catalogue")
    module, name = _checked_module_and_name(settings.task, settings.task_options)
    rows = module.rows(name, dict(settings.task_options), count, held_out)
    if not rows:
        raise UserError(f"task: {settings.task} has no rows. Name some with --data.")
    return rows[:count]


def with_located_path(task: str, locate: Callable[[str], Path]) -> str:
    """Apply `locate` to the file or folder that a catalogue's task names, if there is one."""
    catalogue, _, name = task.partition(":")
    path = path_in(task, locate)
    if path is None:
        return task
    return f"{catalogue}:{locate(path)}{name.removeprefix(path)}"


def path_in(task: str, locate: Callable[[str], Path] = Path) -> str | None:
    """Return the part of a catalogue's task that names a file or a folder, if one does."""
    catalogue, _, name = task.partition(":")
    if not CATALOGUES[catalogue].names_a_path:
        return None
    separators = [match.start() for match in re.finditer("[@:#]", name)]
    for end in [len(name), *reversed(separators)]:
        if end and locate(name[:end]).exists():
            return name[:end]
    return None


def _module_and_name(task: str) -> tuple[ModuleType, str]:
    catalogue, _, name = task.partition(":")
    entry = CATALOGUES[catalogue]
    if not name:
        raise _missing_name(catalogue)
    if entry.requires:
        require(entry.requires, f"The catalogue '{catalogue}'")
    return importlib.import_module(f"treadle.tasks.catalogues.{entry.module}"), name


def _missing_name(catalogue: str) -> UserError:
    example = CATALOGUES[catalogue].example
    return UserError(f"task: {catalogue} is a catalogue. Name one of its tasks, as in {example}.")


def _checked_module_and_name(task: str, options: Mapping[str, Any]) -> tuple[ModuleType, str]:
    """Also refuse an option that the module's `play` does not take, or not of that type."""
    module, name = _module_and_name(task)
    parameters = inspect.signature(module.play, eval_str=True).parameters
    known = [key for key in parameters if key not in ("episode", "row", "name")]
    for option, value in options.items():
        if option not in known:
            raise UserError(
                f"The task {task} has no option '{option}'.{did_you_mean(option, known)} "
                f"Its options are: {', '.join(known) or 'none'}."
            )
        try:
            pydantic.TypeAdapter(parameters[option].annotation).validate_python(value, strict=True)
        except pydantic.ValidationError as error:
            raise UserError(f"task_options.{option}: {error.errors()[0]['msg']}.") from None
    return module, name
