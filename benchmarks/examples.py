"""With the real model: what each example and each catalogue's task gains on its held-out rows.

Every run has the example's own recipe, or for a catalogue only the task. Further flags are passed on.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import treadle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = ["langchain", "sql", "locate", "checker", "router", "planner", "game"]


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(name, seed, flags, folder):
    """Train in a process of its own, and return the run's verdict with its CPU minutes."""
    what = ["--model", MODEL, "--task", name]
    if name in EXAMPLES:
        what = [str(treadle.init(name, folder / "example"))]
    command = [sys.executable, "-m", "treadle", "train", *what, *flags, "--seed", str(seed)]
    start = cpu_seconds_of_children()
    subprocess.run([*command, "--out", str(folder / "run")], check=True, stdout=sys.stderr)
    verdict = json.loads((folder / "run" / "verdict.json").read_text())
    return verdict | {"cpu_minutes": (cpu_seconds_of_children() - start) / 60}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=EXAMPLES, help="examples, or CATALOGUE:NAME")
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    arguments, flags = parser.parse_known_args()

    for name in arguments.names:
        verdicts = []
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                verdicts.append(train(name, seed, flags, Path(folder)))
        before = fmean(verdict["before"]["mean"] for verdict in verdicts)
        after = [verdict["after"]["mean"] for verdict in verdicts]
        minutes = fmean(verdict["cpu_minutes"] for verdict in verdicts)
        print(
            f"{name}: {before:.2f} to {fmean(after):.2f} ({min(after):.2f}), {minutes:.1f} CPU min"
        )


if __name__ == "__main__":
    main()
