"""Compare a step's useful FLOPs with this processor's matrix peak, and say where its time goes."""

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
from treadle.lm.model.kernels import onednn
from treadle.lm.model.loading import ModelFiles
from treadle.lm.trajectory import scored
from treadle.runtime.system.allocator import tune_allocator

PRODUCTS = "Products with the weights"
ELEMENTWISE = "Norms, activations, casts"
PYTHON = "Python"
# Each kind of work, and parts of the names of its operators.
KINDS = {
    PRODUCTS: ("aten::mm", "aten::addmm", "_linear_pointwise"),
    "Attention's products": ("bmm", "scaled_dot_product"),
    "Softmax, in attention and over the vocabulary": ("softmax", "cumsum", "amax"),
    "Gathering keys and queries": ("index", "scatter"),
    "AdamW": ("adamw", "_foreach"),
}
PROFILED_PASSES = 8  # one in so many of the engine's


def matrix_peak():
    """Return the best rate that any of several large products reaches, in FLOP/s."""
    rates = []
    for rows, width in ((1024, 1024), (2048, 2048), (4096, 1024)):
        x, weight = (torch.randn(n, width).to(getattr(torch, DTYPE)) for n in (rows, width))
        for product, form in ((F.linear, weight), (onednn.product, onednn.pack(weight))):
            for _ in range(10):
                started = time.perf_counter()
                product(x, form)
                rates.append(2 * rows * width**2 / (time.perf_counter() - started))
    return max(rates)


def forward_flops(model, calls):
    """Return the FLOPs that a forward pass needs.

    Each distinct token counts once, the head only where it predicts, and attention only over what
    a token sees.
    """
    config = model.config
    head = model.get_output_embeddings().weight.numel()
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    body = sum(layer.weight.numel() for layer in layers) - head
    attention_width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
    flops = 0
    for pack in pack_calls(calls, 10**9, branching=True):
        pairs = sum(sum(range(len(path) - new + 1, len(path) + 1)) for path, new in pack.spans)
        attention = 2 * pairs * attention_width
        flops += 2 * (body * len(pack.tokens) + head * len(set(pack.rows)) + attention)
    return flops


def kind_of(operator):
    """Return the kind of work that the profiler's operator is."""
    for kind, names in KINDS.items():
        if any(name in operator for name in names):
            return kind
    return ELEMENTWISE


class Meter:
    """Counts every step's FLOPs, and profiles the last step."""

    def __init__(self, model, steps):
        self._model = model
        self._steps = steps
        self._passes = 0
        self.flops = []
        self.seconds = defaultdict(Counter)  # by phase, and by kind of work

    def profile(self, phase, work):
        """Call `work` and add up its time by kind. What no operator took is Python's."""
        seconds = self.seconds[phase]
        with torch.profiler.profile() as profiler:
            started = time.perf_counter()
            result = work()
            seconds[PYTHON] += time.perf_counter() - started
        for event in profiler.key_averages():
            operator_seconds = event.self_cpu_time_total / 1e6
            seconds[kind_of(event.key)] += operator_seconds
            seconds[PYTHON] -= operator_seconds
        return result

    def engine_step(self, engine, original=LocalEngine.step):
        """Stand in for `LocalEngine.step`."""
        self._passes += 1
        if len(self.flops) == self._steps and self._passes % PROFILED_PASSES == 0:
            return self.profile("sample", lambda: original(engine))
        return original(engine)

    def update(self, learner, groups, step, original=LanguageLearner.update):
        """Stand in for `LanguageLearner.update`."""
        if step > self._steps:
            return self.profile("learn", lambda: original(learner, groups, step))
        update = original(learner, groups, step)
        for group in groups:
            update.annotations[group.lease.id].write_into(group.payload)
        episodes = [episode for group in groups for episode in scored(group)]
        sampled = [call for episode in episodes for call in episode.calls]
        learned = [call for episode in episodes if episode.advantage for call in episode.calls]
        # A backward pass costs twice as much as a forward pass.
        learning_flops = 3 * forward_flops(self._model, learned)
        self.flops.append(forward_flops(self._model, sampled) + learning_flops)
        return update


def report(name, meter, lines, peak):
    """Print a workload's rate and profile. `lines` are the metrics of the steps that count."""
    flops = meter.flops[1:]
    rates = [count / line["step_seconds"] for count, line in zip(flops, lines, strict=True)]
    step_seconds = median(line["step_seconds"] for line in lines)
    print(f"{name} ({DTYPE}): {median(flops) / 1e12:.2f} TFLOP in {step_seconds:.1f} s")
    rate = median(rates)
    shares = ", ".join(f"{step_rate / peak:.0%}" for step_rate in rates)
    print(f"  {rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s: {rate / peak:.0%} ({shares})")
    for phase, seconds in meter.seconds.items():
        total = median(line[f"{phase}_seconds"] for line in lines)
        print(f"  {phase}: {total:.1f} s")
        for kind, part in seconds.most_common():
            print(f"    {kind:<48} {total * part / seconds.total():5.1f} s")


def main():
    """Measure each of the chosen workloads."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=4, help="timed, of which the first does not count"
    )
    add_workloads(parser)
    arguments = parser.parse_args()
    tune_allocator(2**33)

    for name, settings in chosen_workloads(arguments).items():
        meter = Meter(ModelFiles.find(arguments.model).skeleton(), arguments.steps)
        peak_before = matrix_peak()
        with (
            tempfile.TemporaryDirectory() as out,
            mock.patch.object(LocalEngine, "step", autospec=True, side_effect=meter.engine_step),
            mock.patch.object(LanguageLearner, "update", autospec=True, side_effect=meter.update),
        ):
            run = treadle.train(**settings, reward="f1", steps=arguments.steps + 1, out=out)
            # The first step warms up, and the last is slowed by the profiler.
            lines = run.metrics[1:-1]
        report(name, meter, lines, peak=max(peak_before, matrix_peak()))


if __name__ == "__main__":
    main()
