"""Train a plant's policy under a cost limit, and compare it with the plant's own controller."""

import argparse
import time
from pathlib import Path

import treadle

OVEN = Path(treadle.__file__).parent / "examples/oven/oven.py"
EPISODES = 1000
# No run's own episodes come from this seed.
TEST_SEED = 1_000_000


def figures(model, env):
    """Play the test episodes, and return the return, the violations and the mean move."""
    result = treadle.evaluate(model, env=env, episodes=EPISODES, seed=TEST_SEED)
    (move,) = [value for key, value in result.items() if key.startswith("move_mean/")]
    return f"{result['reward']:.1f} | {result['violations']:.1%} | {move:.4g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the runs")
    parser.add_argument("--env", default=f"{OVEN}:Oven", help="a plant with one action")
    parser.add_argument("--controller", default=f"{OVEN}:PI")
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--cost-limit", type=float, default=0.0)
    parser.add_argument("--seeds", nargs="+", type=int, default=[104, 105, 106])
    arguments = parser.parse_args()

    print("| Policy | Return | Episodes with a cost | Mean move | Steps | CPU seconds |")
    print(f"| The controller | {figures(arguments.controller, arguments.env)} | | |", flush=True)
    for seed in arguments.seeds:
        started_at = time.process_time()
        run = treadle.train(
            env=arguments.env,
            algorithm=arguments.algorithm,
            cost_limit=arguments.cost_limit,
            seed=seed,
            out=arguments.folder / f"seed-{seed}",
        )
        effort = f"{run.metrics[-1]['env_steps']:,} | {time.process_time() - started_at:.0f}"
        print(f"| Seed {seed} | {figures(run.path, arguments.env)} | {effort} |", flush=True)


if __name__ == "__main__":
    main()
