"""Time a training step of tuned TRL and of Treadle, back to back on the same settings. Run it on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median

import psutil

import treadle
from treadle.lm.hardware import Hardware
from treadle.lm.settings import ModelSettings

WORKLOADS = {"orders": {"prompts_per_step": 8, "max_tokens": 12}, "long": {"prompts_per_step": 4, "max_tokens": 128}}
# Spares TRL the page faults of glibc's default. Treadle sets the same for itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}


def run(command, environment):
    """A command's output, and its peak memory in GB: its own high-water mark plus its children's."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, env=os.environ | environment)
        children = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children(recursive=True)
                children = max(children, sum(child.memory_info().rss for child in family))
            time.sleep(1)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            sys.exit(f"{command[0]} failed with status {process.returncode}")
        output.seek(0)
        return output.read(), (ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024) + children) / 1e9


def time_trl(settings, python):
    output, peak = run([python, Path(__file__).with_name("trl_step.py"), json.dumps(settings)], TUNED_ALLOCATOR)
    return json.loads(output.splitlines()[-1]) | {"peak_gb": peak}


def time_treadle(settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as out:
        _, peak = run([sys.executable, "-m", "treadle", "train", "--reward=f1", f"--out={out}", *flags], {})
        lines = treadle.Run(Path(out)).metrics
    keys = {"seconds": "step_seconds", "tokens": "completion_tokens", "sampling": "sample_seconds"}
    return {name: [line[key] for line in lines] for name, key in keys.items()} | {"peak_gb": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="the Python of an environment with TRL")
    for name in WORKLOADS:
        parser.add_argument(f"--{name}", metavar="JSONL", help="rows with `prompt` (messages) and `answer`")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="the median of those after the first is reported")
    arguments = parser.parse_args()

    # Both sides compute in the dtype that is fast here, on float32 weights. The tiny rate keeps the lengths put.
    dtype = str(Hardware.choose(ModelSettings()).dtype).removeprefix("torch.")
    common = {"model": arguments.model, "steps": arguments.steps, "group_size": 8, "lr": 1e-6, "dtype": dtype}
    for name, shape in WORKLOADS.items():
        if data := getattr(arguments, name):
            settings = common | shape | {"data": data}
            results = {"TRL": time_trl(settings, arguments.trl_python), "Treadle": time_treadle(settings)}
            step = {side: median(result["seconds"][1:]) for side, result in results.items()}
            print(f"{name} ({dtype}): {step['TRL'] / step['Treadle']:.1f} times as fast")
            for side, result in results.items():
                each = ", ".join(f"{seconds:.1f}" for seconds in result["seconds"])
                print(
                    f"  {side:<8} {step[side]:6.1f} s a step ({each})  {result['peak_gb']:.2f} GB  "
                    f"{fmean(result['tokens']):.1f} tokens a completion"
                )
            print(f"  Treadle samples for {median(results['Treadle']['sampling'][1:]):.1f} s of its step", flush=True)


if __name__ == "__main__":
    main()
