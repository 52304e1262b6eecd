"""Reads a Dockerfile into steps that the sandbox can take, with this machine's own programs."""

import json
import posixpath
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from treadle.tasks.sandbox import bwrap

# Where the Dockerfile's folder appears while the steps run.
CONTEXT = "/.context"
# These images hold little more than a shell and Python, which the sandbox has too.
PLAIN_IMAGE = re.compile(r"(docker\.io/)?(library/)?(ubuntu|debian|python)(:[\w.-]+)?")
NEEDS_NETWORK = re.compile(
    r"\b(apt|apt-get|apk|yum|dnf|conda|npm|pip3?)\s+(-\S+\s+)*(install|update|add)\b"
    r"|\b(curl|wget|uvx|git clone)\s"
)
VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
# These say nothing about the files, and Harbor replaces a container's command with its own.
IGNORED = ("CMD", "EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "USER", "VOLUME")


class Unsupported(Exception):
    """Why a task cannot run in the sandbox, as a sentence without its capital and full stop."""


class Step(NamedTuple):
    """A shell command that prepares the task's files."""

    line: str  # as the Dockerfile has it
    command: str
    workdir: str
    variables: dict[str, str]


@dataclass
class Image:
    """What stands in for the image that a Dockerfile describes."""

    context: Path
    workdir: str = "/"
    variables: dict[str, str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    # The folders that must be writable.
    places: list[str] = field(default_factory=list)
    # The lines that would bring in programs. This machine may or may not have those already.
    skipped: list[str] = field(default_factory=list)

    def expand(self, text: str) -> str:
        """Fill in `$NAME`, `${NAME}` and `${NAME:-DEFAULT}`."""
        known = bwrap.environment(bwrap.WORK_FOLDER) | self.variables
        return VARIABLE.sub(lambda use: known.get(use[1] or use[2]) or use[3] or "", text)

    def absolute(self, path: str) -> str:
        """Return where a path leads from the working directory."""
        return "/" + posixpath.normpath(posixpath.join(self.workdir, path)).lstrip("/")

    def add_step(self, line: str, command: str) -> None:
        """Add a command, which runs with the working directory and the variables as they are."""
        self.steps.append(Step(line, command, self.workdir, dict(self.variables)))

    def change_workdir(self, path: str) -> None:
        """Make a folder, and work in it from here on."""
        workdir = self.absolute(path)
        if workdir != "/":
            self.places.append(workdir)
            self.add_step(f"WORKDIR {path}", shlex.join(["mkdir", "-p", workdir]))
        self.workdir = workdir


def read_dockerfile(text: str, context: Path) -> Image:
    """Read the text of the Dockerfile in the folder `context`."""
    if (context / ".dockerignore").exists():
        raise Unsupported("it has a .dockerignore, which is not read")
    lines = _instruction_lines(text)
    if sum(line.upper().startswith("FROM") for line in lines) != 1:
        raise Unsupported("its Dockerfile does not have exactly one FROM")
    image = Image(context)
    for line in lines:
        try:
            _apply(line, image)
        except (ValueError, IndexError, NotImplementedError):
            raise Unsupported(f"its Dockerfile's line `{line:.80}` cannot be read") from None
    return image


def _instruction_lines(text: str) -> list[str]:
    lines = [line for line in text.splitlines() if line.strip()[:1] not in ("", "#")]
    joined = re.sub(r"\\[ \t]*\n", "", "\n".join(lines))
    return [line.strip() for line in joined.splitlines()]


def _apply(line: str, image: Image) -> None:
    instruction, rest = line.split(maxsplit=1)
    instruction = instruction.upper()
    if re.search(r"<<-?['\"]?[A-Za-z]", rest):
        raise Unsupported("its Dockerfile has a here-document")

    if instruction == "FROM":
        names = [word for word in rest.split() if not word.startswith("--")]
        if not PLAIN_IMAGE.fullmatch(names[0]):
            image.skipped.append(line)
    elif instruction == "WORKDIR":
        image.change_workdir(image.expand(rest.strip("\"'")))
    elif instruction in ("ENV", "ARG"):
        image.variables |= _assignments(rest, image)
    elif instruction == "COPY":
        _add_copy(line, rest, image)
    elif instruction == "RUN":
        _add_run(line, rest, image)
    elif instruction not in IGNORED:
        raise Unsupported(f"its Dockerfile uses {instruction:.20}")


def _assignments(text: str, image: Image) -> dict[str, str]:
    """Read `A=1 B=2`, or the older form `A some text`."""
    words = shlex.split(text)
    if "=" not in words[0]:
        return {words[0]: image.expand(" ".join(words[1:]))}
    pairs = [word.split("=", maxsplit=1) for word in words]
    return {name: image.expand(value) for name, value in pairs}


def _add_run(line: str, command: str, image: Image) -> None:
    if NEEDS_NETWORK.search(command):
        image.skipped.append(line)
    elif command.startswith('["'):
        image.add_step(line, shlex.join(map(str, json.loads(command))))
    else:
        image.add_step(line, command)


def _add_copy(line: str, text: str, image: Image) -> None:
    options = {}
    while text.startswith("--"):
        option, text = text.split(maxsplit=1)
        name, _, value = option.partition("=")
        options[name] = value
    if "--from" in options:
        image.skipped.append(line)
        return
    if options.keys() - {"--chown", "--chmod", "--link"}:
        raise ValueError("an option that changes what is copied")

    words = json.loads(text) if text.startswith("[") else shlex.split(text)
    *patterns, destination = [image.expand(str(word)) for word in words]
    target = image.absolute(destination)
    commands = []
    for source in _sources(patterns, image.context):
        copied = f"{CONTEXT}/{source.relative_to(image.context)}"
        if source.is_dir():
            # Docker copies what a folder holds, and not the folder itself.
            copied += "/."
            folder = target
        elif destination.endswith(("/", ".")) or target in image.places:
            folder = target
        else:
            folder = posixpath.dirname(target)
        image.places.append(folder)
        if "--chmod" in options:
            commands.append(["chmod", "-R", options["--chmod"], copied])
        commands += [["mkdir", "-p", folder], ["cp", "-RPp", copied, target]]
    image.add_step(line, " && ".join(map(shlex.join, commands)))


def _sources(patterns: list[str], context: Path) -> list[Path]:
    sources = []
    for pattern in patterns:
        # As in Docker, `..` cannot lead out of the context.
        inside = posixpath.normpath(f"/{pattern}").lstrip("/")
        matches = sorted(context.glob(inside)) if inside else [context]
        if not matches:
            raise Unsupported(f"its Dockerfile copies {pattern:.80}, which is not there")
        sources += matches
    if not sources:
        raise ValueError("nothing is copied")
    return sources
