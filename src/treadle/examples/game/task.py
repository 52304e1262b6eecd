"""Two players take one or two stones in turn, and whoever takes the last one wins."""

import random
import re

import treadle

RULES = "Take 1 or 2 stones. Whoever takes the last stone wins. Reply with the digit 1 or 2 only."


async def play(episode: treadle.Episode, row: dict) -> dict:
    rng = random.Random(row["seed"])
    stones, legal = rng.randint(2, 7), []
    name, other = rng.sample(["player", "rival"], 2)
    while stones > 0:
        name, other = other, name
        question = f"Stones left: {stones}. Do you take 1 or 2?"
        reply = await episode.role(name).chat(
            [{"role": "system", "content": RULES}, {"role": "user", "content": question}]
        )
        move = re.search(r"\b[12]\b", reply.text)
        stones -= int(move[0]) if move else rng.randint(1, 2)  # without a move, chance makes one
        reply.reward = 0 if move else -1
        legal += [bool(move)] if name == "player" else []
    episode.role(name).reward, episode.role(other).reward = 1, 0
    return {"score": name == "player", "legal_moves": sum(legal) / len(legal) if legal else None}
