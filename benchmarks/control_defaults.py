"""Train the usual tasks with no setting but `env`, and score each policy on new episodes."""

import argparse
import tempfile
import time

import treadle

TASKS = [
    "LunarLander-v3",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Acrobot-v1",
    "Pendulum-v1",
]
EPISODES = 100
# No run's own episodes come from this seed.
TEST_SEED = 1_000_000


def measure(env, seed):
    """Train once, and return a line of the table."""
    with tempfile.TemporaryDirectory() as folder:
        started_at = time.process_time()
        run = treadle.train(env=env, seed=seed, out=folder)
        seconds = time.process_time() - started_at
        reward = treadle.evaluate(folder, episodes=EPISODES, seed=TEST_SEED)["reward"]
        env_steps = run.metrics[-1]["env_steps"]
        verdict = f"{run.verdict['standing']}, stopped: {run.verdict['stopped']}"
    return f"| {env} | {seed} | {reward:.1f} | {env_steps:,} | {seconds:.0f} | {verdict} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    arguments = parser.parse_args()
    print("| Task | Seed | Return | Environment steps | CPU seconds | Verdict |")
    for seed in arguments.seeds:
        for env in arguments.tasks:
            print(measure(env, seed), flush=True)


if __name__ == "__main__":
    main()
