"""Count the circles. The first number in the reply counts, however it is written."""

import random
import re

from PIL import Image, ImageDraw

import treadle

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
NUMBERS = {name: number for number, word in enumerate(WORDS) for name in (word, str(number))} | {
    "single": 1
}


def picture(rng: random.Random, circles: int) -> Image.Image:
    image = Image.new("RGB", (384, 384), "white")
    draw = ImageDraw.Draw(image)
    for cell in rng.sample(range(9), circles):
        x, y = cell % 3 * 128 + rng.randint(6, 30), cell // 3 * 128 + rng.randint(6, 30)
        draw.ellipse((x, y, x + 90, y + 90), rng.choice(["red", "green", "blue", "orange"]))
    return image


async def play(episode: treadle.Episode, row: dict) -> bool:
    rng = random.Random(row["seed"])
    image = picture(rng, circles := rng.randint(1, 7))
    content = [
        {"type": "image", "image": image},
        {"type": "text", "text": "How many circles are there?"},
    ]
    reply = await episode.chat([{"role": "user", "content": content}])
    return [NUMBERS[word] for word in re.findall(r"\w+", reply.text.lower()) if word in NUMBERS][
        :1
    ] == [circles]
