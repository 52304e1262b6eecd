"""A planner reads a request and sends a worker to each record that it needs, all at once."""

import asyncio
import random
import re
from statistics import fmean

import treadle

NAMES = "Maya Nina Bruno Victor Irene Oscar Clara Hugo Sara Tom Alice Peter"
CITIES = "Rome Dublin Madrid Tokyo Paris Berlin Oslo Cairo Lima Vienna London Sydney"
REQUESTS = [
    "{sender} sends parcels to {recipients}.",
    "Ship to {recipients}, from {sender}.",
    "For {recipients}. Thanks, {sender}.",
]
RECORDS = ["{name} moved from {old} to {new}.", "{name} lives in {new} and was born in {old}."]
PLANNER = [
    {"role": "system", "content": "List the people who get a parcel. Reply with names only."},
    {"role": "user", "content": "Ben has something for Ada and Joe."},
    {"role": "assistant", "content": "Ada, Joe"},
]
WORKER = [
    {"role": "system", "content": "Reply with the name of one city only."},
    {"role": "user", "content": "Ada has left Bern for Riga. Where does Ada live now?"},
    {"role": "assistant", "content": "Riga"},
]


def words_in(reply: treadle.Reply, known: str) -> set[str]:
    """Return those of the known words that a reply has."""
    return set(re.findall(r"\w+", reply.text)) & set(known.split())


def record_of(name: str, seed: int) -> tuple[str, str]:
    """Return a person's record, and the city in which it says that they live."""
    rng = random.Random(f"{seed} {name}")
    old, new = rng.sample(CITIES.split(), 2)
    return rng.choice(RECORDS).format(name=name, old=old, new=new), new


async def work(worker: treadle.Role, name: str, seed: int) -> treadle.Reply:
    """Ask where one person lives. The worker sees that person's record, and nothing else."""
    record, city = record_of(name, seed)
    question = {"role": "user", "content": f"{record} Where does {name} live now?"}
    reply = await worker.chat([*WORKER, question])
    reply.reward = words_in(reply, CITIES) == {city}
    return reply


async def play(episode: treadle.Episode, row: dict) -> dict:
    """The team succeeds if it finds the cities to which parcels go, and no others."""
    seed = row["seed"]
    rng = random.Random(seed)
    sender, *recipients = rng.sample(NAMES.split(), rng.randint(2, 3))
    request = rng.choice(REQUESTS).format(sender=sender, recipients=" and ".join(recipients))

    planner = episode.role("planner")
    plan = await planner.chat([*PLANNER, {"role": "user", "content": request}])
    names = words_in(plan, NAMES)
    # Each is paid for its own part, so that neither is blamed for the other's mistake.
    planner.reward = len(names.intersection(recipients)) / len(names.union(recipients))

    worker = planner.role("worker")
    replies = await asyncio.gather(*(work(worker, name, seed) for name in sorted(names)))
    if replies:
        worker.reward = fmean(reply.reward for reply in replies)
    cities = [sorted(words_in(reply, CITIES)) for reply in replies]
    planner.log_aggregate(replies, cities)

    right_cities = [[record_of(name, seed)[1]] for name in sorted(recipients)]
    return {"score": cities == right_cities, "plan_is_right": names == set(recipients)}
