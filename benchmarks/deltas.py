"""The size of the quickstart's weight updates, as a run sends them to a worker in another process."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from fixed_settings import ORDERS

import treadle
from treadle.lm.memory.needs import Needs
from treadle.runtime.transfer.publisher import WeightPublisher
from treadle.runtime.transfer.receiver import WeightReceiver
from treadle.runtime.weights import Weights

FIRST = 10
LAST = 20


def measure(lr, dtype_name, dither):
    """Train in one process, send each version through a transfer too, and return the sizes."""
    dtype = getattr(torch, dtype_name)
    publisher = WeightPublisher(dtype, keep=1)
    receiver = WeightReceiver()
    sizes = {}  # in bytes, by step
    publish = Weights.share

    def over_the_wire(weights, step, tensors):
        sizes[step] = 0

        def fetch(_, digest):
            blob = bytes(publisher.read(digest))
            sizes[step] += len(blob)
            return blob

        (version,) = receiver.receive([publisher.publish(step, tensors)], fetch)
        for name, arrived in version.tensors.items():
            assert torch.equal(arrived, tensors[name].detach().to(dtype))
        publish(weights, step, tensors)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Weights, "share", over_the_wire),
        # The learner does as it would if its workers were elsewhere.
        patch.object(Needs, "has_coarse_weights", dtype == torch.float32),
    ):
        recipe = treadle.init("orders", folder)
        settings = ORDERS | {"eval_data": None, "lr": lr, "steps": LAST}
        treadle.train(recipe, **settings, dtype=dtype_name, dither=dither, out=Path(folder, "run"))
    # A step without a learning signal sends nothing.
    updates = [sizes[step] for step in range(FIRST, LAST + 1) if sizes[step]]
    return {
        "lr": lr,
        "whole_mb": sizes[0] / 1e6,
        "mean_mb": fmean(updates) / 1e6,
        "times_smaller": sizes[0] / fmean(updates),
        "times_smaller_at_worst": sizes[0] / max(size for step, size in sizes.items() if step),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-6, 5e-5])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--dither", action="store_true", help="as the default algorithm does")
    arguments = parser.parse_args()
    for lr in arguments.lr:
        print(json.dumps(measure(lr, arguments.dtype, arguments.dither)), flush=True)


if __name__ == "__main__":
    main()
