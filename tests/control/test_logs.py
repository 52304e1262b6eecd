"""Tables and Minari's datasets, as they are read and as they are written."""

import json
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import toys
from minari.data_collector import EpisodeBuffer

import treadle
from treadle.cli.main import main
from treadle.control import collector
from treadle.control.seeds import eval_seed
from treadle.launch.using import rows_as_read

TOYS = toys.__file__
TABLE = """\
episode,obs_0,obs_1,action,reward,terminated,truncated,next_obs_0,next_obs_1
a,0,10,0.5,1,0,0,1,11
a,1,11,-1,2,1,0,2,12
b,5,15,2,4,0,0,6,16
b,6,16,0,8,0,1,7,17
"""
KEYS = ("observation", "action", "reward", "terminated", "truncated", "next_observation")
ROWS = [
    ([0, 10], [0.5], 1, False, False, [1, 11]),
    ([1, 11], [-1], 2, True, False, [2, 12]),
    ([5, 15], [2], 4, False, False, [6, 16]),
    ([6, 16], [0], 8, False, True, [7, 17]),
]
QUICK = {"hidden": [8], "steps": 2, "updates_per_step": 2, "minibatch_size": 4, "out": "run"}


@pytest.fixture(autouse=True)
def _own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))


def read(data, algorithm="iql", **settings):
    rows, _ = rows_as_read(None, {"data": data, "algorithm": algorithm} | settings)
    return [tuple(row.values()) for row in rows]


def table(text=TABLE):
    Path("log.csv").write_text(text)
    return "log.csv"


def frame():
    return pd.DataFrame(ROWS, columns=KEYS)


def saved(table, name):
    table.to_parquet(name) if name.endswith("parquet") else table.to_csv(name)
    return name


def printed_by_numpy():
    return frame().assign(
        observation=lambda own: own["observation"].map(lambda x: np.array(x, float))
    )


@pytest.mark.parametrize(
    "make",
    [
        table,
        lambda: table(
            "\ufeffMy log\n\n"
            + TABLE.replace(",", ";").replace("obs_", "Obs ").replace("\n", "\r\n")
        ),
        lambda: table(
            TABLE.replace("obs_0", "state.x")
            .replace("obs_1", "state.a")
            .replace("terminated", "terminals")
        ),
        lambda: table(TABLE.replace("terminated", "done").replace("8,0,1", "8,TRUE,TRUE")),
        lambda: saved(pd.read_csv(table()).iloc[:, ::-1], "reversed.parquet"),
        lambda: saved(frame(), "lists.parquet"),
        lambda: saved(frame(), "lists.csv"),
        lambda: saved(printed_by_numpy(), "arrays.csv"),
        lambda: table(
            TABLE.replace("truncated", "done")
            .replace("2,1,0,2", "2,1,1,2")
            .replace("episode", "note")
        ),
        frame,
        lambda: frame().to_dict("records"),
        lambda: {key: np.array(list(own)) for key, own in frame().items()},
    ],
)
def test_a_table_in_any_form_gives_the_same_transitions(make):
    assert read(data := make()) == ROWS
    assert treadle.check(data=data, algorithm="iql")["data"]["reward"] == (3 + 12) / 2


def test_columns_can_be_named_and_several_tables_are_matched_by_name():
    own = pd.read_csv(
        table(
            TABLE.replace("obs_0", "joint_z")
            .replace("obs_1", "joint_a")
            .replace("action", "Torque")
        )
    )
    names = [saved(own, "one.csv"), saved(own.iloc[:, ::-1], "two.parquet")]
    assert read(names, columns={"observation": "joint_*", "action": "Torque"}) == 2 * ROWS


def test_a_pattern_leaves_the_next_observation_out_and_each_table_has_its_own_flags():
    own = frame().rename(columns={"observation": "joint_a", "next_observation": "joint_a_next"})
    names = [saved(own[:2].drop(columns="truncated"), "one.parquet"), saved(own[2:], "two.parquet")]
    names.append(saved(pd.concat([own[2:], own[:2]]), "three.parquet"))
    assert read(names, columns={"observation": "joint_*"}) == [*ROWS, *ROWS[2:], *ROWS[:2]]


def test_shuffled_rows_may_name_their_episodes():
    data = {
        "obs": [3.0, 1, 4, 0],
        "next_obs": [4.0, 2, 5, 1],
        "episode": [2, 1, 2, 1],
        "action": [0.5, 1, 0, 1],
    }
    assert [row[5] for row in read(data | {"reward": [0] * 4, "terminated": [0] * 4})] == [
        [4],
        [2],
        [5],
        [1],
    ]


