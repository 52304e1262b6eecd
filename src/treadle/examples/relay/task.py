"""Where do the goods go? The clerk knows only who ordered what, and the courier only who lives where."""

import random
import re

import treadle

NAMES = [
    "Maya",
    "Nina",
    "Bruno",
    "Victor",
    "Irene",
    "Oscar",
    "Clara",
    "Hugo",
    "Sara",
    "Tom",
    "Alice",
    "Peter",
]
GOODS = [
    "plates",
    "bikes",
    "clocks",
    "books",
    "lamps",
    "chairs",
    "shoes",
    "cups",
    "hats",
    "pens",
    "tables",
    "bags",
]
CITIES = [
    "Rome",
    "Dublin",
    "Madrid",
    "Tokyo",
    "Paris",
    "Berlin",
    "Oslo",
    "Cairo",
    "Lima",
    "Vienna",
    "London",
    "Sydney",
]
SYSTEM = "You answer questions about shipping notes. Reply with the answer only: one word, with no sentence around it."


def asking(facts: list[str], question: str) -> list[dict]:
    return [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"{' '.join(sorted(facts))}\n{question}"},
    ]


def credit(reply: treadle.Reply, right: str, choices: list[str]) -> float:
    """For naming the right one and no other; the fewer words, the more."""
    words = re.findall(r"\w+", reply.text)
    return 2 / (1 + len(words)) if {*words} & {*choices} == {right} else 0.0


async def play(episode: treadle.Episode, row: dict) -> dict:
    draw = random.Random(row["seed"]).sample
    people = list(zip(draw(NAMES, 3), draw(GOODS, 3), draw(CITIES, 3), strict=True))
    customer, wanted, destination = people[0]

    orders = [f"{name} ordered the {goods}." for name, goods, _ in people]
    note = await episode.role("clerk").chat(asking(orders, f"Who ordered the {wanted}?"))
    episode.role("clerk").reward = credit(note, customer, NAMES)
    homes = [f"{name} lives in {city}." for name, _, city in people]
    reply = await episode.role("courier").chat(
        asking(homes, f"In which city does {note.text.strip(' .')} live?")
    )

    score = credit(reply, destination, CITIES)
    return {"score": score, "delivered": score > 0}
