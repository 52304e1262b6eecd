"""Train a tiny model on a local Ray cluster, break that again and again, and check the result."""

import argparse
import hashlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import tomli_w
from fixed_settings import GRPO

import treadle

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import runs
import tiny
import warm
import warm_ray
from nodes import descendants, eventually, kill, local_cluster, processes_of_runs

NODES = 3
CPUS = 2  # on each node
ROWS = 11
STALENESS = 2
FAULTS = [
    "kill_worker",
    "pause_worker",
    "remove_node",
    "kill_rank",
    "kill_driver",
    "corrupt_chunks",
]
OVERLAPPING = 0.25  # the share of faults that strike before the run has recovered from the last
RECIPE = GRPO | {
    "model": "model",
    "data": "rows.jsonl",
    "reward": "reward.py:reward",
    "prompts_per_step": 3,
    "group_size": 4,
    "max_tokens": 8,
    "lr": 2e-5,  # in bfloat16, so that versions travel as deltas
    "dtype": "bfloat16",
    "device": "cpu",
    "staleness": STALENESS,
    "learners": 2,
    "checkpoint_every": 2,
    "keep_episodes": 10**7,
    "cluster": {"timeout": 15, "worker_cpus": 1, "learner_cpus": 1, "start_timeout": 120},
}
REWARD = """import asyncio, random, zlib

async def reward(completion):
    await asyncio.sleep(random.expovariate(10))
    return zlib.crc32(completion.encode()) % 100  # never learned, so every step has a gradient
"""


class Chaos:
    def __init__(self, folder, nodes, rng, deterministic, forked):
        self.folder = folder
        self.nodes = nodes
        self.rng = rng
        self.deterministic = deterministic
        self.forked = forked
        self.run = treadle.Run(folder / "run")
        self.start_driver()

    def start_driver(self, steps=10**6):
        ranks = 2 if self.deterministic else self.rng.choice([1, 2])
        flags = [
            f"--steps={steps}",
            f"--learners={ranks}",
            "--workers=2",
            "--max-workers=3",
            "--resume",
        ]
        command = [
            "-m",
            "treadle",
            "train",
            "recipe.toml",
            "--out=run",
            f"--ray={self.nodes.address}",
        ]
        options = {"cwd": self.folder, "stdout": sys.stderr}
        if self.forked:
            self.driver = warm.Popen(command + flags, **options)
        else:
            self.driver = subprocess.Popen([sys.executable, *command, *flags], **options)

    def wait_for_a_new_step(self):
        steps = len(self.run.metrics)
        assert eventually(
            lambda: len(self.run.metrics) > steps or self.driver.poll() is not None, 300
        ), "it hangs"
        assert self.driver.poll() is None, "the run gave up"

    def one(self, role):
        return self.rng.choice(eventually(lambda: descendants(f"ray::Treadle{role}")))

    def kill_worker(self):
        kill(self.one("Worker"))

    def kill_rank(self):
        kill(self.one("Learner"))

    def pause_worker(self):
        """Freeze a worker, for a moment or for good."""
        with suppress(psutil.NoSuchProcess):
            worker = self.one("Worker")
            worker.suspend()
            if self.rng.random() < 0.5:
                time.sleep(self.rng.uniform(1, 5))
                worker.resume()

    def remove_node(self):
        self.nodes.remove(self.rng.choice(self.nodes.added))
        self.nodes.add(CPUS)

    def kill_driver(self):
        self.driver.kill()
        self.driver.wait()
        self.assert_nothing_is_left()
        self.start_driver()

    def corrupt_chunks(self):
        """Plant each blob on every node with a flipped bit, until a worker replaces one."""
        planted = set()

        def plant():
            blobs = list(self.nodes.scratch.glob("treadle-*/*.blob"))
            for blob in blobs:
                with suppress(FileNotFoundError):
                    data = bytearray(blob.read_bytes())
                    if hashlib.sha256(data).hexdigest() != blob.stem:
                        continue
                    if blob in planted:
                        return True
                    data[self.rng.randrange(len(data))] ^= 1
                    for node in {other.parent for other in blobs}:
                        (node / blob.name).write_bytes(data)
                        planted.add(node / blob.name)
            return False

        assert eventually(plant, 300), "no worker replaced a corrupted blob"

    def assert_nothing_is_left(self):
        assert eventually(lambda: not processes_of_runs(), 90), (
            f"left behind: {processes_of_runs()}"
        )

    def finish(self):
        self.wait_for_a_new_step()
        self.driver.terminate()
        assert self.driver.wait(300) == 143
        steps = len(self.run.metrics) + 3
        self.start_driver(steps)
        assert self.driver.wait(300) == 0
        self.assert_nothing_is_left()
        return steps


def write_inputs(folder, deterministic):
    tiny.save(folder / "model")
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"row {row}"}) + "\n" for row in range(ROWS))
    )
    (folder / "reward.py").write_text(REWARD)
    (folder / "recipe.toml").write_text(tomli_w.dumps(RECIPE | {"deterministic": deterministic}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--deterministic", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--forked",
        action="store_true",
        help="fork the drivers and actors from a process that has imported torch, which is quicker",
    )
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    started = time.monotonic()
    faults = (FAULTS * arguments.faults)[: arguments.faults]
    rng.shuffle(faults)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, arguments.deterministic)
        forking = warm_ray.forked_workers() if arguments.forked else nullcontext()
        with forking, local_cluster() as nodes:
            for _ in range(NODES):
                nodes.add(CPUS)
            chaos = Chaos(folder, nodes, rng, arguments.deterministic, arguments.forked)
            for number, fault in enumerate(faults):
                if not number or rng.random() > OVERLAPPING:
                    chaos.wait_for_a_new_step()
                time.sleep(rng.random())
                print(
                    f"*** fault {number + 1} at {time.monotonic() - started:.0f} s: {fault}",
                    file=sys.stderr,
                )
                getattr(chaos, fault)()
            steps = chaos.finish()

        runs.assert_nothing_lost_or_repeated(chaos.run, ROWS)
        trained = [
            episode for episode in runs.episodes(chaos.run) if episode["advantage"] is not None
        ]
        assert len(trained) == steps * RECIPE["prompts_per_step"] * RECIPE["group_size"]
        assert max(map(runs.staleness, trained)) <= STALENESS
        if arguments.deterministic:
            undisturbed = treadle.train(
                folder / "recipe.toml", steps=steps, out=folder / "undisturbed"
            )
            assert runs.same_checkpoints(chaos.run, undisturbed)
            assert runs.same_weights(chaos.run, undisturbed)
            assert sum(bool(line["grad_norm"]) for line in undisturbed.metrics) > steps / 2
        result = {"faults": Counter(faults), "steps": steps}
        result["dropped_as_stale"] = sum(line.get("dropped/stale", 0) for line in chaos.run.metrics)
    print(json.dumps(result | {"seconds": round(time.monotonic() - started)}))


if __name__ == "__main__":
    main()
