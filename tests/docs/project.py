"""The files that the manual takes its reader to have, and tiny models under the names of real ones."""

import csv
import json
import random
import re
from pathlib import Path

import pyarrow as pa
import tiny
import tomli_w
from docs.manual import ROOT, blocks
from PIL import Image
from pyarrow import parquet

import treadle

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = {
    "model": SMALL,
    "data": "train.jsonl",
    "reward": "rewards.py:length",
    "max_tokens": 6,
    "steps": 2,
}
ROWS = [
    {"prompt": f"say {a}", "question": f"{a}?", "answer": a, "difficulty": "hard", "table": "a,b"}
    for a in "abcdefgh"
]
# What the snippets use without defining it.
GIVEN = """
import openai
import treadle

WEIGHTS, search = {1: 2.5}, treadle.search_tool(["a b", "c d"])
score = lambda text, row: float(len(text))


async def my_agent(client, model, question):
    reply = await client.chat.completions.create(model=model, messages=[{"role": "user", "content": question}])
    return reply.choices[0].message.content
"""
CODE = {
    "rewards.py": "import zlib\nlength = lambda completion: zlib.crc32(completion.encode()) % 8 / 8\n",
    "judge.py": "def solved(completion):\n    return float(len(completion))\n",
    "mine.py": "def my_loss(logprobs, advantages):\n    return -advantages * logprobs\n",
    "controller.py": "def act(observation):\n    return [-observation[2] / 4]\n",
    "noise.py": "from gymnasium import Wrapper as AddNoise\n",
    "task.py": """
async def play(episode, row):
    return sum([len((await episode.role(role).chat(row["question"])).text) for role in ("solver", "verifier")])
""",
    "agent.py": """
import json, os, sys, urllib.request as web
body = json.dumps({"messages": [{"role": "user", "content": sys.argv[2]}]}).encode()
key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
print(web.urlopen(web.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)).read())
""",
    "arm.py": "import gymnasium\n\ndef Arm():\n    return gymnasium.make('Pendulum-v1', max_episode_steps=2)\n",
    "robot.py": """
from gymnasium import make, spaces, wrappers

def Walker():
    env = make("Pendulum-v1", max_episode_steps=9)
    both = spaces.Dict(joints=env.observation_space, terrain=env.observation_space)
    return wrappers.TransformObservation(env, lambda seen: {"joints": seen, "terrain": -seen}, both)
""",
}


def make():
    """In the working folder."""
    for name in (SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct", "Qwen/Qwen2-7B-Instruct"):
        tiny.model(vocab_size=258, max_position_embeddings=4096).save_pretrained(name)
        tiny.byte_tokenizer().save_pretrained(name)
    # Only matrices whose inputs are a multiple of 64 are quantised.
    wide = tiny.model(vocab_size=258, max_position_embeddings=8192, hidden_size=64)
    wide.save_pretrained("Qwen/Qwen3-8B")
    tiny.byte_tokenizer().save_pretrained("Qwen/Qwen3-8B")
    tiny.save_seeing("HuggingFaceTB/SmolVLM-256M-Instruct")
    for name, code in CODE.items():
        Path(name).write_text(code)
    for name in ("train", "test", "transcripts"):
        rows = [row | {"prompt": row["prompt"] + "?"} for row in ROWS] if name == "test" else ROWS
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        parquet.write_table(pa.Table.from_pylist(rows), f"{name}.parquet")
        write_table(f"{name}.csv", rows[0], [row.values() for row in rows])
    plain_rows = [{"prompt": row["prompt"], "answer": row["answer"]} for row in ROWS]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in plain_rows))
    Path("pictures").mkdir()
    Image.new("RGB", (20, 20), "red").save("pictures/1.png")
    Path("recipe.toml").write_text(tomli_w.dumps(RECIPE | {"eval_data": "test.jsonl"}))
    Path("pool.csv").write_text(dict(blocks(ROOT / "docs/remote-workers.md"))["csv"])
    Path("tickets.csv").write_text(dict(blocks(ROOT / "docs/tables.md"))["csv"])
    offline = dict(blocks(ROOT / "docs/offline-rl.md"))
    Path("historian.csv").write_text(offline["csv"])
    Path("plant.toml").write_text(offline["toml"])
    header, chance = (
        dict(blocks(ROOT / "docs/offline-data.md"))["csv"].split()[0].split(","),
        random.Random(0),
    )
    write_table(
        "plant.csv",
        ["observation", *header],
        [[*(chance.random() for _ in range(5)), 0, int(n % 9 == 8)] for n in range(36)],
    )


def write_table(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def catch_up(text):
    """Do what other pages did, and this one builds on."""
    if "orders/" in text and "treadle init orders" not in text:
        cut_short(treadle.init("orders").parent)
    for name in {*re.findall(r"runs/(first|sums|lookup)", text)} - {
        *re.findall(r"--out runs/(\w+)", text)
    }:
        treadle.train("recipe.toml", out=f"runs/{name}", inline=True)
    if "export runs/lora" in text:
        treadle.train("recipe.toml", out="runs/lora", lora_rank=2, inline=True)
    if "runs/pendulum" in text:
        treadle.train(env="Pendulum-v1", max_episode_steps=5, out="runs/pendulum")
    if "demonstrations --" in text:
        treadle.evaluate("controller.py:act", env="arm.py:Arm", record="demonstrations")


def cut_short(example):
    for rows in Path(example).glob("*.jsonl"):
        rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:8]))
