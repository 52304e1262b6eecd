"""Reads a column of times, in the forms that loggers, databases and spreadsheets write."""

import datetime
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import dateutil.parser
import numpy as np
import pyarrow
import pyarrow.compute

from treadle.control.logs.row_errors import Place, refuse_rows
from treadle.control.logs.tables import DATETIME_KIND, TIME_KINDS, LogTable, dtype_kind
from treadle.tasks.data.cells import is_blank, matches
from treadle.tasks.data.decimals import as_floats

DAY = 86400.0  # seconds
DAY_FIRST = "day first"
MONTH_FIRST = "month first"
EPOCH = datetime.datetime(1970, 1, 1)
# Numbers in this range, from 1985 on, are Unix times. So are 1,000 times them, and so on.
EARLIEST_UNIX_TIME = 5e8
LATEST_UNIX_TIME = 5e9
# Times of day are in order if more than this share of them moves in one direction.
ORDERED_SHARE = 0.75

# The standard form is a date, a time of day, or a date and then a time of day.
STANDARD_TIME = (
    r"(?i)^\s*(?P<date>[^:]*?)[\sT,_]*"
    r"(?:(?P<hour>\d+):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"[\s\p{Zs}]*(?P<half>[AP]M)?"
    r"\s*(?P<zone>[A-Z]*\s*(?:[-+]\d\d?(?::?\d\d)?)?))?\s*$"
)
# Each field of a cell that does not match it has this text.
UNMATCHED = "?"

COMPACT_TIME = r"((?:19|20)\d\d[01]\d[0-3]\d)[-T_ ]?([0-2]\d)([0-5]\d)"
COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
ANY_DATE = r"(\d{1,4}[-./]\d\d?[-./]\d{1,4})"
# These are other forms, each with the replacement that makes it the standard one.
RESPELLINGS = {
    COMPACT_TIME + r"([0-5]\d)(Z?)": r"\1 \2:\3:\4\5",  # 20240131T235959
    COMPACT_TIME: r"\1 \2:\3",  # 202401312359
    ANY_DATE + r"[-T_ ](\d\d?)[-.](\d\d)[-.](\d\d)(.*)": r"\1 \2:\3:\4\5",  # 2024-01-31_23-59-59
    r"(.*\d:\d\d:\d\d):(\d{3})": r"\1.\2",  # 23:59:59:500
    r"(\d\d?:[\d:.]+(?: [AP]M)?),? " + ANY_DATE: r"\2 \1",  # 23:59:59 31/01/2024
    r"(\pL{3} \pL{3} +\d\d?) (\d\d:.*) (\d{4})": r"\1 \3 \2",  # Wed Jan 31 23:59:59 2024
    r"(.* [-+]\d{4}) [A-Z]+": r"\1",  # 23:59:59 +0100 CET
    r"(\d{4})年(\d\d?)月(\d\d?)日(.*)": r"\1-\2-\3 \4",
}
# This matches a date that ends in its year, such as 01/02/2024, whose day may come first or second.
YEAR_LAST_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d\d|\d{4})")
# Any other date has a year of four digits, or a month that is a word.
UNAMBIGUOUS_DATE = re.compile(r"\d{4}|\d.*[^\W\d]{3}.*\d")

