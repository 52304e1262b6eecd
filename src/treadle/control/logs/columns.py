"""Which of a table's columns hold what."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from treadle.control.spaces import MASK, WHOLE
from treadle.errors import UserError, did_you_mean
from treadle.tasks.data.rows import column_key

NAMES = {  # in order of preference
    WHOLE: ("observation", "observations", "obs", "state", "states"),
    "action": ("action", "actions", "act"),
    "reward": ("reward", "rewards", "rew"),
    "terminated": (
        "terminated",
        "termination",
        "terminations",
        "terminal",
        "terminals",
        "done",
        "dones",
    ),
    "truncated": ("truncated", "truncation", "truncations", "timeout", "timeouts", "done", "dones"),
    "episode": ("episode", "episode_id", "episode_index"),
}
SINGLE = ("reward", "terminated", "truncated", "episode")
HEADER_WORDS = frozenset(name for names in NAMES.values() for name in names)
NEXT = "next_"
TIME = "time"
DATE_NAMES = ("date", "datum", "day")
COUNTER_NAMES = (
    "step",
    "steps",
    "timestep",
    "time_step",
    "step_index",
    "tick",
    "frame",
    "frame_index",
)
AMBIGUOUS_TIME_NAMES = (  # these are the time only if they move as a clock does
    *("t", "ts", "seconds", "secs", "millis", "micros", "minutes", "hours"),
    *(*COUNTER_NAMES, "day"),
)
TIME_NAMES = (  # in order of preference
    *("timestamp", "timestamps", "time_stamp", "datetime", "date_time", "date/time", "zeitstempel"),
    *(
        "time",
        "zeit",
        "uhrzeit",
        "sim_time",
        "elapsed",
        "elapsed_time",
        "unix_time",
        "log_time",
        "stamp",
    ),
    *("%time", "tiempo", *DATE_NAMES),
    *AMBIGUOUS_TIME_NAMES,
)
TIME_UNIT = re.compile(r"_?[(\[].*[)\]]$|_(s|secs?|seconds|ms|us|ns|min|h|utc|local|unix|epoch)$")


def find_columns(
    present: Sequence[str], parts: Collection[str], chosen: Mapping[str, Sequence[str]], name: str
) -> dict[str, list[str]]:
    """By what they hold, for the observation's `parts`. What the table lacks is left out."""
    roles = [*parts, *(NEXT + part for part in parts), "action", *SINGLE, TIME]
    for role in chosen.keys() - roles:
        raise UserError(
            f"columns.{role} means nothing.{did_you_mean(role, roles)} Choose from {', '.join(roles)}."
        )
    found = {role: _chosen(present, role, patterns, name) for role, patterns in chosen.items()}
    for column in {column for part in parts for column in found.get(part, ())} & {
        *found.get("action", ())
    }:
        raise UserError(
            f"'{column}' is both the action and a part of the observation. Mend columns."
        )
    for role in roles:
        free = [column for column in present if not any(column in own for own in found.values())]
        found[role] = found[role] if role in chosen else _usual(free, role, found, name)
        if role in SINGLE and len(found[role]) > 1:
            raise UserError(f"columns.{role} must be one column, and is {', '.join(found[role])}.")
    if len(found[TIME]) > 2:
        raise UserError(
            f"columns.time must be one column, or a date and a time of day, and is {', '.join(found[TIME])}."
        )
    return {role: found[role] for role in roles if found[role]}


def _chosen(present: Sequence[str], role: str, patterns: Sequence[str], name: str) -> list[str]:
    found, matchable = [], present if role.startswith(NEXT) else _without_next(present)
    for pattern in map(column_key, patterns):
        if not (
            own := [pattern]
            if pattern in present
            else [c for c in matchable if fnmatchcase(c, pattern)]
        ):
            raise UserError(
                f"columns.{role}: {name} has no column '{pattern}'.{did_you_mean(pattern, present)} "
                f"It has: {', '.join(present)}."
            )
        found += own
    return found


def _usual(
    present: Sequence[str], role: str, found: Mapping[str, list[str]], name: str
) -> list[str]:
    if role == TIME:
        return _time_columns(present)
    if role in SINGLE:
        return [column for column in NAMES[role] if column in present][:1]
    if role.startswith(NEXT) and (now := found.get(part := role.removeprefix(NEXT))) is not None:
        for spelling in (NEXT + "{}", "{}_next"):
            if any(later := [spelling.format(column) in present for column in now]) and not all(
                later
            ):
                raise UserError(
                    f"{name} lacks the column '{spelling.format(now[later.index(False)])}'. Add it."
                )
            if any(later):
                return [spelling.format(column) for column in now]
        stems = [
            spelling.format(stem) for stem in _stems(part) for spelling in (NEXT + "{}", "{}_next")
        ]
        return _family(present, stems, role, name)
    return _family(
        [c for c in _without_next(present) if not c.startswith(MASK)], _stems(role), role, name
    )


def _time_columns(present: Sequence[str]) -> list[str]:
    """One column, whose name may end in a unit, as `Time [s]` does; or the date and the time of day."""
    by_name = {TIME_UNIT.sub("", column): column for column in reversed(present)}
    if "t" in by_name and not re.fullmatch(
        r"t(_?[(\[]?(s|secs?|seconds|ms|us|ns|min|h)[)\]]?)?", by_name["t"]
    ):
        del by_name["t"]  # `T [°C]` is a temperature
    name = next((name for name in TIME_NAMES if name in by_name), None)
    if name is None:
        return []
    dates = [by_name[date] for date in DATE_NAMES if date in by_name and date != name]
    return [*dates[:1], by_name[name]]


def _without_next(columns: Sequence[str]) -> list[str]:
    return [column for column in columns if not re.search(rf"^{NEXT}|_next(\b|_)", column)]


def _stems(role: str) -> Sequence[str]:
    """A part of an observation goes by its key, alone or after the observation's name."""
    key = column_key(role).replace("/", ".")
    return NAMES.get(role) or [
        key,
        *(f"{whole}{mark}{key}" for whole in NAMES[WHOLE] for mark in "._"),
    ]


def _family(present: Sequence[str], stems: Sequence[str], role: str, name: str) -> list[str]:
    """`obs`, or `obs_0` and `obs_1` by their numbers, or `obs_angle` and `obs_speed` as they stand; but not a mix."""
    families: list[list[str]] = []
    for stem in stems:
        numbers = {
            c: int(n[1])
            for c in present
            if (n := re.fullmatch(rf"{re.escape(stem)}[_.\[]?(\d+)\]?", c))
        }
        named = [c for c in present if c.startswith((f"{stem}_", f"{stem}.")) and c not in numbers]
        families += filter(
            None, ([stem] * (stem in present), sorted(numbers, key=numbers.__getitem__), named)
        )
    if len(families) > 1:
        raise UserError(
            f"{name}: the {role} could be {' or '.join(', '.join(own) for own in families)}. "
            f"Name its columns: --set columns.{role}=NAME,NAME"
        )
    return families[0] if families else []
