"""A historian's export as it is: bad cells, modes, no rewards, past values and uneven steps."""

import tomllib
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from runs import warned

import treadle
from treadle import UserError
from treadle.cli.main import main
from treadle.control.learners.replay import Transitions
from treadle.control.logs.reading import read_log
from treadle.control.settings import LogSettings
from treadle.launch.using import rows_as_read

START = datetime(2031, 3, 2)
COLUMNS = {"observation": ["TT-1.PV"], "action": ["TIC-1.OP"]}
QUICK = {"hidden": [8], "steps": 2, "updates_per_step": 2, "minibatch_size": 8}
REWARD_FILE = "def reward(row, next_row):\n    return next_row['TT-1.PV'] - row['Price']\n"


def export(count=12, seconds=None, **cells):
    """Row i has the temperature i, the power 100.5 + i and the price 1000 i."""
    seconds = 10 * np.arange(count) if seconds is None else seconds
    rows = np.arange(len(seconds))
    table = pd.DataFrame(
        {
            "Timestamp": [START + timedelta(seconds=float(second)) for second in seconds],
            "TT-1.PV [°C]": rows,
            "TIC-1.OP [W]": 100.5 + rows,
            "Price": 1000 * rows,
            "Mode": "AUTO",
        }
    ).astype({"TT-1.PV [°C]": object, "Price": object})
    names = {"temperature": "TT-1.PV [°C]", "price": "Price", "mode": "Mode"}
    for name, by_row in cells.items():
        for row, cell in by_row.items():
            table.loc[row, names[name]] = cell
    return table


def saved(table, name="log.csv", **options):
    table.to_csv(name, index=False, **options)
    return name


def read(data, reward=lambda row: 1, columns=COLUMNS, **settings):
    settings = LogSettings(data=data, reward=reward, columns=columns, **settings)
    return read_log(settings, None, (), imitates=False)


def transitions(log, gamma=0.5, n=1):
    return Transitions.of(log.fragment.map(torch.as_tensor), gamma, n)


def starts(log):
    """The row that each transition starts from. Each must lead to the very next one."""
    found = transitions(log)
    seen = found.observations["observation"][:, 0]
    assert (found.next_observations["observation"][:, 0] == seen + 1).all()
    return seen.tolist()


@pytest.mark.parametrize(
    "cell", ["Bad", "I/O Timeout", "", "[-11059] No Good Data", "#DIV/0!", "1.#QNAN", "Off", "???"]
)
def test_a_bad_cell_cuts_the_log_and_every_row_is_accounted_for(cell):
    table = export(temperature={3: cell, 4: cell, 5: cell})
    overlapping = pd.concat([table[:5], table[2:]])[::-1]
    log = read(saved(overlapping, sep=";", decimal=","))
    assert starts(log) == [0, 1, 6, 7, 8, 9, 10]
    assert log.stretches == [slice(0, 2), slice(2, 7)]
    assert log.usual_step == 10
    content = repr(cell) if cell else "empty"
    assert log.left_out == {
        "it repeats another row": 3,
        f"'TT-1.PV [°C]' is {content}": 3,
        "it ends a stretch, so it only shows where the row before led": 2,
    }
    assert len(log) + log.left_out.total() == len(overlapping)


def test_a_file_that_is_mostly_bad_and_a_wrong_column_are_refused():
    with pytest.raises(UserError, match=r"line 2: 'Mode' is 'AUTO', and too many rows"):
        read(saved(export()), columns=COLUMNS | {"observation": ["mode"]})
    both = export(temperature=dict.fromkeys(range(4), "Bad"), price=dict.fromkeys(range(4, 8), ""))
    with pytest.raises(UserError, match=r"too many rows .* 4 where 'Price' is empty"):
        read(saved(both), columns=COLUMNS | {"observation": ["TT-1.PV", "price"]})
    with pytest.raises(UserError, match=r"Most steps .* 8 where the reward needs a cell"):
        read(saved(export(price=dict.fromkeys(range(8), "Bad"))), lambda row: row["price"])
    with pytest.raises(UserError, match=r"line 5: .* is '3 bar'"):
        read(saved(export(temperature={3: "3 bar"})))
    with pytest.raises(UserError, match=r"could be tt_1.pv_.°c. or tt_1.pv_.k.. Add its unit"):
        read(export().assign(**{"TT-1.PV [K]": 0}))


