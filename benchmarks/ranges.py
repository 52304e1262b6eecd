"""Whether training over ranges of a plant's parameters helps in the worst cell of a grid.

    python benchmarks/ranges.py TANK.py [--seeds 101 102 103] [--env-steps 200000]

The file has an environment `Tank(mass=40.0, delay=4)`, and its controller `PID`. Both arms are PPO
with four stacked frames. One trains on that plant alone, and the other over the grid's ranges.
"""

import argparse
import tempfile
import time

import treadle

GRID = {"mass": [20, 40, 60], "delay": [1, 4, 8]}
ARMS = {"nominal": {}, "ranges": {"mass": [20.0, 60.0], "delay": [1, 8]}}
NOMINAL = {"mass": 40, "delay": 4}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tank")
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--env-steps", type=int, default=200_000)
    parser.add_argument("--episodes", type=int, default=30, help="in each cell")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        runs = {}
        for arm, ranges in ARMS.items():
            for seed in arguments.seeds:
                start = time.process_time()
                run = treadle.train(
                    env=f"{arguments.tank}:Tank",
                    env_ranges=ranges,
                    frame_stack=4,
                    env_steps=arguments.env_steps,
                    seed=seed,
                    out=f"{folder}/{arm}-{seed}",
                )
                runs[f"{arm}, seed {seed}, {time.process_time() - start:.0f} CPU s"] = run.path
        models = [f"{arguments.tank}:PID", *runs.values()]
        result = treadle.evaluate(models, grid=GRID, episodes=arguments.episodes, seed=1000)

    print("| Policy | Nominal cell | All cells | Worst cell | Which | Violations, all cells |")
    print("|---|---|---|---|---|---|")
    for name, own in zip(["PID", *runs], result["results"], strict=True):
        nominal = next(cell for cell in own["cells"] if cell["cell"] == NOMINAL)
        worst = own["worst_cell"]
        print(
            f"| {name} | {nominal['reward']:.0f} | {own['reward']:.0f} | {worst['reward']:.0f} "
            f"| {worst['cell']} | {own['violations']:.0%} |"
        )


if __name__ == "__main__":
    main()
