"""Trains on a historian's export with the defaults, and scores the policies in the true plant.

    python benchmarks/historian.py PLANT
    python benchmarks/historian.py PLANT --seeds 101 --set lags=4

The folder PLANT holds `historian.csv.gz`, and `tank.py` with the environment `Tank` and the
controller `PID` that ran it. Training never sees the environment. All policies and the controller
play the same episodes.
"""

import argparse
import runpy
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np

import treadle

COLUMNS = {
    "observation": ["TT-101.PV", "TIC-101.SP", "FT-102.PV", "previous TIC-101.OP"],
    "action": "TIC-101.OP",
}
FIRST_EPISODE_SEED = 10_000


def reward(row, next_row):
    """Return minus the distance from the set-point that a step ends at, as the tank does."""
    return -abs(next_row["TT-101.PV"] - row["TIC-101.SP"])


def play(make_tank, act, episodes):
    """Play episodes side by side. Return each one's return, and whether it crossed the limit."""
    tanks = [make_tank() for _ in range(episodes)]
    observations = [tank.reset(seed=FIRST_EPISODE_SEED + n)[0] for n, tank in enumerate(tanks)]
    returns = np.zeros(episodes)
    while True:
        actions = act(np.array(observations))
        steps = [tank.step(action) for tank, action in zip(tanks, actions, strict=True)]
        observations, rewards, _, truncations, infos = zip(*steps, strict=True)
        returns += rewards
        # All of the tank's episodes are equally long.
        if all(truncations):
            return returns, np.array([info["violated"] for info in infos])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plant", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = tomllib.loads("\n".join(arguments.set))
    plant = runpy.run_path(str(arguments.plant / "tank.py"))

    controllers = [plant["PID"]() for _ in range(arguments.episodes)]

    def act_as_pid(observations):
        return [pid(seen) for pid, seen in zip(controllers, observations, strict=True)]

    pid_returns, crossed = play(plant["Tank"], act_as_pid, arguments.episodes)
    print("| Policy | Return | Gain over the PID (95%) | Episodes over 80 °C | CPU seconds |")
    print("|---|---|---|---|---|")
    print(f"| PID | {pid_returns.mean():.1f} | | {crossed.mean():.1%} | |", flush=True)
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            run = treadle.train(
                data=arguments.plant / "historian.csv.gz",
                columns=COLUMNS,
                reward=reward,
                seed=seed,
                out=Path(folder, "run"),
                **settings,
            )
            seconds = time.process_time() - start
            returns, crossed = play(plant["Tank"], treadle.load(run).act, arguments.episodes)
        gains = returns - pid_returns
        margin = 1.96 * gains.std(ddof=1) / np.sqrt(len(gains))
        print(
            f"| Seed {seed} | {returns.mean():.1f} | {gains.mean():+.1f} ± {margin:.1f} "
            f"| {crossed.mean():.1%} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
