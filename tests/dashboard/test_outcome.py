"""What the dashboard says of a run that has stored no verdict, and of its replies."""

import json
import math
import shlex
from contextlib import closing
from statistics import stdev

import pytest
from written_runs import (
    KEEP_ALL,
    add_evaluation,
    add_later_evaluation,
    add_metrics,
    episode,
    set_status,
    write_classifier,
    write_run,
    write_seed,
)

from treadle.runtime.storage.folder import RunFolder

BEFORE = [10.0, 30.0, 50.0, 70.0]


def run_scored(after, name="a"):
    folder = write_run(name, recipe='env = "Pole-v0"')
    add_evaluation(folder, 0, BEFORE)
    add_evaluation(folder, 5, after)
    set_status(folder, "finished", kept_step=5)
    return folder


@pytest.mark.parametrize(
    ("gains", "kind"),
    [([4, 5, 6, 5], "improved"), ([-4, -5, -6, -5], "worse"), ([40, -30, 20, -10], "no_gain")],
)
def test_the_gain_compares_each_episode_with_itself(client, gains, kind):
    run_scored([old + gain for old, gain in zip(BEFORE, gains, strict=True)])
    outcome = client.ask("outcome", run="a")
    assert outcome["kind"] == kind
    mean = sum(gains) / 4
    reach = 3.182 * stdev(gains) / math.sqrt(4)
    assert outcome["scores"]["gain"]["interval"] == pytest.approx([mean - reach, mean + reach])
    assert client.ask("runs")[0]["scores"] == outcome["scores"]


def test_rows_that_do_not_make_up_the_logged_mean_give_no_interval(client):
    add_metrics(run_scored([90.0] * 4), 5, eval_reward=60.0)
    outcome = client.ask("outcome", run="a")
    assert outcome["kind"] == "unclear"
    assert outcome["scores"]["after"] == {"step": 5, "mean": 60, "interval": None}


def test_a_kept_step_that_was_not_scored_is_not_given_another_step_s_score(client):
    set_status(run_scored([90.0] * 4), "stopped", kept_step=4)
    outcome = client.ask("outcome", run="a")
    assert outcome["scores"]["after"]["step"] == 5
    assert "from step 4, of 5 that were trained. These scores are not of" in outcome["notes"][0]


def test_a_live_run_is_judged_by_its_validation_rows_and_says_so(client):
    folder = write_run("a")
    add_evaluation(folder, 0, [0.0] * 30)
    add_evaluation(folder, 0, [0.0] * 20, "validation_rows")
    set_status(folder, "running")
    assert client.ask("runs")[0]["verdict"]["heading"] == "Not known yet"
    add_evaluation(folder, 4, [1.0] * 20, "validation_rows")
    assert client.ask("runs")[0]["verdict"]["heading"] == "Better so far"
    outcome = client.ask("outcome", run="a")
    assert (outcome["scores"]["scored_on"], outcome["scores"]["rows"]) == ("validation", 20)
    assert "Validation rows choose the model" in " ".join(outcome["notes"])
    assert outcome["next_steps"] == []


def test_the_advice_to_score_a_model_goes_once_that_is_done(client):
    folder = write_seed("runs", "a", lr=1, seed=0, final=9, steps=3, state="stopped")

    def commands():
        return [step["command"] for step in client.ask("outcome", run="a")["next_steps"]]

    folder.later_evaluations.add({"reward": 1.0}, [], step=2, scored_on="Pole-v0")
    assert commands() == ["treadle resume runs/a", "treadle eval runs/a"]
    folder.later_evaluations.add({"reward": 7.0}, [], step=3, scored_on="Pole-v0")
    assert commands() == ["treadle resume runs/a"]
    assert client.ask("outcome", run="a")["evaluation"]["mean"] == 7


def test_a_command_takes_an_odd_folder_name_as_one_word(client):
    name = "it's $(here); now"
    write_seed("runs", name, lr=1, seed=0, final=9, steps=3, state="stopped")
    resume, *_ = client.ask("outcome", run=name)["next_steps"]
    assert shlex.split(resume["command"]) == ["treadle", "resume", f"runs/{name}"]


@pytest.mark.parametrize("text", ["{", "[]", '{"kind": [], "after": 1, "baseline": {"mean": "x"}}'])
def test_a_damaged_verdict_gives_way_to_the_logs(client, text):
    run_scored([90.0, 91.0, 92.0, 150.0]).verdict_file.write_text(text)
    assert client.ask("outcome", run="a")["scores"]["after"]["mean"] == 105.75


