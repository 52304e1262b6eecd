"""`treadle eval` in an environment, against loops and formulas that are written out here."""

import csv
import json
import math
import runpy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from scipy import stats

import treadle
from treadle.algorithms.statistics import exact_interval
from treadle.cli.main import main
from treadle.control.evaluation import plots
from treadle.control.evaluation.playing import controller_player, play_episodes
from treadle.control.seeds import eval_seed
from treadle.control.settings import EnvSettings
from treadle.runtime.storage.folder import RunFolder

FILE = Path(treadle.__file__).parent / "examples/oven/oven.py"
OVEN = f"{FILE}:Oven"
EXAMPLE = runpy.run_path(str(FILE))
Oven, PI = EXAMPLE["Oven"], EXAMPLE["PI"]
QUICK = {"hidden": [8], "num_envs": 1, "rollout_steps": 8, "eval_episodes": 0, "steps": 1}


class Dial(gym.Env):
    """It pays the action plus some luck, for three steps. An action above `limit` has a cost."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Box(0, 10, (1,))

    def __init__(self, limit=5, sign=1):
        self.limit, self.sign = limit, sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck, self.time = self.np_random.uniform(-9, 9), 0
        return np.float32([self.luck, 0]), {}

    def step(self, action):
        self.time += 1
        info = {"cost": 1.0} if action[0] > self.limit else {}
        reward = self.luck + self.sign * float(action[0])
        return np.float32([self.luck, self.time]), reward, False, self.time == 3, info


class Shaped(gym.Wrapper):
    """It takes actions from -1 to 1, pays a bonus, and reads an attribute of the Dial directly."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action):
        observation, reward, *rest = self.env.step(5 + 5 * action)
        return observation, reward + 100 * self.env.limit, *rest


DIAL, SHAPED = f"{__file__}:Dial", f"{__file__}:Shaped"


def hold(observation, at):
    return [at]


def by_hand(env, act, seed):
    """Return an episode's rewards, actions and `info` dictionaries."""
    observation, _ = env.reset(seed=seed)
    rewards, actions, infos, has_ended = [], [], [], False
    while not has_ended:
        actions.append(np.float32(act(observation)))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        rewards.append(reward)
        infos.append(info)
        has_ended = terminated or truncated
    return rewards, np.ravel(actions), infos