# These are hours ahead of UTC. Only their differences within one log matter, so a name that several
# countries use does no harm.
ZONE_OFFSETS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "BST": 1, "WET": 0, "WEST": 1},
    **{"CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3},
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"IST": 5, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9},
    **{"AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}
TIME_REMEDY = (
    "Write times as 2024-01-31 23:59:59 or as numbers, "
    "or keep the rows as they stand with --set columns.time=[]"
)


class Times(NamedTuple):
    """The time of each row of a table."""

    # `01/02/2024` can be read in two ways. This has each way that suits all rows, as [rows].
    readings: dict[str, np.ndarray]
    # Dated times are moments in history. Other times may start again with each episode.
    is_dated: bool
    # Otherwise the unit is unknown.
    in_seconds: bool

    @classmethod
    def unambiguous(cls, values: np.ndarray, *, is_dated: bool, in_seconds: bool = True) -> "Times":
        """Return times that are the same in both readings."""
        return cls({DAY_FIRST: values, MONTH_FIRST: values}, is_dated, in_seconds)

    @property
    def first_reading(self) -> np.ndarray:
        """Return one of the readings, for questions where it does not matter which."""
        return next(iter(self.readings.values()))


def time_label(names: Sequence[str]) -> str:
    """Return the time's one or two columns as a message names them."""
    return " and ".join(f"'{name}'" for name in names)


def looks_like_dates(name: str, cells: Any) -> bool:
    """Say whether a column starts with moments in history."""
    if dtype_kind(cells) == DATETIME_KIND:
        return True
    texts = _as_texts(cells[:2])
    date = r"\d{1,4}(-\w{1,3}-|/\w{1,3}/|\.\d\d\.)\d{2,4}"
    if matches(texts, rf"{date}[ T,]+\d\d?:\d\d.*").any():
        return True
    # A bare date or number that is the same in both rows labels the log, and does not order it.
    if len(texts.unique()) <= 1:
        return False
    if "time" in name and matches(texts, r"1\d{9}(\d{3})*(\.\d+)?").all():
        return True
    return bool(matches(texts, date).all())


def read_times(table: LogTable, names: Sequence[str]) -> Times | None:
    """Read one column of times, or one of dates and one of times of day.

    Return None if no cell is a time. If only some are, the first of the others is refused.
    """
    if len(names) > 1 and not _are_date_and_time_of_day(table, names):
        names = names[1:]
    label = time_label(names)
    missing_message = f"{label} is missing. Fill it in, or remove the row."

    cells = table.columns[names[0]]
    if len(names) == 1 and dtype_kind(cells) in TIME_KINDS:
        values = np.asarray(cells)
        refuse_rows(table.place, np.isnat(values), missing_message)
        return _from_numpy_times(values, is_dated=dtype_kind(cells) == DATETIME_KIND)

    texts = _joined_texts(table, names)
    times = _from_texts(texts, table.place)
    # This is [readings, rows].
    is_unread = np.isnan(np.array(list(times.readings.values())))
    is_no_time = is_unread.all(axis=0)
    if is_no_time.all():
        return None
    is_missing = is_blank(texts) | matches(texts, "nan|nat|none")
    refuse_rows(table.place, is_missing, missing_message)
    refuse_rows(
        table.place,
        is_no_time,
        lambda row: f"{label} is {texts[row].as_py()[:60]!r}, which is no time. {TIME_REMEDY}",
    )
    return _with_complete_readings(times, table.place, label)


def _are_date_and_time_of_day(table: LogTable, names: Sequence[str]) -> bool:
    """Say whether two columns make one time, going by their first row."""
    date_name, time_name = names
    if not matches(_as_texts(table.columns[time_name][:1]), r"\d\d?:\d\d.*").all():
        return False
    # A day's number or name is no date.
    return not matches(_as_texts(table.columns[date_name][:1]), r"\d{1,4}|\pL+").all()


def _joined_texts(table: LogTable, names: Sequence[str]) -> pyarrow.ChunkedArray:
    """Return each row's time as one text."""
    for name in names:
        table.refuse_faults(name)
    if len(names) == 1:
        return _as_texts(table.columns[names[0]])
    dates, times_of_day = [_as_texts(table.columns[name]) for name in names]
    # A spreadsheet stores a date as its midnight.
    dates = pyarrow.compute.replace_substring_regex(dates, r"[ T]00:00(:00)?(\.0+)?$", "")
    return pyarrow.compute.binary_join_element_wise(dates, times_of_day, " ")


def _with_complete_readings(times: Times, place: Place, label: str) -> Times:
    """Keep the readings that suit every row. One `31/01/2024` rules out that the month is first."""
    complete = {}
    for date_order, values in times.readings.items():
        if not np.isnan(values).any():
            complete[date_order] = values
    if not complete:
        refuse_rows(
            place,
            np.isnan(times.readings[DAY_FIRST]),
            f"{label} has the month first here, and elsewhere the day. {TIME_REMEDY}",
        )
    return times._replace(readings=complete)


def _as_texts(cells: Any) -> pyarrow.ChunkedArray:
    if isinstance(cells, pyarrow.ChunkedArray):
        return cells
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "iuf":
        return pyarrow.chunked_array([pyarrow.array(cells).cast(pyarrow.string())])
    return pyarrow.chunked_array([[_as_utf8(cell) for cell in cells]], pyarrow.string())


def _as_utf8(cell: Any) -> bytes:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    return str(cell).encode(errors="replace")


def _from_numpy_times(values: np.ndarray, *, is_dated: bool) -> Times:
    durations = values - np.datetime64(EPOCH) if is_dated else values
    return Times.unambiguous(durations / np.timedelta64(1, "s"), is_dated=is_dated)


def _from_texts(texts: pyarrow.ChunkedArray, place: Place) -> Times:
    """Read texts as numbers, as times of day, or as dates. A cell that is no time becomes NaN."""
    texts = _in_standard_form(texts)
    numbers = as_floats(texts)
    is_number = np.isfinite(numbers)
    if is_number.mean() >= 0.5 and not matches(texts, COMPACT_DATE).all():
        return _from_numbers(np.where(is_number, numbers, np.nan))

    fields = pyarrow.compute.extract_regex(texts, STANDARD_TIME)
    clock = _seconds_since_midnight(fields)
    has_date = _parse_field(fields, "date", bool)
    if not has_date.any():
        return Times.unambiguous(_count_past_midnight(clock), is_dated=False)

    # An unreadable time is the more basic fault, and the caller names it.
    if not np.isnan(clock).any():
        has_zone = _parse_field(fields, "zone", lambda text: bool(text.strip()))
        refuse_rows(
            place,
            has_zone != has_zone[0],
            f"only some of the times have a time zone. {TIME_REMEDY}",
        )
    readings = {
        DAY_FIRST: clock + _parse_field(fields, "date", partial(_parse_date, day_first=True)),
        MONTH_FIRST: clock + _parse_field(fields, "date", partial(_parse_date, day_first=False)),
    }
    return Times(readings, is_dated=True, in_seconds=True)


def _in_standard_form(texts: pyarrow.ChunkedArray) -> pyarrow.ChunkedArray:
    """Apply each respelling that suits the first row to all rows."""
    for pattern, replacement in RESPELLINGS.items():
        if matches(texts[:1], pattern).all():
            whole_cell = rf"^\s*{pattern}\s*$"
            texts = pyarrow.compute.replace_substring_regex(texts, whole_cell, replacement)
    return texts


def _from_numbers(numbers: np.ndarray) -> Times:
    """Recognise Unix times, in seconds down to nanoseconds.

    Other numbers stay as they are. Only order and spacing matter, so any unit will do.
    """
    median = np.nanmedian(numbers)
    for per_second in (1, 1e3, 1e6, 1e9):
        if EARLIEST_UNIX_TIME < median / per_second < LATEST_UNIX_TIME:
            return Times.unambiguous(numbers / per_second, is_dated=True)
    return Times.unambiguous(numbers, is_dated=False, in_seconds=False)


def _parse_field(
    fields: pyarrow.ChunkedArray, name: str, parse: Callable[[str], float]
) -> np.ndarray:
    """Parse one field of each row. It has few distinct values, and each is parsed only once."""
    texts = pyarrow.compute.struct_field(fields, name).fill_null(UNMATCHED)
    encoded = texts.combine_chunks().dictionary_encode()
    distinct_values = np.array([parse(text) for text in encoded.dictionary.to_pylist()])
    return distinct_values[encoded.indices.to_numpy()]


def _seconds_since_midnight(fields: pyarrow.ChunkedArray) -> np.ndarray:
    """Return each row's time of day in UTC. A date without a time of day gives 0."""
    hours = _parse_field(fields, "hour", _parse_number)
    half_day_start = _parse_field(fields, "half", _parse_half_day)
    is_24_hour_clock = np.isnan(half_day_start)
    hours = np.where(is_24_hour_clock, hours, hours % 12 + half_day_start)
    utc_hours = hours - _parse_field(fields, "zone", _parse_zone)
    minutes = _parse_field(fields, "minute", _parse_number)
    seconds = _parse_field(fields, "second", _parse_number)
    return 3600 * utc_hours + 60 * minutes + seconds


def _count_past_midnight(clock: np.ndarray) -> np.ndarray:
    """Let times of day go on counting when the day changes, if they are in order either way."""
    spacings = np.diff(clock)
    if len(spacings) == 0 or np.isnan(clock).any():
        return clock
    # A time such as 25:00:00 is a duration, which does not start again.
    if clock.max() >= DAY:
        return clock
    rising_share = (spacings >= 0).mean()
    falling_share = (spacings <= 0).mean()
    if max(rising_share, falling_share) > ORDERED_SHARE:
        return np.unwrap(clock, period=DAY)
    return clock


def _parse_number(text: str) -> float:
    if text == UNMATCHED:
        return np.nan
    if not text:
        return 0.0
    return float(text.replace(",", "."))


def _parse_half_day(text: str) -> float:
    """Return the hour at which AM or PM begins, or NaN for any other text."""
    return {"am": 0, "pm": 12}.get(text.lower(), np.nan)


def _parse_zone(text: str) -> float:
    """Return the hours ahead of UTC for a zone such as `Z`, `CET`, `+01:00` or `UTC+1`."""
    zone = re.fullmatch(r"([A-Z]*)\s*(?:([-+])(\d\d?):?(\d\d)?)?", text.strip().upper())
    if not zone:
        return np.nan
    name, sign, hours, minutes = zone.groups()
    if not sign:
        return ZONE_OFFSETS.get(name or "UTC", np.nan)
    offset = int(hours) + int(minutes or 0) / 60
    return -offset if sign == "-" else offset


def _parse_date(text: str, *, day_first: bool) -> float:
    """Return the Unix time of a date's start, or NaN if it cannot be read in this order."""
    text = text.strip()
    year_last = YEAR_LAST_DATE.fullmatch(text)
    try:
        if year_last:
            date = _year_last_date(year_last, day_first=day_first)
        elif UNAMBIGUOUS_DATE.search(text):
            date = dateutil.parser.parse(text, default=EPOCH, ignoretz=True)
        else:
            return np.nan
    except (ValueError, OverflowError):
        return np.nan
    return (date - EPOCH).total_seconds()


def _year_last_date(match: re.Match[str], *, day_first: bool) -> datetime.datetime:
    first, separator, second, year_text = match.groups()
    year = int(year_text)
    if len(year_text) == 2:
        year += 2000
    # Those who write dates with dots put the day first.
    if day_first or separator == ".":
        return datetime.datetime(year, month=int(second), day=int(first))
    return datetime.datetime(year, month=int(first), day=int(second))
