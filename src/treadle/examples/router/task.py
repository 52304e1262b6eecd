"""A router sends each question to a small model, or to a larger one that is better but dearer."""

import random
import re

import treadle

COSTS = {"small": 0.0, "large": 0.2}
EASY_NUMBERS = range(1, 10)
HARD_NUMBERS = range(11, 99)


async def play(episode: treadle.Episode, row: dict) -> dict:
    """Route one question. The score is 1 for a right answer, less the cost of the chosen model."""
    rng = random.Random(row["seed"])
    numbers = rng.choice([EASY_NUMBERS, HARD_NUMBERS])
    left, right = rng.sample(numbers, 2)
    question = f"What is {left} + {right}?"

    router = episode.role("router")
    choice = await router.chat(f"Is this question hard? Reply yes or no.\n{question}")
    expert = "large" if "yes" in choice.text.lower() else "small"
    reply = await router.role(expert).chat(f"{question} Reply with the number only.")

    answers = re.findall(r"\d+", reply.text)
    is_right = len(answers) > 0 and answers[-1] == str(left + right)
    cost = COSTS[expert]
    return {"score": float(is_right) - cost, "right": is_right, "cost": cost}
