"""Remote workers on an emulated network with round trips of 100 ms, and a large pool by simulation."""

import argparse
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from networks import network

import treadle
from treadle.remote.broadcast import ancestors
from treadle.remote.capacity import Demand, Machine, cheapest, price_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_pool import Simulation

PACED, MBIT = Path(__file__).with_name("paced.py"), 20


def paced(folder, role, workers, *, relays=True, **given):
    """One coordinator and its workers, each on a host of its own."""
    with network() as net, tempfile.TemporaryDirectory(dir=folder) as homes:

        def start(host, role, home, **given):
            command = sys.executable, PACED, role, f"{homes}/{home}", json.dumps(given)
            return net.start(host, *command, stdout=subprocess.PIPE)

        host, address = net.host(MBIT)
        coordinator = start(host, role, "run", address=address, workers=len(workers), **given)
        for number, own in enumerate(workers):
            host, own_address = net.host(MBIT)
            relay = f"{own_address}:7001" if relays else None
            start(host, "worker", number, address=address, name=f"w{number}", relay=relay, **own)
        return json.loads(coordinator.communicate(timeout=600)[0])


def broadcast(folder):
    """Of 16 MB, twice, since connections start cold."""
    for name, count, relays in (
        ("one receiver", 1, False),
        ("eight that relay", 8, True),
        ("eight from the origin", 8, False),
    ):
        yield {
            name: paced(
                folder, "broadcaster", [{}] * count, relays=relays, megabytes=16, versions=2
            )
        }


def planned(demand, workers):
    pool = [{"name": "w", "price": 0, "mbit": MBIT, "relay": True} | own for own in workers]
    metrics = dict(
        zip(
            ("learner_seconds", "prompts_per_step", "staleness", "publish_every"),
            demand,
            strict=False,
        )
    )
    return treadle.plan(
        pool=pool, group_size=1, update_mb=demand[4] / 8, uplink_mbit=MBIT, **metrics
    )


def regimes(folder):
    """The plan has only the nominal figures: seconds and rows a step, staleness, period, megabits; and speeds."""
    for name, demand, speeds in (
        ("short of workers", (2, 16, 2, 1, 4), [0.5, 1, 1, 1.5]),
        ("short of bandwidth", (2, 16, 1, 1, 80), [3, 3, 4, 4]),
        ("well supplied", (2, 16, 3, 2, 8), [3, 3, 4, 4]),
    ):
        workers = [{"speed": speed} for speed in speeds]
        measured = paced(folder, "trainer", workers, demand=demand, steps=10, warm_up=4)
        yield {
            name: {
                "planned": planned(demand, workers)["utilisation"],
                "measured": measured["utilisation"],
            }
        }


def cost(folder):
    """12 rows a second where 8 are needed. Speeds are alike, and prices run from spot to on demand."""
    prices, given = (
        (0.4, 0.4, 0.5, 0.6, 0.9, 1.2, 2.0, 2.5),
        {"demand": (4, 32, 2, 1, 4), "steps": 10, "warm_up": 4},
    )
    every = paced(
        folder, "trainer", [{"speed": 1.5}] * len(prices), **given
    )  # without a price, none is parked
    yield {"every worker": every | {"cost_a_step": sum(prices) * every["step_seconds"] / 3600}}
    yield {
        "by cost": paced(
            folder, "trainer", [{"speed": 1.5, "price": price} for price in prices], **given
        )
    }


def thousand(_):
    """An 8B model, whose 16 GB change by 1% a step. A download is its size over the link, plus a second a relay."""
    rng, names = random.Random(0), list(map(str, range(1000)))
    kinds = [
        (0.02, 0.25, 100),
        (0.04, 0.4, 300),
        (0.08, 1.1, 500),
        (0.2, 3.0, 1000),
    ]  # rows a second, price, Mbit/s
    machines = []
    for name in names:
        (speed, price, mbit), hops = (
            rng.choice(kinds),
            max(len(ancestors(name, names, [], own)) for own in (0, 1)),
        )
        delay = 8 * 160 / mbit + hops
        machines.append(
            Machine(name, speed * rng.uniform(0.8, 1.2), price * rng.uniform(0.6, 1.6), delay)
        )
    demand = Demand(60, 3500, 3)
    chosen = cheapest(demand, machines, 0.1)
    supply = sum(own.speed for own in machines) * demand.learner_seconds / demand.rows
    plan = {
        "workers": len(chosen),
        "step_seconds": demand.pace(chosen),
        "cost_a_step": price_of(chosen) / 60,
    }
    yield {"supply": supply, "planned": plan}
    for name, pool in (
        ("every worker", [own._replace(price=0) for own in machines]),
        ("by cost", machines),
    ):
        run = Simulation(demand, pool, pause=5, spread=0.5).run(24)
        seconds, spent = run.metrics(12)
        active = sum(worker.is_active for worker in run.dispatcher.present)
        metrics = {
            "step_seconds": seconds,
            "cost_a_step": spent or price_of(machines) * seconds / 3600,
        }
        yield {name: metrics | {"workers": active, "dropped": run.dropped}}


def quickstart(folder, *given):
    """The real model and commands, with two workers that relay, on links of 50 Mbit/s."""
    recipe = treadle.init("orders", f"{folder}/orders")
    worker = (sys.executable, "-m", "treadle", "worker")
    started = time.monotonic()
    with network() as net:
        host, address = net.host(50)
        flags = ("--listen", f"{address}:7000", "--plain-http", "--out", f"{folder}/run", *given)
        train = (
            sys.executable,
            Path(__file__).with_name("bfloat16.py"),
            "train",
            recipe,
            "--dtype",
            "bfloat16",
        )
        coordinator, workers = net.start(host, *train, *flags, stdout=sys.stderr), []
        for host, own in (net.host(50) for _ in range(2)):
            flags = (
                "--plain-http",
                "--relay",
                f"{own}:7001",
                "--threads",
                1,
                "--cache",
                f"{folder}/cache",
            )
            workers.append(
                net.start(
                    host, *worker, "--join", f"http://{address}:7000", *flags, stdout=sys.stderr
                )
            )
        codes = [coordinator.wait(1800), *(own.wait(30) for own in workers)]
    first, *lines = treadle.Run(Path(folder, "run")).metrics
    summed = ("step_seconds", "learn_seconds", "verify_seconds", "sent_bytes")
    yield {key: sum(line.get(key, 0) for line in lines) for key in summed} | {
        "exact": [first["eval_reward/exact"], lines[-1]["eval_reward/exact"]],
        "verify_distance": max(line.get("verify_distance", 0) for line in lines),
        "seconds": round(time.monotonic() - started),
        "exit_codes": codes,
    }


MEASURES = {
    measure.__name__: measure for measure in (broadcast, regimes, cost, thousand, quickstart)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--folder", help="keeps the quickstart's run")
    os.environ |= {
        "TREADLE_TOKEN": secrets.token_hex(),
        "HF_HUB_OFFLINE": "1",
    }  # the model must be cached
    arguments, flags = (
        parser.parse_known_args()
    )  # the others are for the quickstart's run, such as --verify
    for measure in arguments.measures:
        with tempfile.TemporaryDirectory() as scratch:
            for line in MEASURES[measure](arguments.folder or scratch, *flags):
                print(json.dumps(line), flush=True)
