"""An agent that has to look its answers up. The parcels are made up, so no model can know them."""

from pathlib import Path

import treadle

search = treadle.search_tool(Path(__file__).with_name("parcels.txt"), results=1)


async def play(episode: treadle.Episode, row: dict) -> bool:
    """Let the model search once, and reward it if its reply is the bare answer."""
    reply = await episode.run(row["question"], tools=[search], max_turns=2)
    # Credit for an answer among other words would teach the model to copy the whole search result.
    return reply.text.strip(" .\n").lower() == row["answer"].lower()
