"""Holds users' code to the text that it had when a job began.

Processes start all through a run: after a crash, after a timeout, or when more are needed. Each imports the user's
files, so one run would mix two rewards if a file had been edited meanwhile. So the job reads the files once, hands the
text to every process, and imports are served from that.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from treadle.tasks.settings import Function
from treadle.tasks.source_code import Sources, file_of, read_with_imports

_pins: list[Sources] = []  # of the jobs in this process, of which the oldest decides


def read_source(file: Path) -> bytes:
    """Return the pinned text of a resolved path, or else what is on disk now."""
    sources = pinned_sources()
    return sources[file] if file in sources else file.read_bytes()


def pinned_sources() -> Sources:
    """Return all that is pinned in this process, for another process to pin too."""
    return {file: source for sources in reversed(_pins) for file, source in sources.items()}


def sources_of(functions: Iterable[Function]) -> Sources:
    """Read the user's files that these functions are made of."""
    return read_with_imports(filter(None, map(file_of, functions)), read_source)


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
    """Runs a file's pinned text. The module keeps its real path, so that it finds the files beside it."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(read_source(Path(self.path).resolve()), self.path, "exec", dont_inherit=True)


class _PinnedFinder:
    """Finds modules as Python does, and gives the pinned ones a `PinnedLoader`."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        sources = pinned_sources()
        names = {file.parent.name if file.stem == "__init__" else file.stem for file in sources}
        if name.rpartition(".")[2] not in names:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None or Path(spec.origin).resolve() not in sources:
            return None
        spec.loader = PinnedLoader(name, spec.origin)
        return spec