def printed(capsys, *words):
    assert main(["eval", *map(str, words)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("count, total", [(0, 1), (0, 20), (1, 20), (20, 20), (117, 1000)])
def test_the_interval_of_a_rate_is_clopper_and_pearsons(count, total):
    expected = stats.binomtest(count, total).proportion_ci(method="exact")
    assert exact_interval(count, total) == pytest.approx(tuple(expected), abs=1e-8)


def test_every_figure_is_what_a_users_own_loop_gets(capsys):
    words = [f"{FILE}:PI", f"{FILE}:PI(kp=0.6, ki=1e-3)", "--env", OVEN, "--episodes", 12]
    first, second = json.loads(printed(capsys, *words, "--json", "--out", "all.csv"))["results"]
    seeds = first["seeds"]
    assert second["seeds"] == seeds
    assert len(set(seeds)) == 12
    before = [sum(by_hand(Oven(), PI(), seed)[0]) for seed in seeds]
    rewards, actions, infos = zip(
        *(by_hand(Oven(), PI(0.6, 1e-3), seed) for seed in seeds), strict=True
    )
    returns = np.sum(rewards, axis=1)
    costs = np.array([[info["cost"] for info in own] for own in infos])
    temperatures = np.array([[info["temperature"] for info in own] for own in infos])
    moves = np.abs(np.diff(actions))
    violating = int(costs.any(axis=1).sum())
    assert 0 < violating < 12

    expected = {
        "reward": returns.mean(),
        "gain": np.mean(returns - before),
        "wins": np.mean(returns > before),
        "worst_reward": returns.min(),
        "worst_tenth_reward": np.sort(returns)[:2].mean(),
        "violating_episodes": violating,
        "violations": violating / 12,
        "log_mean/cost": costs.mean(),
        "worst_mean_cost": costs.mean(axis=1).max(),
        "log_max/temperature": temperatures.max(),
        "log_min/temperature": temperatures.min(),
        "move_mean/heater [kW]": moves.mean(),
        "move_max/heater [kW]": moves.max(),
    }
    assert {key: second[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    paired = stats.ttest_rel(returns, before).confidence_interval()
    assert second["intervals"]["gain"] == pytest.approx(tuple(paired), abs=0.05)
    exact = stats.binomtest(violating, 12).proportion_ci(method="exact")
    assert second["intervals"]["violations"] == pytest.approx(tuple(exact))
    assert (
        second["worst_cases"]["log_max/temperature"]["seed"] == seeds[temperatures.max(1).argmax()]
    )

    with Path("all.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["policy"] == second["name"]]
    assert [float(row["reward"]) for row in rows] == pytest.approx(returns)
    assert [row["violation"] == "true" for row in rows] == list(costs.any(axis=1))

    worst_seed = second["worst_cases"]["worst_reward"]["seed"]
    again = printed(capsys, words[1], "--env", OVEN, "--episode-seeds", worst_seed)
    assert f"{returns.min():.3f}" in again
    assert f"{temperatures[returns.argmin()].max():.1f}" in again


@pytest.mark.parametrize(
    "baseline, other, verdict",
    [
        (2, 3, "better"),
        (3, 2, "worse"),
        (4, 6, "mixed"),
        (6, 4, "mixed"),
        (6, 7, "better"),
        (2, 2, "unclear"),
    ],
)
def test_the_verdict_weighs_the_reward_and_the_violations(baseline, other, verdict):
    """The luck is far larger than the gains, so only a paired interval can tell them."""
    result = treadle.evaluate(partial(hold, at=other), against=partial(hold, at=baseline), env=Dial)
    first, second = result["results"]
    assert second["verdict"] == verdict
    assert second["gain"] == pytest.approx(3 * (other - baseline))
    assert second["baseline"] == first["name"] == f"hold(at={baseline})"
    assert second["name"] != first["name"]
    if verdict == "mixed":
        # The one that never had a cost was never given the key.
        assert {first["violations"], second["violations"]} == {0, 1}


def test_a_grid_has_each_cell_and_does_not_hide_a_harmful_one(capsys):
    words = [f"{__file__}:hold(at=2)", f"{__file__}:hold(at=4)", "--env", DIAL]
    words += ["--grid", "sign=3,-1", "--grid", "env_args.limit=5,9"]
    _, result = json.loads(printed(capsys, *words, "--json", "--out", "all.parquet"))["results"]
    assert [
        (*own["cell"].values(), round(own["gain"]), own["verdict"]) for own in result["cells"]
    ] == [
        (3, 5, 18, "better"),
        (3, 9, 18, "better"),
        (-1, 5, -6, "worse"),
        (-1, 9, -6, "worse"),
    ]
    assert result["gain"] == pytest.approx(6)
    assert result["verdict"] == "mixed"
    assert result["worst_cell"]["cell"]["sign"] == -1
    assert result["worst_cases"]["worst_reward"]["cell"]["sign"] == -1
    # The cells share their seeds, so four of them are no more evidence than one.
    assert np.ptp(result["intervals"]["reward"]) == pytest.approx(
        np.ptp(result["cells"][0]["intervals"]["reward"])
    )

    text = printed(capsys, *words[:4], "--grid", "limit=3,5")
    assert "Most violations are at limit=3: 100% (95%: 83.2% to 100%)" in text
    assert "is in part better and in part worse than" in text


def test_a_policy_keeps_its_wrappers_and_is_scored_on_the_plant():
    settings = {"env": DIAL, "env_args": {"sign": 2}, "wrappers": [SHAPED], "frame_stack": 2}
    policy = treadle.load(treadle.train(**settings, **QUICK, out="run"))
    result = treadle.evaluate([partial(hold, at=1), "run"], episodes=3)
    controller, own = result["results"]
    assert "run plays through wrappers that not all have: Shaped" in result["warnings"][0]

    env = gym.wrappers.FrameStackObservation(Shaped(Dial(sign=2)), 2)
    rewards, actions, _ = zip(*(by_hand(env, policy.act, s) for s in own["seeds"]), strict=True)
    assert own["returns"] == pytest.approx(np.sum(rewards, axis=1) - 1500, abs=1e-3)
    assert own["move_max/action"] == pytest.approx(5 * np.abs(np.diff(actions)).max(), abs=1e-5)
    plain = [sum(by_hand(Dial(sign=2), partial(hold, at=1), s)[0]) for s in own["seeds"]]
    assert controller["returns"] == pytest.approx(plain)

    alone = treadle.evaluate("run", episodes=3)
    assert alone["reward"] == pytest.approx(own["reward"] + 1500)
    stored = RunFolder(Path("run")).later_evaluations
    summary = stored.summary(stored.names()[0])
    assert summary["result"]["gain"] == own["gain"]
    assert summary["scored_on"] == f"Dial, sign 2, against hold(at=1): {own['verdict']}"


def test_runs_are_compared_only_on_one_plant():
    train = partial(treadle.train, env=DIAL, **QUICK)
    train(out="plain")
    train(out="spelt", env_args={"limit": 5}, seed=3, max_action_change=0.5)
    train(out="drawn", env_ranges={"limit": [0, 9]}, observation_noise=0.1)
    early = {"name": "TimeLimit", "max_episode_steps": 2}
    train(out="early", wrappers=[early])
    compare = partial(treadle.evaluate, episodes=2)

    first, second = compare(["plain", "spelt"])["results"]
    assert first["seeds"] == second["seeds"]
    assert second["move_max/action"] <= 0.5
    with pytest.raises(treadle.UserError, match=r"like with like: observation_noise is not set"):
        compare(["plain", "drawn"])
    with pytest.raises(treadle.UserError, match=r"env_args.limit is not set.*drawn from \[0, 9]"):
        compare(["plain", "drawn"], observation_noise=0)
    for remedy in ({"env_args": {"limit": 1}}, {"grid": {"limit": [1]}}):
        result = compare(["plain", "drawn"], observation_noise=0, **remedy)
        assert "warnings" not in result
        assert "drawn" not in result["results"][1]["worst_cases"]["worst_reward"]
    assert "drawn" in compare("drawn")["worst_cases"]["worst_reward"]
    with pytest.raises(treadle.UserError, match="ends its episodes before the environment does"):
        compare(["plain", "early"])
    assert compare(["plain", "early"], wrappers=[early])["results"][0]["episode_length"] == 2


def test_the_episodes_that_chose_a_runs_model_are_not_played_again():
    run = treadle.train(env=DIAL, **QUICK | {"steps": 2, "eval_episodes": 3, "eval_every": 1})
    chose_the_model = {eval_seed(0, number) for number in range(3)}
    assert run.verdict["rows_chose_model"]
    assert chose_the_model < set(treadle.evaluate(partial(hold, at=1), env=Dial)["seeds"])
    for own in treadle.evaluate([partial(hold, at=1), run])["results"]:
        assert len(own["seeds"]) == 20
        assert not chose_the_model & set(own["seeds"])


def test_a_failure_names_its_policy_its_cell_and_its_seed():
    def fragile(observation):
        return [math.nan if observation[0] == second_luck else 0.0]

    second_luck = Dial().reset(seed=8)[0][0]
    with pytest.raises(treadle.RunFailed, match="That was fragile with sign=2, on the seed 8"):
        treadle.evaluate(fragile, env=Dial, grid={"sign": [2]}, episode_seeds=[7, 8, 9])


def test_a_controllers_action_is_clipped_to_the_bounds():
    first, second = treadle.evaluate([partial(hold, at=10.0), partial(hold, at=99.0)], env=Dial)[
        "results"
    ]
    assert first["returns"] == second["returns"]


def test_an_environment_that_ignores_its_seed_or_gives_nan_is_warned_of():
    class Careless(Dial):
        def reset(self, *, seed=None, options=None):
            return super().reset()

        def step(self, action):
            return *super().step(action)[:4], {"cost": math.nan if self.time == 2 else 0.0}

    result = treadle.evaluate([partial(hold, at=1)] * 2, env=Careless, episodes=2)
    assert any("different first observations" in text for text in result["warnings"])
    assert any("info['cost'] was NaN or infinite in 2" in text for text in result["warnings"])
    assert result["results"][0]["violations"] == 1
    json.dumps(result, allow_nan=False)


def test_the_plot_has_the_typical_and_the_worst_episode_of_everybody():
    def played(controller):
        player = controller_player(controller, EnvSettings(env=Dial))
        return list(play_episodes(player, range(7), keeps_traces=True))

    def reckless(observation):
        return [6 if observation[0] == lucks.max() else 0]

    lucks = np.float32([Dial().reset(seed=seed)[0][0] for seed in range(7)])
    columns = plots.columns_of({"calm": played(partial(hold, at=1)), "reckless": played(reckless)})
    assert [column.title for column in columns] == [
        f"Typical\nseed {lucks.argsort()[3]}",
        f"Lowest reward of calm\nseed {lucks.argmin()}",
        f"Highest cost of reckless\nseed {lucks.argmax()}",
    ]
    trace = columns[2].traces["reckless"]
    assert trace.observations["observation[1]"].tolist() == [0, 1, 2]
    assert (trace.actions["action"].tolist(), trace.costs.tolist()) == ([6] * 3, [1] * 3)
    assert trace.rewards == pytest.approx([lucks.max() + 6] * 3)

    # Matplotlib would refuse this name as a formula.
    reckless.__name__ = r"_$\cost$"
    result = treadle.evaluate(reckless, env=Dial, grid={"sign": [1]}, episodes=1, plot="a/b.svg")
    assert "The worst cell: sign=1" in result["plot"].read_text()
    assert r"<!-- _$\cost$ -->" in result["plot"].read_text()


def test_overrides_masks_vectors_and_teams_have_their_figures():
    result = treadle.evaluate(lambda _: 11, env=toys.Overridden, episodes=1)
    assert result["move_mean/action"] == 8
    for by in ("info", "method", "observation"):
        best = treadle.evaluate(
            lambda _, mask: np.flatnonzero(mask)[-1], env=toys.Masked, env_args={"by": by}
        )
        assert 0 < best["changes/action"] < 1

    vector = partial(toys.counting, 2, gym.vector.AutoresetMode.SAME_STEP)
    result = treadle.evaluate(lambda seen: int(seen[1] > 0), env=vector, episode_seeds=[0])
    assert (result["log_min/time"], result["log_max/time"], result["changes/action"]) == (1, 3, 0.5)

    treadle.train(env=f"{toys.__file__}:Party", **QUICK, out="run")
    _, result = treadle.evaluate(["run", "run/model"], episodes=2, plot=True)["results"]
    assert (result["gain"], result["log_max/time"]) == (0, 4)
    assert {"changes/guest/action", "changes/late/action"} <= result.keys()
    assert Path("run/trajectories.png").exists()


@pytest.mark.parametrize(
    "words, message",
    [
        ([f"{FILE}:PI(kd=1)"], "unexpected keyword argument 'kd'. It takes (kp=0.3"),
        ([f"{FILE}:PI(0.3)"], "write each argument as NAME=VALUE"),
        ([f"{FILE}:PI(kp=open('made', 'w'))"], "write each argument as NAME=VALUE"),
        ([f"{FILE}:PI(kp=1"], "write each argument as NAME=VALUE"),
        (["runs/gone"], "runs/gone is not a control run"),
        (["--grid", "capacity"], "name each axis once"),
        (["--grid", "capacity="], "capacity needs values"),
        (["--grid", "capacty=1,2"], "capacty"),
        (["--grid", "observation_noise.ari=1"], "among others: all, air, set-point"),
        (["--grid", "observation_noise=0,-1"], "observation_noise cannot be -1"),
        (["--grid", "capacity=9,12", "--video"], "video takes one policy in one environment"),
        (["--plot", "plot.gif"], "must end in one of .png"),
        (["--out", "rows.txt"], "must end in one of .csv"),
        (["--noise", "0.1", "--episode-seeds", "3"], "would not play that episode again"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message, capsys):
    assert main(["eval", f"{FILE}:PI", *words, "--env", OVEN]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())
