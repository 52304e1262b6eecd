"""Names and units come from an environment's metadata, or from a table's headers."""

import gymnasium as gym
import pytest
import toys

import treadle
from treadle.control.envs.trial import inspect_env
from treadle.control.logs.reading import read_log
from treadle.control.names import Label, labels
from treadle.control.settings import EnvSettings, LogSettings
from treadle.control.spaces import SOLO


def declaring(env_class, **metadata):
    def make():
        env = env_class()
        env.metadata = metadata
        return env

    return make


def labels_of(team):
    parts = team.observations | {"action": team.actions}
    return [tuple(label) for key, part in parts.items() for label in labels(key, part)]


@pytest.mark.parametrize(
    ("text", "name", "unit"),
    [
        ("TT-101.PV [°C]", "TT-101.PV", "°C"),
        ("flow[kg/h] ", "flow", "kg/h"),
        ("angle[0]", "angle[0]", ""),
        ("angle[0] [1/s]", "angle[0]", "1/s"),
        ("[kW]", "[kW]", ""),
        ("temperature (inlet)", "temperature (inlet)", ""),
    ],
)
def test_a_unit_is_what_square_brackets_hold_at_the_end(text, name, unit):
    assert Label.parse(text) == (name, unit)


def test_the_parts_of_a_stack_of_frames_are_named_oldest_first():
    env = declaring(toys.Aim, observation_names={"secret": "place [m]"}, action_names=["aim [m]"])
    team = inspect_env(EnvSettings(env=env, frame_stack=2)).teams[SOLO]
    assert labels_of(team) == [
        ("blurred[0]", ""),
        ("blurred[1]", ""),
        ("place (t-1)", "m"),
        ("place", "m"),
        ("aim", "m"),
    ]


def test_names_that_a_wrapper_outdates_are_ignored_with_a_warning():
    env = declaring(toys.Constant, observation_names=["level [m]"], action_names=7)
    wrappers = [lambda env: gym.wrappers.TimeAwareObservation(gym.wrappers.TimeLimit(env, 4))]
    warnings = " ".join(treadle.check(env=env, wrappers=wrappers)["warnings"])
    assert "2 for 'observation'" in warnings
    assert "metadata['action_names'] has 7" in warnings


@pytest.mark.slow
def test_a_tables_headers_name_what_the_environment_does_not():
    rows = [{"LT-1.PV [m]": step / 10, "FV-1.OP [%]": step % 2 - 0.5} for step in range(8)]
    columns = {"observation": ["LT-1.PV [m]"], "action": ["FV-1.OP [%]"]}
    env = declaring(lambda: toys.Constant(continuous=True), action_names="valve [%]")
    settings = {"steps": 1, "updates_per_step": 1, "eval_episodes": 0}
    run = treadle.train(data=rows, columns=columns, env=env, algorithm="bc", **settings)
    assert labels_of(treadle.load(run).teams[SOLO]) == [("LT-1.PV", "m"), ("valve", "%")]


def test_a_row_of_units_joins_the_headers(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("Obs Level [m],Action Valve,Reward\nm,[%],\n1,10,0\n2,20,0\n3,30,0\n")
    columns = read_log(LogSettings(data=str(path)), None, [], imitates=True).spelled_columns
    assert (columns["observation"], columns["action"]) == (["Obs Level [m]"], ["Action Valve [%]"])