@pytest.mark.slow
def test_a_run_keeps_the_order_and_the_range_that_its_table_had():
    own = pd.read_csv(table(TABLE.replace("obs_0", "obs_x").replace("obs_1", "obs_y")))
    action = treadle.load(treadle.train(data="log.csv", algorithm="iql", **QUICK)).act([1, 11])
    own.iloc[:, ::-1].assign(action=own["action"] / 2).to_csv("log.csv")
    assert treadle.load(treadle.resume("run", steps=3, lr=0)).act([1, 11]) == action
    with pytest.raises(treadle.UserError, match=r"columns\.observation=obs_x,obs_y"):
        treadle.train(data="log.csv", algorithm="iql", model="run")
    stages = [{"data": saved(own, "first.csv")}, {"data": "log.csv"}]
    with pytest.raises(treadle.UserError, match=r"The stage 2: .*columns\.observation=obs_x,obs_y"):
        treadle.check(stages=stages, algorithm="iql", action_range=[-1, 2])


def test_without_next_observations_the_row_below_is_the_next_and_a_cut_off_row_is_only_that():
    data = saved(frame().drop(columns="next_observation"), "log.parquet")
    assert read(data, action_range=[-1, 2]) == [
        ROWS[0],
        (*ROWS[1][:5], [1, 11]),
        (*ROWS[2][:4], True, [6, 16]),
    ]
    assert treadle.check(data=data, algorithm="iql")["data"]["reward"] == 7.5


def test_cloning_needs_only_observations_and_actions_and_takes_whole_numbers_for_choices():
    data = {"obs": [[0.0], [1.0], [2.0]], "action": [3, 5, 3]}
    assert (
        treadle.check(data=data, algorithm="bc")["policies"]["policy"]["actions"]
        == "Discrete(3, start=3)"
    )
    ranged = treadle.check(data=data, algorithm="bc", action_range="0,9")
    assert "Box(0.0, 9.0" in ranged["policies"]["policy"]["actions"]


def test_a_dict_observations_parts_go_by_their_keys():
    seen = [{"secret": 0.5, "blurred": 0.25}]
    data = saved(
        pd.DataFrame({"observation": seen, "action": [1.0], "reward": [0], "done": [True]}),
        "log.parquet",
    )
    assert read(data, env=toys.Aim, privileged="secret")[0][:3] == ([0.25], [0.5], [1])


@pytest.mark.parametrize(
    ("old", "new", "settings", "words"),
    [
        ("2,1,0,2", "2,,0,2", {}, "line 3: 'terminated' is missing"),
        (
            "2,1,0,2",
            "2,0,0,2",
            {},
            "line 3: episode a ends here, and is neither terminated nor truncated",
        ),
        ("2,1,0,2", "2,2,0,2", {}, "line 3: 'terminated' must be 0 or 1, and is 2"),
        (
            "b,5,15,2,4,0,0,6",
            "b,5,15,2,4,0,0,9",
            {},
            "line 4: the row below does not start where this one led",
        ),
        (",terminated", ",over", {}, "no column for the terminated flag"),
        ("b,5,", "b,nan,", {}, "line 4: 'obs_0' is missing"),
        ("b,5,", "b,1e99,", {}, "line 4: 'observation' is [1e+99, 15]"),
        ("b,5,", 'b,"[5, 6]",', {}, "line 4: 'obs_0' has 2 numbers, and elsewhere 1"),
        ("0.5", '"1,500"', {}, "line 2: 'action' is '1,500', which is a thousand times larger"),
        ("2,4,", "2,inf,", {}, "line 4: the reward is inf"),
        (
            "",
            "",
            {"action_range": [-0.5, 1]},
            "line 3: the action -1 is outside Box(-0.5, 1.0, (1,), float32)",
        ),
        ("", "", {"env": "MountainCarContinuous-v0"}, "line 4: the action 2 is outside"),
        (
            "",
            "",
            {"env": "MountainCar-v0", "algorithm": "bc"},
            "line 2: the action 0.5 is outside Discrete(3)",
        ),
        ("", "", {"env": "Pendulum-v1"}, "line 2: 'observation' has the shape (2,)"),
        ("episode", "state", {}, "the observation could be obs_0, obs_1 or state"),
        ("obs_1", "obs_speed", {}, "the observation could be obs_0 or obs_speed"),
        ("b,5,", "b,(5),", {}, "line 4: 'obs_0' is '(5)'"),
        (
            "",
            "",
            {"columns": {"observation": "obs_0,action", "action": "action"}},
            "both the action and",
        ),
        ("b,5,", ",5,", {}, "line 4: 'episode' is missing"),
        (
            "",
            "",
            {"env": "MountainCarContinuous-v0", "action_range": [-1, 2]},
            "action_range is [-1.0, 2.0], and",
        ),
        ("", "", {"atari": True}, "atari needs an environment"),
        ("next_obs_1", "other", {}, "lacks the column 'next_obs_1'"),
        ("", "", {"columns": {"action": "acton"}}, "Did you mean 'action'"),
        ("", "", {"columns": {"actions": "action"}}, "columns.actions means nothing"),
        ("", "", {"action_range": [1, 0]}, "action_range must be LOW,HIGH"),
        ("", "", {"algorithm": "ppo", "env": "Pendulum-v1"}, "data does not apply to ppo"),
        ("", "", {"workers": 2}, "collects nothing"),
        ("", "", {"keep_best": "eval_reward"}, "needs an environment"),
    ],
)
def test_a_mistake_is_named_by_its_row_before_anything_is_written(old, new, settings, words):
    with pytest.raises(treadle.UserError) as error:
        treadle.train(
            **{"data": table(TABLE.replace(old, new)), "algorithm": "iql", "out": "run"} | settings
        )
    assert words in str(error.value)
    assert not Path("run").exists()


