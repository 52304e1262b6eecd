"""Time random models of real size on a GPU, with no network, beside whichever peers are installed.

Treadle's runs come first. Each peer then gets a share of the minutes that are left, and one that
needs longer is stopped. Run it with --minutes 60 to let them finish.
"""

import argparse
import gc
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
from fixed_settings import GRPO
from synthetic import save_model, save_task

import treadle

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from popular_models import config_of, needs_of

MODELS = ("Qwen3-0.6B", "Qwen3-4B")
PROMPT_TOKENS = 256
GROUP_SIZE = 8
WORKLOADS = {
    "short": {"prompts_per_step": 16, "max_tokens": 128, "steps": 3},
    "long": {"prompts_per_step": 4, "max_tokens": 4096, "steps": 2},
}
# By name: the package that it needs, and its script.
PEERS = {
    "plain transformers": ("transformers", "plain_grpo.py"),
    "TRL": ("trl", "trl_step.py"),
    "vLLM": ("vllm", "vllm_sampling.py"),
}


def best_seconds(work, device):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def limits_of(device, side):
    """Return the bytes and the FLOPs a second of a large copy, and of a large product."""
    square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    large = square.repeat(8, 1)
    bandwidth = 2 * large.nbytes / best_seconds(large.clone, device)
    return bandwidth, 2 * side**3 / best_seconds(lambda: square @ square, device)


def least_work(sizes, workload):
    """Return the bytes that a step's decoding has to read, and its learning's FLOPs.

    A prompt's keys count once for its group, and recomputed activations do not count.
    """
    prompts, length = workload["prompts_per_step"], workload["max_tokens"]
    rows = prompts * GROUP_SIZE
    mean_keys = prompts * PROMPT_TOKENS + rows * length / 2
    read_bytes = 2 * length * (sizes.weights + mean_keys * sizes.cached)
    tokens = prompts * PROMPT_TOKENS + rows * length
    per_pair = 4 * sizes.layers * sizes.heads * sizes.head_dim
    pairs = rows * length * (PROMPT_TOKENS + length / 2)
    return read_bytes, 3 * (2 * sizes.weights * tokens + per_pair * pairs)


def time_treadle(settings, sizes, limits, out):
    """Print Treadle's figures, and return its seconds for a step and for sampling."""

    # It ends the run before the checkpoint and the export, which would take longer than the steps.
    class Timed(Exception):
        pass

    def note(line):
        lines.append(line)
        if len(lines) == settings["steps"]:
            raise Timed

    lines = []
    with suppress(Timed):
        treadle.train(**settings | {"steps": settings["steps"] + 1}, on_step=note, out=out)
    step, sampling, learning = (
        median(line[f"{part}_seconds"] for line in lines[1:])
        for part in ("step", "sample", "learn")
    )
    read_bytes, flops = least_work(sizes, settings)
    bandwidth, peak = limits
    print(
        f"  Treadle: {step:.1f} s a step. Sampling takes {sampling:.1f} s, at "
        f"{read_bytes / sampling / bandwidth:.0%} of the bandwidth. Learning takes {learning:.1f} s, "
        f"at {flops / learning / peak:.0%} of the peak. logprob_gap is at most "
        f"{max(line['logprob_gap'] for line in lines):.2g}.",
        flush=True,
    )
    return step, sampling


def time_peer(name, settings, ours, seconds_left):
    """Return a sentence on one peer. vLLM only samples."""
    job = settings
    if name == "vLLM":
        job = settings | {"workloads": {name: settings}, "context": PROMPT_TOKENS + 4200}
    command = [sys.executable, Path(__file__).with_name(PEERS[name][1]), json.dumps(job)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as peer:
        try:
            output, _ = peer.communicate(timeout=seconds_left)
        except subprocess.TimeoutExpired:
            # vLLM's own child would keep the GPU.
            os.killpg(peer.pid, signal.SIGKILL)
            return f"was stopped after {seconds_left:.0f} s"
    if peer.returncode:
        return f"failed: {output.strip()[-200:]!r}"
    result = json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])
    step, sampling = ours
    if name == "vLLM":
        tokens = settings["prompts_per_step"] * GROUP_SIZE * settings["max_tokens"]
        seconds = tokens / median(result[name][1:])
        return f"samples for {seconds:.1f} s, {seconds / sampling:.1f} times as long as Treadle"
    seconds = median(result["seconds"][1:])
    return f"takes {seconds:.1f} s a step, {seconds / step:.1f} times as long as Treadle"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--trial", action="store_true", help="try this script on a CPU, at toy size"
    )
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    device = torch.device("cpu" if arguments.trial else "cuda")
    limits = limits_of(device, side=1024 if arguments.trial else 8192)
    print(f"{device}: {limits[0] / 1e9:.0f} GB/s, {limits[1] / 1e12:.1f} TFLOP/s")
    shape, toy_workload = {}, {}
    if arguments.trial:
        shape = {"num_hidden_layers": 1, "vocab_size": 1000}
        toy_workload = {"prompts_per_step": 1, "max_tokens": 4}

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        common = (
            GRPO | save_task(folder, 100, PROMPT_TOKENS) | {"group_size": GROUP_SIZE, "lr": 1e-6}
        )
        common |= {"device": device.type, "dtype": "bfloat16", "holdout": 0}
        timed = {}
        for name in arguments.models:
            with device:
                model = save_model(folder / name, config_of(name, dtype=torch.bfloat16, **shape))
            for kind, workload in WORKLOADS.items():
                settings = common | workload | toy_workload | {"model": model}
                title = f"{name}, {kind} answers"
                print(title)
                sizes = needs_of(name, **shape).sizes
                timed[title] = settings, time_treadle(settings, sizes, limits, folder / title)
                gc.collect()
                torch.cuda.empty_cache()

        peers = [name for name, (package, _) in PEERS.items() if importlib.util.find_spec(package)]
        # Short answers come first, so that the long ones get the time that those leave.
        contests = [(title, peer) for title in sorted(timed, key=is_long) for peer in peers]
        for number, (title, peer) in enumerate(contests):
            share = max(1, deadline - time.monotonic()) / min(2, len(contests) - number)
            print(f"{title}: {peer} {time_peer(peer, *timed[title], share)}.", flush=True)


def is_long(title):
    return "long" in title


if __name__ == "__main__":
    main()
