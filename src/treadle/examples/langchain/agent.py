"""LangChain's ready-made agent, with one tool. It knows nothing of Treadle."""

import random

from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.language_models import BaseChatModel

CITIES = "Rome Dublin Madrid Tokyo Paris Berlin Oslo Cairo Lima Vienna London Sydney"
SYSTEM = "Call track, and then answer."
# The graph takes three steps to call the tool and then answer.
STEP_LIMIT = 4
ANSWER = {
    "title": "answer",
    "description": "Give the final answer.",
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
}


def city_of(parcel: int) -> str:
    """Return where a parcel is. The parcels are made up, so no model can know them."""
    return random.Random(parcel).choice(CITIES.split())


def track(parcel: int) -> str:
    """Look up a parcel."""
    return f"It is in {city_of(parcel)}."


async def ask(model: BaseChatModel, question: str) -> dict | None:
    """Run the agent on one question, and return its answer if it gave one."""
    agent = create_agent(model, [track], system_prompt=SYSTEM, response_format=ToolStrategy(ANSWER))
    state = await agent.ainvoke({"messages": [("user", question)]}, {"recursion_limit": STEP_LIMIT})
    return state.get("structured_response")
