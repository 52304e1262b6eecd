"""Estimates from a log alone, on small problems whose values are known exactly."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import treadle
from treadle.cli.main import main
from treadle.config.files import read_recipe
from treadle.console.log_estimates import estimate_lines
from treadle.control.log_evaluation import estimation
from treadle.control.log_evaluation.judging import Answer, Estimate, judge_log, judge_policy
from treadle.control.log_evaluation.outside_inputs import find_outside_inputs
from treadle.control.log_evaluation.relations import Relations
from treadle.control.log_evaluation.stretches import rows_of, split_log, without_held_out
from treadle.control.logs.reading import read_log
from treadle.control.settings import LogSettings
from treadle.domains.control import held_out
from treadle.errors import UserError

STEPS = 20  # of an episode
GAMMA = 1 - 1 / STEPS


def table_of(episodes):
    """Return episodes of (observation, action, reward, next observation, terminated) as columns."""
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    rows = []
    for episode in episodes:
        *earlier, last = episode
        rows += [(*step, False) for step in earlier]
        rows.append((*last, not last[-1]))
    return {
        name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }


def write_csv(path, table):
    cells = np.column_stack([*table.values()])
    np.savetxt(path, cells, "%g", ",", header=",".join(table), comments="")


# A level that answers to an action two steps later, and should be 0.


def level_episode(act, level):
    pending = [0.0, 0.0]
    steps = []
    for _ in range(STEPS):
        action = float(np.clip(act([level]), -2, 2).item())
        pending.append(action)
        next_level = 0.95 * level + 0.5 * pending.pop(0)
        steps.append((level, action, -abs(next_level), next_level, False))
        level = next_level
    return steps


def proportional(observation, gain):
    return [-gain * observation[0]]


def level_log(noise, episodes=100):
    generator = np.random.default_rng(0)

    def act(observation):
        return -0.05 * observation[0] + noise * generator.normal()

    return table_of(level_episode(act, start) for start in generator.uniform(-3, 3, episodes))


def exact_level_return(gain, table):
    """Return the mean return from the held-out starts: the third of every five episodes."""
    starts = table["obs"][::STEPS][2::5]
    episodes = [level_episode(partial(proportional, gain=gain), start) for start in starts]
    return np.mean([sum(step[2] for step in episode) for episode in episodes])


class Integrator:
    def __init__(self):
        self.total = 0.0

    def __call__(self, observation):
        self.total += observation[0]
        return [-0.3 * observation[0] - 0.01 * self.total]


GAINS = (0.3, 0.05, -0.3)


@pytest.fixture(scope="module")
def level():
    table = level_log(noise=0.3)
    controllers = [partial(proportional, gain=gain) for gain in GAINS]
    return table, treadle.evaluate([*controllers, Integrator], data=table, action_range=[-2, 2])


def test_the_model_finds_the_dead_time_and_the_exact_returns(level):
    table, result = level
    assert result["model"]["history"] == 2
    assert result["model"]["dynamics"] > 0.99
    for gain, estimate in zip(GAINS[:2], result["estimates"], strict=False):
        exact = exact_level_return(gain, table)
        assert estimate["rollouts"]["value"] == pytest.approx(exact, rel=0.05)


def test_the_baseline_is_the_controller_without_its_noise(level):
    table, result = level
    logger = result["logging_controller"]
    assert logger["rollouts"] == pytest.approx(exact_level_return(0.05, table), rel=0.1)
    by_episode = table["reward"].reshape(-1, STEPS).sum(axis=1)
    assert logger["logged_return"] == pytest.approx(by_episode[2::5].mean())
    answers = [estimate["answer"] for estimate in result["estimates"][:3]]
    assert answers == ["better", "cannot tell", "worse"]


def test_straying_is_measured_in_the_units_of_the_action(level):
    table, result = level
    distances = abs(table["action"] + 0.3 * table["obs"]).reshape(-1, STEPS)
    firm, _, unstable, _ = result["estimates"]
    assert firm["action_distance"] == pytest.approx([distances[2::5].mean()], rel=1e-4)
    assert firm["unfamiliar"] < 0.05 < 0.2 < unstable["unfamiliar"]


def test_fitted_q_has_no_say_on_a_controller_with_a_memory(level):
    _, result = level
    counts = [estimate["fitted_q"]["counts"] for estimate in result["estimates"]]
    assert counts == [True, True, True, False]
    text = "\n".join(estimate_lines(result))
    assert "Integrator: better than the logging controller, because it earns more" in text
    assert "cannot follow a controller's memory" in text


def test_a_log_without_variety_cannot_tell():
    table = level_log(noise=0, episodes=50)
    result = treadle.evaluate(partial(proportional, gain=0.3), data=table)
    assert "clipped to the table's extremes" in result["warnings"][0]
    (estimate,) = result["estimates"]
    assert estimate["answer"] == "cannot tell"
    assert "does not show what other actions do" in estimate["reason"]


def test_a_plant_that_the_model_cannot_predict_cannot_tell():
    table = level_log(noise=0.3, episodes=30)
    table["reward"] = np.random.default_rng(1).normal(size=len(table["reward"]))
    (estimate,) = treadle.evaluate(partial(proportional, gain=0.3), data=table)["estimates"]
    assert estimate["answer"] == "cannot tell"
    assert "of the held-out rewards" in estimate["reason"]


def test_a_gain_that_a_less_sure_model_loses_cannot_tell(level, monkeypatch):
    _, result = level
    assert result["estimates"][0]["stressed"]["interval"][0] > 0

    # A coarse sensor lets the members differ a little, and the stress makes that far too much.
    table = level_log(noise=0.3, episodes=50)
    table |= {name: table[name].round(2) for name in ("obs", "next_obs")}
    monkeypatch.setattr(estimation, "STRESS", 1e4)
    result = treadle.evaluate(partial(proportional, gain=0.3), data=table)
    (estimate,) = result["estimates"]
    assert estimate["stressed"]["interval"][0] < 0 < estimate["rollouts"]["interval"][0]
    assert estimate["answer"] == "cannot tell"
    assert "if the model is a little wrong" in estimate["reason"]


def test_rollouts_keep_exact_relations_among_columns_and_no_others():
    angle, volts, amperes, noise = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    flag = (noise > 0).float()
    columns = [angle.cos(), angle.sin(), volts, amperes, volts * amperes]
    logged = torch.stack([*columns, volts + 0.05 * noise, flag], 1)
    relations = Relations(logged, torch.ones(7, dtype=torch.bool))

    drifted = 1.02 * logged
    restored = relations.restore(drifted)
    cosine, sine, volts, amperes, watts, _, _ = restored.T
    assert (cosine.hypot(sine) - 1).abs().max() < 1e-3
    assert (watts - volts * amperes).abs().max() < 5e-3
    assert torch.allclose(restored[:, 5:], drifted[:, 5:], atol=1e-4)


def test_the_logging_controller_itself_can_be_the_baseline(tmp_path, capsys):
    table = level_log(noise=0.3, episodes=50)
    write_csv(tmp_path / "level.csv", table)
    (tmp_path / "own.py").write_text("def firm(seen):\n    return [-0.3 * seen[0]]\n")
    firm = f"{tmp_path}/own.py:firm"
    flags = ["--data", str(tmp_path / "level.csv"), "--logging-controller", firm, "--json"]

    assert main(["eval", firm, *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    # A clone of this log would earn far less than the controller that is named.
    exact = exact_level_return(0.3, table)
    assert result["logging_controller"]["rollouts"] == pytest.approx(exact, rel=0.1)
    assert result["estimates"][0]["rollouts"]["gain"] == 0


# A level with a set-point and a feed, which are drawn afresh every 10 steps.


def test_inputs_that_step_at_random_are_replayed_and_not_predicted():
    generator = np.random.default_rng(0)
    set_points, feeds = generator.uniform(-1, 1, (2, 200)).repeat(10, axis=1)
    level = 0.0
    steps = []
    for set_point, feed in zip(set_points, feeds, strict=True):
        action = 0.1 * (set_point - level) - feed + 0.3 * generator.normal()
        steps.append(([level, set_point, feed], action, -abs(level - set_point)))
        level += 0.5 * (action + feed)
    table = dict(zip(("obs", "action", "reward"), zip(*steps, strict=True), strict=True))

    def firmer(seen):
        return [0.6 * (seen[1] - seen[0]) - seen[2]]

    result = treadle.evaluate(firmer, data=table, columns={"terminated": []}, horizon=40)
    assert result["model"]["many_steps"] == [pytest.approx(1, abs=0.01), None, None]
    assert result["model"]["history"] == 0
    assert result["estimates"][0]["answer"] == "better"


def test_what_the_actions_move_is_no_outside_input():
    generator = np.random.default_rng(0)
    orders = generator.uniform(1, 3, 2000) * (generator.random(2000) < 0.05)
    earlier_orders = np.roll(orders, 5)
    switches = np.cumsum(generator.random(2000) < 0.05) % 2
    columns = {
        "set-point": generator.normal(size=100).repeat(20),
        "late delivery": np.cumsum(earlier_orders * 0.5),
        "flag": switches,
        "coarse sensor": 0.05 * np.cumsum(generator.normal(0, 0.1, 2000)).round(),
    }
    values = torch.tensor(np.column_stack([*columns.values(), orders, np.roll(orders, 4)])).float()
    is_outside = find_outside_inputs(values[:-1, :5], values[:-1], values[:, :4].diff(dim=0))
    assert is_outside.tolist() == [True, False, False, False]


# A corridor, in which each step costs 1 until the fourth place ends the episode.

CORRIDOR = """
def forwards(observation):
    return 1


