"""A task with several turns: a wrong answer gets a second chance, which is worth half as much."""

import treadle


async def play(episode: treadle.Episode, row: dict) -> float:
    messages = [
        {
            "role": "user",
            "content": f"What is {row['left']} + {row['right']}? Reply with the number only.",
        }
    ]
    total = str(int(row["left"]) + int(row["right"]))
    for attempt in (1, 2):
        reply = await episode.chat(messages)
        episode.log(attempts=attempt)
        words = reply.text.strip(" \n.").split()
        if words and words[-1] == total:
            return (
                1 / attempt / len(words) ** 0.5
            )  # a whole sentence earns less than the bare number
        messages = [
            *reply.messages,
            {"role": "user", "content": "That is not right. Reply with the number only."},
        ]
    return 0.0
