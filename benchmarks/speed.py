"""Time a training step of tuned TRL and of Treadle, back to back on the same settings. Run it on an idle machine."""

import argparse
from statistics import fmean, median

from workloads import add_workloads, chosen_workloads, run_peer, train


def time_treadle(settings):
    lines, peak = train(settings | {"reward": "f1"})
    keys = {"seconds": "step_seconds", "tokens": "completion_tokens", "sampling": "sample_seconds"}
    return {name: [line[key] for line in lines] for name, key in keys.items()} | {"peak_gb": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="the Python of an environment with TRL")
    parser.add_argument(
        "--steps", type=int, default=6, help="the median of those after the first is reported"
    )
    add_workloads(parser)
    arguments = parser.parse_args()

    for name, workload in chosen_workloads(arguments).items():
        settings = workload | {"steps": arguments.steps}
        results = {
            "TRL": run_peer(arguments.trl_python, "trl_step.py", settings),
            "Treadle": time_treadle(settings),
        }
        step = {side: median(result["seconds"][1:]) for side, result in results.items()}
        print(f"{name} ({arguments.dtype}): {step['TRL'] / step['Treadle']:.1f} times as fast")
        for side, result in results.items():
            each = ", ".join(f"{seconds:.1f}" for seconds in result["seconds"])
            print(
                f"  {side:<8} {step[side]:6.1f} s a step ({each})  {result['peak_gb']:.2f} GB  "
                f"{fmean(result['tokens']):.1f} tokens a completion"
            )
        print(
            f"  Treadle samples for {median(results['Treadle']['sampling'][1:]):.1f} s of its step",
            flush=True,
        )


if __name__ == "__main__":
    main()
