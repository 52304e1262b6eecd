"""The task `verifiers:NAME`: a taskset of verifiers, whose agents are played as roles."""

import statistics
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from treadle.errors import UserError
from treadle.tasks.catalogues.installing import Packages
from treadle.tasks.catalogues.own_process import SCRIPTS, OwnProcess
from treadle.tasks.catalogues.sandbox_relay import play_in
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode

# The script replaces private parts of verifiers, so the version is exact. It cannot be imported
# with the latest `renderers` that it allows.
PACKAGES = Packages("verifiers", ("verifiers==0.4.0", "renderers==0.1.12"))
# The keys with which a taskset can load its data and call its judges.
VARIABLES = ("HF_TOKEN", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "PRIME_API_KEY")


class _Source(NamedTuple):
    """Where a taskset's code is."""

    module: str
    import_path: str | None = None
    requirements: tuple[str, ...] = ()


async def play(
    episode: Episode,
    row: Row,
    *,
    name: str,
    python: str | None = None,
    config: dict[str, Any] | None = None,
) -> dict[str, float]:
    """Play one task. `config` is what verifiers calls the `[env]` block."""
    result = await play_in(_process(name, {"python": python, "config": config}), episode, row)
    episode.log(**result["metrics"])
    rewards = result["rewards"]
    if len(result["agents"]) > 1:
        for agent in result["agents"]:
            # An agent that is not to be trained always gets the same, and so has no advantage.
            episode.role(agent).reward = rewards.get(agent, 0.0)
    return result["parts"] | {"score": statistics.fmean(rewards.values())}


def check(name: str, options: dict[str, Any]) -> None:
    """Refuse a taskset that cannot be loaded, or that needs a container or a cloud."""
    _process(name, options).ask("check")


def defaults(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Start few task processes. Each loads the package anew, and then only waits for it."""
    return {"processes": 2}


def rows(name: str, options: dict[str, Any], count: int | None, held_out: bool) -> list[dict]:
    """Return the data of the taskset's tasks."""
    return _process(name, options).ask("rows", count=count, held_out=held_out)


def _process(name: str, options: dict[str, Any]) -> OwnProcess:
    source = _source_of(name)
    return OwnProcess(
        SCRIPTS / "verifiers_script.py",
        PACKAGES._replace(requirements=PACKAGES.requirements + source.requirements),
        python=options.get("python"),
        arguments={
            "taskset": source.module,
            "import_path": source.import_path,
            "config": options.get("config") or {},
        },
        variables=VARIABLES,
    )


def _source_of(name: str) -> _Source:
    """Read a name as a module's file, a package, a project around one, or an installed taskset."""
    path = Path(name).absolute()
    if not path.exists():
        if name.endswith(".py") or name.startswith((".", "/", "~")):
            raise UserError(f"task: there is no file or folder {name}. Check the path.")
        return _Source(name)
    if path.is_file() or (path / "__init__.py").is_file():
        return _Source(path.stem, str(path.parent))

    project = _read_project(path / "pyproject.toml")
    module = str(project.get("name", path.name)).replace("-", "_").lower()
    requirements = _other_requirements(project, path)
    for folder in (path, path / "src"):
        if (folder / module).is_dir() or (folder / f"{module}.py").is_file():
            return _Source(module, str(folder), requirements)
    raise UserError(f"task: {name} holds neither a package {module} nor a file {module}.py.")


def _read_project(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    try:
        return dict(tomllib.loads(file.read_text(encoding="utf-8-sig")).get("project", {}))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"task: {file} cannot be read as TOML in UTF-8: {error}") from None


def _other_requirements(project: dict[str, Any], folder: Path) -> tuple[str, ...]:
    """Return what a project depends on, with the extras of verifiers but not its version."""
    requirements = []
    for text in project.get("dependencies", ()):
        try:
            requirement = Requirement(text)
        except (InvalidRequirement, TypeError):
            raise UserError(f"task: {folder} depends on {text!r}, which is no package.") from None
        if requirement.name != "verifiers":
            requirements.append(text)
        elif requirement.extras:
            requirements.append(f"verifiers[{','.join(sorted(requirement.extras))}]")
    return tuple(requirements)