def by_day(table):
    return [saved(table[first : first + 4], f"day-{first}.csv") for first in (0, 4, 8)]


@pytest.mark.parametrize("cell", ["Bad", "Off"])
def test_a_sensor_may_be_dead_for_a_whole_file_among_others(cell):
    dead = dict.fromkeys(range(4, 8), cell)
    assert starts(read(by_day(export(temperature=dead)))) == [0, 1, 2, 8, 9, 10]
    log = read(by_day(export(price=dead)), lambda row: -row["price"])
    assert starts(log) == [0, 1, 2, 3, 8, 9, 10]


def test_ends_of_the_task_that_a_condition_hides_are_told():
    table = export(mode={5: "TRIP"}).assign(terminated=np.arange(12) == 5)
    assert (
        "leaves out 1 row in which the task ends" in read(table, only_rows="mode=auto").warnings[0]
    )


def narrow_export(table):
    """As WinCC writes it: a row for each reading, and a tag that has times of its own."""
    readings = table.melt("Timestamp", var_name="VarName", value_name="VarValue")
    readings["VarValue"] = [str(cell).replace(".", ",") for cell in readings["VarValue"]]
    other_times = table["Timestamp"] + timedelta(seconds=3)
    others = pd.DataFrame({"Timestamp": other_times, "VarName": "Door", "VarValue": "1"})
    readings = pd.concat([readings, others], ignore_index=True).assign(Validity=1)
    readings["TimeString"] = readings.pop("Timestamp").dt.strftime("%d.%m.%Y %H:%M:%S")
    return readings


def test_a_row_for_each_reading_gives_the_same_transitions():
    table = export(temperature={3: "I/O Timeout"}, mode={11: "MAN"})
    settings = {"reward": lambda row: row["price"], "only_rows": "mode=auto"}
    shuffled = narrow_export(table).sample(frac=1, random_state=0)
    log = read(saved(shuffled, sep=";"), **settings)
    assert log.sha256 == read(table, **settings).sha256
    assert "60 readings are joined into 12 rows" in log.warnings[0]


def test_a_reading_that_is_missing_doubled_or_of_bad_quality_is_a_bad_cell():
    readings = narrow_export(export())
    readings.loc[8, "Validity"] = 0
    readings = pd.concat([readings.drop(2), readings[5:6].assign(VarValue="55"), readings[10:11]])
    data = saved(readings, sep=";")
    assert starts(read(data, only_rows="validity=1")) == [0, 3, 6, 9, 10]
    assert '--only-rows "Validity=1"' in read(data).warnings[0]
    with pytest.raises(UserError, match=r"has no column 'tic_2\.op'.* It has: tt_1\.pv"):
        read(data, columns=COLUMNS | {"action": ["TIC-2.OP"]})


@pytest.mark.parametrize("order", [1, -1])
def test_changes_of_the_clock_make_no_false_transition(order):
    minutes = [0, 20, 40, 120, 140, 160, 180, 200, 160, 180, 200, 220]
    table = export(seconds=60 * np.array(minutes))[::order]
    assert sorted(starts(read(saved(table)))) == [0, 1, 3, 4, 5, 6, 8, 9, 10]


def test_a_switchs_states_are_numbers():
    table = export(5).assign(pump=["On", "OFF", "Bad", "on", "on"])
    log = read(saved(table), columns=COLUMNS | {"observation": ["TT-1.PV", "pump"]})
    assert transitions(log).observations["observation"].tolist() == [[0, 1], [3, 1]]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ("mode=auto", [0, 1, 6, 7, 8, 9, 10]),
        ("Mode != man", [0, 1, 5, 6, 7, 8, 9, 10]),
        ("mode=auto|cascade,price<9000", [0, 1, 5, 6, 7]),
        (["TT-1.PV>=8"], [8, 9, 10]),
        ("price=0|1e3", [0]),
    ],
)
def test_rows_that_fail_a_condition_are_left_out_whatever_they_hold(conditions, expected):
    table = export(mode={3: "MAN", 4: "MAN", 5: "CASCADE"}, temperature={3: "3.0.0"})
    log = read(saved(table), only_rows=conditions)
    assert starts(log) == expected
    assert len(log) + log.left_out.total() == 12


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("auto", "'auto' is no condition"),
        ("mod=auto", "Did you mean 'mode'"),
        ("mode>auto", "must be followed by a number"),
        ("mode=aut", "No row of data is left: 12 where only_rows asks for mode=aut"),
    ],
)
def test_a_wrong_condition_is_named(condition, words):
    with pytest.raises(UserError, match=words):
        read(export(), only_rows=condition)


