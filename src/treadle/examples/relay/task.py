"""Where do the goods go? The clerk knows who ordered what, and only the courier who lives where."""

import random
import re

import treadle

NAMES = "Maya Nina Bruno Victor Irene Oscar Clara Hugo Sara Tom Alice Peter"
GOODS = "plates bikes clocks books lamps chairs shoes cups hats pens tables bags"
CITIES = "Rome Dublin Madrid Tokyo Paris Berlin Oslo Cairo Lima Vienna London Sydney"
SYSTEM = (
    "You answer questions about shipping notes. "
    "Reply with the answer only: one word, with no sentence around it."
)


def make_prompt(facts: list[str], question: str) -> list[dict]:
    """Return the messages for one role. The facts are sorted, so that their order tells nothing."""
    notes = " ".join(sorted(facts))
    return [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"{notes}\n{question}"},
    ]


def credit(reply: treadle.Reply, right: str, choices: list[str]) -> float:
    """Reward a reply that names the right choice and no other. Fewer words earn more."""
    words = re.findall(r"\w+", reply.text)
    named_choices = set(words) & set(choices)
    if named_choices != {right}:
        return 0.0
    return 2 / (1 + len(words))


async def play(episode: treadle.Episode, row: dict) -> dict:
    """Ask the clerk for a customer, and pass its reply on to the courier, who names the city."""
    rng = random.Random(row["seed"])
    # There are three customers, and the question is about the first.
    names = rng.sample(NAMES.split(), 3)
    goods = rng.sample(GOODS.split(), 3)
    cities = rng.sample(CITIES.split(), 3)

    clerk = episode.role("clerk")
    orders = [f"{name} ordered the {item}." for name, item in zip(names, goods, strict=True)]
    note = await clerk.chat(make_prompt(orders, f"Who ordered the {goods[0]}?"))
    clerk.reward = credit(note, names[0], NAMES.split())

    courier = episode.role("courier")
    homes = [f"{name} lives in {city}." for name, city in zip(names, cities, strict=True)]
    customer = note.text.strip(" .")
    reply = await courier.chat(make_prompt(homes, f"In which city does {customer} live?"))

    score = credit(reply, cities[0], CITIES.split())
    return {"score": score, "delivered": score > 0}
