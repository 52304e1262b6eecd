"""Count the circles. The first number in the reply counts, however it is written."""

import random
import re

from PIL import Image, ImageDraw

import treadle

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
DIGITS = [str(number) for number in range(len(WORDS))]
COLOURS = ["red", "green", "blue", "orange"]
CELL = 128  # pixels
DIAMETER = 90  # pixels


def draw_circles(rng: random.Random, count: int) -> Image.Image:
    """Return a picture of circles, each in another cell of a grid of three by three."""
    image = Image.new("RGB", (3 * CELL, 3 * CELL), "white")
    draw = ImageDraw.Draw(image)
    for cell in rng.sample(range(9), count):
        row, column = divmod(cell, 3)
        left = column * CELL + rng.randint(6, 30)
        top = row * CELL + rng.randint(6, 30)
        draw.ellipse((left, top, left + DIAMETER, top + DIAMETER), fill=rng.choice(COLOURS))
    return image


def first_number(text: str) -> int | None:
    """Return the first number from 0 to 10 in a text, in digits or as a word."""
    for word in re.findall(r"\w+", text.lower()):
        if word in DIGITS:
            return int(word)
        if word in WORDS:
            return WORDS.index(word)
        if word == "single":
            return 1
    return None


async def play(episode: treadle.Episode, row: dict) -> bool:
    """Show the model one picture, and reward the right count."""
    rng = random.Random(row["seed"])
    count = rng.randint(1, 7)
    content = [
        {"type": "image", "image": draw_circles(rng, count)},
        {"type": "text", "text": "How many circles are there?"},
    ]
    reply = await episode.chat([{"role": "user", "content": content}])
    return first_number(reply.text) == count
