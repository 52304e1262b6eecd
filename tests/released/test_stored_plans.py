"""The plans of strategies, the groups that wait and the environments' snapshots survive in a stored checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import runs

import treadle

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture(autouse=True)
def _in_a_copy(monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, "project"))


def stored_text(name):
    (state,) = (FORMAT_1 / "runs" / name).glob("checkpoints/*/state.json")
    return state.read_text()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("strategies", "brief"),
        ("strategies", "witnesses"),
        ("verified", "brief"),
        ("on-policy", "bookmarks"),
    ],
)
def test_the_stored_runs_hold_the_keys_that_a_migration_has_to_read(name, key):
    assert f'"{key}"' in stored_text(name)


def test_a_run_with_strategies_goes_on_with_the_rows_and_the_groups_that_it_had_planned():
    buffer = json.loads(stored_text("strategies"))["buffer"]
    planned = {(plan["row"], plan["epoch"]) for plan in buffer["source"]["strategies"]["out"]}
    run = treadle.resume("runs/strategies", steps=9)
    assert [line["step"] for line in run.metrics] == list(range(1, 10))
    later = [episode for episode in runs.episodes(run) if episode["step"] > 6]
    assert planned <= {(episode["row"], episode["epoch"]) for episode in later}
    assert any(episode["origin"] == "replayed" for episode in later if episode["step"] <= 8)


def test_a_run_with_verified_workers_goes_on_in_one_process():
    run = treadle.resume("runs/verified", steps=5, listen=None, verify=None)
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5]
