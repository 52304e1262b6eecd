"""Holds users' code to the text that it had when a run began.

Processes start all through a run: after a crash, after a timeout, or when more are needed. Each
imports the user's files, so one run would mix two rewards if a file had been edited meanwhile. So
the run reads the files once and hands their text to every process, which imports from that text.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from treadle.tasks.settings import Function
from treadle.tasks.source_code import Sources, file_of, read_with_imports

# The sources that are pinned in this process, the oldest first.
_pins: list[Sources] = []


def read_source(file: Path) -> bytes:
    """Return the pinned text of a resolved path, or else what is on disk now."""
    sources = pinned_sources()
    if file in sources:
        return sources[file]
    return file.read_bytes()


def pinned_sources() -> Sources:
    """Return all that is pinned in this process. If a file is pinned twice, the older text wins."""
    merged: Sources = {}
    for sources in reversed(_pins):
        merged |= sources
    return merged


def sources_of(functions: Iterable[Function]) -> Sources:
    """Read the user's files that these functions are made of."""
    files = [file_of(function) for function in functions]
    return read_with_imports([file for file in files if file is not None], read_source)


def pin(sources: Sources) -> None:
    """Serve imports of these files from this text, for the rest of the process's life."""
    _pins.append(sources)
    if _PinnedFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder)


@contextmanager
def pinned(sources: Sources) -> Iterator[None]:
    """Serve imports of these files from this text, until the block ends."""
    pin(sources)
    try:
        yield
    finally:
        _pins[:] = [other for other in _pins if other is not sources]
        if not _pins:
            sys.meta_path.remove(_PinnedFinder)


class PinnedLoader(SourceFileLoader):
    """Runs a file's pinned text. The module keeps its real path, to find the files beside it."""

    def get_code(self, fullname: str) -> CodeType:
        """Compile the pinned text, without looking at any cached bytecode."""
        source = read_source(Path(self.path).resolve())
        return compile(source, self.path, "exec", dont_inherit=True)


class _PinnedFinder:
    """Finds modules as Python does, and gives the pinned ones a `PinnedLoader`."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of a pinned module, or None to leave the import to the next finder."""
        sources = pinned_sources()
        # Every import comes by here, and most are ruled out by their name, without a search.
        _, _, short_name = name.rpartition(".")
        if short_name not in map(_module_name, sources):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None or Path(spec.origin).resolve() not in sources:
            return None
        spec.loader = PinnedLoader(name, spec.origin)
        return spec


def _module_name(file: Path) -> str:
    if file.stem == "__init__":
        return file.parent.name
    return file.stem
