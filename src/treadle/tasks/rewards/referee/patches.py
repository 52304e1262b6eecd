"""Repeats in the solution's process what the tests do to other modules: their patches, and their random seeds."""

import contextlib
import pkgutil
import sys
from typing import Any

SEEDED_MODULES = ("random", "numpy.random")
# The solution's process has stand-ins of its own for these, which lead to the tests' present ones.
ALREADY_SHARED = ("sys.stdin", "sys.stdout", "sys.stderr", "builtins.input", "os.environ")


def _place_of(target: str) -> tuple[Any, str]:
    owner, _, attribute = target.rpartition(".")
    return pkgutil.resolve_name(owner), attribute


class PatchWatcher:
    """In the tests' process."""

    def __init__(self, targets: list[str]) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        self._originals: dict[str, Any] = {}
        for target in set(targets) - set(ALREADY_SHARED):
            with contextlib.suppress(
                ImportError, AttributeError, TypeError, ValueError
            ):  # it was only a guess
                owner, attribute = _place_of(target)
                self._originals[target] = vars(owner).get(attribute)
                self._places[target] = (owner, attribute)
        self._known = dict(self._originals)
        self._events: list[tuple[str, str, Any]] = []
        for module in SEEDED_MODULES:
            if module.partition(".")[0] in sys.modules:
                self._watch_seed(module)

    def take_events(self) -> tuple[tuple[str, str, Any], ...]:
        """Return what has happened since the last call."""
        for target, (owner, attribute) in self._places.items():
            value = vars(owner).get(attribute)
            if value is self._known[target]:
                continue
            self._known[target] = value
            if value is self._originals[target]:
                self._events.append(("restore", target, None))
            else:
                self._events.append(("patch", target, value))
        events = tuple(self._events)
        self._events.clear()
        return events

    def _watch_seed(self, name: str) -> None:
        module = pkgutil.resolve_name(name)
        real_seed = module.seed

        def seed(*arguments: Any, **keywords: Any) -> None:
            real_seed(*arguments, **keywords)
            self._events.append(("seed", name, (arguments, keywords)))

        module.seed = seed


class PatchFollower:
    """In the solution's process."""

    def __init__(self) -> None:
        self._originals: dict[str, Any] = {}

    def follow(self, events: tuple[tuple[str, str, Any], ...]) -> None:
        for kind, target, value in events:
            if kind == "seed":
                arguments, keywords = value
                pkgutil.resolve_name(target).seed(*arguments, **keywords)
                continue
            owner, attribute = _place_of(target)
            original = self._originals.setdefault(target, getattr(owner, attribute, None))
            setattr(owner, attribute, value if kind == "patch" else original)