def test_doubtful_tables_are_warned_of():
    def warning(**columns):
        data = {"obs": np.arange(9.0), "action": np.arange(9) / 9, "reward": np.ones(9)} | columns
        (only,) = treadle.check(data=data, algorithm="iql")["warnings"]
        return only

    assert "after 3 steps and never later, like a time limit" in warning(done=[0, 0, 1] * 3)
    assert "do not follow each other" in warning(terminated=[0] * 9, next_obs=np.arange(9.0) + 0.5)
    timed = {"obs": [0.0, 2, 0], "action": [0.0] * 3, "reward": [1] * 3, "done": [1] * 3}
    settings = {"algorithm": "iql", "columns": {"terminated": [], "truncated": "done"}}
    env = {"env": toys.Constant, "env_args": {"continuous": True}}
    report = treadle.check(data=timed | {"next_obs": [0] * 3}, **env | settings)
    assert "row 2: 'observation' is 2, outside" in report["warnings"][0]
    assert "terminated" not in report["data"]["columns"]
    with pytest.raises(treadle.UserError, match="holds times"):
        treadle.check(data=timed | {"obs": np.arange(3).astype("datetime64[s]")}, **settings)
    with pytest.raises(treadle.UserError, match="row 3: episode 1 comes up again"):
        warning(terminated=[0] * 9, episode=[1, 2, 1, 2, 1, 2, 1, 2, 1])


def written_by_minari(name="pendulum/random-v0", change=lambda episode: episode, **options):
    env, buffers = gym.make("Pendulum-v1", max_episode_steps=5), []
    for seed in range(3):
        first, actions = (
            env.reset(seed=seed)[0],
            np.random.default_rng(seed).uniform(-2, 2, (5, 1)).astype("float32"),
        )
        seen, rewards, terminations, truncations, _ = map(
            list, zip(*map(env.step, actions), strict=True)
        )
        episode = {"observations": [first, *seen], "actions": actions, "rewards": rewards}
        episode |= {"terminations": terminations, "truncations": truncations}
        buffers.append(EpisodeBuffer(**change(episode) if seed == 1 else episode))
    return minari.create_dataset_from_buffers(name, buffers, env, **options)


@pytest.mark.filterwarnings("ignore:`.*` is set to None")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.slow
def test_a_dataset_that_minari_wrote_trains_unchanged(data_format, monkeypatch, capsys):
    dataset = written_by_minari(data_format=data_format)
    rows, episode = read(dataset), dataset[1]
    assert rows == read("pendulum/random-v0") == read("sets/pendulum/random-v0/data")
    assert len(rows) == 15
    for column, expected in [
        (0, episode.observations[:-1]),
        (1, episode.actions),
        (5, episode.observations[1:]),
    ]:
        assert np.array([row[column] for row in rows[5:10]]) == pytest.approx(expected, abs=1e-6)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run = treadle.train(data="pendulum/random-v0", algorithm="rebrac", **QUICK)
    mean = np.mean([episode.rewards.sum() for episode in dataset])
    assert run.metrics[-1]["updates"] == 4
    assert "eval_reward" not in run.metrics[-1]
    assert main(["eval", "run"]) == 2
    assert "too small for an estimate" in capsys.readouterr().err
    as_logged = {"env": "Pendulum-v1", "max_episode_steps": 5}
    assert treadle.evaluate(run, **as_logged, episodes=1)["data_reward"] == pytest.approx(mean)
    assert treadle.resume(run, steps=3, **as_logged).metrics[-1][
        "eval_data_reward"
    ] == pytest.approx(mean)


