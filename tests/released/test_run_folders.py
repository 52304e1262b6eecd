"""Runs that a release wrote open, evaluate and resume in every later one. They were made elsewhere, and moved here."""

import json
import shutil
from pathlib import Path

import pytest
import runs
import torch
from safetensors.torch import load_file

import treadle
from treadle.cli.main import main

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).with_name("format-1")
ANSWERS = json.loads((FORMAT_1 / "answers.json").read_text())
METRICS = {
    "reward",
    "episodes",
    "grad_norm",
    "lr",
    "entropy",
    "logprob_gap",
    "step_seconds",
    "staleness_max",
}
each_run = pytest.mark.parametrize("name", ANSWERS)


@pytest.fixture(autouse=True)
def _in_a_copy(monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, "project"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@each_run
def test_it_opens(name):
    run = treadle.Run(Path("runs", name))
    assert [line["step"] for line in run.metrics] == [
        0,
        1,
        2,
        3,
    ]
    assert "Trained 3 steps" in run.summary()
    assert treadle.report(run, "report.html").exists()
    if name != "team":  # whose models are exported one by one
        assert treadle.export(run, "exported", adapter=name in ("adapter", "stages")).exists()


@each_run
def test_it_scores_and_acts_as_it_did(name):
    result, expected = treadle.evaluate(f"runs/{name}"), ANSWERS[name]["figures"]
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    for observation, action in ANSWERS[name]["actions"]:
        assert treadle.load(f"runs/{name}").act(observation).tolist() == pytest.approx(
            action, abs=1e-5
        )


@each_run
def test_it_resumes_from_all_that_it_had_learned(name):
    """At a rate too low to change them, the weights can only have come from the checkpoint."""
    before = treadle.Run(FORMAT_1 / "runs" / name)
    shutil.rmtree(f"runs/{name}/model")
    run = treadle.resume(f"runs/{name}", steps=5, lr=1e-9)
    assert run.metrics[:4] == before.metrics
    assert [line["step"] for line in run.metrics[4:]] == [
        4,
        5,
    ]
    assert all(new.keys() >= before.metrics[2].keys() & METRICS for new in run.metrics[4:])
    # These runs were scored on their own training rows, which is now pointed out.
    unexpected = [
        text for text in run.warnings if "cut off" not in text and "not a held-out one" not in text
    ]
    assert unexpected == []  # such as that the rows have changed
    assert any(line["grad_norm"] for line in run.metrics[4:])
    old, new = (
        {
            (f.relative_to(folder), key): own
            for f in folder.rglob("*.safetensors")
            for key, own in load_file(f).items()
        }
        for folder in (before.model_path, run.model_path)
    )
    learned = [key for key in old if "weight" in key[1]]
    assert learned
    assert all(torch.allclose(old[key], new[key], atol=1e-6) for key in learned)
    if name == "language":
        runs.assert_nothing_lost_or_repeated(run, 8)


@pytest.mark.parametrize("name", ["language", "on-policy"])
@pytest.mark.parametrize(
    "command",
    [
        "resume RUN",
        "eval RUN",
        "export RUN --out exported",
        "serve RUN --port 0",
        "plan RUN",
        "ui RUN --report report.html",
        "merge RUN runs/adapter --out merged",
        "train --env CartPole-v1 --out RUN --resume",
        "train --env CartPole-v1 --model RUN",
        "train --data rows.jsonl --reward reward.py:digits --model RUN",
    ],
)
def test_a_newer_format_is_refused_and_left_alone(name, command, capsys):
    """It need have none of the files that this one has."""
    recipe = Path("runs", name, "recipe.toml")
    recipe.write_text(recipe.read_text().replace("format = 1", "format = 3"))
    recipe.with_name("checkpoints").rename(recipe.with_name("saves"))
    before = contents(".")
    assert main(command.replace("RUN", str(recipe.parent)).split()) == 2
    assert (
        "in format 3, and this version reads format 2. Upgrade Treadle." in capsys.readouterr().err
    )
    assert {
        path: data for path, data in contents(".").items() if "__pycache__" not in path.parts
    } == before
