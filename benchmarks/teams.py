"""With the real model: two roles that need each other, the memory of four adapters, merging, and counting."""

import argparse
import itertools
import json
import multiprocessing
import re
import resource
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import fmean

from fixed_settings import GRPO, ORDERS, RELAY, SHAPES

import treadle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = {"lora_rank": 8, "lr": 5e-4}
KINDS = [
    "animals",
    "fruits",
    "colours",
    "cities",
    "tools",
    "sports",
    "jobs",
    "drinks",
    "trees",
    "birds",
]
HELD_OUT_KINDS = ["fish", "games", "metals", "rivers", "toys", "cars"]
WISHES = [
    "Name some {}.",
    "Which {} do you know?",
    "Tell me about {}.",
    "What are good {}?",
    "I need ideas for {}.",
]


def relay(folder, policies):
    """And the trained team's score when the clerk is asked about any of the orders."""
    recipe, started = treadle.init("relay", f"{folder}/relay"), time.perf_counter()
    run = treadle.train(recipe, **RELAY, policies=policies, out=f"{folder}/run")
    seconds, task = time.perf_counter() - started, recipe.with_name("task.py")
    source = task.read_text()
    assert "the {goods[0]}?" in source, "the example has changed, and the control would not differ"
    task.write_text(source.replace("the {goods[0]}?", "the {rng.choice(goods)}?"))
    scores = [
        (line["eval_reward"], line["eval_reward/delivered"])
        for line in run.metrics
        if "eval_reward" in line
    ]
    return {
        "score_and_delivered": scores,
        "seconds": round(seconds),
        "misled": treadle.evaluate(run)["reward/delivered"],
    }


def four_roles(episode, row):
    text = f"Write about the number {row['seed']}."
    for role in "abcd":
        text = f"Go on: {episode.role(role).chat(text).text}"
    return len(set(text))


def _peak(settings, result):
    treadle.train(
        model=MODEL,
        task=four_roles,
        data="seeds:8",
        steps=2,
        prompts_per_step=4,
        max_tokens=12,
        **GRPO,
        **settings,
    )
    result.value = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def memory(folder):
    """The same four roles on one adapter and on four, each in a new process: the peak in GiB, exports included."""
    peaks, spawning = {}, multiprocessing.get_context("spawn")
    for name, policies in {"one": {}, "four": {role: {} for role in "abcd"}}.items():
        # Equal packs, since one policy would otherwise learn from all four roles in a larger one.
        settings = {
            "policies": policies,
            "lora_rank": 16,
            "pack_tokens": 512,
            "inline": True,
            "out": f"{folder}/{name}",
        }
        process = spawning.Process(target=_peak, args=(settings, peak := spawning.Value("d")))
        process.start()
        process.join()
        assert process.exitcode == 0
        peaks[name] = peak.value
    return peaks | {"ratio": peaks["four"] / peaks["one"]}


def listed(completion):
    """Distinct single words between commas, of five."""
    return min(5, len(set(re.findall(r"(\w+),", completion.lower())))) / 5


def merge(folder):
    """One task wants a single word, and the other a list."""
    recipe = treadle.init("orders", f"{folder}/orders")
    prompts = [
        wish.format(kind) for kind, wish in itertools.product(KINDS + HELD_OUT_KINDS, WISHES)
    ]
    questions = list(map(json.loads, recipe.with_name("test.jsonl").read_text().splitlines()[:100]))
    tasks = {
        "orders": {"data": questions, "reward": "exact"},
        "lists": {"data": prompts[50:], "reward": listed},
    }
    orders = ORDERS | {"eval_data": None, "steps": 30}
    lists = GRPO | {
        "model": MODEL,
        "data": prompts[:50],
        "reward": listed,
        "steps": 20,
        "max_tokens": 12,
        "lr": 5e-5,
    }
    runs = {
        "orders": treadle.train(recipe, **orders, out=f"{folder}/a").model_path,
        "lists": treadle.train(**lists, out=f"{folder}/b").model_path,
    }
    merged = {
        how: treadle.merge(list(runs.values()), Path(folder, how), method=how)
        for how in ("average", "ram")
    }
    return {
        name: {
            task: treadle.evaluate(model, max_tokens=12, **own)["reward"]
            for task, own in tasks.items()
        }
        for name, model in {"base": MODEL, **runs, **merged}.items()
    }


def shapes(folder):
    """And which answers were right, since one constant answer would gain a little too."""
    recipe, started = treadle.init("shapes", f"{folder}/shapes"), time.perf_counter()
    run = treadle.train(recipe, **SHAPES, out=f"{folder}/run")
    seconds, gaps = time.perf_counter() - started, [line["logprob_gap"] for line in run.metrics[1:]]
    with closing(sqlite3.connect(run.path / "episodes.db")) as database:
        last = database.execute(
            "SELECT completion, reward FROM episodes WHERE split = 'eval' AND step"
        ).fetchall()
    return {
        "accuracy": [line["eval_reward"] for line in run.metrics if "eval_reward" in line],
        "seconds": round(seconds),
        "logprob_gap": {"mean": fmean(gaps), "largest": max(gaps)},
        "right_answers": Counter(text for text, reward in last if reward),
    }


MEASURES = {
    "shared": lambda folder: relay(folder, {}),
    "adapters": lambda folder: relay(folder, {"clerk": ADAPTER, "courier": ADAPTER}),
    "memory": memory,
    "merge": merge,
    "shapes": shapes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    for name in parser.parse_args().measures:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({name: MEASURES[name](scratch)}), flush=True)
