"""Train a tiny model for a long time, with workers and the dashboard open, and show what grows."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny
from browsing import chromium

REWARD = "import zlib\n\ndef reward(completion):\n    return zlib.crc32(completion.encode()) % 100  # never learned\n"
FLAGS = (
    "--model model --data rows.jsonl --reward reward.py:reward --out run --prompts-per-step 2 --group-size 4 "
    "--max-tokens 6 --workers 2 --staleness 2 --processes 1 --checkpoint-every 100 --keep-episodes 4000 "
    "--algorithm grpo --holdout 0"
)
MARKS = 10
HEADER = (
    "| Step | ms a step | The run: MB | Descriptors | Processes | The dashboard: MB | Descriptors | Processes "
    "| `metrics.jsonl`: MB | The rest of the folder | Ray's folder |\n"
)


def family(process):
    """Memory in MB, with shared pages divided among their users; descriptors; and processes."""
    memory = descriptors = members = 0
    for own in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            memory, descriptors, members = (
                memory + own.memory_full_info().pss,
                descriptors + own.num_fds(),
                members + 1,
            )
    return f"{memory / 1e6:,.0f} | {descriptors} | {members}"


def megabytes(*paths):
    size = 0
    for file in (own for path in paths for own in (path, *path.rglob("*"))):
        with contextlib.suppress(OSError):  # an old checkpoint is being removed
            size += file.stat().st_size * file.is_file()
    return f"{size / 1e6:.1f}"


def lines():
    path = Path("run/metrics.jsonl")
    return path.read_text().split("\n")[:-1] if path.exists() else []


def watch(steps, port, log, stack):
    def start(words):
        command = [sys.executable, "-m", "treadle", *words.split()]
        process = stack.enter_context(psutil.Popen(command, stdout=log, stderr=log))
        stack.callback(lambda: process.poll() is None and process.terminate())
        return process

    before = set(Path("/tmp").glob("treadle-*"))
    run, page = (
        start(f"train {FLAGS} --steps {2 * steps}"),
        stack.enter_context(chromium()).new_page(),
    )

    def wait_for(step):
        while len(lines()) < step:
            assert run.poll() is None, Path("log.txt").read_text()[-3000:]
            page.wait_for_timeout(2000)

    wait_for(1)
    dashboard = start(f"ui run --port {port}")
    page.wait_for_timeout(5000)
    page.goto(f"http://127.0.0.1:{port}")
    print(HEADER + "|---" * 11 + "|")
    for mark in range(steps // MARKS, steps + 1, steps // MARKS):
        wait_for(mark)
        seconds = median(
            json.loads(line)["step_seconds"] for line in lines()[mark - steps // MARKS : mark]
        )
        metrics = Path("run/metrics.jsonl")
        disk = (
            [metrics],
            set(Path("run").iterdir()) - {metrics},
            set(Path("/tmp").glob("treadle-*")) - before,
        )
        cells = [f"{mark:,}", f"{1000 * seconds:.0f}", family(run), family(dashboard)]
        cells += [megabytes(*paths) for paths in disk]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--port", type=int, default=8190, help="the dashboard's")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.ExitStack() as stack,
    ):
        tiny.save("model")
        Path("reward.py").write_text(REWARD)
        Path("rows.jsonl").write_text(
            "".join(json.dumps({"prompt": f"say {n}"}) + "\n" for n in range(100))
        )
        with Path("log.txt").open("w") as log:
            watch(arguments.steps, arguments.port, log, stack)


if __name__ == "__main__":
    main()
