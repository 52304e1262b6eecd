"""Remote workers on an emulated network with round trips of 100 ms, and a simulated large pool."""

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

from fixed_settings import ORDERS, as_flags
from networks import network

import treadle
from treadle.remote.broadcast import ancestors
from treadle.remote.capacity import Demand, Machine, cheapest, price_of, total_speed

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_pool import Simulation

PACED = Path(__file__).with_name("paced.py")
MBIT = 20  # a second, on each host's link


def paced(folder, role, workers, *, relays=True, **arguments):
    """Run a coordinator and its workers, each on a host of its own, and return what it measured."""
    with network() as net, tempfile.TemporaryDirectory(dir=folder) as homes:

        def start(host, role, home, **arguments):
            command = sys.executable, PACED, role, f"{homes}/{home}", json.dumps(arguments)
            return net.start(host, *command, stdout=subprocess.PIPE)

        host, address = net.host(MBIT)
        coordinator = start(host, role, "run", address=address, workers=len(workers), **arguments)
        for number, settings in enumerate(workers):
            host, worker_address = net.host(MBIT)
            relay = f"{worker_address}:7001" if relays else None
            name = f"w{number}"
            start(host, "worker", number, address=address, name=name, relay=relay, **settings)
        output, _ = coordinator.communicate(timeout=600)
        return json.loads(output)


def broadcast(folder):
    """Send 16 MB to all workers. That is done twice, since connections start cold."""
    for name, count, relays in (
        ("one receiver", 1, False),
        ("eight that relay", 8, True),
        ("eight from the origin", 8, False),
    ):
        workers = [{}] * count
        measured = paced(folder, "broadcaster", workers, relays=relays, megabytes=16, versions=2)
        yield {name: measured}


def planned(demand, workers):
    """Return the plan for the nominal numbers alone."""
    learner_seconds, rows, staleness, publish_every, megabits = demand
    defaults = {"name": "w", "price": 0, "mbit": MBIT, "relay": True}
    return treadle.plan(
        pool=[defaults | settings for settings in workers],
        learner_seconds=learner_seconds,
        prompts_per_step=rows,
        group_size=1,
        staleness=staleness,
        publish_every=publish_every,
        update_mb=megabits / 8,
        uplink_mbit=MBIT,
    )


def regimes(folder):
    """Set the learner's planned utilisation beside the measured one."""
    # A demand is the learner's seconds, the rows, the staleness, the period and the megabits.
    for name, demand, speeds in (
        ("short of workers", (2, 16, 2, 1, 4), [0.5, 1, 1, 1.5]),
        ("short of bandwidth", (2, 16, 1, 1, 80), [3, 3, 4, 4]),
        ("well supplied", (2, 16, 3, 2, 8), [3, 3, 4, 4]),
    ):
        workers = [{"speed": speed} for speed in speeds]
        measured = paced(folder, "trainer", workers, demand=demand, steps=10, warm_up=4)
        plan = planned(demand, workers)
        yield {name: {"planned": plan["utilisation"], "measured": measured["utilisation"]}}


def cost(folder):
    """Offer 12 rows a second where 8 are needed, at prices that run from spot to on demand."""
    prices = (0.4, 0.4, 0.5, 0.6, 0.9, 1.2, 2.0, 2.5)
    arguments = {"demand": (4, 32, 2, 1, 4), "steps": 10, "warm_up": 4}

    # Without a price, no worker is parked.
    unpriced = [{"speed": 1.5}] * len(prices)
    measured = paced(folder, "trainer", unpriced, **arguments)
    measured["cost_a_step"] = sum(prices) * measured["step_seconds"] / 3600
    yield {"every worker": measured}

    priced = [{"speed": 1.5, "price": price} for price in prices]
    yield {"by cost": paced(folder, "trainer", priced, **arguments)}


