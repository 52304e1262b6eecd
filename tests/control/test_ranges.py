"""A policy knows the ranges of its inputs in training, and flags what is outside them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import toys

import treadle

pytestmark = pytest.mark.slow

QUICK = {"hidden": [8], "num_envs": 1, "rollout_steps": 5, "eval_episodes": 0, "steps": 1}
COUNTING = f"{toys.__file__}:Counting"
RELEASED = Path(__file__).parents[1] / "released/format-1"


def ranges_of(run):
    return [(signal.low, signal.high) for signal in treadle.load(run).inputs()]


def test_ranges_hold_what_was_acted_on_through_a_resume_and_a_warm_start():
    """The environment shows its episode and its step, and an episode has three steps or four."""
    settings = QUICK | {"env": COUNTING, "normalise_observations": False}
    run = treadle.train(**settings | {"steps": 3}, out="run")
    (first, last), steps = ranges_of(run)
    assert (last - first, steps) == (4, (0, 3))

    # Both of these start counting again.
    assert ranges_of(treadle.train(**settings, model=run))[0][1] == last
    assert ranges_of(treadle.resume(run, steps=4))[0][1] == last
    policy = treadle.load(run)
    # The margin is 5% of the range from 0 to 3.
    seen = [[last, 3.14], [last, 3.16], [-1, 0], [np.nan, 0], [1e300, 0]]
    assert policy.out_of_range(seen).tolist() == [False, True, True, True, True]
    assert policy.out_of_range(seen[0]) is False


def test_a_logs_ranges_are_its_columns_extremes():
    rows = {"obs Level [m]": [2.5, -1, 7, 3], "action": [0.1, 0.5, 0.3, 0.2]}
    run = treadle.train(data=rows, algorithm="bc", steps=1, updates_per_step=1, hidden=[8])
    assert treadle.load(run).inputs()[0][:4] == ("obs Level", "m", -1, 7)

    (run.model_path / "ranges.json").write_text('{"policy": {"observation": [[1]]}}')
    with pytest.raises(treadle.UserError, match="damaged"):
        treadle.load(run)


def test_a_model_without_ranges_flags_only_what_is_not_finite():
    shutil.copytree(RELEASED / "runs/on-policy", "run")
    policy = treadle.load("run")
    assert set(ranges_of("run")) == {(None, None)}
    size = len(policy.inputs())
    assert policy.out_of_range([[1e30] * size, [np.inf] * size]).tolist() == [False, True]


def test_an_onnx_file_has_the_names_the_flag_and_the_rate_limit():
    limit = [100.1, 0.3]
    settings = QUICK | {"rollout_steps": 64, "max_action_change": limit, "lr": 0.3}
    run = treadle.train(env=toys.Valves, **settings)
    policy = treadle.load(run)
    session = onnxruntime.InferenceSession(treadle.export(run))
    metadata = session.get_modelmeta().custom_metadata_map
    inputs = json.loads(metadata["inputs"])
    assert [own["unit"] for own in inputs["observation"]] == ["kg/h", "m"]
    assert inputs["previous_action"][0]["name"] == "previous steam"
    assert json.loads(metadata["outputs"])["action"][1]["max_change"] == 0.3
    assert json.loads(metadata["initial_action"]) == [1000, 0]

    generator = np.random.default_rng(0)
    seen = generator.uniform(-1.2, 1.2, (300, 2)).astype(np.float32)
    positions = generator.uniform([900, -1], [1300, 1], (300, 2)).astype(np.float32)
    feed = {"observation": seen, "previous_action": positions}
    actions, flags = session.run(["action", "out_of_range"], feed)
    policy.reset(positions)
    assert flags.tolist() == policy.out_of_range(seen).tolist()
    assert 0 < flags.mean() < 1
    assert actions == pytest.approx(policy.act(seen), abs=1e-3)
    largest_moves = abs(actions - positions.astype(float).clip([1000, -3])).max(0)
    assert (largest_moves <= limit).all()
    assert largest_moves[1] > 0.9999 * limit[1]

    feed = {"observation": seen[:2] * 0, "previous_action": np.float32([[1000, 0], [np.nan, 0]])}
    actions, flags = session.run(["action", "out_of_range"], feed)
    assert flags.tolist() == [False, True]
    assert actions[0] == pytest.approx(actions[1])
