"""A task with several turns: a wrong answer gets a second chance, which is worth half as much."""

import treadle

TRY_AGAIN = "That is not right. Reply with the number only."


async def play(episode: treadle.Episode, row: dict) -> float:
    """Play one episode on a row of the data, and return its reward."""
    question = f"What is {row['left']} + {row['right']}? Reply with the number only."
    total = str(int(row["left"]) + int(row["right"]))

    messages = [{"role": "user", "content": question}]
    for attempt in (1, 2):
        reply = await episode.chat(messages)
        episode.log(attempts=attempt)
        words = reply.text.strip(" \n.").split()
        if words and words[-1] == total:
            credit = 1 / attempt
            # A whole sentence earns less than the bare number.
            return credit / len(words) ** 0.5
        messages = [*reply.messages, {"role": "user", "content": TRY_AGAIN}]
    return 0.0
