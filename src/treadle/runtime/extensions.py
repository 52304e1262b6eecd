"""Finds experimental methods by name, so that the core need not import them."""

import pkgutil
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

PACKAGE = "treadle.experimental"


class _Entries(Mapping[str, Any]):
    """The entries of one seam. An entry's module is imported only when the entry is looked up."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._paths = paths

    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(f"{PACKAGE}.{self._paths[name]}")

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def extensions(seam: str) -> Mapping[str, Any]:
    """Return the experimental entries of a seam, such as "loss" or "select", by name."""
    entries = pkgutil.resolve_name(f"{PACKAGE}:ENTRIES")
    return _Entries(entries.get(seam, {}))


def with_extensions(seam: str, built_in: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a table of the `built_in` entries, followed by the seam's experimental ones."""
    # A ChainMap lists its last mapping first. Nothing writes to it, so both may be read-only.
    return ChainMap(extensions(seam), built_in)  # type: ignore[arg-type]
