"""Finds which of a table's columns hold what.

What a column holds is its *role*: a part of the observation, that part's next value, the action,
the reward, a flag, the episode or the time. The setting `columns` chooses columns for a role.
Otherwise they are found by their usual names.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from treadle.control.spaces import MASK, WHOLE
from treadle.errors import UserError, did_you_mean
from treadle.tasks.data.rows import column_key

Columns = Mapping[str, list[str]]  # the names of columns, by their role

NEXT = "next_"  # begins the role of a part's next value
PREVIOUS = "previous_"  # before a column's name, it means that column's value in the row before
TIME = "time"
ONE_COLUMN_ROLES = ("reward", "terminated", "truncated", "episode")

# All names here are in order of preference.
DONE_NAMES = ("done", "dones")
USUAL_NAMES = {
    WHOLE: ("observation", "observations", "obs", "state", "states"),
    "action": ("action", "actions", "act"),
    "reward": ("reward", "rewards", "rew"),
    "terminated": (
        "terminated",
        "termination",
        "terminations",
        "terminal",
        "terminals",
        *DONE_NAMES,
    ),
    "truncated": ("truncated", "truncation", "truncations", "timeout", "timeouts", *DONE_NAMES),
    "episode": ("episode", "episode_id", "episode_index"),
}
# A line of a file that has some of these words is its header.
HEADER_WORDS = frozenset(["timestamp"]).union(*USUAL_NAMES.values())
NEXT_SPELLINGS = (NEXT + "{}", "{}_next")

DATE_NAMES = ("date", "datum", "day")
COUNTER_NAMES = (
    *("step", "steps", "timestep", "time_step", "step_index"),
    *("tick", "frame", "frame_index"),
)
# A column with one of these names is the time only if it moves as a clock does.
AMBIGUOUS_TIME_NAMES = (
    *("t", "ts", "seconds", "secs", "millis", "micros", "minutes", "hours"),
    *COUNTER_NAMES,
    "day",
)
TIME_NAMES = (
    *("timestamp", "timestamps", "time_stamp", "datetime", "date_time", "date/time", "zeitstempel"),
    *("t_stamp", "timestring"),
    *("time", "zeit", "uhrzeit", "sim_time", "elapsed", "elapsed_time", "unix_time", "log_time"),
    *("stamp", "%time", "tiempo"),
    *DATE_NAMES,
    *AMBIGUOUS_TIME_NAMES,
)
# This matches the end of a name such as `time_[s]` or `time_utc`.
UNIT_SUFFIX = re.compile(r"_?[(\[].*[)\]]$|_(s|secs?|seconds|ms|us|ns|min|h|utc|local|unix|epoch)$")
# This matches the end of a name such as `flow_[kg/h]` or `power_(w)`.
BRACKETED_UNIT = re.compile(r"_?[(\[][^(\[]*[)\]]$")
# This matches `t` alone or with a unit of time. `T [°C]` is a temperature.
T_AS_TIME = re.compile(r"t(_?[(\[]?(s|secs?|seconds|ms|us|ns|min|h)[)\]]?)?")


def find_columns(
    present: Sequence[str], parts: Collection[str], chosen: Columns, table_name: str
) -> dict[str, list[str]]:
    """Return the `present` columns by their role. A role that has none is left out.

    `parts` are the keys of the observation. `chosen` has the user's names or patterns, by role.
    """
    next_parts = [NEXT + part for part in parts]
    roles = [*parts, *next_parts, "action", *ONE_COLUMN_ROLES, TIME]
    _refuse_unknown_roles(chosen, roles)

    columns: dict[str, list[str]] = {}
    for role, patterns in chosen.items():
        columns[role] = []
        for pattern in map(column_key, patterns):
            columns[role] += _matching_columns(present, role, pattern, table_name)
    _refuse_previous_values_outside(parts, columns, present)
    _refuse_action_in_observation(columns, parts)

    # Each role takes from the columns that are still free. So `done` serves as `truncated` where a
    # better name has been found for `terminated`.
    for role in roles:
        if role not in chosen:
            free = unused_columns(present, columns)
            columns[role] = _usual_columns(free, role, columns, table_name)
        if role in ONE_COLUMN_ROLES and len(columns[role]) > 1:
            names = ", ".join(columns[role])
            raise UserError(f"columns.{role} must be one column, and is {names}.")
    if len(columns[TIME]) > 2:
        raise UserError(
            "columns.time must be one column, or a date and a time of day, "
            f"and is {', '.join(columns[TIME])}."
        )
    return {role: columns[role] for role in roles if columns[role]}


def unused_columns(present: Iterable[str], columns: Columns) -> list[str]:
    """Return the `present` columns that have no role, in their order."""
    used: set[str] = set().union(*columns.values())
    return [column for column in present if column not in used]


def named_column(present: Sequence[str], name: str, setting: str, table_name: str) -> str:
    """Return the one column that a `setting` means by a name, which may lack the column's unit."""
    key = column_key(name)
    if key in present:
        return key
    matches = _with_any_unit(present, key)
    if len(matches) > 1:
        raise UserError(f"{setting}: '{name}' could be {' or '.join(matches)}. Add its unit.")
    if not matches:
        raise UserError(
            f"{setting}: {table_name} has no column '{key}'."
            f"{did_you_mean(key, present)} It has: {', '.join(present)}."
        )
    return matches[0]


def _with_any_unit(present: Sequence[str], key: str) -> list[str]:
    return [column for column in present if BRACKETED_UNIT.sub("", column) == key]


def _refuse_unknown_roles(chosen: Columns, roles: Sequence[str]) -> None:
    for role in chosen:
        if role not in roles:
            raise UserError(
                f"columns.{role} means nothing.{did_you_mean(role, roles)} "
                f"Choose from {', '.join(roles)}."
            )


