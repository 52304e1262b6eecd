import os
import shutil
from pathlib import Path

import pytest
import torch

from treadle import UserError
from treadle.runtime.storage.checkpoints import Checkpoints
from treadle.runtime.storage.episodes import EpisodeLog, EpisodeRecord
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.step_log import StepLog
from treadle.runtime.weights import Weights


def test_a_complete_checkpoint_exists_whichever_write_fails(tmp_path, monkeypatch):
    def save(checkpoints, step):
        checkpoints.save(
            {"step": step},
            lambda folder: [(folder / n).write_text(str(step)) for n in "ab"],
            keep=1,
        )

    def attempt(failing_call):
        checkpoints, calls = Checkpoints(tmp_path / str(failing_call)), []
        save(checkpoints, 1)

        def faulty(real):
            def call(*args, **kwargs):
                calls.append(real)
                if len(calls) > failing_call:  # as after a kill, nothing works from then on
                    raise OSError("No space left on device")
                return real(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for owner, name in (
                (Path, "write_text"),
                (Path, "rename"),
                (os, "fsync"),
                (shutil, "rmtree"),
            ):
                patch.setattr(owner, name, faulty(getattr(owner, name)))
            try:
                save(checkpoints, 2)
            except OSError:
                return checkpoints
        return None

    survivors = set()
    for failing_call in range(100):
        checkpoints = attempt(failing_call)
        if checkpoints is None:
            break
        for checkpoint in checkpoints.all():
            step = checkpoints.state(checkpoint)["step"]
            assert (checkpoint / "a").read_text() == (checkpoint / "b").read_text() == str(step)
        survivors.add(checkpoints.latest().name)
        save(checkpoints, 3)
        assert [path.name for path in checkpoints.all()] == ["step-000003"]
    assert survivors == {"step-000001", "step-000002"}


def test_the_step_log_is_strict_json_and_survives_a_torn_line(tmp_path):
    log = StepLog(tmp_path / "log")
    log.append({"step": 1, "grad_norm": float("nan")})
    log.extend_last({"step": 1, "grad_norm": float("nan")}, {"eval_reward": 0.5})
    log.append({"step": 2})
    with log.path.open("a") as file:
        file.write('{"step": 3, "rew')
    assert [line["step"] for line in log.read()] == [1, 2]
    log.rewind(1)
    assert log.path.read_text() == '{"step": 1, "grad_norm": null, "eval_reward": 0.5}\n'


def test_only_the_newest_episodes_are_kept_and_their_text_stays_text(tmp_path):
    log, text = EpisodeLog(tmp_path / "episodes.db"), "'); DROP TABLE episodes; --"
    for step in range(5):
        log.add(
            [
                EpisodeRecord(step, "eval", row, 0, 1.0, "finished", text, {"a": 1})
                for row in range(2)
            ],
            keep=3,
        )
    assert [len(log.evaluated(step)) for step in range(5)] == [0, 0, 0, 1, 2]
    expected = EpisodeRecord(4, "eval", 1, 0, 1.0, "finished", text, {"a": 1}, roles=[])
    assert log.evaluated(4)[1] == expected


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        RunFolder(tmp_path).claim(),
        pytest.raises(UserError, match="Another run"),
        RunFolder(tmp_path).claim(),
    ):
        pass


def test_a_published_version_does_not_follow_the_learner():
    weights, tensor = Weights(torch.float32), torch.zeros(2)
    weights.publish(0, {"w": tensor})
    tensor += 1
    assert weights.get().tensors["w"].tolist() == [0, 0]
