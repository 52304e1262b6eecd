"""Compares algorithms on the quickstart, or strategies on rows with a spread of difficulty.

Both use the real model.
"""

import argparse
import json
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import spread
from fixed_settings import GRPO, ORDERS

import treadle
from treadle.lm.presets import PRESETS
from treadle.lm.strategies.tables import TABLES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_ROWS = 100
# The learning suite compares `auto`, whose rate must not be fixed.
LEFT_OUT = ("auto", "sft", "distill")
ALGORITHMS = {name: {"algorithm": name} for name in PRESETS if name not in LEFT_OUT}
ALGORITHMS["sao"] |= {"group_size": 1, "prompts_per_step": 64}  # as many rollouts as the others
STRATEGIES = {"grpo": {}} | {name: {key: name} for key, table in TABLES.items() for name in table}


class Point(NamedTuple):
    """A held-out score, and the rollouts and seconds that training had taken by then."""

    score: float
    rollouts: int
    seconds: float


def orders(folder):
    """Return the settings of the quickstart, with a fixed rate and length."""
    recipe = Path(treadle.init("orders", folder))
    lines = (recipe.parent / "test.jsonl").read_text().splitlines()
    held_out = [json.loads(line) for line in lines[:HELD_OUT_ROWS]]
    return ORDERS | {"recipe": recipe, "eval_data": held_out, "eval_every": 5}


def with_a_spread(folder):
    """Return the settings of a task with levels, where only an exact answer is rewarded.

    Its model has learned on the easiest level to answer in one word.
    """
    common = GRPO | {"lr": 5e-5, "max_tokens": 8}
    warm_up = common | {"algorithm": "sft", "data": spread.rows(16, 0, [0])}
    start = treadle.train(model=MODEL, out=f"{folder}/start", **warm_up)
    return common | {
        "model": start.model_path,
        "data": spread.rows(2000, 1),
        "eval_data": spread.rows(HELD_OUT_ROWS, 2),
        "reward": "exact",
        "steps": 24,
        "eval_every": 4,
    }


def learning_curve(lines):
    """Return a point for each evaluation in a run's metrics."""
    curve = []
    rollouts = 0
    seconds = 0
    for line in lines:
        rollouts += line.get("rollouts", 0)
        seconds += line.get("step_seconds", 0)
        if "eval_reward" in line:
            curve.append(Point(line["eval_reward/exact"], rollouts, round(seconds, 1)))
    return curve


def cost_to_goal(curve, goal):
    """Return what reaching a score took, interpolated between the evaluations around it."""
    for before, after in pairwise(curve):
        if before.score < goal <= after.score:
            share = (goal - before.score) / (after.score - before.score)
            rollouts = before.rollouts + share * (after.rollouts - before.rollouts)
            seconds = before.seconds + share * (after.seconds - before.seconds)
            return {"rollouts": round(rollouts), "seconds": round(seconds)}
    return None


def settings_of(name):
    """Return the settings of a method, or of several that are joined with +."""
    methods = ALGORITHMS | STRATEGIES
    settings = {}
    for part in name.split("+"):
        for key, value in methods[part].items():
            if key in settings:
                settings[key] += f",{value}"
            else:
                settings[key] = value
    return settings


def main():
    """Train with each method and seed, and print a line of JSON for each run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["algorithms", "strategies"])
    parser.add_argument("names", nargs="*", help="by default all; join several with +")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--goal", type=float, required=True, help="a held-out exact match")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.table == "algorithms":
            table = ALGORITHMS
            common = orders(folder)
        else:
            table = STRATEGIES
            common = with_a_spread(folder)
        for name in arguments.names or table:
            for seed in arguments.seeds:
                with tempfile.TemporaryDirectory() as out:
                    run = treadle.train(**common | settings_of(name), seed=seed, out=out)
                    curve = learning_curve(run.metrics)
                to_goal = cost_to_goal(curve, arguments.goal)
                line = {"name": name, "seed": seed, "to_goal": to_goal, "curve": curve}
                print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
