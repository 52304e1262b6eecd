"""Reads one of Harbor's task folders: `instruction.md`, `task.toml` and its Dockerfiles."""

import itertools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from treadle.tasks.catalogues.harbor.dockerfile import (
    NEEDS_NETWORK,
    Image,
    Unsupported,
    read_dockerfile,
)

# A comment at the top of an instruction, by which a benchmark finds itself in training data.
CANARY = re.compile(r"\s*(<!--.*canary.*-->|#.*canary.*)\s*", re.IGNORECASE)
ARTIFACTS = "/logs/artifacts"
# The keys of `[environment]` that ask for something that the sandbox lacks.
UNSUPPORTED_KEYS = ("gpus", "tpu", "mcp_servers", "healthcheck", "skills_dir")


class _Section(BaseModel, extra="allow"):
    env: dict[str, str] = {}


class _Environment(_Section):
    os: str = "linux"
    docker_image: str | None = None
    workdir: str | None = None
    memory_mb: PositiveInt | None = None


class _Verifier(_Section):
    timeout_sec: PositiveFloat = 600
    environment_mode: Literal["shared", "separate"] | None = None
    environment: _Environment | None = None


class _Artifact(BaseModel):
    source: str


class TaskConfig(BaseModel):
    """The parts of `task.toml` that matter here."""

    environment: _Environment = _Environment()
    verifier: _Verifier = _Verifier()
    solution: _Section = _Section()
    artifacts: list[str | _Artifact] = []
    steps: list[Any] = []


@dataclass(frozen=True)
class TaskFolder:
    """A task, as far as it can be known without running anything."""

    path: Path
    instruction: str
    config: TaskConfig
    image: Image
    # The tests run in this if they are kept apart from the agent, and then get only `artifacts`.
    verifier_image: Image | None
    artifacts: list[str]
    # The lines that would bring in programs, from its Dockerfiles and its tests.
    skipped: list[str]

    @property
    def has_solution(self) -> bool:
        """Say whether the task comes with a script that solves it."""
        return (self.path / "solution" / "solve.sh").is_file()


def read_task(path: Path) -> TaskFolder:
    """Read a task's folder, or raise `Unsupported`."""
    config = _read_config(path)
    if config.steps:
        raise Unsupported("it has several steps")
    instruction = _without_canary(_read_text(path, "instruction.md"))
    if not instruction.strip():
        raise Unsupported("its instruction.md is empty")

    image = _read_image(path, "environment", config.environment)
    verifier_image = _read_verifier_image(path, config)
    skipped = list(image.skipped)
    if verifier_image is not None:
        skipped += verifier_image.skipped
    for line in _read_text(path, "tests/test.sh").splitlines():
        if NEEDS_NETWORK.search(line) and not line.lstrip().startswith("#"):
            skipped.append(line.strip())

    sources = [item if isinstance(item, str) else item.source for item in config.artifacts]
    artifacts = [ARTIFACTS, *map(image.absolute, sources)]
    return TaskFolder(path, instruction, config, image, verifier_image, artifacts, skipped)


def _read_text(task: Path, name: str) -> str:
    file = task / name
    if not file.is_file():
        raise Unsupported(f"it has no {name}")
    if not file.resolve().is_relative_to(task.resolve()):
        raise Unsupported(f"its {name} is a link that leads out of its folder")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Unsupported(f"its {name} cannot be read as UTF-8: {error}") from None
    if "\0" in text:
        raise Unsupported(f"its {name} is not text in UTF-8")
    return text


def _read_config(task: Path) -> TaskConfig:
    try:
        config = TaskConfig.model_validate(tomllib.loads(_read_text(task, "task.toml")))
    except tomllib.TOMLDecodeError as error:
        raise Unsupported(f"its task.toml is not TOML: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise Unsupported(f"its task.toml has a wrong {key}: {problem['msg']}") from None

    for section in (config.environment, config.verifier, config.solution):
        for name, value in section.env.items():
            if re.fullmatch(r"\$\{\w+\}", value):
                raise Unsupported(f"it wants {name} from your variables, which stay outside")
    return config


def _without_canary(text: str) -> str:
    lines = itertools.dropwhile(CANARY.fullmatch, text.split("\n"))
    return "\n".join(itertools.dropwhile(lambda line: not line.strip(), lines))


def _read_image(task: Path, folder: str, environment: _Environment) -> Image:
    if environment.os.lower() != "linux":
        raise Unsupported(f"it is for {environment.os}")
    for key in UNSUPPORTED_KEYS:
        if getattr(environment, key, None):
            raise Unsupported(f"its task.toml asks for {key}")
    if any((task / folder).glob("*compose.y*ml")):
        raise Unsupported("it needs Docker Compose")
    if environment.docker_image and not (task / folder / "Dockerfile").exists():
        raise Unsupported(f"it needs the image {environment.docker_image}")

    image = read_dockerfile(_read_text(task, f"{folder}/Dockerfile"), task / folder)
    if environment.workdir:
        image.change_workdir(environment.workdir)
    image.variables |= {name: image.expand(value) for name, value in environment.env.items()}
    return image


def _read_verifier_image(task: Path, config: TaskConfig) -> Image | None:
    verifier = config.verifier
    is_implied = verifier.environment_mode is None and verifier.environment is not None
    if verifier.environment_mode != "separate" and not is_implied:
        return None
    has_own_image = verifier.environment is not None and verifier.environment.docker_image
    if has_own_image or (task / "tests" / "Dockerfile").exists():
        return _read_image(task, "tests", verifier.environment or config.environment)
    return _read_image(task, "environment", verifier.environment or config.environment)
