"""Solve, run and refine: the model writes a line of Python, sees what it does, and tries again."""

import asyncio
import json
import random
import sys

import treadle

ATTEMPTS = 2
COST_OF_A_RETRY = 0.2
SUMMARIES = {"the sum of": sum, "the largest of": max, "the smallest of": min}
PARTS = {
    "the first {} items of xs": lambda xs, count: xs[:count],
    "the last {} items of xs": lambda xs, count: xs[-count:],
}
INSTRUCTIONS = [
    {"role": "system", "content": "xs is a list. Reply with one Python expression only."},
    {"role": "user", "content": "Compute the first 3 items of xs, sorted."},
    {"role": "assistant", "content": "sort(xs[:3])"},
    {"role": "user", "content": "That gave NameError. Try again."},
    {"role": "assistant", "content": "sorted(xs[:3])"},
]
# This prints a line for each list. It never sees the right results.
PROGRAM = """
import json, sys
expression, lists = json.load(sys.stdin)
for xs in lists:
    try:
        print(repr(eval(expression)))
    except Exception as error:
        print(type(error).__name__)
"""


def run(expression: str, lists: list[list[int]]) -> list[str]:
    """Evaluate an expression on each list in the sandbox, and return the lines that it gave."""
    with treadle.Sandbox() as sandbox:
        command = [sys.executable, "-S", "-c", PROGRAM]
        return sandbox.run(command, stdin=json.dumps([expression, lists])).output.splitlines()


def report_on(results: list[str], expected: list[str]) -> str:
    """Tell the model of the first test that failed."""
    for result, right in zip(results, expected, strict=False):
        if result != right:
            return f"That gave {result:.20}. Try again."
    return "That did not finish. Try again."


async def play(episode: treadle.Episode, row: dict) -> dict:
    """Reward an expression that passes every test. Evaluations ask about other numbers of items."""
    rng = random.Random(row["seed"])
    summary = rng.choice(list(SUMMARIES))
    part = rng.choice(list(PARTS))
    count = rng.randint(2, 40) if episode.training else rng.randint(41, 60)
    lists = [rng.sample(range(1000), 70) for _ in range(20)]
    expected = [repr(SUMMARIES[summary](PARTS[part](xs, count))) for xs in lists]

    messages = INSTRUCTIONS
    request = f"Compute {summary} {part.format(count)}."
    for retries in range(ATTEMPTS):
        reply = await episode.chat([*messages, {"role": "user", "content": request}], stop="\n")
        results = await asyncio.to_thread(run, reply.text, lists)
        if results == expected:
            return {"score": 1 - COST_OF_A_RETRY * retries, "solved": True}
        messages = reply.messages
        request = report_on(results, expected)
    return {"score": 0, "solved": False}
