"""The dashboard on a very long run, in Chromium; and what an open one costs a run that is training."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean

import httpx

import treadle
from treadle.runtime.metrics.timeline import Span
from treadle.runtime.storage.episodes import EpisodeRecord
from treadle.runtime.storage.folder import RunFolder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import chromium

STEPS, EPISODES_A_STEP = 100_000, 10
LISTS = {
    "newest": "",
    "half-way through": "last=50000",
    "best": "order=best",
    "one row": "row=7",
    "a rare end": "end=error",
    "nothing": "role=nobody&least=0.1",
    "a common word": "text=who",
}
VIEWS = {
    "group?id=500000": ".member",
    "time?": ".trace",
    "overview?last=5000": ".trace",
}  # and what each draws


def enlarge(source, path):
    """Its real lines and episodes, over and over, with other numbers."""
    source, folder, rng = RunFolder(source), RunFolder(path), random.Random(0)
    lines, held_out = source.metrics.read(), source.episodes.evaluated(source.steps_saved())
    with folder.claim():
        folder.recipe.write_text(source.recipe.read_text())
        for step in range(1, STEPS + 1):
            line = lines[-1] if step % 100 == 0 else lines[1]
            varied = {
                key: value * rng.random() if isinstance(value, float) else value
                for key, value in line.items()
            }
            folder.metrics.append(varied | {"step": step})
        for first in range(1, STEPS + 1, 1000):
            records = [
                EpisodeRecord(
                    step, "train", step % 1000, n, rng.random(), end, *rng.choice(held_out)[6:]
                )
                for step in range(first, first + 1000)
                for n in range(EPISODES_A_STEP)
                for end in ["error" if rng.random() < 1e-5 else "finished"]
            ]
            folder.episodes.add(records, STEPS * EPISODES_A_STEP)
        for step in range(STEPS // 2, STEPS + 1):
            spans = [
                Span("learner", "sample", step, step + 0.5),
                Span("learner", "learn", step + 0.5, step + 1),
            ]
            folder.episodes.add_spans(step, spans)
    sizes = {own.name: own.stat().st_size for own in (folder.metrics.path, folder.episodes.path)}
    return {"keys": len(lines[-1]), **sizes}


@contextmanager
def served(path):
    command = [sys.executable, "-m", "treadle", "ui", path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(word for word in server.stderr.readline().split() if word.startswith("http"))
        finally:
            server.terminate()


def seconds(action):
    started = time.perf_counter()
    action()
    return round(time.perf_counter() - started, 3)


def visit(page, address, selector):
    """Until the new view has drawn that. It comes from the list of runs, which has none of it."""
    if page.url != "about:blank":
        page.evaluate("location.hash = '#/runs'")
        page.wait_for_selector(".runs")

    def go():
        page.goto(address, wait_until="commit")
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector)

    return seconds(go)


def large(folder, source):
    if not (folder / "large").exists():
        yield enlarge(source, folder / "large")
    with chromium() as browser:
        for _ in range(3):  # each with a new server, and nothing in the browser's cache
            with served(folder / "large") as url, browser.new_context() as context:
                page = context.new_page()
                times = {"open": visit(page, url, ".trace")}
                page.wait_for_timeout(1000)
                for name, query in LISTS.items():
                    times[name] = visit(
                        page, f"{url}/#/episodes?{query}", "[aria-busy=false] .foot"
                    )
                for name, selector in VIEWS.items():
                    page.wait_for_timeout(500)
                    times[name] = visit(page, f"{url}/#/{name}", selector)
                yield times
    with served(folder / "large") as url, httpx.Client(base_url=url, trust_env=False) as client:
        following, times = {}, []
        while following is not None:
            answer = client.get(
                "/api/episodes", params={"run": "large", "text": "nowhere", **following}
            )
            following, times = answer.json()["next"], [*times, answer.elapsed.total_seconds()]
        yield {
            "a word that is nowhere": {
                "answers": len(times),
                "slowest": max(times),
                "in all": sum(times),
            }
        }


def beside(folder):
    """PPO on CartPole, whose quick steps write the most, in turns without and with the page open."""
    with served(folder) as url, chromium() as browser:
        for turn, is_open in enumerate([False, True] * 3):
            with closing(browser.new_page()) as page:
                page.goto(f"{url}/#/overview?run={turn}" if is_open else "about:blank")
                command = [
                    "train",
                    "--env",
                    "CartPole-v1",
                    "--env-steps",
                    "200000",
                    "--out",
                    folder / str(turn),
                ]
                subprocess.run(
                    [sys.executable, "-m", "treadle", *command], check=True, capture_output=True
                )
                assert bool(page.locator(".trace").count()) == is_open
            steps = treadle.Run(folder / str(turn)).metrics[1:]
            yield {"open": is_open, "step_seconds": fmean(line["step_seconds"] for line in steps)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("large", "beside"))
    parser.add_argument("--run", type=Path, help="for large: a finished run of the quickstart")
    parser.add_argument("--folder", type=Path, help="keeps the large run for another time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        for result in (
            large(folder, arguments.run) if arguments.measure == "large" else beside(folder)
        ):
            print(json.dumps(result), flush=True)
