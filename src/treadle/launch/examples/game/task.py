"""Two players take one or two stones in turn, and whoever takes the last one wins."""

import random
import re

import treadle


async def play(episode: treadle.Episode, row: dict) -> bool:
    rng = random.Random(row["seed"])
    stones = rng.randint(2, 7)
    name, other = rng.sample(["player", "rival"], 2)
    while stones > 0:
        name, other = other, name
        reply = await episode.role(name).chat(f"Stones left: {stones}. Take the last to win. Do you take 1 or 2?")
        if move := re.search(r"\b[12]\b", reply.text):
            stones -= int(move[0])
        else:
            reply.reward, stones = -1, stones - rng.randint(1, 2)  # no move, so chance makes one
    return name == "player"
