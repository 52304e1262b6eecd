"""Logs as loggers and spreadsheets export them: with times, gaps, decimal commas and totals."""

import random
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from treadle import UserError
from treadle.control.logs.reading import read_log
from treadle.control.settings import LogSettings

START = datetime(2031, 1, 31, 23, 59, 30)  # so that the log runs into another month
TICKS = [0, 1, 2, 3, 4, 8, 9, 10, 11]  # of ten seconds each. The observation is the tick
PAIRS = [(0, 1), (1, 2), (2, 3), (3, 4), (8, 9), (9, 10), (10, 11)]


def read(data, **columns):
    return read_log(LogSettings(data=data, columns=columns), None, (), imitates=False)


def pairs(data, **columns):
    """Each transition's observation, and the one that it led to."""
    fragment = read(data, **columns).fragment
    (seen,) = fragment.observations.values()
    (finals,) = fragment.finals.values()
    reached = seen[1:, 0, 0].copy()
    reached[fragment.ends[:, 0]] = finals[:, 0]
    return list(zip(seen[:-1, 0, 0].tolist(), reached.tolist(), strict=True))


def frame(ticks=TICKS, **columns):
    actions = [tick % 3 / 4 for tick in ticks]
    return pd.DataFrame(
        {**columns, "obs": ticks, "action": actions, "reward": -1.5, "terminated": 0}
    )


def moments(ticks=TICKS):
    return [START + timedelta(seconds=10 * tick) for tick in ticks]


def saved(table, name="log.csv", **options):
    Path(name).parent.mkdir(exist_ok=True)
    write = {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}[
        Path(name).suffix
    ]
    write(name, index=False, **options)
    return name


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("Timestamp", str),
        ("time", lambda moment: moment.isoformat(timespec="milliseconds") + "Z"),
        ("Zeit", lambda moment: f"{moment:%d.%m.%Y %H:%M:%S}"),
        ("Date/Time", lambda moment: f"{moment:%m/%d/%Y %I:%M:%S %p}"),
        ("logged at", lambda moment: f"{moment:%d-%b-%y %H:%M:%S}"),
        ("time", lambda moment: f"{moment:%H:%M:%S}"),
        ("timestamp", lambda moment: f"{moment:%Y%m%dT%H%M%S}"),
        ("timestamp", lambda moment: f"{moment:%Y-%m-%d_%H-%M-%S}"),
        ("timestamp", lambda moment: f"{moment:%d.%m.%Y %H:%M:%S}:250"),
        ("timestamp", lambda moment: f"{moment:%I:%M:%S %p %d/%m/%Y}"),
        ("timestamp", lambda moment: f"{moment} +0100 CET"),
        (
            "timestamp",
            lambda moment: f"{moment.year}年{moment.month}月{moment.day}日 {moment:%H:%M:%S}",
        ),
        ("timestamp", datetime.ctime),
        (
            "timestamp",
            lambda moment: f"{START + 6 * (moment - START) - timedelta(minutes=1):%Y%m%d%H%M}",
        ),
        ("t_sec", lambda moment: (moment - START).seconds),
        ("millis", lambda moment: (moment - START).seconds * 1000),
        ("ts", lambda moment: int(moment.replace(tzinfo=UTC).timestamp() * 1000)),
        ("event_time", lambda moment: moment.replace(tzinfo=UTC).timestamp()),
        ("Time [s]", lambda moment: (moment - START).total_seconds()),
        ("step", lambda moment: (moment - START).seconds // 10),
        (
            "time",
            lambda moment: moment.replace(tzinfo=UTC).astimezone(
                timezone(timedelta(hours=moment.month))
            ),
        ),
    ],
)
def test_times_in_any_spelling_put_a_log_in_order_and_cut_it_at_its_gap(name, spell):
    table = frame(**{name: [spell(moment) for moment in moments()]})
    assert pairs(saved(table)) == PAIRS
    assert pairs(saved(table[::-1])) == PAIRS
    turned, cut = read("log.csv").warnings
    assert "newest first" in turned
    assert "1 gap" in cut
    assert "line 6" in cut


def test_every_format_has_times():
    table = frame(when=moments())[::-1]
    split = frame(
        date=[moment.date() for moment in moments()], time=[moment.time() for moment in moments()]
    )[::-1]
    files = [
        saved(table, "log.parquet"),
        saved(table, "log.xlsx"),
        saved(split),
        saved(split, "split.xlsx"),
    ]
    for data in (*files, table, table.set_index("when"), table.to_dict("records")):
        assert pairs(data) == PAIRS


