"""The learning suite in `benchmarks/suite` measures what it says."""

import json
import math
import random
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

import treadle

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.suite import corpus, generated, rewards, stand_in
from benchmarks.suite.__main__ import main
from benchmarks.suite.arms import arms_named
from benchmarks.suite.report import report
from benchmarks.suite.results import cost_to_goal, curve_of, scores_along
from benchmarks.suite.tasks import TASKS, Sources

SMALL = Sources(is_small=True)


def result_of(arm, seed, after, before=0.2):
    algorithm = arm.partition("@")[0]
    return {
        "model": "model",
        "task": "orders",
        "arm": arm,
        "seed": seed,
        "settings": {"algorithm": algorithm},
        "before": {"score": before, "tokens": 9},
        "after": {"score": after, "tokens": 2},
        "steps": 1,
        "rollouts": 64,
        "seconds": 3,
        "curve": [{"step": 1, "rollouts": 64, "seconds": 3, "train": after}],
    }


@pytest.mark.parametrize("name", TASKS)
def test_a_task_keeps_its_test_rows_apart_and_tunes_nothing(name):
    task = TASKS[name](SMALL)
    training = {json.dumps(row) for row in task.data}
    assert task.test
    assert not training & {json.dumps(row) for row in task.test}
    assert task.scoring.keys() <= {"reward", "reward_weights", "task", "policies"}
    assert arms_named("auto", True)[0].settings_for(task) == {"algorithm": "auto"}


@pytest.mark.parametrize("sources", [Sources(), SMALL])
def test_the_hidden_reward_finds_the_answers_that_its_rows_lack(sources):
    shown = TASKS["orders"](sources)
    hidden = TASKS["orders_hidden"](sources)
    for with_answer, row in zip(shown.data + shown.test, hidden.data + hidden.test, strict=True):
        assert row.keys() == {"prompt"}
        assert rewards.answer_from_note(row["prompt"][-1]["content"]) == with_answer["answer"]


def test_skewed_labels_are_tested_on_balanced_rows():
    task = TASKS["skewed_labels"](SMALL)
    ((_, commonest),) = Counter(row["answer"] for row in task.data).most_common(1)
    test_counts = Counter(row["answer"] for row in task.test)
    assert commonest / len(task.data) == pytest.approx(0.7, abs=0.01)
    assert len(test_counts) == 7
    assert len(set(test_counts.values())) == 1


def test_real_labels_ask_for_their_folder():
    with pytest.raises(treadle.UserError, match="--snips"):
        TASKS["labels"](Sources())


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("The red dog sleeps here.", 1),
        ("The blue dog sleeps here.", 1 / 2),
        ("A red dog.", 1 / 3),
        ("red dog dog dog dog", 2 / 5),
        ("", 0),
    ],
)
def test_only_a_sentence_that_meets_the_constraint_gets_full_marks(reply, score):
    expected = {"score": score, "satisfied": float(score == 1)}
    assert rewards.short_sentence(reply, "red", "dog") == pytest.approx(expected)


def test_working_is_accepted_only_by_the_reasoning_task():
    assert rewards.last_number("14 + 8 = 22, and 22 - 5 = 17.", "17") == 1
    assert rewards.last_number("17 + 5 = 22", "17") == 0
    prompt = generated.next_word_prompt(["dog", "cat", "car"], 1)
    assert rewards.next_word("Car.", prompt) == 1
    assert rewards.next_word("It is car.", prompt) == 0


def test_costs_are_summed_along_the_curve_and_interpolated_at_the_goal():
    lines = [
        {"step": 0, "eval_reward": 0.2, "eval_seconds": 1},
        {"step": 1, "reward": 0.1, "rollouts": 60, "step_seconds": 2},
        {"step": 2, "reward": 0.5, "rollouts": 40, "step_seconds": 2, "eval_reward": 1.0},
    ]
    curve = curve_of(lines, "reward")
    assert scores_along(curve, "train", "seconds") == [(3, 0.1), (5, 0.3)]
    assert cost_to_goal(scores_along(curve, "held_out", "rollouts"), 0.8) == pytest.approx(75)
    assert cost_to_goal(scores_along(curve, "train", "rollouts"), 0.8) == math.inf


def test_the_report_names_the_best_preset_and_each_run_that_got_worse():
    results = [
        result_of("auto", 100, 0.9),
        result_of("auto", 101, 0.7),
        result_of("grpo@0.1", 100, 1.0),
        result_of("grpo@0.1", 101, 0.1),
        result_of("grpo@0.01", 100, 0.6),
        result_of("grpo@0.01", 101, 0.6),
        # A tuning seed is in no mean of the reporting seeds.
        result_of("auto", 0, 0.3),
    ]
    text = " ".join(report(results, 0.9, "train").split())
    assert "| auto | 0.800 (0.700) | grpo@0.01 | 0.600 (0.600) | +0.200 ± 0.100 |" in text
    assert text.count("ended below its start") == 1
    assert "grpo@0.1, seed 101 ended below its start: 0.200 to 0.100" in text


def test_the_stand_in_is_pretrained_on_the_tokens_that_its_template_gives():
    tokenizer = stand_in.make_tokenizer()
    conversation = corpus.orders_drill(random.Random(0))
    messages = [{"role": role, "content": text} for role, text in conversation]
    ids, _ = stand_in.encode(tokenizer, conversation)
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
    assert len(tokenizer.tokenize("472")) == 3
    assert len(tokenizer.tokenize("Priya")) == 2


@pytest.mark.slow
def test_finished_runs_are_recorded_once_and_drawn(capsys):
    assert main(["stand-in", "model", "--steps", "1"]) == 0
    command = "run results.jsonl --model model --tasks constraint --arms grpo@1e-3 sft --seeds 0"
    words = [*command.split(), "--name", "short", "--set", "max_tokens=2"]
    assert main([*words, "--set", "steps=2"]) == 0
    assert main([*words, "--set", "steps=2", "--plot", "curves.svg"]) == 0

    # The task has no answers for `sft`.
    (line,) = Path("results.jsonl").read_text().splitlines()
    result = json.loads(line)
    assert result["arm"] == "grpo@0.001+short"
    assert result["rollouts"] == 2 * 8 * 8
    assert result["after"]["rows"] == 60
    assert "grpo@0.001+short" in "".join(ElementTree.parse("curves.svg").getroot().itertext())

    assert main([*words, "--set", "steps=3"]) == 2
    assert "other settings" in capsys.readouterr().err
