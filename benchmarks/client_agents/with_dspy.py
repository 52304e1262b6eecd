"""An agent of DSPy that knows nothing of Treadle. Its cache is left on."""

import os
import sys

import dspy


def weight(parcel: int) -> str:
    """Look up a parcel's weight."""
    return f"{parcel * 111} kg"


dspy.configure(lm=dspy.LM(f"openai/{os.environ['OPENAI_MODEL']}"))
agent = dspy.ReAct("question -> answer", tools=[weight], max_iters=4)
print(agent(question=sys.argv[-1]).answer)
