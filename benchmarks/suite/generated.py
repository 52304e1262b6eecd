"""Generates the rows that no file holds.

A function that returns one row takes a random generator, so that the tasks and the stand-in's
corpus draw from the same distribution.
"""

import json
import random
from typing import NamedTuple

ORDERS_SYSTEM = (
    "You answer questions about shipping notes. "
    "Reply with the answer only: one word or one number, with no sentence around it."
)
NAMES = [
    "Maya",
    "Nina",
    "Leo",
    "Sam",
    "Tara",
    "Oscar",
    "Irene",
    "Karen",
    "Priya",
    "Bruno",
    "Jonas",
    "Victor",
]
ITEMS = [
    "plates",
    "bikes",
    "clocks",
    "books",
    "lamps",
    "shirts",
    "pens",
    "cameras",
    "tables",
    "chairs",
]
CITIES = [
    "Paris",
    "Rome",
    "Tokyo",
    "Berlin",
    "Madrid",
    "Boston",
    "Dublin",
    "Cairo",
    "Vienna",
    "Sydney",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
ORDER = "{name} ordered {count} {item}, to be shipped to {city} on {day}."
# Each kind of question about an order, with the field that answers it.
ORDER_QUESTIONS = {
    "Who ordered the {item}?": "name",
    "Whose order goes to {city}?": "name",
    "How many {item} were ordered?": "count",
    "Which city do the {item} go to?": "city",
    "On which day does {name}'s order ship?": "day",
}

NOUNS = [
    "dog",
    "cat",
    "bird",
    "tree",
    "house",
    "river",
    "car",
    "boat",
    "horse",
    "door",
    "road",
    "star",
    "fish",
    "hill",
    "ball",
    "lake",
]
ADJECTIVES = [
    "red",
    "old",
    "big",
    "small",
    "cold",
    "green",
    "happy",
    "quiet",
    "dark",
    "tall",
    "young",
    "warm",
    "blue",
    "slow",
]


class Intent(NamedTuple):
    """The words that requests of one kind are made of. Some belong to other kinds too."""

    verbs: list[str]
    objects: list[str]


INTENTS = {
    "PlayMusic": Intent(["play", "start", "find"], ["song", "album", "jazz", "tune", "track"]),
    "AddToPlaylist": Intent(["add", "put", "save"], ["song", "album", "playlist", "mix", "track"]),
    "GetWeather": Intent(["check", "tell", "show"], ["forecast", "rain", "wind", "snow", "sun"]),
    "BookRestaurant": Intent(["book", "reserve", "get"], ["table", "diner", "cafe", "pub", "bar"]),
    "RateBook": Intent(["rate", "give", "mark"], ["novel", "essay", "saga", "book", "story"]),
    "SearchCreativeWork": Intent(["find", "get", "seek"], ["novel", "game", "saga", "painting"]),
    "SearchScreeningEvent": Intent(["show", "find", "list"], ["movie", "film", "cinema", "times"]),
}
OPENINGS = ["", "please ", "can you ", "now ", "I want to "]
ENDINGS = ["", " for me", " today", " in {city}", " for {name}", " on {day}"]
# How a booking mentions each of its slots, and the values that the slot can have.
SLOTS = {
    "city": ("in {}", CITIES),
    "day": ("on {}", DAYS),
    "name": ("for {}", NAMES),
    "seats": ("with {} seats", list("23456789")),
}


def distinct_rows(make_row, count):
    """Return `count` different rows, which are the same at every call."""
    rng = random.Random(0)
    rows = {}
    while len(rows) < count:
        row = make_row(rng)
        rows[json.dumps(row)] = row
    return list(rows.values())


def draw_orders(rng, count):
    """Return some orders, no two of which have the same value in any field."""
    fields = {"name": NAMES, "count": range(10, 60), "item": ITEMS, "city": CITIES, "day": DAYS}
    orders = [{} for _ in range(count)]
    for field, values in fields.items():
        for order, value in zip(orders, rng.sample(values, count), strict=True):
            order[field] = str(value)
    return orders


def note_of(orders):
    """Return the shipping note that lists some orders."""
    return " ".join(ORDER.format(**order) for order in orders)


def order_row(rng):
    """Return a row like those of the example `orders`, with two orders in its note.

    It never asks for a day, which the stand-in can only guess.
    """
    orders = draw_orders(rng, 2)
    order = rng.choice(orders)
    question = rng.choice([text for text, field in ORDER_QUESTIONS.items() if field != "day"])
    prompt = [
        {"role": "system", "content": ORDERS_SYSTEM},
        {"role": "user", "content": f"{note_of(orders)} {question.format(**order)}"},
    ]
    return {"prompt": prompt, "answer": order[ORDER_QUESTIONS[question]]}


def intent_row(rng):
    """Return a request with one of seven labels, like a row of SNIPS with a small vocabulary."""
    label = rng.choice(list(INTENTS))
    verb = rng.choice(INTENTS[label].verbs)
    thing = rng.choice(INTENTS[label].objects)
    article = rng.choice(["a", "the", "this"])
    ending = rng.choice(ENDINGS)
    ending = ending.format(city=rng.choice(CITIES), name=rng.choice(NAMES), day=rng.choice(DAYS))
    return {"text": f"{rng.choice(OPENINGS)}{verb} {article} {thing}{ending}", "label": label}


def booking_row(rng):
    """Return a booking that mentions two or three slots, in any order."""
    slots = {}
    phrases = []
    for key in rng.sample(list(SLOTS), rng.randint(2, 3)):
        phrase, values = SLOTS[key]
        slots[key] = rng.choice(values)
        phrases.append(phrase.format(slots[key]))
    return {"text": f"book a table {' '.join(phrases)}", "slots": slots}


def sentence_row(rng):
    """Return a request for a sentence, which has many right replies."""
    adjective = rng.choice(ADJECTIVES)
    noun = rng.choice(NOUNS)
    prompt = f"Write a sentence of five to seven words with the words {adjective} and {noun}."
    return {"prompt": prompt, "adjective": adjective, "noun": noun}


def next_word_prompt(words, index):
    """Return the question for the word that follows `words[index]`."""
    return f"Words: {', '.join(words)}. Which word comes after {words[index]}? Reply with one word."


def next_word_row(rng):
    """Return a question about a list of words, without its answer."""
    words = rng.sample(NOUNS, 4)
    return {"prompt": next_word_prompt(words, rng.randrange(len(words) - 1))}


def sum_row(rng):
    """Return a sum of two steps, with only its result.

    The prompt has one worked example, without which a small model's working rambles.
    """
    terms = [rng.randint(2, 9) for _ in range(3)]
    prompt = [
        {"role": "system", "content": "Add in steps."},
        {"role": "user", "content": "What is 4 + 9 + 6?"},
        {"role": "assistant", "content": "4 + 9 = 13, and 13 + 6 = 19."},
        {"role": "user", "content": f"What is {' + '.join(map(str, terms))}?"},
    ]
    return {"prompt": prompt, "answer": str(sum(terms))}


def draw_digits(rng):
    """Return the terms of a sum for the stand-in."""
    return [rng.randint(1, 9) for _ in range(4)]


def last_digit_prompt(digits):
    """Return the question for the last digit of a sum."""
    return f"What is the last digit of {' + '.join(map(str, digits))}?"


def last_digit_row(rng):
    """Return a calculation of three steps, with only its result.

    A tiny model can estimate a whole sum at once, but not its last digit.
    """
    digits = draw_digits(rng)
    return {"prompt": last_digit_prompt(digits), "answer": str(sum(digits) % 10)}
