"""Measures a control policy's C file, and what a limit on the change of actions costs in return.

    python benchmarks/deploying.py c RUN [RUN ...]
    python benchmarks/deploying.py limit --env oven.py:Oven --max-action-change 1

`c` compiles each run's file with every warning on, and lets the file and the policy each control
the run's environment. `limit` trains with the limit, with the same limit as a wrapper that clips,
and with none.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

import treadle
from treadle.control.c_export.compiled import CompiledPolicy
from treadle.control.envs.making import find_spec, make_env
from treadle.control.settings import EnvSettings
from treadle.control.spaces import SOLO, find_mask, pick
from treadle.domains.control.finding import find_policy

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wdouble-promotion"]
ZIG = [sys.executable, "-m", "ziglang", "cc"]
CORTEX_M4 = ["-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp", "-Os", "-g0"]
FIRST_EPISODE_SEED = 1_000_000


def compare_c(run, episodes=100):
    """Return figures on a run's C file, over episodes in which it controls the environment."""
    policy = treadle.load(run)
    team = policy.teams[SOLO]
    with tempfile.TemporaryDirectory() as folder:
        source = treadle.export(run, Path(folder, "policy.c"))
        figures = {"cortex_m4_flash_bytes": _compile_strictly(source)}
        program = CompiledPolicy(source, team, policy.actors[SOLO].memory_size)
    recipe = find_policy(run).recipe
    settings = EnvSettings(
        **{key: recipe[key] for key in EnvSettings.model_fields if key in recipe}
    )
    env = make_env(settings, find_spec(settings.env))

    differences = []
    flags = []

    def act_in_c(observation, mask):
        """The policy is asked too, from the same previous action, so that the two can be compared."""
        parts = [np.ravel(pick(observation, part)) for part in team.unlimited.observations.values()]
        action, flag = program.act(np.concatenate(parts), mask)
        assert flag == policy.out_of_range(observation)
        differences.append(np.abs(action - policy.act(observation, mask)).max())
        flags.append(flag)
        # A reset would also clear a memory and past steps.
        if not (policy.settings.recurrent or team.lags):
            policy.reset(action)
        return action[()]

    c_returns = []
    python_returns = []
    moves = []
    for seed in range(FIRST_EPISODE_SEED, FIRST_EPISODE_SEED + episodes):
        program.reset()
        policy.reset()
        total, actions = _play(env, act_in_c, seed)
        c_returns.append(total)
        moves += np.abs(np.diff(actions, axis=0)).ravel().tolist()
        policy.reset()
        python_returns.append(_play(env, policy.act, seed)[0])
    return figures | {
        "return_in_c": np.mean(c_returns),
        "return_in_python": np.mean(python_returns),
        "largest_action_difference": float(max(differences)),
        "largest_move": max(moves, default=0),
        "mean_move": np.mean(moves),
        "flagged_steps": np.mean(flags),
    }


def _compile_strictly(source):
    """Compile for this machine and for a Cortex-M4, and return the bytes of the latter's flash."""
    built = source.with_suffix(".o")
    for compiler in (["gcc", "-O2"], [*ZIG, *CORTEX_M4]):
        subprocess.run([*compiler, *STRICT, "-Werror", "-c", source, "-o", built], check=True)
    _, sizes = subprocess.check_output(["size", built], text=True).splitlines()
    return int(sizes.split()[0])


def _play(env, act, seed):
    """Return an episode's return, and its actions."""
    observation, info = env.reset(seed=seed)
    total = 0.0
    actions = []
    while True:
        action = act(observation, find_mask(observation, info))
        actions.append(np.array(action, float))
        observation, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        if terminated or truncated:
            return total, np.array(actions)


class ClippedMoves(gymnasium.Wrapper):
    """The other way to a rate limit: the policy sees its last action, and its next one is clipped."""

    def __init__(self, env, limit):
        super().__init__(env)
        self.limit = limit
        self.observation_space = gymnasium.spaces.Tuple([env.observation_space, env.action_space])

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.previous = np.clip(0, self.action_space.low, self.action_space.high)
        return (observation, self.previous), info

    def step(self, action):
        self.previous = np.clip(action, self.previous - self.limit, self.previous + self.limit)
        observation, *rest = self.env.step(self.previous)
        return (observation, self.previous), *rest


def compare_limits(arguments):
    """Train in each way with each seed, and print the return over 100 new episodes."""
    limit = arguments.max_action_change
    ways = {
        "moves": {"max_action_change": limit},
        "clipped": {"wrappers": [partial(ClippedMoves, limit=limit)]},
        "unlimited": {},
    }
    for way in arguments.ways:
        for seed in arguments.seeds:
            start = time.process_time()
            run = treadle.train(
                env=arguments.env,
                algorithm=arguments.algorithm,
                env_steps=arguments.env_steps,
                seed=seed,
                out=arguments.out / f"{way}-{seed}",
                **ways[way],
            )
            seconds = time.process_time() - start
            wrappers = ways[way].get("wrappers", [])
            result = treadle.evaluate(run, episodes=100, seed=FIRST_EPISODE_SEED, wrappers=wrappers)
            figures = {"way": way, "seed": seed, "return": result["reward"], "cpu_seconds": seconds}
            print(json.dumps(figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    c_parser = commands.add_parser("c")
    c_parser.add_argument("runs", nargs="+")
    c_parser.add_argument("--episodes", type=int, default=100)
    limit_parser = commands.add_parser("limit")
    limit_parser.add_argument("--env", required=True)
    limit_parser.add_argument("--max-action-change", type=float, required=True)
    limit_parser.add_argument("--algorithm", default="ppo")
    limit_parser.add_argument("--env-steps", type=int, default=100_000)
    limit_parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    limit_parser.add_argument("--ways", nargs="+", default=["moves", "clipped", "unlimited"])
    limit_parser.add_argument("--out", type=Path, default=Path("runs/rate-limit"))
    arguments = parser.parse_args()
    if arguments.command == "limit":
        compare_limits(arguments)
        return
    for run in arguments.runs:
        print(json.dumps({"run": run} | compare_c(run, arguments.episodes)), flush=True)


if __name__ == "__main__":
    main()
