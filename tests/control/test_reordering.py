"""Numbers whose names or units show another order than the environment's are refused."""

from dataclasses import replace

import gymnasium as gym
import pytest
import toys

import treadle
from treadle.control.reordering import refuse_reordered
from treadle.control.spaces import SOLO, WHOLE, Team


def teams(names):
    names = tuple(names.split(","))
    team = Team.of(gym.spaces.Box(0, 1, (len(names),)), gym.spaces.Discrete(2), [], masked=False)
    named = replace(team.observations[WHOLE], names=names)
    return {SOLO: replace(team, observations={WHOLE: named})}


@pytest.mark.parametrize(
    ("own", "wanted", "order"),
    [
        ("LT [mm],PT [kPa],LS [mm],PS [kPa]", "a [mm],b [mm],c [kPa],d [kPa]", "LT,LS,PT,PS"),
        ("Air,Load", "load,air", "Load,Air"),
        ("TT [degC],PT [kPa]", "p [kPa],t [°C]", "PT,TT"),
    ],
)
def test_another_order_is_refused_with_the_one_to_use(own, wanted, order):
    with pytest.raises(treadle.UserError, match=f"columns.observation={order},"):
        refuse_reordered(teams(own), teams(wanted), "The policy", "here")


@pytest.mark.parametrize("own", ["TT [degC],PT [kPa]", "TT,PT", "TT [kPa],PT [kPa]", "t [K],p"])
def test_other_spellings_show_no_other_order(own):
    refuse_reordered(teams(own), teams("t [°C],p [kPa]"), "The policy", "here")


@pytest.mark.slow
def test_a_log_in_another_order_meets_the_environment_neither_in_training_nor_afterwards():
    rows = {"LT [m]": [0.1, 0.2], "FT [kg/h]": [0.3, 0.4], "a": [1500, 2000], "b": [0.5, 1]}
    settings = {"data": rows, "algorithm": "bc", "steps": 1, "updates_per_step": 1, "hidden": [8]}
    swapped = {"observation": ["LT", "FT"], "action": ["a", "b"]}
    with pytest.raises(treadle.UserError, match=r"columns\.observation=FT,LT"):
        treadle.check(**settings, columns=swapped, env=toys.Valves)
    treadle.check(**settings, columns=swapped | {"observation": ["FT", "LT"]}, env=toys.Valves)

    run = treadle.train(**settings, columns=swapped)
    with pytest.raises(treadle.UserError, match=r"columns\.observation=FT,LT"):
        treadle.evaluate(run, env=toys.Valves, episodes=1)
