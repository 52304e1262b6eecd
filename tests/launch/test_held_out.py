"""Rows that were trained on are never scored as held out."""

import json
from pathlib import Path

import pytest
import runs
from PIL import Image

import treadle
from treadle.cli.main import main

pytestmark = pytest.mark.slow


def questions(letters):
    return [{"prompt": f"say {letter}", "answer": letter} for letter in letters]


def save(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def rows_used(**settings):
    return treadle.check(**{"reward": "exact", "inline": True} | settings)["rows"]


def play(episode, row):
    return len(episode.chat("go").text)


def test_a_prompt_is_the_same_in_any_case_spacing_and_layout():
    held_out = [
        {"prompt": " SAY  a\n", "answer": "other"},
        {"prompt": [{"role": "user", "content": "say b"}], "answer": "b"},
        {"prompt": "say z", "answer": "z"},
    ]
    report = treadle.check(data=questions("abcde"), eval_data=held_out, reward="exact", inline=True)
    assert report["rows"] == {"train": 3, "eval": 3}
    assert "2 of the 5 rows of data" in report["warnings"][0]


@pytest.mark.parametrize(
    ("trained_with", "scored_with", "is_same"),
    [
        ("Shout.", "shout.", True),
        ("Shout.", "", True),
        ("", "Shout.", True),
        ("Shout.", "Whisper.", False),
    ],
)
def test_only_two_different_system_messages_make_another_prompt(trained_with, scored_with, is_same):
    data = [row | {"system": trained_with} for row in questions("abc")]
    held_out = [row | {"system": scored_with} for row in questions("a")]
    assert rows_used(data=data, eval_data=held_out) == {"train": 2 if is_same else 3, "eval": 1}


def test_a_transcript_teaches_each_of_its_prompts():
    def transcript(*texts):
        return {
            "messages": [
                {"role": ("user", "assistant")[n % 2], "content": text}
                for n, text in enumerate(texts)
            ]
        }

    rendered = {"text": "<|im_start|>user\nsay b<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"}
    data = [
        transcript("say a", "a", "again", "a"),
        rendered,
        transcript("hi", "hello", "say c", "c"),
    ]
    assert rows_used(algorithm="sft", data=data + questions("d"), eval_data=questions("abc")) == {
        "train": 2,
        "eval": 3,
    }


def test_the_same_picture_counts_under_any_name_and_another_does_not():
    for name, colour in {
        "train/1.png": "red",
        "train/2.png": "blue",
        "test/1.png": "green",
        "test/9.png": "blue",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), colour).save(name)
    data = save(
        "train/rows.jsonl",
        [{"prompt": "What?", "answer": "x", "image": f"{n}.png"} for n in (1, 2)],
    )
    held_out = save(
        "test/rows.jsonl", [{"prompt": "What?", "answer": "x", "image": f"{n}.png"} for n in (1, 9)]
    )
    assert rows_used(data=data, eval_data=held_out, image_column="image") == {"train": 1, "eval": 2}
    assert rows_used(data=data, eval_data=held_out, reward=[], task=play) == {"train": 1, "eval": 2}


def test_a_tasks_rows_are_the_same_only_as_a_whole():
    Path("test.csv").write_text("Prompt,Level\ngo,1\ngo,7\n")
    data = [{"prompt": "go", "level": level} for level in (1, 2, 3)]
    assert rows_used(data=data, eval_data="test.csv", reward=[], task=play) == {
        "train": 2,
        "eval": 2,
    }
    assert rows_used(data="seeds:4", eval_data="seeds:4", reward=[], task=play) == {
        "train": 4,
        "eval": 4,
    }


def test_several_sets_and_mixes():
    sets = {"easy": questions("ax"), "hard": questions("by")}
    assert rows_used(data=questions("abc"), eval_data=sets) == {"train": 1, "easy": 2, "hard": 2}
    tasks = {
        "one": {"data": questions("ab"), "eval_data": questions("cx")},
        "two": {"data": questions("cd")},
    }
    assert rows_used(tasks=tasks) == {"train": 3, "one": 2}


