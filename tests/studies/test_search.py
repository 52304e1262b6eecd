import json
import math
import tomllib
from pathlib import Path

import pytest
import runs
from scipy import stats

import treadle
from treadle.algorithms.estimates import Estimate
from treadle.cli.main import main
from treadle.control.defaults import DEFAULTS
from treadle.launch.studies import search, seeds, trials
from treadle.launch.studies.comparison import judge
from treadle.launch.studies.default_spaces import default_space
from treadle.launch.studies.space import Choices, Range, read_space
from treadle.launch.studies.trial_setup import TrialSetup, checked_space, load_recipe
from treadle.lm.presets import PRESETS


@pytest.mark.parametrize(
    ("written", "dimension"),
    [
        ("1e-4:1e-2:log", Range(1e-4, 1e-2, log=True)),
        (" -1 : .5 ", Range(-1, 0.5)),
        ([0.9, 0.99], Range(0.9, 0.99)),
        ("4, 8", Choices((4, 8))),
        ({"choices": [4, 8]}, Choices((4, 8))),
        ("linear,cosine", Choices(("linear", "cosine"))),
        ("[[8, 8], [16]]", Choices(([8, 8], [16]))),
        ("a.py:f,b.py:g", Choices(("a.py:f", "b.py:g"))),
    ],
)
def test_ranges_and_choices_are_read(written, dimension):
    assert read_space({"a": {"b": written}}) == {"a.b": dimension}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("lr", "write NAME=VALUES"),
        ("lr=", "nothing to try"),
        ("lr=1e-2:1e-4", "must be the lower"),
        ("lr=0:1:log", "above 0"),
        ("lr=0:1:exp", "Write LOW:HIGH"),
        ("lr=0:inf", "Write LOW:HIGH"),
        ("gamma=0.9:1.5", "less than or equal to 1"),
        ("update_epochs=1.5:4", "integer"),
        ("hidden=8:64", "no single number"),
        ("learning_rate=0.1,0.2", "called 'lr'"),
        ("tau=0.01:0.1", "tau"),
        ("env-steps=100,200", "the same in all trials"),
        ("env_args.fault=a,b", "eval_env_args.fault"),
    ],
)
def test_a_wrong_space_is_refused_before_anything_is_written(game, entry, message, capsys):
    assert main(["tune", "--env", game["env"], "--out", "study", "--search", entry]) == 2
    assert message in capsys.readouterr().err
    assert not Path("study").exists()


def test_every_algorithm_takes_all_of_its_default_space():
    recipes = []
    for name, defaults in DEFAULTS.items():
        given = {"env": "Pendulum-v1", "algorithm": name}
        given |= {key: "log.csv" for key in ("teacher", "data") if key in defaults}
        recipes.append((given, load_recipe(given).model_copy(update=defaults)))
    for name in PRESETS:
        given = {"model": "m", "data": "rows.csv", "algorithm": name}
        given |= {"teacher": "t"} if name == "distill" else {}
        recipes.append((given, load_recipe(given)))
    for given, recipe in recipes:
        space = checked_space({}, TrialSetup(given, given, recipe))
        assert space.keys() == default_space(recipe).keys(), given
        assert len(space) >= 2
        assert all(getattr(recipe, name) in dimension for name, dimension in space.items())


def test_a_trial_is_pruned_below_the_median_but_not_at_once():
    rivals = [[1, 2, 3, 4], [1, 4, 6, 8], [1, 9, 9, 9]]
    assert not trials.is_behind([0], rivals)
    assert trials.is_behind([0, 3], rivals)
    assert not trials.is_behind([0, 5], rivals)
    assert trials.is_behind([0, 5, 5], rivals)
    assert not trials.is_behind([0, 3], rivals[:2])


def test_only_a_gain_beyond_noise_is_called_better():
    three, two = {"sound": 3}, {"sound": 2}
    assert judge(three, three, Estimate(1, (0.1, 1.9))) == "better"
    assert judge(three, three, Estimate(1, (-0.1, 2.1))) == "unclear"
    assert judge(three, three, Estimate(0, (0, 0))) == "no_gain"
    assert judge(three, two, Estimate(1, (0.1, 1.9))) == "less_reliable"