@pytest.mark.filterwarnings("ignore:`.*` is set to None")
def test_a_datasets_faults_are_named_by_episode_and_step():
    written_by_minari(
        "far-v0", lambda own: own | {"actions": np.float32([[0], [0], [2.5], [0], [0]])}
    )
    written_by_minari("short-v0", lambda own: own | {"observations": own["observations"][:-1]})
    written_by_minari("open-v0", lambda own: own | {"truncations": [False] * 5})
    for name, words in [
        ("far-v0", "episode 1, step 2: the action 2.5"),
        ("short-v0", "episode 1 has 5 rewards"),
        ("no-v0", "minari download"),
    ]:
        with pytest.raises(treadle.UserError, match=words):
            read(name)
    assert (
        "episode 1, step 4: the episode ends"
        in treadle.check(data="open-v0", algorithm="bc")["warnings"][0]
    )
    Path("sets/open-v0/data/main_data.hdf5").write_bytes(b"torn")
    with pytest.raises(treadle.UserError, match="Minari cannot read"):
        read("open-v0")


@pytest.mark.slow
def test_minari_opens_a_recording_and_its_environment_repeats_it(capsys):
    treadle.train(
        env="Pendulum-v1", max_episode_steps=20, steps=1, hidden=[8], eval_episodes=0, out="run"
    )
    options = ["--record", "sets/mine/swings-v0", "--episodes", "3", "--noise", "0.5", "--json"]
    assert main(["eval", "run", *options]) == 0
    returns = json.loads(capsys.readouterr().out)["returns"]
    dataset = minari.load_dataset("mine/swings-v0")
    assert dataset.total_episodes == 3
    assert dataset.total_steps == 60
    assert dataset.spec.dataset_id == "mine/swings-v0"
    env = dataset.recover_environment()
    for number, episode in enumerate(dataset):
        seen = [
            env.reset(seed=eval_seed(0, number))[0],
            *(env.step(action)[0] for action in episode.actions),
        ]
        assert (episode.observations == seen).all()
        assert episode.truncations.tolist() == [False] * 19 + [True]
        assert episode.rewards.sum() == pytest.approx(returns[number])
        assert 0.5 < episode.actions.std() < 1.5
    assert main(["eval", "run", "--record", "sets/mine/swings-v0"]) == 2
    assert "is in use" in capsys.readouterr().err
    assert main(["eval", "run", "--record", "sets/more"]) == 2
    assert "such as more-v0" in capsys.readouterr().err
    assert list(minari.list_local_datasets()) == ["mine/swings-v0"]


@pytest.mark.parametrize(
    ("env", "env_args", "controller"),
    [
        (toys.Spaces, {"sees": "nested", "does": "multi"}, lambda seen: [5, seen["more"][0][1]]),
        (toys.Masked, {"by": "method"}, lambda seen, mask: mask.argmax()),
        (toys.Masked, {"by": "observation"}, lambda seen, mask: mask.argmax()),
        (toys.Corridor, {}, toys.way_out),
    ],
)
@pytest.mark.slow
def test_any_controller_is_recorded_and_cloned_without_the_environment(env, env_args, controller):
    result = treadle.evaluate(
        controller, env=env, env_args=env_args, episodes=4, noise=0.2, record="new/log"
    )
    assert len(minari.MinariDataset("new/log/data")) == 4
    run = treadle.train(data="new/log", algorithm="bc", **QUICK)
    scores = treadle.evaluate(run, env=env, env_args=env_args, episodes=2)
    assert scores["data_reward"] == pytest.approx(result["reward"])


def test_a_recording_holds_what_a_person_did_and_an_episode_that_was_cut_off(monkeypatch):
    monkeypatch.setattr(collector, "MAX_EVALUATION_STEPS", 2)
    treadle.evaluate(lambda _: 11, env=toys.Overridden, episodes=2, record="log")
    episodes = [
        (e.actions.tolist(), e.truncations.tolist()) for e in minari.MinariDataset("log/data")
    ]
    assert episodes == 2 * [([[19], [11]], [False, True])]


def test_a_recording_that_fails_leaves_nothing():
    with pytest.raises(treadle.RunFailed, match="returned 'left', no action of Discrete"):
        treadle.evaluate(lambda _: "left", env="CartPole-v1", record="log")
    assert not list(Path().iterdir())
