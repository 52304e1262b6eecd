"""The real trackers, each writing to a local folder."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import warm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treadle
from treadle.runtime import trackers

pytestmark = pytest.mark.slow

KEY = "q7Zr2mWx91LbT4vc"
# It has runs of its own open, and a secret on its command line.
CALLER = """
import sys, trackio, treadle, wandb
wandb.init(project="callers")
trackio.init(project="callers")
options = {{"digits": {{"api_key": sys.argv[2]}}}}
treadle.train(**{settings!r}, reward_options=options, eval_data=["x"], log_to="tensorboard,wandb,trackio")
treadle.resume("run", steps=4, on_step=lambda line: print(options))
for tracker in (wandb, trackio):
    tracker.log({{"afterwards": 1}})
    tracker.finish()
"""


def test_trackers_get_each_step_of_a_run_and_its_resumption_and_leave_the_callers_runs_alone(
    settings, tmp_path, monkeypatch
):
    for name in ("TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "trackers"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")  # in which W&B gives every new run this id:
    monkeypatch.setenv("WANDB_RUN_ID", "callers")
    Path("reward.py").write_text(
        Path("reward.py").read_text().replace("(completion):", "(completion, api_key):")
    )
    Path("script.py").write_text(CALLER.format(settings=settings))
    warm.run(["script.py", "--api-key", KEY], check=True, timeout=300)
    rewards = {line["step"]: line["reward"] for line in treadle.Run(Path("run")).metrics[1:]}

    board = EventAccumulator("run/tensorboard").Reload()
    assert {event.step: event.value for event in board.Scalars("reward")} == pytest.approx(rewards)
    assert [event.step for event in board.Scalars("eval_reward")] == [0, 3, 4]

    with closing(sqlite3.connect("trackers/treadle.db")) as database:
        logged = [
            (step, json.loads(values))
            for step, values in database.execute("SELECT step, metrics FROM metrics")
        ]
    assert {
        step: values["reward"] for step, values in logged if "reward" in values
    } == pytest.approx(rewards)

    written = b"".join(
        path.read_bytes() for path in Path("run/wandb").glob("offline-run-*/*.wandb")
    )
    assert all(
        repr(reward)[:8].removesuffix(".0").encode() in written for reward in rewards.values()
    )
    assert b"logprob_gap" in written

    (callers,) = Path("wandb").glob("offline-run-*/run-callers.wandb")
    assert b"afterwards" in callers.read_bytes()
    assert b"logprob_gap" not in callers.read_bytes()
    assert not list(Path("run/wandb").glob("*callers"))
    with closing(sqlite3.connect("trackers/callers.db")) as database:
        assert [
            json.loads(values) for (values,) in database.execute("SELECT metrics FROM metrics")
        ] == [{"afterwards": 1}]
    sent = [
        *Path("run/wandb").glob("*/*.wandb"),
        *Path("run/wandb").glob("*/files/*"),
        *Path("trackers").glob("*.db*"),
    ]
    assert [path for path in sent if KEY.encode() in path.read_bytes()] == []


# MLflow reports nothing under CI or pytest anyway, so the script hides both.
MLFLOW_CALLER = """
import json, os, sys, treadle
for name in ("CI", "GITHUB_ACTIONS", "PYTEST_CURRENT_TEST", "MLFLOW_DISABLE_TELEMETRY"):
    os.environ.pop(name, None)
connections = []
def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo":
        connections.append(arguments[0])
        raise OSError("no network")
sys.addaudithook(refuse_the_network)

options = {{"digits": {{"api_key": sys.argv[1]}}}}
treadle.train(**{settings!r}, reward_options=options, log_to="mlflow", inline=True)
import mlflow
with mlflow.start_run(run_name="callers") as callers:
    treadle.resume("run", steps=4)
    assert mlflow.active_run().info.run_id == callers.info.run_id

from treadle.runtime.trackers import MLflow
from contextlib import closing, suppress
from pathlib import Path
Path("broken").mkdir()
with suppress(ValueError), closing(MLflow(Path("broken"), {{}}, 0)) as tracker:
    tracker.log(1, {{"pass@1": 0.5, "reward/../a b?": 2}})
    raise ValueError

client = mlflow.MlflowClient()
entries = client.search_runs([client.get_experiment_by_name("treadle").experiment_id])
found = {{
    "connections": connections,
    "has_telemetry": mlflow.telemetry.get_telemetry_client() is not None,
    "callers": client.get_run(callers.info.run_id).data.metrics,
    "entries": [
        entry.data.to_dictionary() | {{
            "name": entry.info.run_name,
            "status": entry.info.status,
            "rewards": [(m.step, m.value) for m in client.get_metric_history(entry.info.run_id, "reward")],
        }}
        for entry in entries
    ],
}}
Path("found.json").write_text(json.dumps(found))
"""


def test_mlflow_has_one_entry_for_a_run_and_its_resumption_and_reports_to_nobody(
    settings, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    Path("reward.py").write_text(
        Path("reward.py").read_text().replace("(completion):", "(completion, api_key):")
    )
    Path("script.py").write_text(MLFLOW_CALLER.format(settings=settings))
    warm.run(["script.py", KEY], check=True, timeout=300)
    found = json.loads(Path("found.json").read_text())
    broken, entry = sorted(found["entries"], key=lambda entry: entry["name"])

    lines = treadle.Run(Path("run")).metrics
    assert sorted(entry["rewards"]) == [[line["step"], line["reward"]] for line in lines]
    assert len(lines) == 4
    assert (entry["name"], entry["status"]) == ("run", "FINISHED")
    assert (entry["params"]["steps"], entry["tags"]["resumed.steps"]) == ("3", "4")
    assert KEY.encode() not in Path("mlflow.db").read_bytes()
    assert (broken["status"], broken["metrics"]) == ("FAILED", {"pass_1": 0.5, "reward/_/a b_": 2})
    assert (found["connections"], found["has_telemetry"], found["callers"]) == ([], False, {})


def test_tensorboard_forgets_the_steps_that_a_run_went_back_on():
    for next_step, stop, value in [(0, 5, 1.0), (3, 4, 2.0)]:
        with closing(trackers.TensorBoard(Path("run"), {}, next_step)) as board:
            for step in range(next_step, stop):
                board.log(step, {"reward": value})
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("reward")
    assert [(event.step, event.value) for event in logged] == [(0, 1), (1, 1), (2, 1), (3, 2)]


def test_a_new_run_at_an_old_path_is_a_new_entry():
    (run := Path("run")).mkdir()
    first = trackers.tracker_id(run)
    assert trackers.tracker_id(run.rename("moved")) == first
    run.mkdir()
    assert trackers.tracker_id(run) != first
