"""A policy's C file compiles without warnings, needs no library, and acts as the policy does."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces

import treadle
from treadle.cli.main import main
from treadle.control.c_export import compiled, network
from treadle.control.c_export.compiled import CompiledPolicy
from treadle.control.c_export.writing import write_c
from treadle.control.history import with_lags
from treadle.control.learners.registry import build_actors
from treadle.control.names import named_by_columns
from treadle.control.networks.inputs import normalisers_in
from treadle.control.policy import Policy
from treadle.control.rate_limit import with_rate_limit
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import SOLO, Team, pick

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wdouble-promotion", "-Werror"]
CORTEX_M4 = [
    "-target",
    "thumb-freestanding-eabihf",
    "-mcpu=cortex_m4+vfp4d16sp",
    "-fno-unwind-tables",
]
VECTOR = spaces.Box(-3, 3, (3,))
FRAMES = spaces.Box(-3, 3, (2, 3))
PARTS = spaces.Dict(gear=spaces.MultiDiscrete([2, 3], start=[5, -1]), speed=spaces.Box(-3, 3, ()))
BOX = spaces.Box(np.float32([1000, -3]), np.float32([3000, 5]))
LIMIT = [100.1, 0.3]
QUICK = {"hidden": [8], "num_envs": 2, "rollout_steps": 12, "eval_episodes": 0, "steps": 1}
VALVES = f"{toys.__file__}:Valves"


def new_policy(
    algorithm, seen, actions, *, masked=False, limit=None, lags=None, names=None, **settings
):
    """Its weights are large, so that its actions differ, and its layers saturate at times."""
    team = Team.of(seen, actions, [], masked=masked)
    team = with_lags(named_by_columns(team, names or {}, keeps_names=False), lags)
    if limit:
        team = with_rate_limit(team, limit)
    settings = {"hidden": [7, 5], "normalise_observations": True} | settings
    described = NetworkSettings(algorithm=algorithm, device="cpu", **settings)
    actors = build_actors({SOLO: team}, described)
    generator = torch.Generator().manual_seed(0)
    for parameter in actors[SOLO].parameters():
        parameter.detach().normal_(0, 0.6, generator=generator)
    for normaliser in normalisers_in(actors[SOLO]):
        normaliser.mean.normal_(generator=generator)
        normaliser.deviation.uniform_(0.2, 2, generator=generator)
    return Policy({SOLO: team}, described, actors)


def written(policy, name="policy.c"):
    write_c(policy.actors[SOLO], policy.teams[SOLO], Path(name), ranges={})
    return Path(name)


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("algorithm", "seen", "actions", "options"),
    [
        ("ppo", VECTOR, spaces.Discrete(3, start=-1), {}),
        ("ppo", PARTS, BOX, {"recurrent": True, "limit": LIMIT}),
        ("impala", FRAMES, spaces.MultiDiscrete([2, 4]), {"masked": True, "recurrent": True}),
        ("distill", spaces.Discrete(4), spaces.Box(-np.inf, np.inf, (1,), np.float64), {}),
        ("sac", FRAMES, BOX, {"normalise_observations": False}),
        ("td3", VECTOR, BOX, {"limit": LIMIT}),
        ("iql", VECTOR, spaces.Box(1, 3, (2,)), {"lags": 3}),
        ("iql", FRAMES, spaces.MultiDiscrete([5, 4], start=[1, -6]), {"lags": 1}),
        ("sac", VECTOR, spaces.Box(-1, 3, (2,)), {"lags": 2, "limit": [0.3]}),
        ("dqn", PARTS, spaces.Discrete(4), {"masked": True}),
        ("mrq", VECTOR, BOX, {}),
        ("mrq", VECTOR, spaces.Discrete(9), {"hidden": [16]}),
        ("bc", VECTOR, spaces.MultiBinary(2), {}),
        ("rebrac", VECTOR, BOX, {"hidden": [3]}),
    ],
)
def test_it_compiles_without_warnings_and_acts_as_the_policy(algorithm, seen, actions, options):
    policy = new_policy(algorithm, seen, actions, **options)
    team = policy.teams[SOLO]
    path = written(policy)
    output_of("gcc", "-std=c99", *STRICT, "-O2", "-fno-builtin", "-fno-stack-protector", "-c", path)
    assert output_of("nm", "--undefined-only", "policy.o") == ""

    program = CompiledPolicy(path, team, policy.actors[SOLO].memory_size)
    seen.seed(0)
    actions.seed(0)
    generator = np.random.default_rng(0)
    taken = set()
    for step in range(40):
        if step % 10 == 0:
            position = actions.sample() if step else None
            program.reset(position)
            policy.reset(position)
        observation = seen.sample()
        mask = generator.random(sum(team.actions.choices)) < 0.6 if team.masked else None
        parts = [np.ravel(pick(observation, part)) for part in team.unlimited.parts.values()]
        action, flag = program.act(np.concatenate(parts), mask)
        assert action == pytest.approx(policy.act(observation, mask), rel=1e-4, abs=1e-4)
        assert not flag
        taken.add(action.tobytes())
    assert len(taken) > 1


@pytest.mark.parametrize("algorithm", ["ppo", "mrq"])
def test_it_is_cpp_too_and_fits_a_cortex_m_as_it_says(algorithm):
    options = {"recurrent": algorithm == "ppo", "limit": LIMIT, "lags": 2, "hidden": [32, 32]}
    path = written(new_policy(algorithm, PARTS, BOX, **options))
    output_of("g++", "-x", "c++", *STRICT, "-fsyntax-only", path)
    zig = [sys.executable, "-m", "ziglang", "cc", *CORTEX_M4, "-std=c99", "-Os", "-g0", *STRICT]
    output_of(*zig, "-c", path, "-o", "policy.o")

    code_and_constants, data, zeros = map(int, output_of("size", "policy.o").split()[6:9])
    stated = int(re.search(r"Flash: at most ([\d,]+)", path.read_text())[1].replace(",", ""))
    assert stated - 3000 < code_and_constants <= stated
    assert data == zeros == 0
    assert output_of("nm", "--undefined-only", "policy.o") == ""


def test_names_stay_text_and_two_policies_link_together():
    names = ['*/ x /* "%s" ??/', "a\nb\\", "A b", "温度\u202e [°C]", "{{ p }}", "9" * 5000]
    hostile = new_policy("ppo", FRAMES, BOX, names={"observation": names})
    written(hostile, "1 * tank.c").rename("tank.c")
    written(new_policy("sac", VECTOR, BOX), "pump.c")
    Path("main.c").write_text(
        """
        #include <stdio.h>
        #define POLICY_1_TANK_DECLARATIONS_ONLY
        #include "tank.c"
        #include "pump.c"
        int main(void) {
            for (int i = 0; i < 5; i++) printf("%s|", policy_1_tank_input_names[i]);
            printf("%s|%d", policy_1_tank_input_units[3], POLICY_1_TANK_INPUT_A_B_2);
            return PUMP_INPUTS - 3;
        }
        """
    )
    output_of("gcc", "-std=c99", *STRICT, "main.c", "tank.c", "-o", "main")
    assert output_of("./main").split("|") == [*names[:3], "温度\u202e", "{{ p }}", "°C", "2"]


def test_a_file_that_acts_otherwise_is_refused_and_one_that_is_unchecked_says_so(monkeypatch):
    policy = new_policy("td3", VECTOR, BOX)
    monkeypatch.setitem(network.HEAD_MODES, type(policy.actors[SOLO].head).mode, "identity")
    with pytest.raises(treadle.RunFailed, match="gives another 'action'"):
        written(policy)
    monkeypatch.setattr(compiled, "COMPILERS", [["no-such-compiler"]])
    assert "NOT been checked" in written(policy).read_text()


def test_the_bundled_compiler_checks_it_where_there_is_no_other(monkeypatch):
    monkeypatch.setattr(compiled, "COMPILERS", compiled.COMPILERS[1:])
    assert "It was compiled" in written(new_policy("ppo", VECTOR, BOX)).read_text()


@pytest.mark.slow
def test_a_run_in_a_closed_loop_with_a_broken_sensor(capsys):
    run = treadle.train(env=VALVES, max_action_change=LIMIT, lr=0.3, out="run", **QUICK)
    assert main(["export", "run", "--format", "c"]) == 0
    assert "demand [kg/h]" in capsys.readouterr().out
    policy = treadle.load(run)
    program = CompiledPolicy(run.model_path / "policy.c", policy.teams[SOLO], 0)

    # The environment raises at a move beyond the limit.
    env = toys.Valves(LIMIT)
    flags = []
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        program.reset()
        policy.reset()
        for _ in range(6):
            action, flag = program.act(observation)
            assert flag == policy.out_of_range(observation)
            assert action == pytest.approx(policy.act(observation), rel=1e-5, abs=1e-5)
            flags.append(flag)
            observation, *_ = env.step(action)
    assert 0 < np.mean(flags) < 1

    for position, reading in ([2000, 1], np.nan), ([2000, 1], 1e38), ([np.nan, np.inf], 0):
        program.reset(position)
        action, flag = program.act([reading, 0])
        start = np.where(np.isfinite(position), position, [1000, 0])
        assert flag
        assert (abs(action - start) <= LIMIT).all()

    # A file of older weights goes, and the user's own stays.
    (run.model_path / "main.c").write_text("mine")
    treadle.resume(run, steps=2)
    assert [path.name for path in run.model_path.glob("*.c")] == ["main.c"]
    (run.model_path / "main.c").rename(run.model_path / "policy.c")
    with pytest.raises(treadle.UserError, match="exists already"):
        treadle.export(run, format="c")
    with pytest.raises(treadle.UserError, match=r"must end in \.c"):
        treadle.export(run, "valves.onnx", format="c")
    treadle.export(run, "folder", format="c")
    assert "bytes of stack" in Path("folder/README.md").read_text()


def test_what_it_cannot_write_is_refused_by_name():
    class Flat(torch.nn.Module):
        def __init__(self, shapes):
            super().__init__()

        def forward(self, observations):
            return observations["observation"]

    seeing = new_policy("ppo", toys.OBSERVATION_SPACES["nested"], BOX)
    with pytest.raises(treadle.UserError, match="'camera' goes through convolutions"):
        network.refuse_unless_dense(seeing.actors[SOLO], "ppo")
    custom = new_policy("ppo", VECTOR, BOX, encoder=Flat)
    with pytest.raises(treadle.UserError, match="encoder of your own"):
        network.refuse_unless_dense(custom.actors[SOLO], "ppo")
