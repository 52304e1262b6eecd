"""Repeats in the solution's process what the tests do to the state of their own.

That state is the working folder, the environment variables, patched attributes of other modules,
and random seeds. The watchers live in the tests' process. What they report travels as plain
tuples, since the codec would make a proxy of any other record.
"""

import os
import pkgutil
import sys

# It is imported by name, since the tests may patch the module.
from os import getcwd
from typing import Any

SEEDED_MODULES = ("random", "numpy.random")
# The solution already sees changes to these, through its stand-ins or `EnvironmentWatcher`.
ALREADY_SHARED = {"sys.stdin", "sys.stdout", "sys.stderr", "builtins.input", "os.environ"}

# The working folder, and the name and value of each environment variable.
EnvironmentState = tuple[str, tuple[tuple[str, str], ...]]
# One of ("patch", "time.time", value), ("restore", "time.time", None) and
# ("seed", "random", (arguments, keywords)).
PatchEvent = tuple[str, str, Any]


class EnvironmentWatcher:
    """Notices when the tests change the working folder or an environment variable."""

    def __init__(self) -> None:
        self._reported = _read_environment()

    def take_change(self) -> EnvironmentState | None:
        """Return the present state if it has changed since the last call, or else None."""
        state = _read_environment()
        if state == self._reported:
            return None
        self._reported = state
        return state


def _read_environment() -> EnvironmentState:
    try:
        folder = getcwd()  # noqa: PTH109 (this runs for every message, and pathlib is slower)
    except FileNotFoundError:
        folder = ""
    return folder, tuple(os.environ.items())


def apply_environment(folder: str, variables: tuple[tuple[str, str], ...]) -> None:
    """Give this process the state that an `EnvironmentWatcher` has reported."""
    if folder:
        os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)


class PatchWatcher:
    """Notices when the tests patch one of the targets, such as "time.time", or set a seed."""

    def __init__(self, targets: list[str]) -> None:
        # For each target, the object that has the attribute, and the attribute's name.
        self._locations: dict[str, tuple[Any, str]] = {}
        self._original_values: dict[str, Any] = {}
        for target in set(targets) - ALREADY_SHARED:
            try:
                owner, attribute = _locate(target)
                self._original_values[target] = vars(owner).get(attribute)
            except (ImportError, AttributeError, TypeError, ValueError):
                # The target was only guessed from the tests' source.
                continue
            self._locations[target] = (owner, attribute)
        self._reported_values = dict(self._original_values)

        self._events: list[PatchEvent] = []
        for module_name in SEEDED_MODULES:
            package = module_name.partition(".")[0]
            if package in sys.modules:
                self._watch_seed(module_name)

    def take_events(self) -> tuple[PatchEvent, ...]:
        """Return what has happened since the last call."""
        for target, (owner, attribute) in self._locations.items():
            value = vars(owner).get(attribute)
            if value is self._reported_values[target]:
                continue
            self._reported_values[target] = value
            if value is self._original_values[target]:
                self._events.append(("restore", target, None))
            else:
                self._events.append(("patch", target, value))
        events = tuple(self._events)
        self._events.clear()
        return events

    def _watch_seed(self, module_name: str) -> None:
        module = pkgutil.resolve_name(module_name)
        original_seed = module.seed

        def seed(*arguments: Any, **keywords: Any) -> None:
            """Seed the generator, here and in the solution's process."""
            original_seed(*arguments, **keywords)
            self._events.append(("seed", module_name, (arguments, keywords)))

        module.seed = seed


class PatchReplayer:
    """Repeats, in the solution's process, what a `PatchWatcher` reports."""

    def __init__(self) -> None:
        self._original_values: dict[str, Any] = {}

    def replay(self, events: tuple[PatchEvent, ...]) -> None:
        """Apply the events in order."""
        for kind, target, value in events:
            if kind == "seed":
                arguments, keywords = value
                pkgutil.resolve_name(target).seed(*arguments, **keywords)
                continue
            owner, attribute = _locate(target)
            self._original_values.setdefault(target, getattr(owner, attribute, None))
            if kind == "patch":
                setattr(owner, attribute, value)
            else:
                setattr(owner, attribute, self._original_values[target])


def _locate(target: str) -> tuple[Any, str]:
    """For "os.path.exists", return the module `os.path` and the name "exists"."""
    owner_name, _, attribute = target.rpartition(".")
    return pkgutil.resolve_name(owner_name), attribute
