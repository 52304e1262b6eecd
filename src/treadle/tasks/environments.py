"""Environments as tasks: the model reads each observation, and its reply is the action."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, NamedTuple

from treadle.errors import LimitReached, ToolError
from treadle.tasks.data.rows import Row
from treadle.tasks.data.turns import messages_in
from treadle.tasks.episode import Episode
from treadle.tasks.functions import load_function
from treadle.tasks.messages import Message, as_messages
from treadle.tasks.settings import Function


class Moment(NamedTuple):
    observation: Any
    reward: float | None = None
    done: bool = False


async def _play(
    episode: Episode,
    row: Row,
    first: Moment,
    step: Callable[[str], Awaitable[Moment]],
    invalid_reward: float,
) -> float:
    """The return. `step` raises ToolError for a reply that is no action.

    Where steps cost something, neither such a reply nor filling the context may be a way around that.
    """
    opening = as_messages(messages_in(prompt)) if (prompt := row.lookup("prompt")) else []
    messages: list[Message] = [*opening, {"role": "user", "content": _text(first.observation)}]
    if (
        len(messages) > 1 and messages[-2]["role"] == "user"
    ):  # some templates insist on taking turns
        messages[-2:] = [
            {"role": "user", "content": f"{messages[-2]['content']}\n\n{messages[-1]['content']}"}
        ]
    total, invalid, moment = 0.0, 0, first
    for turn in range(episode.max_turns):
        try:
            reply = await episode.chat(messages)
            moment = await step(reply.text.strip())
        except LimitReached:
            episode.log(limit_reached=1)
            return total + min(0, moment.reward or 0) * (episode.max_turns - turn)
        except ToolError as error:
            invalid, moment = invalid + 1, Moment(f"Error: {error}", invalid_reward)
        total += moment.reward or 0
        reply.reward = (
            None if moment.done else moment.reward
        )  # the last is no news beside the return
        episode.log(turns=turn + 1, invalid_actions=invalid, ended=moment.done)
        if moment.done:
            break
        messages = [*reply.messages, {"role": "user", "content": _text(moment.observation)}]
    return total


def _text(observation: Any) -> str:
    return (
        observation
        if isinstance(observation, str)
        else json.dumps(observation, ensure_ascii=False, default=_plain)
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


async def gymnasium_task(
    episode: Episode,
    row: Row,
    *,
    env: Function,
    env_args: dict[str, Any] | None = None,
    invalid_reward: float = -1,
) -> float:
    """Actions are text, or the first number in a reply if they are Discrete."""
    import gymnasium

    is_id = isinstance(env, str) and not env.rpartition(":")[0].endswith(".py")
    made = (
        gymnasium.make(str(env), **env_args or {})
        if is_id
        else load_function(env, "env")(**env_args or {})
    )

    def seen(observation: Any) -> Any:
        return made.render() if made.render_mode == "ansi" else observation

    async def step(text: str) -> Moment:
        action: Any = text
        if isinstance(space := getattr(made, "action_space", None), gymnasium.spaces.Discrete):
            found = re.search(r"-?\d{1,9}", text)
            if not (found and (action := int(found[0])) in space):
                raise ToolError(
                    f"reply with a number from {space.start} to {space.start + space.n - 1}"
                )
        if len(result := made.step(action)) != 5:
            raise TypeError(
                "the environment's step() must return (observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, _ = result
        return Moment(seen(observation), float(reward), bool(terminated or truncated))

    with closing(made):
        seed = int(row["seed"]) if "seed" in row else None
        observation, _ = made.reset(seed=seed, options=row.get("options"))
        return await _play(episode, row, Moment(seen(observation)), step, invalid_reward)


async def openenv_task(
    episode: Episode,
    row: Row,
    *,
    url: str,
    action: str | None = None,
    observation: str | None = None,
    invalid_reward: float = -1,
) -> float:
    """A reply is the field `action` of the server's action, or else the whole of it in JSON."""
    async with _session(url) as exchange:

        async def send(kind: str, data: dict[str, Any]) -> Moment:
            answer = await exchange(kind, data)
            seen = answer["observation"]
            return Moment(
                seen[observation] if observation else seen,
                answer.get("reward"),
                answer.get("done", False),
            )

        async def step(text: str) -> Moment:
            return await send("step", {action: text} if action else _json_object(text))

        first = await send("reset", {key: value for key, value in row.items() if key != "prompt"})
        return await _play(episode, row, first, step, invalid_reward)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        raise ToolError("reply with a JSON object") from None


@asynccontextmanager
async def _session(
    url: str,
) -> AsyncIterator[Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]]:
    """Over its WebSocket, since each of its HTTP calls makes a new environment."""
    from websockets.asyncio.client import connect
    from websockets.exceptions import ConnectionClosed

    async def exchange(kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with suppress(ConnectionClosed):  # a full server says so first, and then hangs up
            await socket.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(await socket.recv())
        if answer["type"] != "error":
            return answer["data"]
        code, message = answer["data"].get("code"), answer["data"].get("message")
        if kind == "step" and code == "VALIDATION_ERROR":
            raise ToolError(f"{message}: {json.dumps(answer['data'].get('errors', ''))}")
        remedy = (
            " Start the server with a higher max_concurrent_envs."
            if code == "CAPACITY_REACHED"
            else ""
        )
        raise RuntimeError(f"the OpenEnv server answered {code}: {message}{remedy}")

    address = re.sub("^http", "ws", url).rstrip("/").removesuffix("/ws") + "/ws"
    async with connect(address, open_timeout=60, ping_interval=None, max_size=2**24) as socket:
        yield exchange