def test_runs_are_of_one_task_only_with_the_same_rows_and_reward(client):
    task = 'model = "m"\ndata = "a/train.csv"\nreward = ["exact"]'
    write_run("first", recipe=task)
    write_run("other-model", recipe=task.replace('"m"', '"n"') + "\nlr = 3")
    write_run("other-reward", recipe=task.replace("exact", "f1"))
    changed = write_run("other-rows", recipe=task)
    changed.recipe.write_text(changed.recipe.read_text() + 'data_sha256 = "1"')
    write_run("other-target", recipe=task + '\nanswer_column = "mood"')
    ids = [run["task_id"] for run in client.ask("runs")]
    assert [ids.index(own) for own in ids] == [0, 0, 2, 3, 4]


def test_rows_are_chosen_by_their_change_their_confusion_and_the_threshold(client):
    write_classifier("runs", "a")

    def rows(**query):
        return [row["row"] for row in client.ask("replies", run="a", **query)["rows"]]

    assert rows(change="wrong") == [17, 18, 19, 38, 39]
    assert rows(expected="CAT", predicted="dog") == [17, 18, 19]
    assert rows(expected="dog", no_label=True) == [38, 39]
    assert rows(change="fixed", before=45, after=0) == [17, 18, 19]
    assert client.ask("replies", run="a", threshold=0)["counts"] == {"still_right": 50}


def test_a_row_is_right_at_the_run_s_full_marks_and_is_not_paired_with_another_prompt(client):
    folder = write_run("a", recipe='model = "m"\nreward = ["a", "b"]\nreward_weights = [2, -1]')
    records = [
        episode(0, "eval", 0, 0, 1.0, "same", "x"),
        episode(0, "eval", 1, 0, 1.0, "old", "x"),
        episode(5, "eval", 0, 0, 2.0, "same", "y", logged={"ratio": math.nan}),
        episode(5, "eval", 1, 0, None, "new", "y"),
    ]
    with closing(folder.episodes) as log:
        log.add(records, KEEP_ALL)
    assert client.ask("replies", run="a")["counts"] == {"fixed": 1, "wrong": 1}
    assert len(client.ask("episodes", run="a")["episodes"]) == 4


def test_a_damaged_evaluation_is_named_and_no_other_file_is_read_as_one(client, tmp_path):
    folder = write_run("a")
    add_later_evaluation(folder)
    (folder.later_evaluations.path / "1").mkdir()
    (tmp_path / "summary.json").write_text(json.dumps({"result": {"reward": 7}}))
    (folder.later_evaluations.path / "1/summary.json").symlink_to(tmp_path / "summary.json")
    answer = client.ask("evaluations", run="a")
    assert [own["mean"] for own in answer["evaluations"]] == [0.9]
    assert answer["problems"] == ["The evaluation 1 is damaged, and left out."]
    refusal = client.get("/api/evaluation", params={"run": "a", "name": "../../.."})
    assert refusal.json() == {"error": "The run has no such evaluation."}


@pytest.mark.parametrize(("axis", "size"), [("step", 1), ("time", 2)])
def test_seeds_that_finish_at_different_steps_each_count_with_their_last_score(client, axis, size):
    for seed, steps in enumerate((10, 40)):
        folder = write_run(str(seed), steps, f"seed = {seed}")
        add_evaluation(folder, 0, [0.0])
        add_evaluation(folder, steps, [0.9 + seed / 10])
        set_status(folder, "finished")

    def line(metric):
        return client.ask("compare", run=["0", "1"], metric=metric, axis=axis)["lines"][0]

    held_out = line("eval_reward")
    # Nobody knows what the longer run would have scored at step 10.
    assert held_out["x"] == [0, 40 * size]
    assert held_out["y"] == [0, 0.95]
    assert held_out["last"]["mean"] == 0.95
    assert line("reward")["y"] == pytest.approx([(min(n, 10) + n) / 20 for n in range(1, 41)])


def test_a_demonstration_does_not_raise_a_row_s_mean_reward(client):
    records = [
        episode(1, "train", 0, 0, 0.0, "pet?", "dog"),
        episode(1, "train", 0, 1, 1.0, "pet?", "cat", "demonstrated"),
        episode(2, "train", 0, 0, 1.0, "pet?", "cat", "demonstrated"),
    ]
    with closing(write_run("a").episodes) as log:
        log.add(records, KEEP_ALL)
    history = client.ask("group", run="a", id=1)["history"]
    assert [(own["reward"], own["most"]) for own in history] == [(0, 0), (None, None)]


def test_an_earlier_stage_is_not_advised_to_train_for_longer(client):
    stage = run_scored([50.0, 0.0, 70.0, 60.0], name="whole/stages/1")

    def commands():
        outcome = client.ask("outcome", run="whole/stages/1")
        return [step["command"] for step in outcome["next_steps"]]

    assert commands() == ["treadle resume runs/whole/stages/1 --steps 10"]
    RunFolder(stage.path.parents[1]).plan.touch()
    assert commands() == []
