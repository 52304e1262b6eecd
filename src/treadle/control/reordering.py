"""Refuses numbers whose names or units show that they come in another order than they should."""

import shlex
from collections.abc import Mapping, Sequence

from treadle.control.names import ACTION, Label
from treadle.control.spaces import Team
from treadle.errors import UserError


def refuse_reordered(
    teams: Mapping[str, Team], others: Mapping[str, Team], whose: str, where: str
) -> None:
    """Raise `UserError` if the inputs or the actions of `teams` have another order in `others`.

    `whose` and `where` name the two sides in the message, such as "The guide" and "here".
    """
    for name, team in teams.items():
        other_spaces = others[name].parts | {ACTION: others[name].actions}
        for key, space in (team.unlimited.parts | {ACTION: team.actions}).items():
            if key not in other_spaces or len(space.names) != len(other_spaces[key].names):
                continue
            own = [Label.parse(text) for text in space.names]
            wanted = [Label.parse(text) for text in other_spaces[key].names]
            order = _order_to_use(own, wanted)
            if order is None:
                continue
            place = next(place for place, index in enumerate(order) if place != index)
            columns = ",".join(own[index].name for index in order)
            raise UserError(
                f"{whose}'s {key} has '{own[place]}' in the place that is '{wanted[place]}' "
                f"{where}. Reorder the environment's, or train from the log with "
                f"--set {shlex.quote(f'columns.{key}={columns}')}, and check the order of any "
                "columns that share a unit."
            )


def _order_to_use(own: Sequence[Label], wanted: Sequence[Label]) -> list[int] | None:
    """Return the index in `own` for each wanted place, or None if nothing shows another order."""
    own_names = [label.name.casefold() for label in own]
    wanted_names = [label.name.casefold() for label in wanted]
    if own_names == wanted_names:
        return None
    if _has_misplaced(own_names, wanted_names):
        return _matched(own_names, wanted_names)
    own_units = [label.unit.casefold() for label in own]
    wanted_units = [label.unit.casefold() for label in wanted]
    if _has_misplaced(own_units, wanted_units):
        return _matched(own_units, wanted_units)
    return None


def _has_misplaced(own: Sequence[str], wanted: Sequence[str]) -> bool:
    """Return whether a text stands in another's place, while its own is held by another.

    A text that only one side has, such as `degC` for `°C`, shows nothing. Neither does a blank.
    """
    clashes = [pair for pair in zip(own, wanted, strict=True) if all(pair) and pair[0] != pair[1]]
    return bool({text for text, _ in clashes} & {text for _, text in clashes})


def _matched(own: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Give each wanted place the first unused index with its text, or else one that is left."""
    unused = list(range(len(own)))
    matches = {}
    for place, text in enumerate(wanted):
        alike = [index for index in unused if text and own[index] == text]
        if alike:
            matches[place] = alike[0]
            unused.remove(alike[0])
    return [matches[place] if place in matches else unused.pop(0) for place in range(len(wanted))]
