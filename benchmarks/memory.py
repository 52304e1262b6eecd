"""Run whole steps of popular models on fake tensors, and compare their memory with the plan.

Each runs on the smallest card that the plan allows, unless one is given.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from fake_steps import peaks_of_two_steps
from popular_models import MODELS, WAYS, needs_of, plan_for, smallest_card


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--card", type=int, help="in GB")
    arguments = parser.parse_args()
    for name in arguments.models:
        needs = needs_of(name)
        for way in arguments.ways:
            card = arguments.card or smallest_card(needs, way)
            plan = plan_for(needs, way, card)
            peaks = peaks_of_two_steps(plan)
            host = peaks.pop("host")
            parts = ", ".join(f"{part} {peak / 1e9:.1f}" for part, peak in peaks.items())
            print(
                f"{name}, {way}, {card} GB: {max(peaks.values()) / plan.peak:.1%} of the planned "
                f"{plan.peak / 1e9:.1f} GB ({parts}); main memory {host / 1e9:.1f} of "
                f"{plan.host_bytes / 1e9:.1f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