def thousand_machines():
    """Return workers for an 8B model, whose 16 GB change by 1% a step."""
    rng = random.Random(0)
    names = [str(number) for number in range(1000)]
    # Each kind has its rows a second, its price and its Mbit/s.
    kinds = [(0.02, 0.25, 100), (0.04, 0.4, 300), (0.08, 1.1, 500), (0.2, 3.0, 1000)]
    machines = []
    for name in names:
        speed, price, mbit = rng.choice(kinds)
        speed *= rng.uniform(0.8, 1.2)
        price *= rng.uniform(0.6, 1.6)
        # A download takes its size over the link, and a second for each relay on the way.
        hops = max(len(ancestors(name, names, [], stripe)) for stripe in (0, 1))
        machines.append(Machine(name, speed, price, delay=8 * 160 / mbit + hops))
    return machines


def thousand(_):
    """Simulate a thousand workers: all of them active, and only the cheapest that suffice."""
    machines = thousand_machines()
    demand = Demand(learner_seconds=60, rows=3500, staleness=3)
    chosen = cheapest(demand, machines, 0.1)
    plan = {
        "workers": len(chosen),
        "step_seconds": demand.pace(chosen),
        "cost_a_step": price_of(chosen) / 60,
    }
    yield {"supply": total_speed(machines) * demand.learner_seconds / demand.rows, "planned": plan}

    unpriced = [machine._replace(price=0) for machine in machines]
    for name, pool in (("every worker", unpriced), ("by cost", machines)):
        run = Simulation(demand, pool, pause=5, spread=0.5).run(24)
        seconds, spent = run.metrics(12)
        if pool is unpriced:
            spent = price_of(machines) * seconds / 3600
        active = [worker for worker in run.dispatcher.present if worker.is_active]
        metrics = {"step_seconds": seconds, "cost_a_step": spent}
        yield {name: metrics | {"workers": len(active), "dropped": run.dropped}}


def quickstart(folder, *extra_flags):
    """Train the real model with the real commands, on two workers that relay at 50 Mbit/s."""
    recipe = treadle.init("orders", f"{folder}/orders")
    started = time.monotonic()
    with network() as net:
        host, address = net.host(50)
        command = [sys.executable, Path(__file__).with_name("bfloat16.py"), "train", recipe]
        command += ["--dtype", "bfloat16", "--listen", f"{address}:7000", "--plain-http"]
        command += ["--out", f"{folder}/run", *as_flags(ORDERS), *extra_flags]
        coordinator = net.start(host, *command, stdout=sys.stderr)

        workers = []
        for _ in range(2):
            host, worker_address = net.host(50)
            command = [sys.executable, "-m", "treadle", "worker"]
            command += ["--join", f"http://{address}:7000", "--plain-http"]
            command += ["--relay", f"{worker_address}:7001", "--threads", 1]
            command += ["--cache", f"{folder}/cache"]
            workers.append(net.start(host, *command, stdout=sys.stderr))
        exit_codes = [coordinator.wait(1800), *(worker.wait(30) for worker in workers)]

    first, *lines = treadle.Run(Path(folder, "run")).metrics
    totals = {}
    for key in ("step_seconds", "learn_seconds", "verify_seconds", "sent_bytes"):
        totals[key] = sum(line.get(key, 0) for line in lines)
    yield totals | {
        "exact": [first["eval_reward/exact"], lines[-1]["eval_reward/exact"]],
        "verify_distance": max(line.get("verify_distance", 0) for line in lines),
        "seconds": round(time.monotonic() - started),
        "exit_codes": exit_codes,
    }


MEASURES = {
    measure.__name__: measure for measure in (broadcast, regimes, cost, thousand, quickstart)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--folder", help="keeps the quickstart's run")
    # Any other flags are for the quickstart's run, such as --verify.
    arguments, flags = parser.parse_known_args()
    os.environ["TREADLE_TOKEN"] = secrets.token_hex()
    # The model must be cached.
    os.environ["HF_HUB_OFFLINE"] = "1"
    for measure in arguments.measures:
        with tempfile.TemporaryDirectory() as scratch:
            for line in MEASURES[measure](arguments.folder or scratch, *flags):
                print(json.dumps(line), flush=True)
