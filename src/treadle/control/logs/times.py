"""Reads a column of times, in the forms that loggers, databases and spreadsheets write."""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dateutil.parser
import numpy as np
import pyarrow
import pyarrow.compute

from treadle.control.logs.log import refuse
from treadle.control.logs.tables import Table
from treadle.tasks.data.cells import is_blank, matches
from treadle.tasks.data.decimals import as_floats

DAY = 86400.0  # seconds
DAY_FIRST = "day first"
MONTH_FIRST = "month first"
EPOCH = datetime.datetime(1970, 1, 1)
EPOCH_SECONDS = (
    5e8,
    5e9,
)  # from 1985 on. Numbers in this range, or 1000 times it and so on, are Unix times
TIME_TEXT = (
    r"(?i)^\s*(?P<date>[^:]*?)[\sT,_]*"
    r"(?:(?P<hour>\d+):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?[\s\p{Zs}]*(?P<half>[AP]M)?"
    r"\s*(?P<zone>[A-Z]*\s*(?:[-+]\d\d?(?::?\d\d)?)?))?\s*$"
)
COMPACT_TIME = r"((?:19|20)\d\d[01]\d[0-3]\d)[-T_ ]?([0-2]\d)([0-5]\d)"
ANY_DATE = r"(\d{1,4}[-./]\d\d?[-./]\d{1,4})"
RESPELLINGS = {  # other forms, and how each becomes one that `TIME_TEXT` reads
    COMPACT_TIME + r"([0-5]\d)(Z?)": r"\1 \2:\3:\4\5",  # 20240131T235959
    COMPACT_TIME: r"\1 \2:\3",  # 202401312359
    ANY_DATE + r"[-T_ ](\d\d?)[-.](\d\d)[-.](\d\d)(.*)": r"\1 \2:\3:\4\5",  # 2024-01-31_23-59-59
    r"(.*\d:\d\d:\d\d):(\d{3})": r"\1.\2",  # 23:59:59:500
    r"(\d\d?:[\d:.]+(?: [AP]M)?),? " + ANY_DATE: r"\2 \1",  # 23:59:59 31/01/2024
    r"(\pL{3} \pL{3} +\d\d?) (\d\d:.*) (\d{4})": r"\1 \3 \2",  # Wed Jan 31 23:59:59 2024
    r"(.* [-+]\d{4}) [A-Z]+": r"\1",  # 23:59:59 +0100 CET
    r"(\d{4})年(\d\d?)月(\d\d?)日(.*)": r"\1-\2-\3 \4",
}
NUMERIC_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d\d|\d{4})")
# Hours ahead of UTC. Only their differences matter here, so a name that several countries use does no harm.
ZONES = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "BST": 1,
    "WET": 0,
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "MEZ": 1,
    "MESZ": 2,
}
ZONES |= {
    "EET": 2,
    "EEST": 3,
    "EST": -5,
    "EDT": -4,
    "CST": -6,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
}
ZONES |= {
    "AEST": 10,
    "AEDT": 11,
    "NZST": 12,
    "NZDT": 13,
    "IST": 5,
    "JST": 9,
    "KST": 9,
    "MSK": 3,
    "SGT": 8,
    "HKT": 8,
}
REMEDY = "Write times as 2024-01-31 23:59:59 or as numbers, or keep the rows as they stand with --set columns.time=[]"


class Times(NamedTuple):
    """`01/02/2024` can be read in two ways, so there may be two readings. Each is [rows]."""

    readings: dict[str, np.ndarray]
    is_dated: bool  # moments in history, in seconds. Other times may start again with each episode
    in_seconds: bool

    @classmethod
    def plain(cls, values: np.ndarray, *, is_dated: bool, in_seconds: bool = True) -> "Times":
        return cls({DAY_FIRST: values, MONTH_FIRST: values}, is_dated, in_seconds)


