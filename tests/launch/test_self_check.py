"""A run sets rows aside, stops by itself, delivers the model that it scored, and says how it did."""

import json
import os
import random
import signal
from collections import Counter
from pathlib import Path

import pytest
import tiny
from runs import episodes, same_weights

import treadle
from treadle.config.files import read_recipe
from treadle.domains.language.inputs import checked_inputs
from treadle.launch.recipes import load_recipes

VALIDATION = "validation_rows"


def labelled(rows):
    """One row in ten has the rare answer."""
    return [{"prompt": f"q{row}", "answer": "ab"[row % 10 == 0]} for row in range(rows)]


def splits_of(**settings):
    """Return the first stage's rows, by split."""
    settings = {"reward": "exact", "inline": True} | settings
    first, *later = load_recipes(None, settings).values()
    with checked_inputs(first, later_stages=later) as (examples, _):
        return {name: [dict(example.row) for example in rows] for name, rows in examples.items()}


def prompts(rows):
    return {row["prompt"] for row in rows}


def sizes(**settings):
    return {name: len(rows) for name, rows in splits_of(**settings).items()}


@pytest.mark.slow
def test_a_run_whose_rows_nearly_all_have_one_answer_is_neither_solved_nor_improved(model_folder):
    rows = [{"prompt": f"q{row}", "answer": "ab"[row == 7]} for row in range(120)]
    settings = {"reward": "exact", "inline": True, "max_tokens": 2, "group_size": 2}
    run = treadle.train(model=model_folder, data=rows, **settings)
    assert run.verdict["stopped"] == "limit"
    assert run.verdict["kind"] in ("no_better_than_guessing", "collapsed")
    assert "Most rows have the same answer" in run.verdict["remedy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (lambda completion, answer: 0.8 * (completion == answer), 0.72),
        (lambda completion, answer: (completion == answer) - 0.1 * len(completion), 0.8),
        (lambda completion, answer: float(completion == f"<{answer}>"), None),
    ],
    ids=["scaled", "length penalty", "needs a format"],
)
def test_guessing_is_scored_wherever_a_bare_answer_pays(model_folder, reward, expected):
    settings = {"inline": True, "max_tokens": 2, "steps": 1, "holdout": 30}
    run = treadle.train(model=model_folder, data=labelled(100), reward=reward, **settings)
    assert (run.verdict["baseline"] or {}).get("mean") == pytest.approx(expected)


def test_the_parts_are_apart_stratified_and_the_same_for_any_seed_and_order():
    rows = labelled(1000)
    copies = [row | {"prompt": row["prompt"].upper()} for row in rows[:300]]
    splits = splits_of(data=rows + copies)
    assert Counter(row["answer"] for row in splits["eval"]) == {"a": 90, "b": 10}
    assert Counter(row["answer"] for row in splits[VALIDATION]) == {"a": 45, "b": 5}
    parts = [{prompt.lower() for prompt in prompts(part)} for part in splits.values()]
    assert sum(map(len, parts)) == len(set().union(*parts)) == 1000

    shuffled = splits_of(data=random.Random(0).sample(rows, len(rows)), seed=7)
    assert prompts(shuffled["eval"]) == prompts(splits["eval"])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"train": 150, "eval": 30, VALIDATION: 20}),
        ({"algorithm": "sft"}, {"train": 150, "eval": 30, VALIDATION: 20}),
        ({"holdout": 0}, {"train": 200}),
        ({"holdout": "0.3"}, {"train": 140, "eval": 40, VALIDATION: 20}),
        ({"holdout": "12"}, {"train": 188, "eval": 8, VALIDATION: 4}),
        ({"data": labelled(99)}, {"train": 99}),
        ({"data": labelled(20) * 10}, {"train": 200}),
        (
            {"eval_data": [{"prompt": "x", "answer": "a"}]},
            {"train": 180, "eval": 1, VALIDATION: 20},
        ),
        ({"eval_data": [{"prompt": "x", "answer": "a"}], "steps": 5}, {"train": 200, "eval": 1}),
        ({"algorithm": "sft", "reward": lambda completion, level: 0}, {"train": 200}),
    ],
)
def test_how_many_rows_are_set_aside(given, expected):
    assert sizes(**{"data": labelled(200)} | given) == expected


@pytest.mark.parametrize("holdout", [-1, 1, 1.5, "some", "nan", True, 200])
def test_a_holdout_that_cannot_be_is_refused(holdout):
    with pytest.raises(treadle.UserError, match="holdout"):
        sizes(data=labelled(200), holdout=holdout)


def test_each_task_of_a_mix_gets_a_test_set_that_no_task_trains_on():
    tasks = {"long": {"data": "seeds:300"}, "short": {"data": "seeds:100"}}
    splits = splits_of(tasks=tasks, task=lambda episode, row: 0, reward=[])
    assert (len(splits["long"]), len(splits["short"])) == (45, 15)
    trained = {row["seed"] for row in splits.pop("train")}
    assert not trained & {row["seed"] for rows in splits.values() for row in rows}


def test_no_stage_trains_on_what_a_later_one_sets_aside():
    rows = labelled(200)
    later = splits_of(data=rows)
    stages = [{"algorithm": "sft", "data": rows[:80]}, {"data": rows}]
    assert prompts(splits_of(stages=stages)["train"]) == prompts(rows[:80]) & prompts(
        later["train"]
    )


