"""A step's useful FLOPs as a share of this processor's matrix peak, and where the rest of its time goes."""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from statistics import median
from unittest import mock

import torch
import torch.nn.functional as F
from workloads import DTYPE, add_workloads, chosen_workloads

import treadle
from treadle.lm.engine.engine import LocalEngine
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.learner.packing import pack_calls
from treadle.lm.model.kernels import linear
from treadle.lm.model.loading import ModelFiles
from treadle.lm.trajectory import scored
from treadle.runtime.machine import tune_allocator

PRODUCTS, ELEMENTWISE, PYTHON = "Products with the weights", "Norms, activations, casts", "Python"
KINDS = {
    PRODUCTS: ("aten::mm", "aten::addmm", "_linear_pointwise"),
    "Attention's products": ("bmm", "scaled_dot_product"),
    "Softmax, in attention and over the vocabulary": ("softmax", "cumsum", "amax"),
    "Gathering keys and queries": ("index", "scatter"),
    "AdamW": ("adamw", "_foreach"),
}
PROFILED_PASSES = 8  # one in so many of the engine's


def matrix_peak():
    """The best that any of several large products reaches, in FLOP/s."""
    rates = []
    for rows, width in ((1024, 1024), (2048, 2048), (4096, 1024)):
        x, weight = (torch.randn(n, width).to(getattr(torch, DTYPE)) for n in (rows, width))
        for product, form in ((F.linear, weight), (linear.product, linear.pack(weight))):
            for _ in range(10):
                started = time.perf_counter()
                product(x, form)
                rates.append(2 * rows * width**2 / (time.perf_counter() - started))
    return max(rates)


def forward_flops(model, calls):
    """Each distinct token once, the head only where it predicts, and attention only over what a token sees."""
    config, head = model.config, model.get_output_embeddings().weight.numel()
    body = (
        sum(
            module.weight.numel()
            for module in model.modules()
            if isinstance(module, torch.nn.Linear)
        )
        - head
    )
    flops = 0
    for pack in pack_calls(calls, 10**9, branching=True):
        pairs = sum(sum(range(len(path) - new + 1, len(path) + 1)) for path, new in pack.spans)
        attention = (
            2 * pairs * config.num_hidden_layers * config.num_attention_heads * config.head_dim
        )
        flops += 2 * (body * len(pack.tokens) + head * len(set(pack.rows)) + attention)
    return flops


class Meter:
    """Counts every step's FLOPs, and profiles the last step."""

    def __init__(self, model, steps):
        self._model, self._steps, self._passes = model, steps, 0
        self.flops, self.seconds = [], defaultdict(Counter)

    def profile(self, phase, work):
        with torch.profiler.profile() as profiler:
            started = time.perf_counter()
            result = work()
            self.seconds[phase][PYTHON] += time.perf_counter() - started
        for event in profiler.key_averages():
            kind = next(
                (kind for kind, names in KINDS.items() if any(n in event.key for n in names)),
                ELEMENTWISE,
            )
            self.seconds[phase].update(
                {kind: event.self_cpu_time_total / 1e6, PYTHON: -event.self_cpu_time_total / 1e6}
            )
        return result

    def engine_step(self, engine, original=LocalEngine.step):
        self._passes += 1
        if len(self.flops) == self._steps and self._passes % PROFILED_PASSES == 0:
            return self.profile("sample", lambda: original(engine))
        return original(engine)

    def update(self, learner, groups, step, original=LanguageLearner.update):
        if step > self._steps:
            return self.profile("learn", lambda: original(learner, groups, step))
        update = original(learner, groups, step)
        for group in groups:
            update.annotations[group.lease.id].write_into(group.payload)
        episodes = [episode for group in groups for episode in scored(group)]
        sampled = [call for episode in episodes for call in episode.calls]
        learned = [call for episode in episodes if episode.advantage for call in episode.calls]
        self.flops.append(
            forward_flops(self._model, sampled) + 3 * forward_flops(self._model, learned)
        )
        return update


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=4, help="timed, of which the first does not count"
    )
    add_workloads(parser)
    arguments = parser.parse_args()
    tune_allocator(2**33)

    for name, settings in chosen_workloads(arguments).items():
        meter, peak = (
            Meter(ModelFiles.find(arguments.model).skeleton(), arguments.steps),
            matrix_peak(),
        )
        with (
            tempfile.TemporaryDirectory() as out,
            mock.patch.object(LocalEngine, "step", autospec=True, side_effect=meter.engine_step),
            mock.patch.object(LanguageLearner, "update", autospec=True, side_effect=meter.update),
        ):
            lines = treadle.train(
                **settings, reward="f1", steps=arguments.steps + 1, out=out
            ).metrics[1:-1]
        peak = max(peak, matrix_peak())
        rates = [
            flops / line["step_seconds"] for flops, line in zip(meter.flops[1:], lines, strict=True)
        ]
        step = median(line["step_seconds"] for line in lines)
        print(f"{name} ({DTYPE}): {median(meter.flops[1:]) / 1e12:.2f} TFLOP in {step:.1f} s")
        each = ", ".join(f"{rate / peak:.0%}" for rate in rates)
        print(
            f"  {median(rates) / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s: {median(rates) / peak:.0%} ({each})"
        )
        for phase, seconds in meter.seconds.items():
            print(
                f"  {phase}: {(total := median(line[f'{phase}_seconds'] for line in lines)):.1f} s"
            )
            for kind, part in seconds.most_common():
                print(f"    {kind:<48} {total * part / seconds.total():5.1f} s")


if __name__ == "__main__":
    main()