def looks_like_dates(name: str, cells: Any) -> bool:
    """Whether a column starts with moments in history: dates with times of day, days that differ, or Unix times."""
    if getattr(getattr(cells, "dtype", None), "kind", "") == "M":
        return True
    texts = _as_texts(cells[:2])
    date = r"\d{1,4}(-\w{1,3}-|/\w{1,3}/|\.\d\d\.)\d{2,4}"
    if matches(texts, rf"{date}[ T,]+\d\d?:\d\d.*").any():
        return True
    is_unix_time = "time" in name and matches(texts, r"1\d{9}(\d{3})*(\.\d+)?").all()
    return bool(is_unix_time or matches(texts, date).all()) and len(texts.unique()) > 1


def read_times(table: Table, names: Sequence[str]) -> Times | None:
    """From one column, or from one of dates and one of times of day. None if no cell is a time."""
    if (
        len(names) > 1
        and not matches(_as_texts(table.columns[names[1]][:1]), r"\d\d?:\d\d.*").all()
    ):
        names = names[1:]  # it is no time of day, and needs no date
    elif len(names) > 1 and matches(_as_texts(table.columns[names[0]][:1]), r"\d{1,4}|\pL+").all():
        names = names[1:]  # a day's number or name is no date
    cells = table.columns[names[0]]
    label = " and ".join(f"'{name}'" for name in names)
    kind = getattr(getattr(cells, "dtype", None), "kind", "")
    if len(names) == 1 and kind in ("m", "M"):
        values = np.asarray(cells)
        refuse(
            table.place,
            np.isnat(values),
            lambda _: f"{label} is missing. Fill it in, or remove the row.",
        )
        since = values - np.datetime64(EPOCH) if kind == "M" else values
        return Times.plain(since / np.timedelta64(1, "s"), is_dated=kind == "M")

    for name in names:
        table.refuse_faults(name)
    texts = _as_texts(cells)
    if len(names) > 1:
        dates = pyarrow.compute.replace_substring_regex(texts, r"[ T]00:00(:00)?(\.0+)?$", "")
        texts = pyarrow.compute.binary_join_element_wise(
            dates, _as_texts(table.columns[names[1]]), " "
        )
    is_missing = is_blank(texts) | matches(texts, "nan|nat|none")
    times = _from_texts(texts, table.place)
    is_wrong = np.isnan(np.array(list(times.readings.values()))).all(0)
    if is_wrong.all():
        return None
    refuse(table.place, is_missing, lambda _: f"{label} is missing. Fill it in, or remove the row.")
    refuse(
        table.place,
        is_wrong,
        lambda row: f"{label} is {texts[row].as_py()[:60]!r}, which is no time. {REMEDY}",
    )
    readings = {
        order: values for order, values in times.readings.items() if not np.isnan(values).any()
    }
    if not readings:
        mixed = np.isnan(times.readings[DAY_FIRST])
        refuse(
            table.place,
            mixed,
            lambda _: f"{label} has the month first here, and elsewhere the day. {REMEDY}",
        )
    return times._replace(readings=readings)


def _as_texts(cells: Any) -> pyarrow.ChunkedArray:
    if isinstance(cells, pyarrow.ChunkedArray):
        return cells
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "iuf":
        return pyarrow.chunked_array([pyarrow.array(cells).cast(pyarrow.string())])
    texts = [
        str(cell.total_seconds() if isinstance(cell, datetime.timedelta) else cell)
        for cell in cells
    ]
    return pyarrow.chunked_array(
        [[text.encode(errors="replace") for text in texts]], pyarrow.string()
    )


