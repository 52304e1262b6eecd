"""Numbers that stand for a missing reading, and rare true values that must stay."""

import numpy as np
import pandas as pd
import pytest

from treadle.cli.main import main
from treadle.control.logs.reading import read_log
from treadle.control.logs.sentinels import find_sentinels
from treadle.control.settings import LogSettings

PRESSURES = np.linspace(350, 450, 200)
COLUMNS = {"observation": ["PT-1.PV"], "action": ["PIC-1.OP"], "terminated": []}


def with_twice(values, value):
    values = np.array(values, float)
    values[[50, 120]] = value
    return values


@pytest.mark.parametrize("usual", [PRESSURES, np.full(200, 50)])
@pytest.mark.parametrize("value", [-9999, 9999.9, -999.25, 65535, -32768, 1e30, -3.4e38])
def test_a_sentinel_is_found(usual, value):
    assert np.flatnonzero(find_sentinels(with_twice(usual, value))).tolist() == [50, 120]


@pytest.mark.parametrize(
    "values",
    [
        with_twice(np.zeros(200), 9999),  # a sparse bonus
        with_twice(np.ones(200), 65535),  # a flag
        with_twice(PRESSURES, 250_000),  # a rare large value
        with_twice(PRESSURES, -10_000),
        with_twice(50 * PRESSURES, 9999),  # one that is near the others
        np.append(PRESSURES, np.full(50, 9999)),  # a range finder that often sees nothing
        np.full(200, -9999.0),
    ],
)
def test_a_true_value_stays(values):
    assert not find_sentinels(values).any()


def table():
    return {
        "time": np.arange(200),
        "PT-1.PV [kPa]": with_twice(PRESSURES, -9999),
        "PIC-1.OP [%]": np.linspace(20.5, 80, 200),
        "reward": np.where(np.arange(200) == 7, -9999, -PRESSURES / 100),
    }


@pytest.mark.parametrize("clock", [["time"], []])
def test_a_sentinel_is_a_bad_cell_unless_it_is_a_reward_or_is_to_be_kept(clock):
    settings = {"data": table(), "columns": COLUMNS | {"time": clock}}
    log = read_log(LogSettings(**settings), None, (), imitates=False)
    assert log.fragment.observations["observation"].min() == 350
    assert log.fragment.rewards.min() == -9999
    assert len(log.stretches) == 3
    assert (settings["data"]["PT-1.PV [kPa]"] == -9999).sum() == 2

    kept = read_log(LogSettings(**settings, keep_sentinels=True), None, (), imitates=False)
    assert kept.fragment.observations["observation"].min() == -9999


def test_check_names_the_sentinels_and_gives_each_columns_range(tmp_path, capsys):
    data = tmp_path / "log.csv"
    pd.DataFrame(table()).to_csv(data, index=False)
    assert main(["check", "--data", str(data)]) == 2
    assert "If it is a machine's log" in capsys.readouterr().err

    columns = ["observation=PT-1.PV", "action=PIC-1.OP", "terminated=[]"]
    flags = [word for column in columns for word in ("--set", f"columns.{column}")]
    assert main(["check", "--data", str(data), "--algorithm", "iql", *flags]) == 0
    printed = capsys.readouterr().out
    assert "missing values: 2 where 'PT-1.PV [kPa]' is '-9999.0'" in printed
    assert "PT-1.PV [kPa]: 350 to 450" in printed
    assert "PIC-1.OP [%]: 20.5 to 79.701" in printed
    assert "pt_1" not in printed
