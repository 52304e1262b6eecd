"""Time PPO on CartPole from the start of its process to a return of 475, against a JAX PPO.

Both sides start with nothing compiled. The returns are those of the exploring policy.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

GOAL = 475
# It prints the mean return of the last 16 or more episodes that ended in training.
TREADLE = """
import sys
import treadle

returns = []

def report(line):
    returns.extend([line["reward"]] * line["episodes"])
    if len(returns) >= 16:
        print(sum(returns[-16:]) / 16, flush=True)

as_the_peer = {"gamma": 0.99, "minibatch_size": 512, "update_epochs": 4}
seed = int(sys.argv[1])
treadle.train(env="CartPole-v1", seed=seed, eval_episodes=0, on_step=report, **as_the_peer)
"""


def seconds_to_goal(command):
    """Return how long a program takes to print a number that reaches the goal."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": folder}, "text": True}
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
            is_reached = any(float(line) >= GOAL for line in process.stdout)
            seconds = time.perf_counter() - started
            if not is_reached and process.wait():
                raise subprocess.CalledProcessError(process.returncode, command)
            process.kill()
    return seconds if is_reached else float("inf")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax-python", required=True, help="of an environment with rejax")
    parser.add_argument("--seeds", nargs="+", default=["100", "101", "102", "103", "104"])
    arguments = parser.parse_args()
    commands = {
        "Treadle": [sys.executable, "-c", TREADLE],
        "Rejax": [
            Path(arguments.jax_python).absolute(),
            Path(__file__).absolute().with_name("jax_ppo.py"),
        ],
    }
    for side, command in commands.items():
        times = [seconds_to_goal([*command, seed]) for seed in arguments.seeds]
        each = ", ".join(f"{seconds:.1f}" for seconds in times)
        print(f"{side:<8} {median(times):.1f} s ({each})", flush=True)


if __name__ == "__main__":
    main()
