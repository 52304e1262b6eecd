"""Compares `iql` with `bc` on a log of LunarLander's choices, most of whose pilots are poor.

    python benchmarks/offline_choices.py

A quarter of the log's episodes are flown by Gymnasium's own heuristic. In the others it underrates
its speed of descent. A fifth of all choices are random. The runs see the table and no environment.
"""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic

import treadle

ENV = "LunarLander-v3"
LOGGED_STEPS = 30_000
GOOD_SHARE = 0.25
RANDOM_SHARE = 0.2
POOR_SENSORS = np.array([1, 1, 1, 0.25, 1, 1, 1, 1])
COLUMNS = ("obs", "action", "reward", "terminated", "truncated", "next_obs")


def mixed_log(seed):
    """Return the log as a dictionary of columns."""
    env = gymnasium.make(ENV)
    generator = np.random.default_rng(seed)
    rows = []
    while len(rows) < LOGGED_STEPS:
        observation, _ = env.reset(seed=int(generator.integers(2**31)))
        sensors = 1 if generator.random() < GOOD_SHARE else POOR_SENSORS
        has_ended = False
        while not has_ended:
            action = heuristic(env.unwrapped, observation * sensors)
            if generator.random() < RANDOM_SHARE:
                action = generator.integers(env.action_space.n)
            next_observation, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, terminated, truncated, next_observation))
            observation = next_observation
            has_ended = terminated or truncated
    return dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--episodes", type=int, default=50)
    arguments = parser.parse_args()

    print("| Seed | Algorithm | The log's return | Return | CPU seconds |")
    print("|---|---|---|---|---|")
    for seed in arguments.seeds:
        log = mixed_log(seed)
        logged_return = log["reward"].sum() / (log["terminated"] | log["truncated"]).sum()
        for algorithm in ("bc", "iql"):
            with tempfile.TemporaryDirectory() as folder:
                start = time.process_time()
                out = Path(folder, "run")
                run = treadle.train(data=log, algorithm=algorithm, seed=seed, out=out)
                seconds = time.process_time() - start
                score = treadle.evaluate(run, env=ENV, episodes=arguments.episodes)["reward"]
            print(
                f"| {seed} | `{algorithm}` | {logged_return:.0f} | {score:.0f} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
