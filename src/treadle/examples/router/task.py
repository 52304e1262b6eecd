"""A router sends each question to a small model or to a larger one, which is right more often and costs more."""

import random
import re

import treadle

COSTS = {"small": 0.0, "large": 0.2}


async def play(episode: treadle.Episode, row: dict) -> dict:
    rng = random.Random(row["seed"])
    left, right = rng.sample(rng.choice([range(1, 10), range(11, 99)]), 2)
    question = f"What is {left} + {right}?"

    router = episode.role("router")
    choice = await router.chat(f"Is this question hard? Reply yes or no.\n{question}")
    expert = "large" if "yes" in choice.text.lower() else "small"
    reply = await router.role(expert).chat(f"{question} Reply with the number only.")

    is_right = re.findall(r"\d+", reply.text)[-1:] == [str(left + right)]
    return {"score": is_right - COSTS[expert], "right": is_right, "cost": COSTS[expert]}