def test_the_time_can_be_named_or_ignored():
    table = frame(clock=TICKS, time=range(9))[::-1]
    assert pairs(table, time=["clock"]) == PAIRS
    assert pairs(table, time=[])[:2] == [(11, 10), (10, 9)]


def test_steps_tell_the_gaps_where_a_wall_clock_is_uneven():
    wall_clock = 1.9e9 + np.cumsum([0, 1, 9, 2, 30, 1, 5, 1, 14])
    assert pairs(frame(timestamp=wall_clock, step=TICKS)) == PAIRS
    assert pairs(frame(timestamp=moments(), step=range(9))) == PAIRS


def test_a_column_that_is_only_called_like_a_time_orders_nothing():
    table = frame(list(range(6)), T=[20, 20.5, 21, 20.5, 20, 19.5])
    assert pairs(table) == [(tick, tick + 1) for tick in range(5)]
    assert "taken as they stand" in read(table).warnings[0]


def test_shuffled_jittered_and_repeated_rows_give_the_same_transitions():
    draw = random.Random(0)
    for seed in range(20):
        ticks = sorted(draw.sample(range(60), 52))
        table = frame(ticks, time=moments([tick + draw.uniform(-0.05, 0.05) for tick in ticks]))
        table = pd.concat([table, table.sample(4, random_state=seed)]).sample(
            frac=1, random_state=seed
        )
        assert pairs(table) == [(tick, tick + 1) for tick in ticks if tick + 1 in ticks]


def test_exports_that_overlap_or_continue_each_other_are_one_record():
    table = frame(time=moments())
    saved(table[6:], "exports/a.csv")
    saved(table[1:6][::-1], "exports/b.xlsx")
    saved(table[:3], "exports/c.parquet")
    assert pairs("exports") == PAIRS


def test_a_time_that_starts_again_with_each_episode_mixes_nothing():
    table = frame([0, 1, 2, 10, 11, 12, 20, 21, 22], t=[0, 0.1, 0.2] * 3)
    expected = [(0, 1), (1, 2), (10, 11), (11, 12), (20, 21), (21, 22)]
    assert pairs(table) == expected
    flagged = table.assign(truncated=[0, 0, 1] * 3)
    assert pairs(flagged) == pairs(flagged[::-1]) == expected
    assert read(flagged).returns == [-4.5] * 3
    assert not read(flagged).warnings


def test_machines_that_log_at_the_same_times_are_followed_apart():
    table = frame([0, 10, 1, 11, 2, 12], time=moments([0, 0, 1, 1, 2, 2]), pump=["a", "b"] * 3)
    with pytest.raises(UserError, match=r"columns\.episode=pump"):
        read(table)
    assert pairs(table, episode=["pump"]) == [(0, 1), (1, 2), (10, 11), (11, 12)]


def test_an_hour_that_the_clock_repeats_is_not_shuffled_into_itself():
    minutes = [0, 20, 40, 60, 80, 100, 60, 80, 100, 120, 140]
    table = frame(list(range(11)), time=[START + timedelta(minutes=minute) for minute in minutes])
    assert pairs(table) == [(tick, tick + 1) for tick in range(10) if tick != 5]


def test_a_gap_is_no_end_of_the_task_and_its_episode_has_no_return():
    ticks = [0, 1, 2, 3, 4, 7, 8]
    log = read(frame(ticks, time=ticks).assign(terminated=[0, 0, 1, 0, 0, 0, 1]))
    assert log.fragment.terminated[:, 0].tolist() == [False, False, True, False, False, True]
    assert log.returns == [-4.5]


@pytest.mark.parametrize("cell", ["", "Bad Input", "NaN"])
def test_a_sensors_outage_is_a_gap(cell):
    table = frame(list(range(12)), time=moments(range(12))).astype({"obs": str})
    table.loc[5, "obs"] = cell
    assert pairs(saved(table[::-1])) == [
        (tick, tick + 1) for tick in range(11) if tick not in (4, 5)
    ]
    warning = read("log.csv").warnings[-1]
    assert "Left out 1 row" in warning
    assert "line 8" in warning
    for wrong in (table.drop(columns="time"), table[4:7], table.replace(cell, "5.0.0")):
        with pytest.raises(UserError, match=r"line \d: 'obs' is"):
            read(saved(wrong))
    with pytest.raises(UserError, match="line 7: the task ends here"):
        read(saved(table.assign(terminated=table.index == 5)))


