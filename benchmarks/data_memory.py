"""Measure how much memory reading a file takes, as a multiple of the file's size.

    python benchmarks/data_memory.py [--rows 1000000]

Each file is read by a process of its own, after a file of 400 rows of the same kind. The result is
how far that raises the process's peak of resident memory, so the interpreter and its libraries do
not count.
"""

import argparse
import datetime
import json
import multiprocessing
import random
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from treadle.control.logs.reading import read_log
from treadle.control.settings import LogSettings
from treadle.tasks.data.load import load_rows
from treadle.tasks.settings import DataSettings

FEW_ROWS = 400
PEAK_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes, of `ru_maxrss`
LOG_HEADER = "obs_0,obs_1,obs_2,obs_3,action,reward,terminated"


def log_lines(rows: int) -> Iterator[str]:
    draw = random.Random(0)
    yield LOG_HEADER
    for row in range(rows):
        numbers = ",".join(f"{draw.uniform(-1, 1):.3f}" for _ in range(6))
        yield f"{numbers},{int(row % 200 == 199)}"


def timed_log_lines(rows: int) -> Iterator[str]:
    """Yield a log with a column of times, newest first."""
    lines = log_lines(rows)
    yield f"timestamp,{next(lines)}"
    for row, line in enumerate(lines):
        yield f"{datetime.datetime(2030, 1, 1) - datetime.timedelta(seconds=row)},{line}"


def prompts(rows: int) -> Iterator[dict[str, str]]:
    for row in range(rows):
        yield {
            "prompt": f"A crate holds {row} apples. How many do two crates hold?",
            "answer": str(2 * row),
        }


def prompt_lines(rows: int) -> Iterator[str]:
    yield "prompt,answer"
    for row in prompts(rows):
        yield ",".join(row.values())


def prompt_json_lines(rows: int) -> Iterator[str]:
    return map(json.dumps, prompts(rows))


FILES: dict[str, Callable[[int], Iterator[str]]] = {
    "log.csv": log_lines,
    "log-with-times.csv": timed_log_lines,
    "prompts.csv": prompt_lines,
    "prompts.jsonl": prompt_json_lines,
}


def peak_after_reading(path: Path) -> int:
    if path.name.startswith("log"):
        read_log(LogSettings(data=str(path)), None, (), imitates=False)
    else:
        load_rows(str(path), DataSettings())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * PEAK_UNIT


def measure(name: str, rows: int) -> str:
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        for count in (FEW_ROWS, rows):
            with path.open("w") as file:
                file.writelines(f"{line}\n" for line in FILES[name](count))
            peaks.append(peak_after_reading(path))
        size = path.stat().st_size
    used = peaks[1] - peaks[0]
    return f"{name}: {used / 1e6:.0f} MB for {size / 1e6:.0f} MB, or {used / size:.1f} times"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    for name in FILES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(measure, (name, rows)), flush=True)


if __name__ == "__main__":
    main()
