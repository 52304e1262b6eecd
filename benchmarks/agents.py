"""What the gateway adds to a call, what an episode's turns share, and many episodes that wait on tools."""

import argparse
import asyncio
import gzip
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from fixed_settings import GRPO

import treadle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
sys.path.append(str(Path(__file__).parents[1] / "tests"))


def gateway(_):
    """A call through HTTP against `episode.chat`, by turns, with an engine that answers at once."""
    from scripted import play, sampler

    async def task(episode, row):
        import httpx

        messages = [
            {"role": ("user", "assistant")[turn % 2], "content": "word " * 20} for turn in range(9)
        ]
        async with httpx.AsyncClient(
            base_url=episode.base_url, headers={"x-api-key": episode.api_key}
        ) as client:

            async def post(route, **body):
                (await client.post(route, json=body)).raise_for_status()

            ways = {
                "direct": lambda: episode.chat(messages),
                "chat_completions": lambda: post("chat/completions", messages=messages),
                "responses": lambda: post("responses", input=messages),
                "messages": lambda: post("messages", messages=messages),
                "messages_streamed": lambda: post("messages", messages=messages, stream=True),
            }
            times = {name: [] for name in ways}
            for _ in range(200):
                for name, call in ways.items():
                    started = time.perf_counter()
                    await call()
                    times[name].append(1000 * (time.perf_counter() - started))
        direct = median(times.pop("direct"))
        episode.log(
            direct_ms=direct,
            **{f"{name}_adds_ms": median(own) - direct for name, own in times.items()},
        )
        return 1

    return play(sampler(lambda _: "ok", max_calls=1000), task=task).logged


def sharing(_):
    """Eight turns of the real model, through OpenAI's SDK."""
    from runs import episodes

    async def task(episode, row):
        import openai

        client, messages = (
            openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key),
            [],
        )
        for turn in range(8):
            question = f"Step {turn + 1} of 8: name one more thing that is {row['kind']}."
            messages.append({"role": "user", "content": question})
            messages.append(
                (await client.chat.completions.create(model="any", messages=messages))
                .choices[0]
                .message
            )
        return sum(len(message.content) for message in messages[1::2])

    with tempfile.TemporaryDirectory() as folder:
        sizes = GRPO | {
            "steps": 1,
            "prompts_per_step": 1,
            "group_size": 4,
            "max_tokens": 24,
            "lora_rank": 4,
            "processes": 1,
        }
        (line,) = treadle.train(
            model=MODEL, task=task, data=[{"kind": "red"}], out=folder, **sizes
        ).metrics
        apart = sum(
            len(call["context"]) + len(call["tokens"]) - 1
            for e in episodes(folder)
            for call in e["calls"]
        )
    packed = line["packed_tokens"]
    return {
        "one_sample_a_call": apart,
        "trained": packed,
        "times_fewer": apart / packed,
        "gap": line["logprob_gap"],
    }


def waiting(_):
    """512 episodes, each of which calls a tool that takes 20 seconds."""
    from scripted import call, play, sampler

    async def task(episode, row):
        async def wait():
            episode.log(began=time.time())
            await asyncio.sleep(20)
            episode.log(ended=time.time())

        return (await episode.run("go", [wait])).end_reason == "finished"

    model = sampler(lambda context: "" if "<tool_result>" in context else call("wait"))
    played = play(model, 512, task=task, processes=8)
    first_end = min(episode.logged["ended"] for episode in played)
    at_once = sum(episode.logged["began"] < first_end for episode in played)
    return {"waiting_at_once": at_once, "errors": sum(episode.reward != 1 for episode in played)}


def humaneval(arguments):
    """The reference solutions, and programs that must fail, under the `tests` reward."""
    from treadle.tasks.rewards.code import tests

    rows = [
        json.loads(line) for line in gzip.decompress(arguments.humaneval.read_bytes()).splitlines()
    ]

    def passed(solve, rows):
        def score(row):
            return tests(
                solve(row), row["prompt"], test=row["test"], entry_point=row["entry_point"]
            )

        return f"{sum(ThreadPoolExecutor(2).map(score, rows)):.0f} of {len(rows)}"

    quick = {
        "empty": "",
        "exits": "    raise SystemExit(0)",
        "hungry": "    return len(bytearray(2**33))",
    }
    slow = {"loops": "    while True: pass", "forks": "    import os\n    while True: os.fork()"}
    result = {"reference": passed(lambda row: row["canonical_solution"], rows)}
    for name, text in (quick | slow).items():
        result[name] = passed(lambda _, text=text: text, rows if name in quick else rows[:4])
    return result


def main():
    measures = {function.__name__: function for function in (gateway, sharing, waiting, humaneval)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--humaneval", type=Path, help="HumanEval.jsonl.gz")
    arguments = parser.parse_args()
    for name in arguments.measures:
        print(json.dumps({name: measures[name](arguments)}), flush=True)


if __name__ == "__main__":
    main()
