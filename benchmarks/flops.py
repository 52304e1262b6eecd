"""Compare a step's useful FLOPs with this processor's matrix peak, and say where its time goes."""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial, partialmethod
from statistics import median
from unittest import mock

import torch
import torch.nn.functional as F
from workloads import add_workloads, chosen_workloads

import treadle
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.learner.packing import pack_calls
from treadle.lm.model.compiled.library import kernels_for
from treadle.lm.model.kernels import onednn
from treadle.lm.model.loading import ModelFiles
from treadle.lm.trajectory import scored
from treadle.native.products import multiply
from treadle.native.program import CALL, Library, Program
from treadle.runtime.system.allocator import tune_allocator

PRODUCTS = "Products with the weights"
OTHER = "PyTorch's operators, and Python"
# The kinds of work, by the first word of a kernel's name.
KINDS = {
    "product": PRODUCTS,
    "transpose": PRODUCTS,
    "attention": "Attention",
    "draw": "Softmax over the vocabulary",
    "log": "Softmax over the vocabulary",
    "scaled": "Softmax over the vocabulary",
}
ELEMENTWISE = "Norms, activations, rotary positions"


def matrix_peak(dtype):
    """Return the best rate that PyTorch, oneDNN or Treadle reaches in large products, in FLOP/s."""
    rates = []
    for rows, width in ((1024, 1024), (2048, 2048), (4096, 1024), (1536, 576)):
        x, weight = (torch.randn(n, width).to(dtype) for n in (rows, width))
        products = (
            partial(F.linear, x, weight),
            partial(onednn.product, x, onednn.pack(weight)),
            partial(multiply, kernels_for(dtype), x, weight.T, torch.empty_like(x)),
        )
        for product in products:
            for _ in range(10):
                started = time.perf_counter()
                product()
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


class Meter:
    """Counts every step's FLOPs, and profiles the last step."""

    def __init__(self, model, steps):
        self._model = model
        self._steps = steps
        self._phase = "sample"
        self.flops = []
        self.seconds = defaultdict(Counter)  # by phase, and by kind of work

    @property
    def _is_profiling(self):
        return len(self.flops) == self._steps

    def call(self, library, kernel, *arguments, original=Library.call):
        """Stand in for `Library.call`."""
        started = time.perf_counter()
        original(library, kernel, *arguments)
        if self._is_profiling:
            kind = KINDS.get(kernel.partition("_")[0], ELEMENTWISE)
            self.seconds[self._phase][kind] += time.perf_counter() - started

    def run(self, program, original=Program.run):
        """Stand in for `Program.run`. To be profiled, its calls run one at a time."""
        if not self._is_profiling:
            original(program)
            return
        library = program._library
        names = {address: name for name, address in library._addresses.items()}
        for words in CALL.iter_unpack(program._encoded):
            encoded = CALL.pack(*words)
            started = time.perf_counter()
            library.run_calls(encoded, 1, torch.get_num_threads())
            kind = KINDS.get(names[words[0]].partition("_")[0], ELEMENTWISE)
            self.seconds[self._phase][kind] += time.perf_counter() - started

    def update(self, learner, groups, step, original=LanguageLearner.update):
        """Stand in for `LanguageLearner.update`."""
        if step > self._steps:
            self._phase = "learn"
            return original(learner, groups, step)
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


def report(name, dtype, meter, lines, peak):
    """Print a workload's rate and profile. `lines` are the metrics of the steps that count."""
    flops = meter.flops[1:]
    rates = [count / line["step_seconds"] for count, line in zip(flops, lines, strict=True)]
    step_seconds = median(line["step_seconds"] for line in lines)
    print(f"{name} ({dtype}): {median(flops) / 1e12:.2f} TFLOP in {step_seconds:.1f} s")
    rate = median(rates)
    shares = ", ".join(f"{step_rate / peak:.0%}" for step_rate in rates)
    print(f"  {rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s: {rate / peak:.0%} ({shares})")
    for phase, seconds in meter.seconds.items():
        total = median(line[f"{phase}_seconds"] for line in lines)
        print(f"  {phase}: {total:.1f} s")
        for kind, part in [*seconds.most_common(), (OTHER, total - seconds.total())]:
            print(f"    {kind:<48} {part:5.2f} s")


def main():
    """Measure each of the chosen workloads."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, default=4, help="timed, of which the first does not count"
    )
    add_workloads(parser)
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)
    tune_allocator(2**33)

    for name, settings in chosen_workloads(arguments).items():
        meter = Meter(ModelFiles.find(arguments.model).skeleton(), arguments.steps)
        peak_before = matrix_peak(dtype)
        with (
            tempfile.TemporaryDirectory() as out,
            mock.patch.object(Library, "call", partialmethod(partial(Meter.call, meter))),
            mock.patch.object(Program, "run", partialmethod(partial(Meter.run, meter))),
            mock.patch.object(
                LanguageLearner, "update", partialmethod(partial(Meter.update, meter))
            ),
        ):
            run = treadle.train(**settings, reward="f1", steps=arguments.steps + 1, out=out)
            # The first step warms up, and the last is slowed by the profiler.
            lines = run.metrics[1:-1]
        report(name, arguments.dtype, meter, lines, peak=max(peak_before, matrix_peak(dtype)))


if __name__ == "__main__":
    main()