def test_a_reward_sees_the_row_of_the_action_and_the_row_that_it_led_to():
    table = export(seconds=[0, 10, 20, 30, 90, 100, 110], mode={1: "MAN"})
    data = [saved(table[3:][::-1], "late.csv"), saved(table[:3], "early.csv")]
    log = read(data, lambda row, next_row: row["price"] + next_row["TT-1.PV [°C]"])
    assert log.fragment.rewards[:, 0].tolist() == [1, 1002, 2003, 4005, 5006]
    log = read(data, [lambda row: row["Mode"] == "MAN", lambda row: row["tic-1.op"]])
    assert log.fragment.rewards[:, 0].tolist() == [100.5, 102.5, 102.5, 104.5, 105.5]


def test_a_step_whose_reward_needs_a_bad_cell_is_left_out():
    log = read(saved(export(6, price={2: "Bad"})), lambda row, next_row: max(0, next_row["price"]))
    assert starts(log) == [0, 2, 3, 4]
    assert log.stretches == [slice(0, 1), slice(1, 4)]
    assert log.left_out["the reward needs a cell, and 'Price' is 'Bad'"] == 1
    assert "line 3" in log.warnings[-1]


def test_a_reward_never_sees_another_episode():
    table = export(6).assign(terminated=[0, 0, 1, 0, 0, 0], truncated=[0, 0, 0, 0, 0, 1])
    log = read(table, lambda row, next_row: next_row["TT-1.PV"])
    assert log.fragment.rewards[:, 0].tolist() == [1, 2, 2, 4, 5]
    assert log.returns == [5, 9]


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        (lambda row: row["prise"], "line 2: reward: .* Did you mean 'price'"),
        (lambda row: 1 / (row["TT-1.PV"] - 3), "(?s)line 5: the reward .* raised .*ZeroDivision"),
        (lambda row: None, "line 2: the reward lambda returned None"),
        (lambda row: row["mode"], "returned 'AUTO'"),
        (lambda row, action, next_row: 0, r"must take \(row\) or \(row, next_row\)"),
        ("price", "--set columns.reward=price"),
    ],
)
def test_a_wrong_reward_is_named(reward, words):
    with pytest.raises(UserError, match=words):
        read(saved(export()), reward)


def test_previous_values_come_from_the_row_before_and_never_from_across_a_cut():
    table = export(seconds=[0, 10, 20, 30, 90, 100, 110])[::-1]
    log = read(table, columns=COLUMNS | {"observation": ["TT-1.PV", "previous TIC-1.OP"]})
    found = transitions(log)
    assert found.observations["observation"].tolist() == [[1, 100.5], [2, 101.5], [5, 104.5]]
    assert found.next_observations["observation"].tolist() == [[2, 101.5], [3, 102.5], [6, 105.5]]
    assert log.spelled_columns["observation"] == ["TT-1.PV [°C]", "previous TIC-1.OP [W]"]
    with pytest.raises(UserError, match="only the observation can have previous values"):
        read(table, columns=COLUMNS | {"action": ["previous TIC-1.OP"]})


UNEVEN = np.cumsum([0, 10, 5, 20, 30, 10, 4, 600, 6])


def test_uneven_steps_are_discounted_by_their_duration_and_a_rate_is_weighed_by_it():
    log = read(export(seconds=UNEVEN), lambda row: 2)
    durations = np.array([1, 0.5, 2, 3, 1, 0.4, 0.6])
    assert starts(log) == [0, 1, 2, 3, 4, 5, 7]
    assert "for up to 50 s" in log.warnings[-1]
    assert transitions(log).discounts.numpy() == pytest.approx(0.5**durations)
    assert transitions(log).rewards.numpy() == pytest.approx(2 * durations)

    three_steps = transitions(log, n=3)
    assert three_steps.rewards[1] == pytest.approx(1 + 0.5**0.5 * 4 + 0.5**2.5 * 6)
    assert three_steps.discounts[[1, 4]].tolist() == pytest.approx([0.5**5.5, 0.5**1.4])


