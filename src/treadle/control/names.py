"""The names and units of what a policy sees and does.

Each number has one text, which may end with its unit in square brackets: `heater power [kW]`. The
texts come from an environment's `metadata`, or from the headers of a table.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.control.spaces import WHOLE, Space, Team

# These are keys of an environment's `metadata`.
OBSERVATION_NAMES = "observation_names"
ACTION_NAMES = "action_names"

ACTION = "action"
# Digits alone in brackets are an index, as in `angle[0]`.
NAME_AND_UNIT = re.compile(r"(.*\S)\s*\[(?!\d+\])([^\[\]]+)\]\s*", re.DOTALL)


class Label(NamedTuple):
    """What one number of an observation or an action is called."""

    name: str
    unit: str = ""

    @classmethod
    def parse(cls, text: str) -> "Label":
        """Split a text such as `TT-101.PV [°C]` into its name and its unit."""
        match = NAME_AND_UNIT.fullmatch(text)
        if match:
            return cls(match[1], match[2].strip())
        return cls(text)

    def __str__(self) -> str:
        if self.unit:
            return f"{self.name} [{self.unit}]"
        return self.name


def labels(key: str, space: Space) -> list[Label]:
    """Return a label for each number of a flattened part, or of the actions.

    Numbers that nobody has named are called `KEY[INDEX]`, and an only one is called `KEY`.
    """
    if space.names:
        return [Label.parse(text) for text in space.names]
    if space.size == 1:
        return [Label(key)]
    return [Label(f"{key}[{index}]") for index in range(space.size)]


def named_by_metadata(
    team: Team, metadata: Mapping[str, Any], frames: int
) -> tuple[Team, list[str]]:
    """Return the team with the names that its environment declares, and warnings about them.

    The policy sees `frames` observations at once. Names that do not fit their space are left out.
    """
    declared = metadata.get(OBSERVATION_NAMES) or {}
    if not isinstance(declared, Mapping):
        declared = {WHOLE: declared}
    warnings = []
    names_by_key = {}
    for key, given in declared.items():
        part = team.parts.get(str(key))
        names = _as_names(given)
        if part and len(names) * frames == part.size:
            names_by_key[str(key)] = _stacked(names, frames)
        else:
            sizes = [f"{own.size // frames} for '{name}'" for name, own in team.parts.items()]
            warnings.append(_misfit(OBSERVATION_NAMES, given, ", ".join(sizes)))

    action_names = _as_names(metadata.get(ACTION_NAMES))
    if metadata.get(ACTION_NAMES) and len(action_names) != team.actions.size:
        warnings.append(_misfit(ACTION_NAMES, metadata[ACTION_NAMES], str(team.actions.size)))
    return _named(team, names_by_key, action_names), warnings


def named_by_columns(
    team: Team, columns: Mapping[str, Sequence[str]], *, keeps_names: bool
) -> Team:
    """Return the team with a table's headers as its names. `columns` are by what they hold.

    With `keeps_names`, a space that has names already is left as it is.
    """
    headers = dict(columns)
    if keeps_names:
        for key, space in (team.parts | {ACTION: team.actions}).items():
            if space.names:
                headers.pop(key, None)
    return _named(team, headers, headers.get(ACTION, []))


def _named(
    team: Team, names_by_key: Mapping[str, Sequence[str]], action_names: Sequence[str]
) -> Team:
    def named_parts(parts: Mapping[str, Space]) -> dict[str, Space]:
        return {key: _with_names(part, names_by_key.get(key, [])) for key, part in parts.items()}

    return replace(
        team,
        observations=named_parts(team.observations),
        privileged=named_parts(team.privileged),
        actions=_with_names(team.actions, action_names),
    )


def _with_names(space: Space, names: Sequence[str]) -> Space:
    """Name a space, if there is a name for each of its numbers."""
    if len(names) != space.size:
        return space
    return replace(space, names=tuple(names))


def _as_names(given: Any) -> list[str]:
    """Return a text or a list of texts as a list, and anything else as an empty one."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, list | tuple) and all(isinstance(name, str) for name in given):
        return list(given)
    return []


def _stacked(names: Sequence[str], frames: int) -> list[str]:
    """Return the names of a stack of observations, whose oldest comes first."""
    stacked = []
    for age in range(frames - 1, 0, -1):
        for label in map(Label.parse, names):
            stacked.append(str(Label(f"{label.name} (t-{age})", label.unit)))
    return [*stacked, *names]


def _misfit(key: str, given: Any, needed: str) -> str:
    return (
        f"The environment's metadata['{key}'] has {given!r:.80}, which is ignored. "
        f"It needs a text for each number, after any wrappers: {needed}."
    )
