"""Steps an hour with a slow reward, with and without staleness, in one process. Run it on an idle machine."""

import argparse
import asyncio
import json
import math
import random
import tempfile
from pathlib import Path

from fixed_settings import ORDERS

import treadle

MEDIAN_SECONDS, SIGMA, MOST_SECONDS = 1.5, 1.0, 30.0


async def wait(completion):
    await asyncio.sleep(min(MOST_SECONDS, random.lognormvariate(math.log(MEDIAN_SECONDS), SIGMA)))
    return 0.0


def measure(staleness, steps):
    """Without the steps that fill the pipeline. The run is cut off, since its last steps would sample nothing."""
    skipped = staleness + 1
    with tempfile.TemporaryDirectory() as folder:
        run = treadle.train(
            treadle.init("orders", folder),
            on_step=lambda line: line["step"] == skipped + steps,
            **ORDERS | {"reward": ["f1", wait], "eval_data": None, "lr": 1e-6, "steps": 10**6},
            staleness=staleness,
            out=Path(folder, "run"),
        )
        lines = run.metrics[skipped:]

    def total(*keys):
        return sum(line.get(key, 0) for line in lines for key in keys)

    dropped = total(*{key for line in lines for key in line if key.startswith("dropped/")})
    return {
        "staleness": staleness,
        "steps_an_hour": 3600 * steps / total("step_seconds"),
        "computing": total("sample_seconds", "learn_seconds", "weights_seconds")
        / total("step_seconds"),
        "dropped": dropped / (dropped + 8 * steps),
        "mean_staleness": total("staleness_mean") / steps,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=12, help="timed at staleness 0; twice as many at staleness 4"
    )
    steps = parser.parse_args().steps
    concat_steps, overlapped = measure(0, steps), measure(4, 2 * steps)
    print(json.dumps(concat_steps), json.dumps(overlapped), sep="\n")
    print(
        f"{overlapped['steps_an_hour'] / concat_steps['steps_an_hour']:.2f} times the steps an hour"
    )


if __name__ == "__main__":
    main()