def test_a_wall_clock_beside_next_observations_discounts_nothing_unless_asked():
    table = export(seconds=UNEVEN).assign(obs=range(9), next_obs=range(1, 10))
    columns = {"action": COLUMNS["action"]}
    assert read(table, columns=columns).durations.tolist() == [1] * 9
    assert read(table, columns=columns, longest_step=50).durations[:3].tolist() == [1, 0.5, 2]


def test_a_column_of_rewards_holds_amounts_unless_it_is_said_to_be_a_rate():
    table = export(seconds=UNEVEN).assign(reward=2, terminated=0)
    assert read(table, []).fragment.rewards[:3, 0].tolist() == [2, 2, 2]
    assert read(table, [], reward_is_rate=True).fragment.rewards[:3, 0].tolist() == [2, 1, 4]
    assert read(table, reward_is_rate=False).fragment.rewards[:3, 0].tolist() == [1, 1, 1]


def test_a_clocks_missing_row_is_a_gap_unless_longer_steps_are_allowed():
    table = export(seconds=[0, 10.1, 19.9, 40, 50, 80, 90])
    assert starts(read(table)) == [0, 1, 3, 5]
    assert (read(table).durations == 1).all()
    assert read(table, longest_step=25).durations == pytest.approx([1, 1, 2, 1, 1], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["iql", "rebrac"])
def test_a_steady_rate_is_worth_what_its_uneven_steps_add_up_to(algorithm):
    durations = np.tile([1, 0.25, 4], 20)
    table = export(seconds=np.cumsum([0, *10 * durations])).assign(steady=0, power=0.5)
    settings = {"gamma": 0.7, "tau": 0.5, "steps": 8, "updates_per_step": 20, "minibatch_size": 256}
    if algorithm == "iql":
        settings["expectile"] = 0.5
    run = treadle.train(
        data=table,
        algorithm=algorithm,
        columns={"observation": "steady", "action": "power"},
        reward=lambda row: 1,
        action_range=[0, 1],
        **QUICK | settings,
    )
    expected = durations.mean() / (1 - (0.7**durations).mean())
    assert run.metrics[-1]["value"] == pytest.approx(expected, rel=0.03)


def test_check_accounts_for_the_rows_and_chooses_an_offline_algorithm(capsys):
    Path("reward.py").write_text(REWARD_FILE)
    saved(export(temperature={3: "Bad"}, mode={11: "MAN"}))
    columns = ["--set", "columns.observation=TT-1.PV", "--set", "columns.action=TIC-1.OP"]
    flags = ["--reward", "reward.py:reward", "--only-rows", "mode=auto"]
    assert main(["check", "--data", "log.csv", *columns, *flags]) == 0
    printed = capsys.readouterr().out
    assert "steps of iql" in printed
    assert "Rows left out: 4 of 12" in printed
    assert "1 where 'TT-1.PV [°C]' is 'Bad'" in printed
    assert "1 where only_rows asks for mode=auto" in printed
    rows, _ = rows_as_read(None, {"data": "log.csv", "columns": COLUMNS, "reward": flags[1]})
    assert rows[1]["reward"] == 2 - 1000


@pytest.mark.slow
def test_a_run_of_release_1_0_goes_on_reading_quantities_and_no_times():
    table = export(seconds=UNEVEN).assign(obs=range(9), action=[0, 1, 2] * 3, done=0)
    table["reward"] = table["action"]
    command = {"data": saved(table), "algorithm": "iql", "gamma": 0.5, "out": "run", **QUICK}
    treadle.train(**command, columns={"time": []}, action_range=[0, 2])
    # That release stored neither fingerprints nor a column of times.
    stored = tomllib.loads(Path("run/recipe.toml").read_text())
    del stored["columns"]["time"]
    stored["treadle"].pop("inputs", None)
    Path("run/recipe.toml").write_text(tomli_w.dumps(stored))

    run = treadle.train(**command | {"steps": 3}, resume=True)
    assert run.metrics[-1]["step"] == 3
    assert not run.warnings


@pytest.mark.slow
def test_a_resume_notices_another_reward():
    Path("reward.py").write_text(REWARD_FILE)
    columns = COLUMNS | {"observation": ["TT-1.PV", "previous TIC-1.OP"]}
    treadle.train(
        data=saved(export()), columns=columns, reward="reward.py:reward", out="run", **QUICK
    )
    assert not treadle.resume("run", steps=3).warnings
    Path("reward.py").write_text(REWARD_FILE.replace("] - row", "] + row"))
    assert warned(treadle.resume("run", steps=4), "last ran: reward (reward.py)") == 1
