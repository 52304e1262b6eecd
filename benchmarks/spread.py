"""A task whose rows run from trivial to hopeless for a small model, with the columns that strategies use."""

import random

SYSTEM = (
    "You answer questions about shipping notes. "
    "Reply with the answer only: one word or one number, with no sentence around it."
)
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
RUBRIC = ["It is one word or one number.", "It comes from the order that the question asks about."]


def row(rng, level):
    """Levels 0 to 2 look a fact up among 1, 2 and 4 orders. Levels 3 and 4 add and multiply two quantities."""
    count = (1, 2, 4, 2, 2)[level]
    orders = list(
        zip(*(rng.sample(own, count) for own in (NAMES, range(11, 99), GOODS, CITIES)), strict=True)
    )
    notes = " ".join(
        f"{name} ordered {n} {goods}, to be shipped to {city}." for name, n, goods, city in orders
    )
    steps = [
        {"question": f"How many {goods} were ordered?", "answer": str(n)}
        for _, n, goods, _ in orders
    ]
    if level < 3:
        name, n, goods, city = rng.choice(orders)
        facts = [
            (f"Who ordered the {goods}?", name),
            (f"Where do the {goods} go?", city),
            (f"How many {goods} were ordered?", n),
        ]
        (question, answer), (before, its_answer) = rng.sample(facts, 2)
        steps = [{"question": before, "answer": str(its_answer)}]
    elif level == 3:
        question, answer = "How many items were ordered in all?", orders[0][1] + orders[1][1]
    else:
        question, answer = "What is the product of the two quantities?", orders[0][1] * orders[1][1]
    prompt = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"{notes}\n{question}"},
    ]
    return {
        "prompt": prompt,
        "answer": str(answer),
        "difficulty": level,
        "solution": str(answer),
        "rubric": RUBRIC,
        "subquestions": steps,
    }


def rows(count, seed, levels=range(5)):
    rng = random.Random(seed)
    return [row(rng, levels[index % len(levels)]) for index in range(count)]