class Formula:
    """Stands in for training, so that a search of many trials has a known answer.

    The best rate is 0.03, but one above 0.01 breaks the limit.
    """

    def __init__(self, monkeypatch):
        self.trained, self.stop_at, self.holds_on_fresh_seeds = [], None, True
        monkeypatch.setattr(search, "run_trial", self.trial)
        monkeypatch.setattr(seeds, "_train_seed", self.seed)

    def score(self, values):
        return -abs(math.log10(values.get("lr", 1e-3) / 0.03))

    def trial(self, values, rows, rivals):
        if len(self.trained) == self.stop_at:
            raise KeyboardInterrupt
        self.trained.append(values)
        rate = values.get("lr", 1e-3)
        assert all(curve[0] <= self.score({"lr": 0.01}) for curve in rivals)
        score = self.score(values)
        result = {"state": "complete", "score": score, "curve": [score]}
        return result | {"within_limit": rate <= 0.01, "cost": rate}

    def seed(self, values, on_step):
        assert values["seed"] != 0
        score = self.score(values) * (1 if self.holds_on_fresh_seeds else -1)
        return {"score": score, "validation": score, "verdict": {}, "warnings": []}


def test_a_search_finds_the_best_within_the_limit_and_resumes_as_if_never_stopped(
    game, in_process, monkeypatch
):
    formula = Formula(monkeypatch)
    settings = game | {"search": {"lr": "1e-5:1:log"}, "trials": 25}
    whole = treadle.tune(**settings | {"out": "whole"}).report
    assert "lr" not in formula.trained[0]
    assert 0.005 < whole["best"]["lr"] <= 0.01
    assert max(trial["score"] for trial in whole["trials"]) > formula.score(whole["best"])
    assert whole["comparison"]["kind"] == "better"

    formula.stop_at = 25 + 9
    with pytest.raises(KeyboardInterrupt):
        treadle.tune(**settings)
    formula.stop_at = None
    with pytest.raises(treadle.UserError, match=r"Changed since .*: gamma"):
        treadle.resume("study", gamma=0.5)
    Path("game.py").write_text((code := Path("game.py").read_text()) + "\nLIMIT = 1\n")
    with pytest.raises(treadle.UserError, match="the code of env"):
        treadle.resume("study")
    Path("game.py").write_text(code)
    assert treadle.resume("study").report["trials"] == whole["trials"]
    assert len(formula.trained) == 50


def test_a_search_is_held_to_its_files_and_to_the_recipe_that_it_began_with(
    game, in_process, monkeypatch
):
    formula = Formula(monkeypatch)
    Path("log.csv").write_text("obs,action,reward,terminated\n0,0,0,1\n0,1,1,1\n")
    Path("gain.txt").write_text("1")
    Path("game.py").write_text(Path("game.py").read_text() + "GAIN = open('gain.txt').read()\n")
    settings = {"env": game["env"], "data": "log.csv", "algorithm": "iql", "out": "study"}
    treadle.tune(**settings, trials=2)
    for name, old, new, words in (
        ("log.csv", "1,1,1", "1,2,1", "the file .*log.csv"),
        ("gain.txt", "1", "2", "the file .*gain.txt"),
        ("study/recipe.toml", "iql", "bc", "algorithm"),
    ):
        text = Path(name).read_text()
        Path(name).write_text(text.replace(old, new))
        with pytest.raises(treadle.UserError, match=f"Changed since .*: {words}"):
            treadle.resume("study", trials=3)
        Path(name).write_text(text)

    def trial_that_changes_a_file(*arguments):
        Path("gain.txt").write_text("2")
        return formula.trial(*arguments)

    monkeypatch.setattr(search, "run_trial", trial_that_changes_a_file)
    with pytest.raises(treadle.UserError, match=r"Changed since .*gain\.txt"):
        treadle.resume("study", trials=5)
    assert len(formula.trained) == 3


def test_a_winner_that_loses_on_fresh_seeds_is_not_recommended(game, in_process, monkeypatch):
    Formula(monkeypatch).holds_on_fresh_seeds = False
    study = treadle.tune(**game, search={"lr": "0.001,0.002,0.005"})
    # No choice is tried twice, and the first is the default.
    assert len(study.report["trials"]) == 3
    assert study.summary().startswith("No gain")
    assert "lr" not in tomllib.loads(Path("study/best.toml").read_text())


