"""Trains the agent in agent.py, by giving it a model whose address is the episode's."""

from agent import ask, city_of
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError

import treadle


async def play(episode: treadle.Episode, row: dict) -> bool:
    """Reward the agent if it names the parcel's city before it runs out of steps."""
    parcel = int(row["parcel"])
    model = ChatOpenAI(base_url=episode.base_url, api_key=episode.api_key, model=episode.model)
    try:
        answer = await ask(model, f"Track parcel {parcel}. Which city is it in?")
    except GraphRecursionError:
        return False
    return answer == {"city": city_of(parcel)}