def _from_texts(texts: pyarrow.ChunkedArray, place: Callable[[int], str]) -> Times:
    """A cell that is no time is NaN."""
    for pattern, usual_form in RESPELLINGS.items():
        if matches(texts[:1], pattern).all():
            texts = pyarrow.compute.replace_substring_regex(
                texts, rf"^\s*{pattern}\s*$", usual_form
            )
    numbers = as_floats(texts)
    are_compact_dates = matches(texts, r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])").all()
    if np.isfinite(numbers).mean() >= 0.5 and not are_compact_dates:
        return _from_numbers(np.where(np.isfinite(numbers), numbers, np.nan))

    parts = pyarrow.compute.extract_regex(texts, TIME_TEXT)

    def by_value(part: str, read: Callable[[str], float]) -> np.ndarray:
        """Each part has few distinct values, and each of them is read only once."""
        encoded = (
            pyarrow.compute.struct_field(parts, part)
            .fill_null("?")
            .combine_chunks()
            .dictionary_encode()
        )
        return np.array([read(text) for text in encoded.dictionary.to_pylist()])[
            encoded.indices.to_numpy()
        ]

    hours = by_value("hour", _number)
    half_days = by_value("half", lambda text: {"am": 0, "pm": 12}.get(text.lower(), np.nan))
    hours = np.where(np.isnan(half_days), hours, hours % 12 + half_days)
    clock = (
        3600 * (hours - by_value("zone", _offset))
        + 60 * by_value("minute", _number)
        + by_value("second", _number)
    )
    has_date = by_value("date", bool)
    if not has_date.any():
        return Times.plain(_past_midnight(clock), is_dated=False)
    has_zone = by_value("zone", lambda text: bool(text.strip()))
    if not np.isnan(clock).any():
        refuse(
            place,
            has_zone != has_zone[0],
            lambda _: f"only some of the times have a time zone. {REMEDY}",
        )
    readings = {
        DAY_FIRST: clock + by_value("date", lambda text: _midnight(text, day_first=True)),
        MONTH_FIRST: clock + by_value("date", lambda text: _midnight(text, day_first=False)),
    }
    return Times(readings, is_dated=True, in_seconds=True)


def _from_numbers(numbers: np.ndarray) -> Times:
    """Only order and spacing matter, so any unit will do, such as Excel's days."""
    for per_second in (1, 1e3, 1e6, 1e9):
        if EPOCH_SECONDS[0] < np.nanmedian(numbers) / per_second < EPOCH_SECONDS[1]:
            return Times.plain(numbers / per_second, is_dated=True)
    return Times.plain(numbers, is_dated=False, in_seconds=False)


def _past_midnight(clock: np.ndarray) -> np.ndarray:
    """Times of day that are in order, one way or the other, go on counting when the day changes."""
    steps = np.diff(clock)
    if np.isnan(clock).any() or not len(steps) or clock.max() >= DAY:
        return clock
    is_in_order = max((steps >= 0).mean(), (steps <= 0).mean()) > 0.75
    return np.unwrap(clock, period=DAY) if is_in_order else clock


def _number(text: str) -> float:
    return np.nan if text == "?" else float(text.replace(",", ".") or 0)


def _offset(text: str) -> float:
    """In hours, of `Z`, `CET`, `+01:00` or `UTC+1`."""
    parts = re.fullmatch(r"([A-Z]*)\s*(?:([-+])(\d\d?):?(\d\d)?)?", text.strip().upper())
    if not parts:
        return np.nan
    name, sign, hours, minutes = parts.groups()
    if sign:
        return int(f"{sign}1") * (int(hours) + int(minutes or 0) / 60)
    return ZONES.get(name or "UTC", np.nan)


def _midnight(text: str, *, day_first: bool) -> float:
    """The date's start in seconds, or NaN if it cannot be read in this order."""
    text = text.strip()
    numeric = NUMERIC_DATE.fullmatch(text)
    try:
        if numeric:
            first, mark, second, year = numeric.groups()
            day, month = (
                (first, second) if day_first or mark == "." else (second, first)
            )  # dots put the day first
            date = datetime.datetime(int(year) + 2000 * (len(year) == 2), int(month), int(day))
        elif re.search(
            r"\d{4}|\d.*[^\W\d]{3}.*\d", text
        ):  # the year comes first, or the month is a word
            date = dateutil.parser.parse(text, default=EPOCH, ignoretz=True)
        else:
            return np.nan
    except (ValueError, OverflowError):
        return np.nan
    return (date - EPOCH).total_seconds()