def _refuse_previous_values_outside(
    parts: Collection[str], columns: Columns, present: Sequence[str]
) -> None:
    for role, names in columns.items():
        if role not in parts and not set(names) <= set(present):
            raise UserError(f"columns.{role}: only the observation can have previous values.")


def _refuse_action_in_observation(columns: Columns, parts: Collection[str]) -> None:
    action_columns = columns.get("action", [])
    for part in parts:
        for column in columns.get(part, []):
            if column in action_columns:
                raise UserError(
                    f"'{column}' is both the action and a part of the observation. "
                    f"For the action of the row before, write '{PREVIOUS}{column}'."
                )


def _matching_columns(
    present: Sequence[str], role: str, pattern: str, table_name: str
) -> list[str]:
    """Return the columns that the user means by a name, or by a pattern such as `obs_*`."""
    if pattern in present:
        return [pattern]
    if not _with_any_unit(present, pattern):
        # `joint_*` as the observation does not mean `joint_a_next`.
        candidates = present if role.startswith(NEXT) else _without_next(present)
        matches = [column for column in candidates if fnmatchcase(column, pattern)]
        if matches:
            return matches
        if pattern.startswith(PREVIOUS) and not pattern.startswith(2 * PREVIOUS):
            sources = _matching_columns(present, role, pattern.removeprefix(PREVIOUS), table_name)
            return [PREVIOUS + column for column in sources]
    return [named_column(present, pattern, f"columns.{role}", table_name)]


def _usual_columns(free: Sequence[str], role: str, columns: Columns, table_name: str) -> list[str]:
    """Find a role's columns by their names. `columns` are those of the roles before it."""
    if role == TIME:
        return time_columns(free)
    if role in ONE_COLUMN_ROLES:
        names = [name for name in USUAL_NAMES[role] if name in free]
        return names[:1]
    part = role.removeprefix(NEXT)
    if role.startswith(NEXT) and part in columns:
        return _next_columns(free, part, columns[part], table_name)
    # `action_mask` is no part of the action, and `obs_next` is none of the observation.
    candidates = [column for column in _without_next(free) if not column.startswith(MASK)]
    return _find_family(candidates, _stems(role), role, table_name)


def _next_columns(
    free: Sequence[str], part: str, part_columns: Sequence[str], table_name: str
) -> list[str]:
    """Find the columns for a part's next value, if possible named after the part's own."""
    for spelling in NEXT_SPELLINGS:
        expected = [spelling.format(column) for column in part_columns]
        missing = [column for column in expected if column not in free]
        if len(missing) == len(expected):
            continue
        if missing:
            raise UserError(f"{table_name} lacks the column '{missing[0]}'. Add it.")
        return expected

    stems = []
    for stem in _stems(part):
        stems += [spelling.format(stem) for spelling in NEXT_SPELLINGS]
    return _find_family(free, stems, NEXT + part, table_name)


def time_columns(free: Sequence[str]) -> list[str]:
    """Return the column of times, after a column of dates if there is one beside it."""
    by_bare_name: dict[str, str] = {}
    for column in free:
        by_bare_name.setdefault(UNIT_SUFFIX.sub("", column), column)
    if "t" in by_bare_name and not T_AS_TIME.fullmatch(by_bare_name["t"]):
        del by_bare_name["t"]

    time_names = [name for name in TIME_NAMES if name in by_bare_name]
    if not time_names:
        return []
    time_name = time_names[0]
    for date_name in DATE_NAMES:
        if date_name in by_bare_name and date_name != time_name:
            return [by_bare_name[date_name], by_bare_name[time_name]]
    return [by_bare_name[time_name]]


def _without_next(columns: Sequence[str]) -> list[str]:
    return [column for column in columns if not re.search(rf"^{NEXT}|_next(\b|_)", column)]


def _stems(role: str) -> Sequence[str]:
    """Return the names that a role's columns may begin with."""
    if role in USUAL_NAMES:
        return USUAL_NAMES[role]
    # A part of an observation goes by its key, alone or after the observation's name.
    key = column_key(role).replace("/", ".")
    stems = [key]
    for observation in USUAL_NAMES[WHOLE]:
        stems += [f"{observation}.{key}", f"{observation}_{key}"]
    return stems


def _find_family(
    present: Sequence[str], stems: Sequence[str], role: str, table_name: str
) -> list[str]:
    """Return the one family of columns that has any of the stems, or refuse to guess among more."""
    families = []
    for stem in stems:
        families += _families(present, stem)
    if not families:
        return []
    if len(families) > 1:
        choices = " or ".join(", ".join(family) for family in families)
        raise UserError(
            f"{table_name}: the {role} could be {choices}. "
            f"Name its columns: --set columns.{role}=NAME,NAME"
        )
    return families[0]


def _families(present: Sequence[str], stem: str) -> list[list[str]]:
    """Return the groups of columns that could each be a whole vector.

    For the stem `obs`, they are `obs` alone; `obs_0` and `obs_1`, in the order of their numbers;
    and `obs_angle` and `obs_speed`, in the table's order.
    """
    alone = []
    number_of = {}
    named = []
    for column in present:
        numbered = re.fullmatch(rf"{re.escape(stem)}[_.\[]?(\d+)\]?", column)
        if column == stem:
            alone.append(column)
        elif numbered:
            number_of[column] = int(numbered.group(1))
        elif column.startswith((f"{stem}_", f"{stem}.")):
            named.append(column)
    by_number = sorted(number_of, key=lambda column: number_of[column])
    return [family for family in (alone, by_number, named) if family]
