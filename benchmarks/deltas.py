"""The size of the quickstart's weight updates. Every version is sent in bfloat16, as to a worker on a cluster."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from fixed_settings import ORDERS

import treadle
from treadle.runtime.transfer.publisher import WeightPublisher
from treadle.runtime.transfer.receiver import WeightReceiver
from treadle.runtime.weights import Weights

FIRST, LAST = 20, 30


def measure(lr):
    publisher, receiver, sizes, seconds = (
        WeightPublisher(torch.bfloat16, keep=1),
        WeightReceiver(),
        {},
        {},
    )
    publish = Weights.publish

    def over_the_wire(weights, step, tensors):
        sizes[step], started = 0, time.perf_counter()

        def fetch(_, digest):
            sizes[step] += len(blob := bytes(publisher.read(digest)))
            return blob

        (version,) = receiver.receive([publisher.publish(step, tensors)], fetch)
        seconds[step] = time.perf_counter() - started
        for name, arrived in version.tensors.items():
            assert torch.equal(
                arrived.view(torch.int16), tensors[name].detach().bfloat16().view(torch.int16)
            )
        publish(weights, step, tensors)

    with tempfile.TemporaryDirectory() as folder, patch.object(Weights, "publish", over_the_wire):
        recipe = treadle.init("orders", folder)
        settings = ORDERS | {"eval_data": None, "lr": lr, "steps": LAST}
        treadle.train(recipe, **settings, out=Path(folder, "run"))
    changed = [
        step for step in range(FIRST, LAST + 1) if sizes[step]
    ]  # a step without signal sends nothing
    return {
        "lr": lr,
        "whole_mb": sizes[0] / 1e6,
        "mean_mb": fmean(sizes[step] for step in changed) / 1e6,
        "times_smaller": sizes[0] / fmean(sizes[step] for step in changed),
        "times_smaller_at_worst": sizes[0] / max(sizes[step] for step in changed),
        "seconds_to_make_and_apply": fmean(seconds[step] for step in changed),
        "steps_with_signal": len(changed),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-6, 1e-5, 5e-5])
    for lr in parser.parse_args().lr:
        print(json.dumps(measure(lr)), flush=True)


if __name__ == "__main__":
    main()
