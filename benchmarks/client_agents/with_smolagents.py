"""An agent of smolagents that knows nothing of Treadle. `--code` makes it write Python."""

import os
import sys

import smolagents


@smolagents.tool
def weight(parcel: int) -> str:
    """Look up a parcel's weight.

    Args:
        parcel: The number on its label.
    """
    return f"{parcel * 111} kg"


model = smolagents.OpenAIModel(os.environ["OPENAI_MODEL"])
kind = smolagents.CodeAgent if "--code" in sys.argv else smolagents.ToolCallingAgent
agent = kind(tools=[weight], model=model, max_steps=4, verbosity_level=0)
print(agent.run(sys.argv[-1]))
