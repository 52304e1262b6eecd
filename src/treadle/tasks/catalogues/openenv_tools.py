"""Plays an OpenEnv environment whose actions are tool calls."""

from functools import partial
from typing import Any

from treadle.errors import EpisodeFailed, LimitReached, ToolError
from treadle.tasks.catalogues.openenv_session import Session
from treadle.tasks.chat import tool_schema
from treadle.tasks.environments import checked_reward
from treadle.tasks.episode import Episode
from treadle.tasks.messages import Message
from treadle.tasks.tools.functions import Tool

# A server that does not answer has failed, which is for the recipe's `timeout` to say.
NO_TIMEOUT = 1e9


class ToolEpisode:
    """Lets the model call tools, until the environment is done or a reply calls none."""

    def __init__(self, episode: Episode, session: Session) -> None:
        self._episode = episode
        self._session = session
        self._total_reward = 0.0
        self._is_done = False

    async def play(self, messages: list[Message]) -> float:
        """Return the sum of the rewards."""
        episode = self._episode
        tools = [self._as_tool(listed) for listed in await self._session.tools()]
        while not self._is_done and len(episode.replies) < episode.max_turns:
            reward_before = self._total_reward
            try:
                # Each tool is a stop tool, so that this loop sees when the environment is done.
                reply = await episode.run(
                    messages,
                    tools,
                    max_turns=episode.max_turns - len(episode.replies),
                    stop_tools=[tool.name for tool in tools],
                    tool_timeout=NO_TIMEOUT,
                )
            except LimitReached:
                episode.log(limit_reached=1)
                break
            if reply.end_reason != "stop_tool":
                break
            if not self._is_done:
                reply.reward = self._total_reward - reward_before
            messages = reply.messages
        episode.log(turns=len(episode.replies), ended=self._is_done)
        return self._total_reward

    def _as_tool(self, listed: dict[str, Any]) -> Tool:
        schema = tool_schema(listed["name"], listed.get("description"), listed.get("input_schema"))
        return Tool(schema, partial(self._call_tool, listed["name"]))

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        response = await self._session.step(action)
        if self._is_done:
            # An earlier call of the same reply has ended the episode, so this one cannot score.
            raise ToolError("the episode is over")
        self._is_done = response.done
        if response.reward is not None:
            self._total_reward += checked_reward(response.reward)
        return _result_in(response.observation)


def _result_in(observation: dict[str, Any]) -> Any:
    """Return what the model reads of a tool's result, which is usually in the form of MCP."""
    error = observation.get("error")
    if isinstance(error, dict):
        if error.get("error_type") == "transport_error":
            raise EpisodeFailed("error", f"the OpenEnv server lost a tool: {error.get('message')}")
        raise ToolError(error.get("message"))

    result = observation.get("result", observation)
    if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
        return result
    text = "\n".join(part.get("text") or f"[{part.get('type')}]" for part in result["content"])
    if result.get("is_error"):
        raise ToolError(text)
    return text
