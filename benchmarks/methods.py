"""Compare algorithms on the quickstart, or strategies on rows with a spread of difficulty, with the real model."""

import argparse
import json
import tempfile
from itertools import accumulate, pairwise
from pathlib import Path

import spread

import treadle
from treadle.lm.presets import PRESETS
from treadle.lm.strategies.tables import TABLES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_ROWS = 100
ALGORITHMS = {name: {"algorithm": name} for name in PRESETS if name not in ("sft", "distill")}
ALGORITHMS["sao"] |= {"group_size": 1, "prompts_per_step": 64}  # as many rollouts as the others
STRATEGIES = {"grpo": {}} | {name: {key: name} for key, table in TABLES.items() for name in table}


def orders(folder):
    recipe = Path(treadle.init("orders", folder))
    held_out = map(
        json.loads, (recipe.parent / "test.jsonl").read_text().splitlines()[:HELD_OUT_ROWS]
    )
    return {"recipe": recipe, "eval_data": list(held_out), "eval_every": 5}


def with_a_spread(folder):
    """From a model that has learned to answer in one word, on the easiest level. Only an exact answer is rewarded."""
    common = {"lr": 5e-5, "max_tokens": 8}
    start = treadle.train(
        model=MODEL, data=spread.rows(16, 0, [0]), algorithm="sft", out=f"{folder}/start", **common
    )
    rows = {"data": spread.rows(2000, 1), "eval_data": spread.rows(HELD_OUT_ROWS, 2)}
    return {
        "model": start.model_path,
        "reward": "exact",
        "steps": 24,
        "eval_every": 4,
        **rows,
        **common,
    }


def summary(lines, goal):
    """Rollouts and seconds are those of training. The goal's are interpolated between the evaluations around it."""
    rollouts, seconds = (
        accumulate([line.get(key, 0) for line in lines]) for key in ("rollouts", "step_seconds")
    )
    curve = [
        (line["eval_reward/exact"], n, round(s, 1))
        for line, n, s in zip(lines, rollouts, seconds, strict=True)
        if "eval_reward" in line
    ]
    for (before, *spent), (after, *spent_after) in pairwise(curve):
        if after >= goal > before:
            share = (goal - before) / (after - before)
            n, s = (round(a + share * (b - a)) for a, b in zip(spent, spent_after, strict=True))
            return {"to_goal": {"rollouts": n, "seconds": s}, "curve": curve}
    return {"to_goal": None, "curve": curve}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["algorithms", "strategies"])
    parser.add_argument("names", nargs="*", help="by default all; join several with +")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--goal", type=float, required=True, help="a held-out exact match")
    arguments = parser.parse_args()
    table, task = (
        (ALGORITHMS, orders) if arguments.table == "algorithms" else (STRATEGIES, with_a_spread)
    )
    with tempfile.TemporaryDirectory() as folder:
        common = task(folder)
        for name in arguments.names or table:
            settings = {}
            for key, value in (
                item for part in name.split("+") for item in (ALGORITHMS | STRATEGIES)[part].items()
            ):
                settings[key] = f"{settings[key]},{value}" if key in settings else value
            for seed in arguments.seeds:
                with tempfile.TemporaryDirectory() as out:
                    lines = treadle.train(**common | settings, seed=seed, out=out).metrics
                print(
                    json.dumps({"name": name, "seed": seed} | summary(lines, arguments.goal)),
                    flush=True,
                )


if __name__ == "__main__":
    main()