def backwards(observation):
    return 0
"""


def corridor_episode(generator):
    place = 0
    steps = []
    while place < 4 and len(steps) < STEPS:
        action = int(generator.random() < (0.4 if place == 2 else 0.7))
        next_place = max(0, place + 2 * action - 1)
        steps.append((place, action, -1.0, next_place, next_place == 4))
        place = next_place
    return steps


def test_both_estimators_give_the_exact_values_of_choices_that_end_an_episode(tmp_path, capsys):
    generator = np.random.default_rng(0)
    table = table_of(corridor_episode(generator) for _ in range(250))
    data = tmp_path / "corridor.csv"
    write_csv(data, table)
    (tmp_path / "walk.py").write_text(CORRIDOR)
    controllers = [f"{tmp_path}/walk.py:{name}" for name in ("forwards", "backwards")]

    assert main(["eval", *controllers, "--data", str(data), "--json"]) == 0
    forwards, backwards = json.loads(capsys.readouterr().out)["estimates"]
    assert forwards["rollouts"]["value"] == pytest.approx(-4, abs=0.2)
    assert forwards["fitted_q"]["value"] == pytest.approx(-sum(GAMMA**n for n in range(4)), abs=0.2)
    assert backwards["rollouts"]["value"] == pytest.approx(-STEPS, abs=0.5)
    assert backwards["fitted_q"]["value"] == pytest.approx(-1 / (1 - GAMMA), abs=1)
    assert [forwards["answer"], backwards["answer"]] == ["better", "worse"]


def test_long_steps_are_discounted_more_and_actions_that_decide_them_cannot_be_judged():
    generator = np.random.default_rng(0)
    actions = generator.integers(0, 2, 1000)
    table = {
        "obs": generator.normal(size=1000),
        "action": actions,
        "reward": np.full(1000, -1.0) - actions,
        "time": np.append(0, np.cumsum(2 + 2 * actions)[:-1]),
    }
    settings = {"data": table, "columns": {"terminated": []}, "longest_step": 5, "horizon": 10}
    usual_step = np.median(np.diff(table["time"]))
    (estimate,) = treadle.evaluate(lambda observation: 1, **settings)["estimates"]
    exact = -2 / (1 - 0.9 ** (4 / usual_step))
    assert estimate["fitted_q"]["value"] == pytest.approx(exact, rel=0.05)
    assert "how long a step lasts" in estimate["reason"]


# The rules of the answer.


@pytest.mark.parametrize(
    ("interval", "second_opinion", "unfamiliar", "answer"),
    [
        ((1, 3), "cannot tell", 0.1, "better"),
        ((1, 3), "worse", 0.1, "cannot tell"),
        ((99, 101), "better", 0.3, "cannot tell"),
        ((-1, 3), "better", 0, "cannot tell"),
        ((-9, -1), "cannot tell", 0.1, "worse"),
        ((-9, -1), "cannot tell", 0.9, "cannot tell"),
        ((-9, -1), "worse", 0.9, "worse"),
        ((-9, -7), "cannot tell", 0.9, "worse"),
        ((-9, -7), "better", 0, "cannot tell"),
    ],
)
def test_the_answer_needs_the_log_to_cover_it(interval, second_opinion, unfamiliar, answer):
    rollouts = Estimate(value=0, gain=sum(interval) / 2, interval=interval)
    assert judge_policy(rollouts, Answer(second_opinion), unfamiliar).answer == answer


def test_a_poor_model_of_the_dynamics_judges_nothing():
    figures = {"variety": 0.5, "rewards": 0.9, "timing_from_actions": 0}
    assert judge_log(dynamics=0.9, **figures) is None
    assert "only 30% of the held-out changes" in judge_log(dynamics=0.3, **figures).reason


# Holding out.


def plant_log(lags=None):
    """Return a record without episodes and with one gap, in which a row's observation is its time."""
    times = np.delete(np.arange(1001.0), 300)
    table = {"time": times, "obs": times, "action": np.sin(times), "reward": -times}
    settings = LogSettings(data=table, columns={"terminated": []}, lags=lags)
    return read_log(settings, None, (), imitates=False)


