"""A solver adds two numbers, a verifier judges the sum, and a corrector mends a rejected one."""

import random
import re

import treadle


def last_number(reply: treadle.Reply) -> str:
    """Return the last number in a reply, or an empty text if it has none."""
    numbers = re.findall(r"\d+", reply.text)
    if not numbers:
        return ""
    return numbers[-1]


async def play(episode: treadle.Episode, row: dict) -> bool:
    """Play one episode. What it returns is the team's reward, which the corrector gets."""
    left, right = random.Random(row["seed"]).sample(range(2, 60), 2)
    question = f"What is {left} + {right}? Reply with the number only."
    total = str(left + right)
    solver = episode.role("solver")
    verifier = episode.role("verifier")

    answer = last_number(await solver.chat(question))
    verdict = await verifier.chat(f"Is {left} + {right} equal to {answer}? Reply yes or no.")
    is_right = answer == total
    is_approved = "yes" in verdict.text.lower()
    # Each is paid for its own work, so that neither is blamed for the other's mistake.
    solver.reward = is_right
    verifier.reward = is_approved == is_right

    if not is_approved:
        corrector = verifier.role("corrector")
        answer = last_number(await corrector.chat(f"Someone said {answer}. {question}"))
    return answer == total
