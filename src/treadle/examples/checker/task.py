"""A solver adds two numbers, a verifier judges the result, and a corrector mends what was not approved."""

import random
import re

import treadle


def last_number(reply: treadle.Reply) -> str:
    return "".join(re.findall(r"\d+", reply.text)[-1:])


async def play(episode: treadle.Episode, row: dict) -> bool:
    left, right = random.Random(row["seed"]).sample(range(2, 60), 2)
    question, total = f"What is {left} + {right}? Reply with the number only.", str(left + right)
    solver, verifier = episode.role("solver"), episode.role("verifier")

    answer = last_number(await solver.chat(question))
    verdict = await verifier.chat(f"Is {left} + {right} equal to {answer}? Reply yes or no.")
    is_approved = "yes" in verdict.text.lower()
    # Each is paid for its own work, so that neither is blamed for the other's mistake.
    solver.reward = answer == total
    verifier.reward = is_approved == (answer == total)

    if not is_approved:
        answer = last_number(
            await verifier.role("corrector").chat(f"Someone said {answer}. {question}")
        )
    return answer == total  # the team's reward, which the corrector gets