@pytest.mark.parametrize("lags", [None, 3])
def test_no_held_out_row_is_learned_from_and_each_stretch_keeps_its_outcome(lags):
    plain = plant_log().fragment
    split = split_log(plain, 0.2)
    held_out_times = plain.observations["observation"][rows_of(split.held_out)].ravel()
    assert len(held_out_times) == pytest.approx(200, abs=30)
    assert min(map(len, split.held_out)) > 30

    log = plant_log(lags)
    kept = without_held_out(log, log.fragment, 0.2)
    times = kept.observations["observation"][:-1].ravel()
    every_time = log.fragment.observations["observation"][:-1].ravel()
    assert set(times) == set(every_time) - set(held_out_times)
    next_times = np.append(times[1:], 0)
    next_times[kept.ends[:, 0]] = kept.finals["observation"].ravel()
    assert (next_times == times + 1).all()
    assert (kept.rewards.ravel() == -times).all()


@pytest.mark.slow
def test_a_run_without_an_environment_ends_with_the_estimate_that_eval_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "ROWS_TO_HOLD_OUT", 500)
    table = level_log(noise=0.3, episodes=30)
    # Only a run that learned from the held-out episodes would take so large an action.
    table["action"].reshape(-1, STEPS)[2::5] += 10
    settings = {"data": table, "algorithm": "bc", "steps": 4, "hidden": [16]}
    run = treadle.train(**settings, out=tmp_path / "run")

    assert read_recipe(tmp_path / "run/recipe.toml")["holdout"] == 0.2
    assert run.verdict["message"].startswith("By an estimate from the log: ")
    (estimate,) = run.verdict["estimates"]
    assert estimate["action_distance"][0] > 9
    result = treadle.evaluate(tmp_path / "run", data=table)
    assert json.loads(json.dumps(result["estimates"][0]["rollouts"])) == estimate["rollouts"]
    assert result["warnings"] == []


