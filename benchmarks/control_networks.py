"""Measure control runs with and without `fused_mlp` and `numpy_forward`.

    python benchmarks/control_networks.py

It prints environment steps a second after warm-up, with default settings and one thread. The
variants take turns in each round, so that a change in the machine's speed touches all of them.
"""

import argparse
import contextlib
import io
import tempfile
from statistics import median
from typing import NamedTuple

import treadle
from treadle.control.networks import fused_mlp, numpy_forward


class Workload(NamedTuple):
    """A run, and how many of its first training steps are not timed."""

    settings: dict
    untimed_steps: int


# SAC and DQN take no gradient step in their first 1,000 environment steps.
WORKLOADS = {
    "ppo": Workload({"env": "CartPole-v1", "algorithm": "ppo", "steps": 45}, untimed_steps=5),
    "sac": Workload({"env": "Pendulum-v1", "algorithm": "sac", "steps": 30}, untimed_steps=22),
    "dqn": Workload({"env": "CartPole-v1", "algorithm": "dqn", "steps": 25}, untimed_steps=5),
}
# For each variant, the modules that are turned off.
VARIANTS = {
    "with both": [],
    "without fused_mlp": [fused_mlp],
    "without numpy_forward": [numpy_forward],
    "without either": [fused_mlp, numpy_forward],
}


def steps_per_second(workload: Workload, disabled: list, timed_steps: int | None) -> float:
    """Train once without these modules, and return the environment steps a second."""
    for module in (fused_mlp, numpy_forward):
        module.ENABLED = module not in disabled
    settings = dict(workload.settings)
    if timed_steps:
        settings["steps"] = workload.untimed_steps + timed_steps
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        metrics = treadle.train(**settings, eval_episodes=0, threads=1, out=folder).metrics
    last_untimed, *timed = [line for line in metrics if line["step"] >= workload.untimed_steps]
    env_steps = timed[-1]["env_steps"] - last_untimed["env_steps"]
    return env_steps / sum(line["step_seconds"] for line in timed)


def main() -> None:
    """Print a table with a row for each algorithm and variant."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--algorithms", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timed-steps", type=int, help="training steps; by default a few seconds'")
    arguments = parser.parse_args()

    print("| Algorithm | Variant | Median steps a second | Range | Against both |")
    print("|---|---|---|---|---|")
    for name in arguments.algorithms:
        rates = {variant: [] for variant in VARIANTS}
        for _ in range(arguments.rounds):
            for variant, disabled in VARIANTS.items():
                rate = steps_per_second(WORKLOADS[name], disabled, arguments.timed_steps)
                rates[variant].append(rate)
        for variant, values in rates.items():
            spread = f"{min(values):,.0f} to {max(values):,.0f}"
            ratio = median(values) / median(rates["with both"])
            print(f"| {name} | {variant} | {median(values):,.0f} | {spread} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
