"""A recipe, its files and what else it needs, in a form that a process on any node can open."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from treadle.cluster.shipping import Archive, matching_files, python_files
from treadle.config.paths import functions_in, with_functions
from treadle.config.recipe import Recipe
from treadle.errors import UserError
from treadle.lm.model.pins import ModelPins, adopt_pins, current_pins
from treadle.runtime.settings import user_path
from treadle.tasks.pinning import pin, pinned_sources, read_source
from treadle.tasks.settings import Function
from treadle.tasks.source_code import Sources, file_of, is_installed, package_of

TRAINER_FILES = (".pt", ".pth")  # another trainer's optimiser state, beside a model's weights


@dataclass(frozen=True)
class JobBundle:
    """A private cluster is this machine, so it needs no parcels."""

    pickled: tuple[bytes, bytes]  # opened only once the user's modules can be imported
    import_path: list[str]
    working_folder: Path
    code: dict[Path, Archive]  # by the folder here
    models: dict[str, Archive]
    timeout: float
    sources: Sources  # the user's code as the run began with it, by its path here
    model_pins: ModelPins

    @classmethod
    def pack(cls, recipe: Recipe, cargo: Any, model_names: Iterable[str] = ()) -> "JobBundle":
        recipe = _relocated(recipe, Path.resolve)
        contents = pickled(recipe), pickled(cargo)
        folders = dict.fromkeys(filter(None, map(_home, functions_in(dict(recipe)))))
        code, models = {}, dict[str, Archive]()
        named = matching_files(
            folders, recipe.cluster.files
        )  # on this machine too, where a mistake is cheap
        if recipe.joins:
            for folder, files in named.items():
                code[folder] = Archive.pack(folder, {*files, *python_files(folder)})
            for name in set(model_names) if recipe.worker_range[1] else ():
                files = {
                    path
                    for path in Path(name).glob("*")
                    if path.is_file() and path.suffix not in TRAINER_FILES
                }
                models |= {name: Archive.pack(Path(name), files)} if files else {}
        import_path = [] if recipe.joins else [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100 (as Python reads them)
        timeout = recipe.cluster.learner_timeout
        return cls(
            contents,
            import_path,
            Path.cwd(),
            code,
            models,
            timeout,
            pinned_sources(),
            current_pins(),
        )

    def open(self, node_folder: Path) -> Any:
        """The recipe."""
        moved = {
            folder: parcel.unpack(node_folder, self.timeout) for folder, parcel in self.code.items()
        }
        pin({_moved_file(file, moved): source for file, source in self.sources.items()})
        adopt_pins(self.model_pins)
        sys.path += [*self.import_path, *map(str, moved.values())]
        os.chdir(
            self.working_folder if self.import_path else next(iter(moved.values()), node_folder)
        )
        return _relocated(cloudpickle.loads(self.pickled[0]), lambda file: _moved_file(file, moved))

    def cargo(self) -> Any:
        """After `open`."""
        return cloudpickle.loads(self.pickled[1])

    def model_on_node(self, name: str, node_folder: Path) -> str:
        return (
            str(self.models[name].unpack(node_folder, self.timeout))
            if name in self.models
            else name
        )


def pickled(value: Any) -> bytes:
    """Return a value as it is sent to other nodes, or say why it cannot be."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # objects refuse with errors of their own choice
        raise UserError(
            f"The rows or functions cannot be sent to workers ({error}). Keep plain values in them."
        ) from None


def _moved_file(file: Path, moved: dict[Path, Path]) -> Path:
    """Return a file's place in the copy of the nearest folder. A node need not have the original."""
    for folder in file.parents:
        if folder in moved:
            return moved[folder].resolve() / file.relative_to(folder)
    return file


def _relocated(recipe: Recipe, place_of: Callable[[Path], Path]) -> Recipe:
    """Name each of the recipe's Python files by another path."""

    def located(function: Function) -> Function:
        if not isinstance(function, str):
            return function
        file, _, name = function.rpartition(":")
        return f"{place_of(user_path(file))}:{name}" if file.endswith(".py") else function

    return recipe.model_copy(update=with_functions(dict(recipe), located))


def _home(function: Function) -> Path | None:
    """The folder from which a function's code is imported, unless it is installed."""
    if isinstance(function, str):
        file = file_of(function)
        return file and package_of(file, read_source(file))[0]
    module = inspect.getmodule(getattr(function, "func", function))
    if module is None or not getattr(module, "__file__", None):
        return Path.cwd()  # a notebook's
    path = Path(str(module.__file__)).resolve()
    if is_installed(path):
        return None
    return path.parents[module.__name__.count(".") + (path.name == "__init__.py")]
