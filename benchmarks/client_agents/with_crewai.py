"""An agent of CrewAI that knows nothing of Treadle."""

import sys

import crewai
from crewai.tools import tool


@tool
def weight(parcel: int) -> str:
    """Look up a parcel's weight."""
    return f"{parcel * 111} kg"


clerk = crewai.Agent(
    role="Clerk", goal="Weigh parcels.", backstory="You run a depot.", tools=[weight], max_iter=4
)
task = crewai.Task(description=sys.argv[-1], expected_output="A weight.", agent=clerk)
print(crewai.Crew(agents=[clerk], tasks=[task]).kickoff().raw)
