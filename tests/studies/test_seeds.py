import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import runs
from scipy import stats

import treadle
from treadle.algorithms.seed_statistics import interquartile_mean
from treadle.cli.main import main
from treadle.config.files import read_recipe
from treadle.dashboard.runs import find_runs
from treadle.launch.studies.pools import Outcome
from treadle.launch.studies.seeds import SeedRuns, _figures
from treadle.runtime.storage.study import StudyFolder


@pytest.mark.parametrize("count", [3, 5, 12])
def test_the_interquartile_mean_and_its_interval_are_scipys(count):
    scores = np.random.default_rng(count).normal(size=count)

    def middle(values, axis=-1):
        return stats.trim_mean(values, 0.25, axis=axis)

    reference = stats.bootstrap([scores], middle, method="percentile", rng=0).confidence_interval
    result = interquartile_mean(scores)
    assert result.mean == pytest.approx(middle(scores))
    assert result.interval == pytest.approx(tuple(reference), abs=0.05)


def result(score, validation, **verdict):
    return Outcome({"score": score, "validation": validation, "verdict": verdict, "warnings": []})


def test_validation_chooses_among_the_seeds_within_the_limit_and_failures_are_told():
    seeds = SeedRuns(StudyFolder(Path("study")), {}, range(4))
    seeds.record(0, result(9.0, 1.0, within_limit=True))
    seeds.record(1, result(3.0, 2.0, within_limit=True, message="It has stalled."))
    with pytest.raises(treadle.UserError, match="has not chosen a model yet"):
        treadle.load("study")
    seeds.record(2, result(6.0, 8.0, within_limit=False))
    seeds.record(3, Outcome(error="The plant is gone."))

    study = treadle.Study(Path("study"))
    assert study.model_path == Path("study/seed-1/model")
    assert study.report["interquartile_mean"]["mean"] == 6
    assert study.report["worst"] == 3
    for words in ("1 of 4 seeds failed", "plant is gone", "has stalled", "did not keep", "75%"):
        assert words in study.summary()
    # A resume tries the failed one again.
    assert SeedRuns(StudyFolder(Path("study")), {}, range(4)).seeds_left == [3]


@pytest.mark.slow
def test_seeds_are_ordinary_runs_and_their_folder_stands_for_the_chosen_one(
    game, in_process, capsys
):
    study = treadle.train(**game, seeds=2, seed=5)
    alone = treadle.train(**game | {"out": "alone"}, seed=6)
    assert runs.same_checkpoints("study/seed-6", alone)
    assert not runs.same_checkpoints("study/seed-5", alone)
    assert study.report["seeds"][1]["score"] == alone.metrics[-1]["eval_reward"]
    assert set(find_runs(Path("study"))) == {"seed-5", "seed-6"}

    chosen = Path("study", study.report["use"])
    assert treadle.evaluate(study)["returns"] == treadle.evaluate(chosen)["returns"]
    assert treadle.load(study).act(np.float32([0.5])) in (0, 1)
    with pytest.raises(treadle.UserError, match=f"Name one: .*{chosen}"):
        treadle.train(**game | {"out": "next"}, model="study")
    with pytest.raises(treadle.UserError, match="already holds several seeds"):
        treadle.train(**game, seeds=2)

    # A change that the runs refuse is not kept.
    before = Path("study/recipe.toml").read_text(), study.report
    assert main(["resume", "study", "--hidden", "4"]) == 2
    assert (Path("study/recipe.toml").read_text(), study.report) == before
    capsys.readouterr()
    assert main(["resume", "study", "--seeds", "3", "--json"]) == 0
    seeds = json.loads(capsys.readouterr().out)["seeds"]
    assert seeds[:2] == before[1]["seeds"]
    assert seeds[2]["seed"] == 7