def test_a_recipe_that_was_stored_without_them_keeps_its_rows_and_its_algorithm():
    Path("recipe.toml").write_text("group_size = 4\n[treadle]\nformat = 2\n")
    assert read_recipe("recipe.toml") == {"group_size": 4, "holdout": 0, "algorithm": "grpo"}


@pytest.fixture
def settings(settings):
    changes = {"data": labelled(40), "holdout": 12, "inline": True, "algorithm": "grpo"}
    return settings | changes | {"prompts_per_step": 8, "group_size": 2, "max_tokens": 3}


def by_step(score_at, held_out):
    """Held-out rows get the step's score, and the others something to learn from."""

    def reward(completion, prompt, step):
        return score_at(step) if prompt in held_out else len(set(completion)) / 100

    return reward


def held_out_prompts(settings):
    return prompts(settings["data"]) - prompts(
        splits_of(data=settings["data"], holdout=12)["train"]
    )


def scored_steps(run, split):
    return sorted({episode["step"] for episode in episodes(run, split)})


@pytest.mark.slow
def test_it_goes_back_to_the_best_step_and_tests_that_very_model(settings):
    held_out = held_out_prompts(settings)
    # The weights that it goes back to are scored as the version after the last.
    reward = by_step((0.1, 0.2, 0.9, 0.3, 0.2, 0.8).__getitem__, held_out)
    settings |= {"reward": reward, "steps": 4, "eval_every": 1, "keep_checkpoints": 1}
    run = treadle.train(**settings)
    assert scored_steps(run, VALIDATION) == [0, 1, 2, 3, 4]
    assert scored_steps(run, "eval") == [0, 2]
    assert not {episode["prompt"] for episode in episodes(run)} & held_out
    assert (run.verdict["step"], run.verdict["rows_chose_model"]) == (2, False)
    assert json.loads(Path("run/model/metrics.json").read_text()) == run.metrics[2]

    bounded = treadle.train(**settings | {"keep_episodes": 1, "out": "bounded"})
    assert scored_steps(bounded, VALIDATION) == [0, 2, 4]
    assert scored_steps(bounded, "eval") == [0, 2]

    short = treadle.train(**settings | {"steps": 2, "out": "short"})
    assert same_weights(run, short)
    replies = [[episode["completion"] for episode in episodes(one, "eval")] for one in (run, short)]
    assert replies[0] == replies[1]

    seen = set()
    treadle.evaluate(run, reward=lambda completion, prompt: seen.add(prompt) or 0, inline=True)
    assert seen == {episode["prompt"] for episode in episodes(run, "eval")}
    assert treadle.report(run, "report.html").exists()


@pytest.mark.slow
def test_a_run_that_got_worse_says_so_first_and_delivers_its_start(settings):
    reward = by_step(lambda step: 0.5 / (step + 1), held_out_prompts(settings))
    run = treadle.train(**settings | {"reward": reward, "steps": 2})
    assert run.verdict["kind"] == "worse"
    assert run.summary().startswith("Training made the model worse")
    tiny.save("start/model")
    assert same_weights(run, "start")


@pytest.mark.slow
def test_it_stops_by_itself_at_the_same_step_after_a_resume(settings, capsys):
    held_out = held_out_prompts(settings)

    def reward(completion, prompt, step):
        return float(step > 0) if prompt in held_out else 1 - len(set(completion)) / 1000

    settings |= {"reward": reward, "steps": None}
    whole = treadle.train(**settings | {"out": "whole"})
    assert "Set aside 12 of 40 rows" in capsys.readouterr().err
    assert whole.verdict["stopped"] == "solved"
    assert whole.verdict["gain"]["mean"] == 1
    assert whole.verdict["baseline"]["answers"] == ["a"]
    assert not any("aside" in warning for warning in whole.warnings)

    def interrupt(line):
        return line["step"] == 3 and os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(treadle.Interrupted):
        treadle.train(**settings, on_step=interrupt)
    run = treadle.resume("run", reward=reward)
    assert scored_steps(run, VALIDATION) == scored_steps(whole, VALIDATION) == [0, 8]
    assert same_weights(run, whole)

    assert treadle.resume("run", reward=reward).verdict == whole.verdict
    assert "has stopped by itself" in capsys.readouterr().err
    assert treadle.resume("run", reward=reward, steps=9).verdict["step"] == 9
    with pytest.raises(treadle.UserError, match="started with holdout = 12"):
        treadle.resume("run", reward=reward, holdout=0)


@pytest.mark.slow
def test_the_summary_says_when_the_reported_rows_chose_the_model(settings):
    settings |= {"eval_data": "held-out.jsonl", "eval_every": 1, "steps": 2, "holdout": None}
    run = treadle.train(**settings)
    assert "These rows also chose the model" in run.summary()


@pytest.mark.slow
def test_a_limit_that_fits_the_answers_is_not_blamed(settings):
    del settings["max_tokens"]
    run = treadle.train(**settings | {"reward": "exact", "steps": 1})
    assert run.metrics[-1]["truncated"] > 0.5
    assert run.verdict["kind"] == "no_gain"
    assert "cut off" not in " ".join([run.verdict["remedy"], *run.warnings])
