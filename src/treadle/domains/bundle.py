"""A recipe, its files and what else it needs, in a form that a process on any node can open."""

import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from treadle.cluster.shipping import Archive, matching_files, python_files
from treadle.config.paths import Locate, functions_in, locate_code, with_functions
from treadle.config.recipe import Recipe
from treadle.errors import UserError
from treadle.lm.model.pins import ModelPins, adopt_pins, current_pins
from treadle.runtime.settings import user_path
from treadle.tasks.pinning import pin, pinned_sources, read_source
from treadle.tasks.settings import Function
from treadle.tasks.source_code import Sources, file_of, is_installed, package_of

# Another trainer's optimiser state may lie beside a model's weights, in files with these endings.
TRAINER_FILES = (".pt", ".pth")


@dataclass(frozen=True)
class JobBundle:
    """What the processes on a cluster need of a run.

    A private cluster is this machine, so it gets no archives, and imports as this process does.
    """

    # These two are unpickled only once the user's modules can be imported.
    pickled_recipe: bytes
    pickled_inputs: bytes
    import_path: list[str]
    working_folder: Path
    # The user's code, by its folder on this machine.
    code: dict[Path, Archive]
    models: dict[str, Archive]
    # The seconds that fetching an archive may take.
    timeout: float
    # The user's code as the run began with it, by its path on this machine.
    sources: Sources
    model_pins: ModelPins

    @classmethod
    def pack(cls, recipe: Recipe, inputs: Any, model_names: Iterable[str] = ()) -> "JobBundle":
        """Pack a recipe, and the `inputs` that its domain needs on a node."""
        recipe = _relocated(recipe, lambda file: user_path(file).resolve())
        pickled_recipe = pickled(recipe)
        pickled_inputs = pickled(inputs)
        # The patterns are tried for a private cluster too, where a mistake is cheap.
        named_files = matching_files(_code_folders(recipe), recipe.cluster.files)

        code = {}
        models = {}
        import_path = []
        if recipe.joins:
            for folder, files in named_files.items():
                code[folder] = Archive.pack(folder, {*files, *python_files(folder)})
            _, most_workers = recipe.worker_range
            if most_workers:
                models = _pack_models(model_names)
        else:
            # Python reads its path without following links.
            import_path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100

        return cls(
            pickled_recipe=pickled_recipe,
            pickled_inputs=pickled_inputs,
            import_path=import_path,
            working_folder=Path.cwd(),
            code=code,
            models=models,
            timeout=recipe.cluster.learner_timeout,
            sources=pinned_sources(),
            model_pins=current_pins(),
        )

    def open(self, node_folder: Path) -> tuple[Any, Any]:
        """Make the user's code importable in this process, and return the recipe and the inputs."""
        copies = {
            folder: archive.unpack(node_folder, self.timeout)
            for folder, archive in self.code.items()
        }
        pin({_file_on_node(file, copies): source for file, source in self.sources.items()})
        adopt_pins(self.model_pins)
        sys.path += [*self.import_path, *map(str, copies.values())]
        if self.import_path:
            os.chdir(self.working_folder)
        else:
            os.chdir(next(iter(copies.values()), node_folder))

        recipe = cloudpickle.loads(self.pickled_recipe)
        recipe = _relocated(recipe, lambda file: _file_on_node(user_path(file), copies))
        return recipe, cloudpickle.loads(self.pickled_inputs)

    def model_on_node(self, name: str, node_folder: Path) -> str:
        """Return the folder of a model's copy on this node, or its name if it was not packed."""
        if name not in self.models:
            return name
        return str(self.models[name].unpack(node_folder, self.timeout))


def pickled(value: Any) -> bytes:
    """Return a value as it is sent to other nodes, or say why it cannot be."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        # Objects refuse with errors of their own choice.
        raise UserError(
            f"The rows or functions cannot be sent to workers ({error}). Keep plain values in them."
        ) from None


def _pack_models(names: Iterable[str]) -> dict[str, Archive]:
    """Pack each model that is a folder. The nodes fetch a Hub id themselves."""
    archives = {}
    for name in set(names):
        folder = Path(name)
        files = {
            path for path in folder.glob("*") if path.is_file() and path.suffix not in TRAINER_FILES
        }
        if files:
            archives[name] = Archive.pack(folder, files)
    return archives


def _file_on_node(file: Path, copies: Mapping[Path, Path]) -> Path:
    """Return a file's place in the copy of the nearest folder. A node may lack the original."""
    for folder in file.parents:
        if folder in copies:
            return copies[folder].resolve() / file.relative_to(folder)
    return file


def _relocated(recipe: Recipe, locate: Locate) -> Recipe:
    """Return the recipe, with each of its Python files named by another path."""
    values = with_functions(dict(recipe), lambda function: locate_code(function, locate))
    return recipe.model_copy(update=values)


def _code_folders(recipe: Recipe) -> list[Path]:
    folders = []
    for function in functions_in(dict(recipe)):
        folder = _import_folder(function)
        if folder is not None and folder not in folders:
            folders.append(folder)
    return folders


def _import_folder(function: Function) -> Path | None:
    """Return the folder from which a function's code is imported, unless it is installed."""
    if isinstance(function, str):
        file = file_of(function)
        if file is None:
            return None
        folder, _ = package_of(file, read_source(file))
        return folder

    module = inspect.getmodule(getattr(function, "func", function))
    # A notebook's functions have no file.
    if module is None or not getattr(module, "__file__", None):
        return Path.cwd()
    path = Path(str(module.__file__)).resolve()
    if is_installed(path):
        return None
    depth = module.__name__.count(".")
    if path.name == "__init__.py":
        depth += 1
    return path.parents[depth]
