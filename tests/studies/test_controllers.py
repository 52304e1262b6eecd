import tomllib
from pathlib import Path

import pytest
from scipy import stats

import treadle
from treadle.cli.main import main
from treadle.launch.studies import controller_search
from treadle.launch.studies.controller_numbers import axes_of
from treadle.launch.studies.space import read_space

PLANT = '''
import gymnasium
import numpy as np


class Plant(gymnasium.Env):
    """One step. The best action is 3 * seen - 1, and any action costs its square."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(-100, 100, (1,))

    def __init__(self, has_cost=True):
        self.has_cost = has_cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        info = {"cost": float(action[0]) ** 2} if self.has_cost else {}
        return self.seen, -float(action[0] - 3 * self.seen[0] + 1) ** 2, True, False, info


class Line:
    def __init__(self, gain=1, offset=0.0, name="line", is_on=True):
        self.gain, self.offset = gain, offset

    def __call__(self, observation):
        if self.gain > 4:
            raise ValueError("too much gain")
        return self.gain * observation + self.offset


def constant(observation, level=-3.0):
    return [level]


class Fixed:
    def __call__(self, observation):
        return [0]
'''
SETTINGS = {"env": "plant.py:Plant", "parallel": 1, "episodes": 4, "out": "study"}


@pytest.fixture(autouse=True)
def _plant():
    Path("plant.py").write_text(PLANT)


def test_the_known_best_numbers_are_found_and_tested_as_eval_would():
    study = treadle.tune("plant.py:Line", **SETTINGS, trials=120)
    report = study.report
    assert report["best"] == pytest.approx({"gain": 3, "offset": -1}, abs=0.1)
    assert "failed: The controller Line raised an exception: ValueError: too" in study.summary()

    tuned = tomllib.loads(Path("study/best.toml").read_text())["controller"]
    before, after = (
        treadle.evaluate(name, env="plant.py:Plant", episodes=64)["returns"]
        for name in ("plant.py:Line", tuned)
    )
    reference = stats.ttest_rel(after, before).confidence_interval()
    assert report["test"]["gain"]["interval"] == pytest.approx(reference, rel=1e-3)
    with pytest.raises(treadle.UserError, match="numbers, and no model"):
        treadle.export(study)


def test_a_limit_comes_before_the_return():
    # Without the limit the best level is -1. With it, it is -0.5.
    study = treadle.tune("plant.py:constant", **SETTINGS, cost_limit=0.25, trials=60)
    assert -0.5 <= study.report["best"]["level"] < -0.3
    assert "The original numbers break the cost limit" in study.summary()
    assert "The tuned numbers kept the cost limit" in study.summary()

    settings = SETTINGS | {"out": "impossible", "search": {"level": "-3:-1"}, "trials": 4}
    study = treadle.tune("plant.py:constant", **settings, cost_limit=0.25)
    assert not study.report["test"]["within_limit"]
    assert "The tuned numbers break the cost limit" in study.summary()


def test_a_generation_shares_its_episodes_and_a_resume_changes_nothing(monkeypatch):
    whole = treadle.tune("plant.py:Line", **SETTINGS | {"out": "whole"}, trials=18).report
    play_numbers, played = controller_search.play_numbers, []

    def stop_once(recipe, numbers, episodes):
        played.append(episodes)
        if len(played) == 1 + 6 + 3:
            raise KeyboardInterrupt
        return play_numbers(recipe, numbers, episodes)

    monkeypatch.setattr(controller_search, "play_numbers", stop_once)
    with pytest.raises(KeyboardInterrupt):
        treadle.tune("plant.py:Line", **SETTINGS, trials=18)
    assert len(set(played[1:7])) == 1
    resumed = treadle.resume("study").report
    assert resumed | {"seconds": 0} == whole | {"seconds": 0}
    # Three generations, the finalists and the test have no episode in common.
    sets = set(played) - {range(1)}
    assert len(sets) == 5
    assert len(set().union(*sets)) == sum(map(len, sets))


def test_a_secret_among_the_arguments_is_not_stored_and_the_search_resumes(monkeypatch):
    monkeypatch.setenv("PLANT_API_KEY", "k7Qz91xWv44bTr08")
    treadle.tune("plant.py:Line(name='k7Qz91xWv44bTr08')", **SETTINGS | {"episodes": 1}, trials=2)
    assert len(treadle.resume("study", trials=7).report["generations"]) == 2
    for name in ("recipe.toml", "best.toml", "study.json"):
        assert "k7Qz91xWv44bTr08" not in Path("study", name).read_text()


def test_numbers_that_are_best_already_are_kept():
    Path("project").mkdir()
    recipe = 'controller = "../plant.py:Line(gain=3, offset=-1)"\nenv = "../plant.py:Plant"'
    Path("project/recipe.toml").write_text(recipe)
    study = treadle.tune("project/recipe.toml", trials=6, episodes=1, parallel=1)
    assert study.report["best"] == {"gain": 3, "offset": -1}
    assert study.summary().startswith("No gain")


def test_numbers_keep_their_sign_their_range_and_their_type():
    def act(observation, kp=-3000, level=75.0, window: int = 4, held=1.0, rate=0.1):
        pass

    space = read_space({"level": "74.99:75.01", "held": "2", "rate": "0.01:1:log"})
    (kp, level, window, rate), held = axes_of(act, space)
    assert held == {"held": 2}
    assert [kp.number_at(place) for place in (-1, 0, 1)] == [-1500, -3000, -6000]
    assert [level.number_at(place) for place in (level.lowest, 1, 9)] == [74.99, 75.005, 75.01]
    assert [rate.number_at(place) for place in (rate.lowest, rate.highest)] == [0.01, 1]
    assert [repr(window.number_at(place)) for place in (window.lowest, 0.3)] == ["1", "5"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plant.py:Fixed", "def __init__(self, kp=1.0"),
        ("plant.py:Line --search gian=1:2", "Did you mean 'gain'?"),
        ("plant.py:Line --search gain=1,2,3", "give gain a range"),
        ("plant.py:Line --seeds 3", "seeds does not apply"),
        ("plant.py:Line --lr 0.1", "applies to training only"),
        ("plant.py:Line --cost-limit 1 --set env_args.has_cost=false", 'info["cost"]'),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message, capsys):
    assert main(["tune", *words.split(), "--env", "plant.py:Plant", "--out", "study"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("study").exists()