def test_a_first_row_of_bad_cells_is_no_row_of_units():
    table = (
        frame(time=[f"{moment:%b %d %Y %H:%M:%S}" for moment in moments()])
        .astype(str)
        .drop(columns="terminated")
    )
    table.loc[0, ["obs", "action", "reward"]] = "Bad"
    log = read(saved(table), terminated=[])
    assert not any("row of units" in warning for warning in log.warnings)
    assert pairs(saved(table), terminated=[]) == PAIRS[1:]


def test_a_row_of_units_is_no_step():
    units = pd.DataFrame([{"time": "", "obs": "1/min", "action": "m3/h", "reward": "-"}])
    assert pairs(saved(pd.concat([units, frame(time=moments())]))) == PAIRS


def test_uneven_times_do_not_cut_rows_that_say_where_they_led():
    table = frame(list(range(8)), time=moments([0, 1, 1.2, 5, 5.1, 9, 9.4, 30]))
    log = read(table.assign(next_obs=table["obs"] + 1, terminated=[0] * 7 + [1]))
    assert log.returns == [-12]
    assert not log.warnings


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2031-01-01 10:00", "", "2031-01-01 10:02"], "line 3: 'time' is missing"),
        (
            ["2031-01-01 10:00", "soon", "2031-01-01 10:02"],
            "line 3: 'time' is 'soon', which is no time",
        ),
        (["01/02/2031", "02/01/2031", "01/03/2031"], "may have the day or the month first"),
        (
            ["2031-01-01 10:00Z", "2031-01-01 10:01", "2031-01-01 10:02Z"],
            "line 3: only some .* time zone",
        ),
    ],
)
def test_times_that_cannot_be_ordered_are_named(times, message):
    with pytest.raises(UserError, match=message):
        read(saved(frame([0, 1, 2], time=times)))


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["1,5", "-2,25e3", "1,250"], [1.5, -2250, 1.25]),
        (";", ["1.234,5", "2.000", "\u22127"], [1234.5, 2000, -7]),
        ("\t", ["1 234,5", "0,125", "3"], [1234.5, 0.125, 3]),
        (",", ["1,5", "2,5", "3"], [1.5, 2.5, 3]),
        (",", ["1,234.5", "2,000", "1.250"], [1234.5, 2000, 1.25]),
        (",", ["1.250", "2.000", "3"], [1.25, 2, 3]),
    ],
)
def test_numbers_are_read_with_either_decimal_mark(delimiter, cells, expected):
    table = pd.DataFrame({"obs": cells, "action": [0, 1, 0], "reward": 1, "terminated": 1})
    assert [seen for seen, _ in pairs(saved(table, sep=delimiter))] == expected


@pytest.mark.parametrize("name", ["log.csv", "log.xlsx", "log.parquet"])
@pytest.mark.parametrize("label", ["Total", None])
def test_a_row_of_totals_is_no_step(name, label):
    table = frame(time=[str(moment) for moment in moments()])
    totals = pd.DataFrame([{"time": label, **table.sum(numeric_only=True)}])
    assert pairs(saved(pd.concat([table, totals]), name)) == PAIRS
    assert "is a row of totals" in read(name).warnings[0]


def test_a_step_that_is_like_totals_stays():
    at_rest = frame([0] * 5).assign(reward=0)
    flat_out = frame([0, 1, 2, 3, 4]).assign(mode=["auto", "max", "auto", "auto", "max"], action=1)
    for table in (at_rest, flat_out):
        assert len(read(saved(table))) == len(read(table)) == 4


def test_a_log_that_would_not_fit_in_memory_is_refused_unread():
    with Path("log.csv").open("wb") as file:
        file.truncate(psutil.virtual_memory().total // 7)  # a hole, which takes no disk
    with pytest.raises(UserError, match="Rows are kept in memory"):
        read("log.csv")


def test_a_long_table_is_read_across_its_batches():
    values = np.random.default_rng(0).normal(size=(9000, 3)).round(4)
    table = pd.DataFrame(values, columns=["obs", "action", "reward"]).assign(terminated=True)
    assert np.array_equal(
        read(saved(table, sep=";", decimal=",")).fragment.rewards[:, 0], np.float32(values[:, 2])
    )
    table["reward"] = table["reward"].astype(object)
    table.loc[8500, "reward"] = "Bad"
    with pytest.raises(UserError, match="line 8502: 'reward' is 'Bad'"):
        read(saved(table))
