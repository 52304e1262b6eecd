"""Environments as tasks: the model reads each observation, and its reply is the action.

One loop, `run_episode`, serves them all. Each kind of environment only supplies its first
observation and a `step` function.
"""

import json
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any, NamedTuple

from treadle.errors import EpisodeFailed, LimitReached, ToolError
from treadle.tasks.chat import Reply
from treadle.tasks.data.rows import Row
from treadle.tasks.data.turns import messages_in
from treadle.tasks.episode import Episode
from treadle.tasks.functions import load_function
from treadle.tasks.messages import Message, as_messages
from treadle.tasks.rewards.thoughts import ThoughtFormat, after_thoughts
from treadle.tasks.settings import Function

# No turn needs so much text, and it would take long even to count its tokens.
MAX_OBSERVATION_CHARACTERS = 1_000_000


class EnvResponse(NamedTuple):
    """What an environment answers to a reset or to an action."""

    observation: Any
    reward: float | None = None
    done: bool = False


async def run_episode(
    episode: Episode,
    row: Row,
    first: EnvResponse,
    step: Callable[[str], Awaitable[EnvResponse]],
    invalid_reward: float,
) -> float:
    """Let the model and the environment take turns, and return the sum of the rewards.

    `step` raises `ToolError` for a reply that is no action. Where each step costs something,
    neither such a reply nor filling the context may be a way around that cost.
    """
    messages = opening_messages(row, first.observation)
    response = first
    total_reward = 0.0
    invalid_actions = 0
    for turn in range(episode.max_turns):
        try:
            reply = await episode.chat(messages)
            response = await step(action_in(reply))
        except LimitReached:
            episode.log(limit_reached=1)
            # Each turn that is left costs what the last one did.
            step_cost = min(0, response.reward or 0)
            return total_reward + step_cost * (episode.max_turns - turn)
        except ToolError as error:
            invalid_actions += 1
            response = EnvResponse(f"Error: {error}", invalid_reward)

        if response.reward is not None:
            total_reward += checked_reward(response.reward)
        episode.log(turns=turn + 1, invalid_actions=invalid_actions, ended=response.done)
        if response.done:
            # The last turn gets no reward of its own, which would add nothing to the return.
            break
        reply.reward = response.reward
        messages = [*reply.messages, {"role": "user", "content": _as_text(response.observation)}]
    return total_reward


def opening_messages(row: Row, observation: Any) -> list[Message]:
    """Return the row's prompt, if it has one, followed by the first observation."""
    messages: list[Message] = []
    prompt = row.lookup("prompt")
    if prompt:
        messages += as_messages(messages_in(prompt))
    text = _as_text(observation)
    if messages and messages[-1]["role"] == "user":
        # Some chat templates refuse two user messages in a row.
        question = messages.pop()
        text = f"{question['content']}\n\n{text}"
    return [*messages, {"role": "user", "content": text}]


def action_in(reply: Reply) -> str:
    """Return a reply's text without its thoughts, which are meant for no environment."""
    thought_format = ThoughtFormat(reply.starts_in_thoughts, reply.thought_marks)
    return (after_thoughts(reply.text, thought_format) or "").strip()


def checked_observation(observation: Any) -> str:
    """Return an observation that has to be text, or exclude the episode."""
    if not isinstance(observation, str):
        detail = f"the environment's observation is {observation!r:.200}, and not text"
        raise EpisodeFailed("bad_observation", detail)
    if len(observation) > MAX_OBSERVATION_CHARACTERS:
        detail = f"the environment's observation has {len(observation):,} characters"
        raise EpisodeFailed("huge_observation", detail)
    return observation


def checked_reward(reward: Any) -> float:
    """Return an environment's reward as a finite number, or exclude the episode."""
    detail = f"the environment's reward is {reward!r:.200}"
    try:
        number = float(reward)
    except (TypeError, ValueError, OverflowError):
        raise EpisodeFailed("not_a_number", detail) from None
    if not math.isfinite(number):
        raise EpisodeFailed("not_finite", detail)
    return number


def _as_text(observation: Any) -> str:
    if not isinstance(observation, str):
        observation = json.dumps(observation, ensure_ascii=False, default=_as_json_value)
    return checked_observation(observation)


def _as_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)


# Gymnasium


async def gymnasium_task(
    episode: Episode,
    row: Row,
    *,
    env: Function,
    env_args: dict[str, Any] | None = None,
    invalid_reward: float = -1,
) -> float:
    """Play a Gymnasium environment.

    An action is the reply's text, or the first number in it if the actions are `Discrete`.
    """
    environment = _make_gymnasium_env(env, env_args or {})

    def shown_to_model(observation: Any) -> Any:
        """Return the environment's drawing in text if it makes one, or else the observation."""
        if environment.render_mode == "ansi":
            return environment.render()
        return observation

    async def step(text: str) -> EnvResponse:
        """Take the action that a reply names."""
        action = _gymnasium_action(text, getattr(environment, "action_space", None))
        result = environment.step(action)
        if len(result) != 5:
            raise TypeError(
                "the environment's step() must return "
                "(observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, _ = result
        done = bool(terminated or truncated)
        return EnvResponse(shown_to_model(observation), checked_reward(reward), done)

    with closing(environment):
        seed = int(row["seed"]) if "seed" in row else None
        observation, _ = environment.reset(seed=seed, options=row.get("options"))
        first = EnvResponse(shown_to_model(observation))
        return await run_episode(episode, row, first, step, invalid_reward)


def _make_gymnasium_env(env: Function, arguments: dict[str, Any]) -> Any:
    import gymnasium

    if isinstance(env, str):
        file, _, _ = env.rpartition(":")
        if not file.endswith(".py"):
            return gymnasium.make(env, **arguments)
    return load_function(env, "env")(**arguments)


def _gymnasium_action(text: str, space: Any) -> str | int:
    import gymnasium

    if not isinstance(space, gymnasium.spaces.Discrete):
        return text
    first_number = re.search(r"-?\d{1,9}", text)
    if first_number is None or int(first_number.group()) not in space:
        raise ToolError(f"reply with a number from {space.start} to {space.start + space.n - 1}")
    return int(first_number.group())