def test_a_tasks_question_with_its_answer_is_the_same_under_any_number():
    data = [row | {"id": number, "split": "train"} for number, row in enumerate(questions("abc"))]
    held_out = [row | {"id": number, "split": "test"} for number, row in enumerate(questions("cz"))]
    assert rows_used(data=data, eval_data=held_out, reward=[], task=play) == {"train": 2, "eval": 2}
    numbered = [{"prompt": "go", "id": number} for number in range(4)]
    assert rows_used(data=numbered[:3], eval_data=numbered[3:], reward=[], task=play) == {
        "train": 3,
        "eval": 1,
    }


def test_a_warm_up_leaves_out_the_questions_of_a_tasks_held_out_rows():
    transcripts = [row | {"system": "You have tools."} for row in questions("abcd")]
    held_out = [*questions("az"), {"prompt": "say b", "level": 1}, {"prompt": "say b", "level": 2}]
    used = rows_used(algorithm="sft", data=transcripts, eval_data=held_out, reward=[], task=play)
    assert used == {"train": 3, "eval": 4}


def test_training_keeps_its_rows_if_it_would_lose_most():
    assert rows_used(data=questions("ab"), eval_data=questions("abxyz")) == {"train": 2, "eval": 3}
    assert rows_used(data=questions("abcd"), eval_data=questions("abcxy")) == {
        "train": 4,
        "eval": 2,
    }
    assert rows_used(data=questions("abcd"), eval_data=questions("abc")) == {"train": 1, "eval": 3}


def test_the_training_rows_themselves_are_scored_under_that_name():
    report = treadle.check(
        data=questions("ab"), eval_data=questions("ba"), reward="exact", inline=True
    )
    assert report["rows"] == {"train": 2, "eval": 2}
    assert "not a held-out one" in report["warnings"][0]


def test_an_earlier_stage_leaves_out_what_a_later_one_holds_out(settings):
    stages = [
        {"algorithm": "sft", "data": save("warm-up.jsonl", questions("wxy"))},
        {"eval_data": save("test.jsonl", questions("xz"))},
    ]
    assert treadle.check(**settings, stages=stages)["stages"]["1"]["rows"] == {"train": 2}
    run = treadle.train(**settings | {"steps": 2, "inline": True}, stages=stages)
    supervised_tokens = {
        episode["messages"][-1]["content"] for episode in runs.episodes(run.path / "stages/1")
    }
    assert supervised_tokens == {"w", "y"}
    assert run.metrics[-1]["eval_episodes"] == 2
    assert treadle.evaluate(run, data=questions("wax"))["trained_rows_left_out"] == 2


def test_a_run_remembers_its_rows_for_a_resume_an_evaluation_and_a_further_run(settings, capsys):
    settings |= {"inline": True}
    run = treadle.train(**settings, eval_data=save("test.jsonl", questions("abz")))
    assert runs.warned(run, "2 of the 8 rows of data") == 1

    run = treadle.resume(run, steps=6, eval_data=save("other.jsonl", questions("acz")))
    asked = {episode["messages"][0]["content"] for episode in runs.episodes(run)}
    assert asked == {f"say {letter}" for letter in "cdefgh"}
    assert run.metrics[-1]["eval_episodes"] == 2

    Path("rows.jsonl").unlink()
    result = treadle.evaluate(run, data=questions("acdy"))
    assert (result["rows"], result["trained_rows_left_out"]) == (2, 2)
    assert main(["eval", "run", "--data", save("seen.jsonl", questions("cd"))]) == 0
    assert "not a held-out score" in capsys.readouterr().out
    further = {"model": "run/model", "data": questions("pq"), "eval_data": questions("cxy")}
    assert rows_used(**further) == {"train": 2, "eval": 2}


def test_a_score_on_training_rows_is_never_called_held_out(settings, capsys):
    run = treadle.train(**settings | {"steps": 1, "inline": True}, eval_data="rows.jsonl")
    assert run.metrics[-1]["eval_trained_rows"] == 8
    shown = capsys.readouterr().err + run.summary()
    assert "Training rows" in shown
    assert "held out" not in shown.lower()


def test_a_set_of_training_rows_stays_out_of_the_mean_of_several(settings):
    sets = {"seen": "rows.jsonl", "new": questions("yz")}
    changes = {"steps": 1, "inline": True, "reward": lambda completion, answer: float(answer < "y")}
    run = treadle.train(**settings | changes, eval_data=sets)
    last = run.metrics[-1]
    assert (last["eval_reward"], last["eval/seen/reward"], last["eval/seen/trained_rows"]) == (
        0,
        1,
        8,
    )
    assert "seen/reward (training rows)" in run.summary()
