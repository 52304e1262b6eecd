"""Sampled tokens a second of vLLM and of the built-in engine, on the same rows. Run it on an idle machine."""

import argparse
import time
from statistics import median

from workloads import DTYPE, Engine, add_workloads, chosen_workloads, run_peer


def own_rates(settings, steps):
    engine = Engine(settings)
    for step in range(steps):
        started = time.perf_counter()
        yield engine.sample(step) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--vllm-python", required=True, help="the Python of an environment with vLLM"
    )
    parser.add_argument(
        "--steps", type=int, default=6, help="the median of those after the first is reported"
    )
    add_workloads(parser)
    arguments = parser.parse_args()

    workloads = chosen_workloads(arguments)
    job = {
        "model": arguments.model,
        "dtype": DTYPE,
        "steps": arguments.steps,
        "workloads": workloads,
    }
    theirs = run_peer(arguments.vllm_python, "vllm_sampling.py", job)
    for name, settings in workloads.items():
        for side, rates in {
            "vLLM": theirs[name],
            "Treadle": list(own_rates(settings, arguments.steps)),
        }.items():
            each = ", ".join(f"{rate:.0f}" for rate in rates)
            print(
                f"{name:<7} {side:<8} {median(rates[1:]):5.0f} tokens a second ({each})", flush=True
            )


if __name__ == "__main__":
    main()