@pytest.mark.slow
def test_a_run_that_began_on_all_of_its_log_goes_on_so(tmp_path, monkeypatch):
    data = tmp_path / "level.csv"
    table = level_log(noise=0.3, episodes=20)
    write_csv(data, table)
    settings = {"data": data, "algorithm": "bc", "lags": 2, "max_action_change": 1}
    run = treadle.train(**settings, steps=1, out=tmp_path / "run")
    assert "has learned from all of its log" in run.verdict["message"]

    monkeypatch.setattr(held_out, "ROWS_TO_HOLD_OUT", 100)
    treadle.resume(tmp_path / "run", steps=2)
    assert "holdout" not in read_recipe(tmp_path / "run/recipe.toml")
    with pytest.raises(UserError, match="holdout"):
        treadle.resume(tmp_path / "run", steps=3, holdout=0.2)
    (warning,) = treadle.evaluate(tmp_path / "run", horizon=5)["warnings"]
    assert "has learned from the stretches that are held out here" in warning

    # Other rows of the same file, by another spelling of its path, give other stretches.
    monkeypatch.chdir(tmp_path)
    result = treadle.evaluate("run", data="level.csv", only_rows=["obs>-2.5"], horizon=5)
    assert "may have learned from the stretches that are held out here" in result["warnings"][-1]


@pytest.mark.parametrize(
    ("controller", "episodes", "settings", "message"),
    [
        (Integrator, 5, {}, "too small for an estimate"),
        (Integrator(), 20, {}, "name a class"),
        (Integrator, 20, {"episodes": 3}, "episodes is for playing episodes"),
        (Integrator, 20, {"env": "Pendulum-v1"}, "give --env in place of --data"),
    ],
)
def test_what_cannot_be_estimated_is_refused(controller, episodes, settings, message):
    with pytest.raises(UserError, match=message):
        treadle.evaluate(controller, data=level_log(0.3, episodes), **settings)


@pytest.mark.slow
def test_a_short_log_with_much_noise_has_variety():
    oven = Path(treadle.__file__).parent / "examples/oven/oven.py"
    settings = {"env": f"{oven}:Oven", "noise": 0.1, "episodes": 30, "record": "noisy-v0"}
    treadle.evaluate(f"{oven}:PI(kp=0.12)", **settings)
    result = treadle.evaluate(f"{oven}:PI(kp=0.17)", data="noisy-v0")
    assert result["variety"] > 0.3
