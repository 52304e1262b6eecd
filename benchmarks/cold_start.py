"""Wall time from the start of a process until the quickstart's held-out exact match reaches 0.85."""

import argparse
import json
import multiprocessing
import tempfile
import time
import tomllib
from pathlib import Path

from fixed_settings import ORDERS
from workloads import DTYPE, run_peer

import treadle

GOAL, EVAL_EVERY, MOST_STEPS = 0.85, 5, 80


def train(recipe, settings, scores):
    def note(metrics):
        if (score := metrics.get("eval_reward/exact")) is not None:
            scores.put([metrics["step"], score, time.time()])
        return score is not None and score >= GOAL

    treadle.train(
        recipe,
        **settings | {"steps": MOST_STEPS},
        eval_every=EVAL_EVERY,
        on_step=note,
        out=recipe.parent / "run",
    )


def treadle_scores(recipe, settings):
    fresh = multiprocessing.get_context("spawn")  # which imports everything anew
    scores = fresh.SimpleQueue()
    process = fresh.Process(target=train, args=(recipe, settings, scores))
    process.start()
    process.join()
    while not scores.empty():
        yield scores.get()


def trl_scores(recipe, seed, python, minutes):
    settings = tomllib.loads(recipe.read_text()) | ORDERS
    settings |= {
        "seed": seed,
        "dtype": DTYPE,
        "steps": MOST_STEPS,
    }
    settings |= {key: str(recipe.parent / settings[key]) for key in ("data", "eval_data")}
    until = {"goal": GOAL, "eval_every": EVAL_EVERY, "deadline": time.time() + 60 * minutes}
    return run_peer(python, "trl_step.py", settings | {"until": until})["scores"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", help="time TRL, in this Python, in place of Treadle")
    parser.add_argument(
        "--minutes", type=float, default=90, help="after which TRL is scored once more and stopped"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--grpo", action="store_true", help="with TRL's settings, not the defaults")
    arguments = parser.parse_args()
    settings = ORDERS if arguments.grpo else {}
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            recipe, started = Path(treadle.init("orders", folder)), time.time()
            peer = arguments.trl_python
            scores = (
                trl_scores(recipe, seed, peer, arguments.minutes)
                if peer
                else list(treadle_scores(recipe, settings | {"seed": seed}))
            )
        step, score, ended = scores[-1]
        result = {
            "seed": seed,
            "reached": score >= GOAL,
            "steps": step,
            "wall_seconds": round(ended - started),
        }
        print(
            json.dumps(result | {"exact": [round(score, 3) for _, score, _ in scores]}), flush=True
        )


if __name__ == "__main__":
    main()
