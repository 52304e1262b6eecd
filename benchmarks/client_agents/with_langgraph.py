"""An agent of LangGraph that knows nothing of Treadle."""

import os
import sys

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def weight(parcel: int) -> str:
    """Look up a parcel's weight."""
    return f"{parcel * 111} kg"


model = ChatOpenAI(model=os.environ["OPENAI_MODEL"]).bind_tools([weight])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([weight]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
state = graph.compile().invoke({"messages": [("user", sys.argv[-1])]})
print(state["messages"][-1].content)
