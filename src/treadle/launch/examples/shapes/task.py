"""Count the circles among other shapes. The first number in the reply counts, however it is written."""

import random
import re

from PIL import Image, ImageDraw

import treadle

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
NUMBERS = {name: number for number, word in enumerate(WORDS) for name in (word, str(number))}


def picture(rng: random.Random, circles: int) -> Image.Image:
    image = Image.new("RGB", (256, 256), "white")
    draw = ImageDraw.Draw(image)
    for place, cell in enumerate(rng.sample(range(16), circles + rng.randint(1, 4))):
        x, y = cell % 4 * 64 + rng.randint(4, 16), cell // 4 * 64 + rng.randint(4, 16)
        shape = draw.ellipse if place < circles else draw.rectangle
        shape((x, y, x + 44, y + 44), rng.choice(["red", "green", "blue", "orange"]))
    return image


async def play(episode: treadle.Episode, row: dict) -> bool:
    rng = random.Random(row["seed"])
    image = picture(rng, circles := rng.randint(1, 5))
    content = [{"type": "image", "image": image}, {"type": "text", "text": "How many circles are there?"}]
    reply = await episode.chat([{"role": "user", "content": content}])
    return [NUMBERS[word] for word in re.findall(r"\w+", reply.text.lower()) if word in NUMBERS][:1] == [circles]
