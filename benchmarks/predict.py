"""The speed and the memory of `treadle predict`, beside the engine alone. Run it on an idle machine.

The rows are those of a table's column `text`, repeated with a number after each so that all differ.
"""

import argparse
import csv
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import treadle
from treadle.lm.engine.requests import Request, Sampling
from treadle.tasks.chat import ChatRequest


def numbered_texts(table, count):
    with table.open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    return [f"{text} ({number})" for number, text in zip(range(count), itertools.cycle(texts))]


def command(model, texts, folder):
    """Return the rows a second while it answers, and its memory in MB at each tenth of its time."""
    data = folder / f"{len(texts)}.csv"
    with data.open("w", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *enumerate(texts)])
    out = data.with_suffix(".labelled.csv")
    words = ["-m", "treadle", "predict", model, "--data", data, "--out", out, "--json"]
    started = time.perf_counter()
    process = psutil.Popen([sys.executable, *words], stdout=subprocess.PIPE)
    sizes = []
    while process.poll() is None:
        sizes.append(process.memory_info().rss / 1e6)
        time.sleep(0.5)
    result = json.loads(process.stdout.read())
    assert result["rows"] == len(texts)
    peaks = [round(max(sizes[: len(sizes) * tenth // 10 + 1])) for tenth in range(1, 11)]
    return len(texts) / result["seconds"], time.perf_counter() - started, peaks


def engine_alone(model, texts):
    """Return the rows a second, with every prompt tokenised and queued before the clock starts."""
    with treadle.load(model) as loaded:
        predictor = loaded._predictor
        engine = predictor._engine
        for text in texts:
            tokens = predictor._renderer.render(ChatRequest(text)).tokens
            engine.generate(Request(tokens, predictor._settings.max_tokens, 0, Sampling(0)))
        started = time.perf_counter()
        while engine.busy:
            engine.step()
        return len(texts) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run that was trained on the table")
    parser.add_argument("table", type=Path)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--engine-rows", type=int, default=2_000)
    arguments = parser.parse_args()

    texts = numbered_texts(arguments.table, arguments.rows)
    with tempfile.TemporaryDirectory() as folder:
        rate, seconds, peaks = command(arguments.model, texts, Path(folder))
    print(f"predict  {rate:.1f} rows a second, {seconds:.0f} s in all")
    print(f"         peak memory at each tenth of that: {peaks} MB")
    rate = engine_alone(arguments.model, texts[: arguments.engine_rows])
    print(f"engine   {rate:.1f} rows a second")


if __name__ == "__main__":
    main()