@pytest.mark.slow
def test_stopped_seeds_go_on_from_their_checkpoints(game):
    steps = []

    def stop_in_the_second_seed(line):
        steps.append(line["step"])
        if len(steps) == 7:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(treadle.Interrupted):
        treadle.train(**game, seeds=2, on_step=stop_in_the_second_seed)
    study = treadle.resume("study", on_step=stop_in_the_second_seed)
    assert steps == [1, 2, 3, 4, 5] * 2
    assert len(study.report["seeds"]) == 2


def test_a_finished_seed_is_looked_at_again_when_a_stages_data_has_changed():
    Path("log.csv").write_text("obs,action\n0,0\n")
    values = {"stages": [{"data": "log.csv"}]}
    SeedRuns(StudyFolder(Path("study")), values, [0]).record(0, result(1.0, 1.0))
    assert SeedRuns(StudyFolder(Path("study")), values, [0]).seeds_left == []
    Path("log.csv").write_text("obs,action\n0,1\n")
    assert SeedRuns(StudyFolder(Path("study")), values, [0]).seeds_left == [0]


def test_a_mistake_never_removes_the_stages_that_have_been_trained(game, in_process, monkeypatch):
    def fail_after_a_stage(values, on_step):
        Path(values["out"], "stages/1").mkdir(parents=True)
        Path(values["out"], "stages/recipe.toml").touch()
        raise treadle.UserError("The second stage is wrong.")

    monkeypatch.setattr("treadle.launch.studies.seeds._train_seed", fail_after_a_stage)
    with pytest.raises(treadle.UserError, match="second stage"):
        treadle.train(**game, seeds=2)
    assert Path("study/seed-0/stages/1").exists()
    with pytest.raises(treadle.UserError, match="is in use"):
        treadle.train(**game | {"out": "study/seed-0"}, seeds=2)


def test_a_mistake_leaves_no_folder(game, in_process):
    with pytest.raises(treadle.UserError, match="no function 'Lewer'"):
        treadle.train(**game | {"env": "game.py:Lewer"}, seeds=2)
    with pytest.raises(treadle.UserError, match="one machine at once"):
        treadle.train(
            **game | {"num_envs": 1}, algorithm="dqn", control_rate=9, seeds=2, parallel=2
        )
    assert not Path("study").exists()


@pytest.mark.slow
def test_a_language_models_seeds_share_their_held_out_rows(settings):
    rows = ({"prompt": f"say {number}"} for number in range(30))
    changes = {"data": rows, "holdout": 12, "steps": 1, "inline": True}
    study = treadle.train(**settings | changes, seeds=2)

    def prompts(seed, split):
        return {episode["prompt"] for episode in runs.episodes(f"run/seed-{seed}", split)}

    for split in ("eval", "validation_rows"):
        assert prompts(0, split) == prompts(1, split) != set()
    assert prompts(0, "train") != prompts(1, "train")
    for seed in study.report["seeds"]:
        verdict = treadle.Run(Path("run", seed["run"])).verdict
        assert seed["score"] == pytest.approx(verdict["after"]["mean"])
        assert verdict["message"] in study.summary()


@pytest.mark.slow
def test_each_seed_has_all_stages_and_a_flag_still_reaches_the_last(game, in_process):
    stages = "[[stages]]\nseed = 9\nlr = 0.01\n[[stages]]\nlr = 0.02\n"
    Path("recipe.toml").write_text(f"seeds = 2\n{stages}")
    treadle.train("recipe.toml", **game | {"env_steps": 32, "eval_episodes": 1}, lr=0.03)
    first, last = (read_recipe(Path("study/seed-1", stage)) for stage in ("stages/1", "."))
    assert (first["seed"], first["lr"], last["seed"], last["lr"]) == (1, 0.01, 1, 0.03)


def test_among_runs_on_a_log_the_one_that_is_estimated_better_is_chosen():
    results = [
        {"run": f"seed-{seed}", "score": None, "validation": None, "verdict": {"kind": kind}}
        for seed, kind in enumerate(["estimated_worse", "cannot_tell", "estimated_better"])
    ]
    assert _figures(results)["use"] == "seed-2"
    assert _figures(results[:2])["use"] == "seed-1"
