"""What `treadle eval` says of a model's errors, against figures that are worked out by hand."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest

import treadle
from treadle.algorithms.classification import Prediction, label_report, look_like_labels
from treadle.cli.main import main
from treadle.runtime.storage.folder import RunFolder

# The classifier says Fruit, Tool and Town to pear, saw and oslo. Three rows expect otherwise.
ROWS = [
    ("pear", "Fruit", "mail"),
    ("pear", "Fruit", "mail"),
    ("pear", "Tool", "chat"),
    ("saw", "Tool", "mail"),
    ("saw", "Tool", "mail"),
    ("saw", "Town", "chat"),
    ("saw", "Town", "chat"),
    ("oslo", "Town", "chat"),
]


@pytest.fixture
def run(classifier):
    shutil.copytree(classifier, "run")
    with Path("test.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "kind", "Channel"])
        writer.writerows(
            [f"{90 + index} {word}", *rest] for index, (word, *rest) in enumerate(ROWS)
        )
    return "run"


def test_the_figures_of_a_classifier():
    pairs = [("a", "a"), ("a", "B."), ("a", "what?"), ("b", "b"), ("b", "c"), ("b", "b")]
    predictions = [Prediction(answer, reply, answer == reply) for answer, reply in pairs]
    report = label_report(predictions, known_labels=["c", "unused"])
    assert [tuple(figures.values()) for figures in report["classes"]] == [
        ("a", 3, 1, 1.0, 1 / 3, 0.5),
        ("b", 3, 3, 2 / 3, 2 / 3, 2 / 3),
        ("c", 0, 1, 0.0, None, 0.0),
    ]
    assert [tuple(each.values()) for each in report["confusions"]] == [
        ("a", "b", 1),
        ("a", None, 1),
        ("b", "c", 1),
    ]
    assert report["macro_f1"] == pytest.approx((0.5 + 2 / 3) / 2)
    assert look_like_labels(["a", "A", "b", "b"])
    assert not look_like_labels(["a", "b", "c", "a"])
    assert not look_like_labels(['{"a": 1}', '{"a": 2}'] * 4)


@pytest.mark.slow
def test_errors_classes_a_breakdown_and_all_rows(run, capsys):
    arguments = ["eval", run, "--data", "test.csv", "--by", "Channel", "--show", "2"]
    assert main([*arguments, "--out", "rows.csv", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["reward"], result["wrong_rows"]) == (5 / 8, 3)
    assert [(error["place"], error["answer"], error["reply"]) for error in result["errors"]] == [
        ("test.csv, line 4", "Tool", "Fruit"),
        ("test.csv, line 7", "Town", "Tool"),
    ]
    classes = result["labels"]["classes"]
    assert [(each["precision"], each["recall"]) for each in classes] == [
        (2 / 3, 1),
        (2 / 4, 2 / 3),
        (1, 1 / 3),
    ]
    assert [(part["value"], part["reward"]) for part in result["by"]["Channel"]] == [
        ("chat", 1 / 4),
        ("mail", 1),
    ]
    with Path("rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["Channel"] for row in rows] == [channel for *_, channel in ROWS]
    assert [row["is_right"] == "true" for row in rows] == [
        row["reply"] == row["kind"] for row in rows
    ]

    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert "Town taken for Tool   2" in text
    assert "expected  Tool\n    reply     Fruit" in text

    stored = RunFolder(Path(run)).later_evaluations
    first, _ = stored.names()
    summary = stored.summary(first)
    assert (summary["step"], summary["scored_on"]) == (150, "test.csv")
    assert summary["result"]["reward"] == 5 / 8
    assert [row["reply"] for row in stored.rows(first)] == [row["reply"] for row in rows]


@pytest.mark.slow
def test_mistakes_are_refused_before_the_model_is_loaded(run, monkeypatch):
    monkeypatch.setattr("treadle.domains.language.scoring._load_model", None)
    mistakes = {
        "Did you mean 'channel'": {"by": "chanel"},
        "exists already": {"out": "test.csv"},
        "there is no folder": {"against": "./gone"},
    }
    for message, settings in mistakes.items():
        with pytest.raises(treadle.UserError, match=message):
            treadle.evaluate(run, data="test.csv", **settings)


@pytest.mark.slow
def test_numbers_are_broken_down_in_ranges(model_folder):
    rows = [{"prompt": "a", "size": size} for size in [*range(20), None]]
    result = treadle.evaluate(
        model_folder, data=rows, reward=lambda size: size or 0, by="size", max_tokens=1, inline=True
    )
    assert [(part["value"], part["reward"]) for part in result["by"]["size"]] == [
        ("0 to 3", 1.5),
        ("4 to 7", 5.5),
        ("8 to 11", 9.5),
        ("12 to 15", 13.5),
        ("16 to 19", 17.5),
        ("", 0),
    ]


@pytest.mark.slow
def test_a_run_against_its_base_repeats_its_verdict(run, byte_model, capsys):
    verdict = treadle.Run(Path(run)).verdict
    assert main(["eval", byte_model, run, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["rows"] == verdict["rows"]
    assert result["comparison"]["before"] == verdict["before"]
    assert result["comparison"]["gain"] == verdict["gain"]
    assert result["comparison"]["no_label_before"] == verdict["rows"]
    first_reply = RunFolder(Path(run)).episodes.evaluated(0)[0].completion
    assert first_reply in [change["reply_before"] for change in result["comparison"]["fixed"]]

    assert main(["eval", run, byte_model]) == 0
    assert f"{byte_model} is worse than run" in capsys.readouterr().out


@pytest.mark.slow
def test_each_model_keeps_its_prompt_and_loses_its_training_rows(run):
    """The second model's template makes every text end in saw, so it always says Tool."""
    shutil.copytree("run/model", "other")
    usage = json.loads(Path("other/treadle_config.json").read_text())
    usage |= {"prompt_column": None, "prompt_template": "{number} saw"}
    Path("other/treadle_config.json").write_text(json.dumps(usage))
    stored = treadle.Run(Path(run)).path / "recipe.toml"
    table = next(line for line in stored.read_text().splitlines() if line.startswith("data ="))
    trained = list(csv.DictReader(Path(table.split('"')[1]).read_text().splitlines()))
    rows = list(csv.DictReader(Path("test.csv").read_text().splitlines())) + trained
    rows = [{"text": row["text"], "kind": row["kind"], "number": 5} for row in rows]

    result = treadle.evaluate(run, against="other", data=rows, out="both.jsonl", by="kind")
    lines = [json.loads(line) for line in Path("both.jsonl").read_text().splitlines()]
    assert len(lines) == result["rows"] < len(ROWS) + len(trained) / 2
    assert {line["reply_before"] for line in lines} == {"Tool"}
    fixed = sum(line["kind"] == line["reply"] != "Tool" for line in lines)
    comparison = result["comparison"]
    assert (comparison["fixed_rows"], comparison["broken_rows"]) == (fixed, 1)
    assert comparison["broken"][0]["prompt"] == "92 pear"
    # Agresti and Min's interval.
    count = len(lines) + 2
    centre = (fixed - 1) / count
    reach = 1.96 * math.sqrt(fixed + 2 - (fixed - 1) ** 2 / count) / count
    assert comparison["gain"]["interval"] == pytest.approx(
        (centre - reach, centre + reach), abs=1e-4
    )
    assert {part["value"]: part["gain"]["mean"] > 0 for part in result["by"]["kind"]} == {
        "Fruit": True,
        "Tool": False,
        "Town": True,
    }


@pytest.mark.slow
def test_a_second_run_gets_neither_the_first_ones_template_nor_its_own_reward(classifier):
    Path("reward.py").write_text(
        "def paid(completion, answer, bonus=0.0):\n    return (completion == answer) + bonus\n"
    )
    rows = [{"prompt": f"{number} pear", "answer": "Fruit"} for number in range(90, 98)]
    shutil.copytree(classifier / "model", "start")
    Path("start/treadle_config.json").unlink()
    settings = {"model": "start", "data": rows[:4], "reward": "reward.py:paid", "max_tokens": 8}
    settings |= {"steps": 1, "lr": 0, "inline": True, "dtype": "float32"}
    treadle.train(**settings, reward_options={"paid": {"bonus": 0.4}}, out="plain")
    treadle.train(**settings, prompt_template="{prompt} saw", out="templated")

    result = treadle.evaluate("templated", against="plain", data=rows[4:], max_tokens=9)
    assert (result["comparison"]["before"]["mean"], result["reward"]) == (1, 0)
    stored = RunFolder(Path("templated")).later_evaluations
    assert stored.summary(stored.names()[0])["scored_on"] == "rows from Python, with max_tokens 9"