def test_no_trial_starts_when_the_time_is_up(game, in_process, monkeypatch):
    Formula(monkeypatch)
    study = treadle.tune(**game, minutes=1e-9)
    assert len(study.report["trials"]) == 1
    assert "no trial did better than the defaults" in study.summary()


@pytest.mark.slow
def test_real_trials_fail_alone_are_pruned_and_leave_a_recipe_to_train(
    game, in_process, monkeypatch, capsys
):
    # The order of the proposals is fixed, so that each outcome is met in few trials.
    proposals = [(0.1, "raises"), (0.1, "none"), (0.05, "none"), (0.0, "none")]
    proposals = iter({"lr": lr, "env_args.fault": fault} for lr, fault in proposals)
    monkeypatch.setattr(search.Search, "_propose", lambda _: next(proposals))
    space = {"lr": "0:0.1", "env_args.fault": "none,raises"}
    settings = game | {"lr": 0.0, "eval_env_args": {"fault": "none"}, "update_epochs": 4}
    settings |= {"validation_episodes": 4}
    study = treadle.tune(**settings, search=space, trials=5, seeds=2)

    report = study.report
    states = [trial["state"] for trial in report["trials"]]
    assert states == ["complete", "failed", "complete", "complete", "pruned"]
    assert "1 trial failed: " in study.summary()
    assert "ValueError: the valve is stuck" in study.summary()
    assert treadle.Run(Path("study/trials/trial-4")).metrics[-1]["step"] == 2
    models = [path.parent.name for path in Path("study/trials").glob("*/model")]
    assert models == [f"trial-{report['winner']}"]

    comparison = report["comparison"]
    reference = stats.ttest_rel(comparison["winner"]["scores"], comparison["defaults"]["scores"])
    assert comparison["gain"]["mean"] > 0.2
    assert comparison["gain"]["interval"] == pytest.approx(reference.confidence_interval(), 1e-3)

    capsys.readouterr()
    assert main(["train", "study/best.toml", "--seed", "1", "--out", "again", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["path"] == "again"
    assert runs.same_checkpoints("again", f"study/fresh-seeds/trial-{report['winner']}/seed-1")


def test_a_search_in_which_nothing_works_gives_up_and_can_be_mended(game, in_process, monkeypatch):
    monkeypatch.setattr(search, "run_trial", lambda *_: 1 / 0)
    with pytest.raises(treadle.RunFailed, match=r"(?s)All 4 trials failed.*ZeroDivisionError"):
        treadle.tune(**game)
    Formula(monkeypatch)
    assert treadle.resume("study", trials=2, gamma=0.9).report["trials"][0]["state"] == "complete"


@pytest.mark.slow
def test_a_language_models_trials_never_see_the_test_rows(settings, in_process):
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "say {n}"}}\n' for n in range(30)))
    settings |= {"inline": True, "lr": 0.0, "steps": 2, "algorithm": "grpo"}
    with pytest.raises(treadle.UserError, match="Give a --holdout"):
        treadle.tune(**settings)

    study = treadle.tune(**settings, eval_data="held-out.jsonl", search={"lr": 0.03}, seeds=2)
    assert study.report["best"] == {"lr": 0.03}
    for split in ("train", "validation_rows", "eval"):
        prompts = [episode["prompt"] for episode in runs.episodes("run/trials/trial-1", split)]
        assert prompts
        assert not any("say say" in prompt for prompt in prompts)
    tested = runs.episodes("run/fresh-seeds/trial-1/seed-1", "eval")
    assert tested
    assert all("say say" in episode["prompt"] for episode in tested)
    low, high = study.report["comparison"]["gain"]["interval"]
    assert low < study.report["comparison"]["gain"]["mean"] < high


@pytest.mark.slow
def test_a_real_trial_is_judged_by_its_runs_verdict_on_the_limit(game):
    # At this rate the policy learns to take the action that pays, which always costs.
    values = game | {"cost_limit": 0.0, "validation_episodes": 4, "keep_best": "last", "lr": 0.1}
    over = trials.run_trial(values | {"env_steps": 32}, 0, [])
    within = trials.run_trial(values | {"env_steps": 32, "cost_limit": 1.0, "out": "loose"}, 0, [])
    assert (over["within_limit"], within["within_limit"]) == (False, True)
    assert over["cost"] > 0
    assert search.best_trial([over | {"score": 9}, within])["within_limit"]
