"""Writes the runs of format 1 that hold episodes outside of the buffer, and every kind of plan.

It was run once, with the code of release 1.0, in the folder that `make_runs.py` had written.
"""

import json
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
from make_runs import LANGUAGE, ROWS, TEAM

import treadle

PORT = "8766"
SERVING = "--learn --lora-rank 2 --prompts-per-step 2 --lr 0.01 --dtype float32 --steps 1"


def make_team():
    """The second policy wants more rows than the run gives it, so they wait in its queue."""
    policies = {"second": {"lora_rank": 2, "prompts_per_step": 4}}
    settings = TEAM | {"eval_data": None, "policies": policies, "steps": 9}
    treadle.train(**settings, on_step=lambda line: line["step"] == 1, out="runs/waiting-team")


def make_plans():
    """Between them, the plans of these two hold the fields that the run `strategies` lacks."""
    help_for_rows = {"rubric": ["use 1", "use 2"], "solution": "1 2 3 4"}
    lines = [json.dumps(row | help_for_rows) + "\n" for row in ROWS]
    Path("helped-rows.jsonl").write_text("".join(lines))
    common = LANGUAGE | {"data": "helped-rows.jsonl", "eval_data": None, "lora_rank": 2}
    common |= {"staleness": 1, "steps": 40, "pass_threshold": 0.2}
    runs = {
        "hints": {"sampling": "ruscarl,ar3po,e3_temperature", "supervise": "entropulse"},
        "leads": {"sampling": "g2rpo_a"},
    }
    for name, strategies in runs.items():
        treadle.train(
            **common, **strategies, on_step=lambda line: line["step"] == 3, out=f"runs/{name}"
        )


def make_traffic():
    """Of five replies, two are learned from, two are rewarded too late, and one has no reward."""
    command = [sys.executable, "-m", "treadle", "serve", "base", "--out", "runs/traffic"]
    client = httpx.Client(base_url=f"http://127.0.0.1:{PORT}/v1", timeout=60)
    server = subprocess.Popen([*command, "--port", PORT, *SERVING.split()])
    try:
        ids = [ask(client, row["prompt"]) for row in ROWS[:5]]
        for reward, reply_id in enumerate(ids[:2]):
            client.post("rewards", json={"id": reply_id, "reward": reward}).raise_for_status()
        server.wait(60)
    finally:
        server.kill()
    # The server has ended with its one step, so these are stored as it would have stored them.
    with closing(sqlite3.connect("runs/traffic/traffic.db", isolation_level=None)) as database:
        for reward, reply_id in enumerate(ids[2:4]):
            database.execute("UPDATE replies SET reward = ? WHERE id = ?", (reward, reply_id))


def ask(client, prompt):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 6}
    for _ in range(60):
        with suppress(httpx.ConnectError):
            response = client.post("chat/completions", json=body)
            if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                return response.raise_for_status().json()["id"]
        time.sleep(1)
    raise TimeoutError("the server has not started")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    make_team()
    make_plans()
    make_traffic()
