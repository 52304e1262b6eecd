def digits(completion):
    return sum(map(str.isdigit, completion)) / max(1, len(completion))


async def play(episode, row):
    replies = [await episode.role(name).chat(row["prompt"]) for name in ("first", "second")]
    return digits("".join(reply.text for reply in replies))
