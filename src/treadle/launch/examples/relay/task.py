"""Where do the goods go? The clerk knows only who ordered what, and the courier only who lives where."""

import random
import re

import treadle

NAMES = ["Maya", "Nina", "Bruno", "Victor", "Irene", "Oscar", "Clara", "Hugo", "Sara", "Tom", "Alice", "Peter"]
GOODS = ["plates", "bikes", "clocks", "books", "lamps", "chairs", "shoes", "cups", "hats", "pens", "tables", "bags"]
CITIES = ["Rome", "Dublin", "Madrid", "Tokyo", "Paris", "Berlin", "Oslo", "Cairo", "Lima", "Vienna", "London", "Sydney"]


def asking(facts: list[str], question: str) -> list[dict]:
    return [
        {"role": "system", "content": "Reply with one word only."},
        {"role": "user", "content": f"{' '.join(sorted(facts))}\n{question}"},
    ]


async def play(episode: treadle.Episode, row: dict) -> dict:
    draw = random.Random(row["seed"]).sample
    people = list(zip(draw(NAMES, 4), draw(GOODS, 4), draw(CITIES, 4), strict=True))
    _, wanted, destination = people[0]

    orders = [f"{name} ordered {goods}." for name, goods, _ in people]
    note = await episode.role("clerk").chat(asking(orders, f"Who ordered {wanted}?"))
    homes = [f"{name} lives in {city}." for name, _, city in people]
    reply = await episode.role("courier").chat(asking(homes, f"Where does {note.text.strip(' .')} live?"))

    words = re.findall(r"\w+", reply.text)
    is_right = [word for word in words if word in CITIES] == [destination]
    return {"score": is_right / max(1, len(words)) ** 0.5, "delivered": is_right}
