"""The environment of an OpenEnv server, as `openenv:URL`."""

import json
from typing import Any
from urllib.parse import quote, urlsplit

import httpx
from pydantic import FiniteFloat

from treadle.errors import EpisodeFailed, ToolError, UserError, did_you_mean
from treadle.tasks.catalogues.addresses import refuse_login_or_query
from treadle.tasks.catalogues.openenv_session import CONNECT_SECONDS, Session, open_session
from treadle.tasks.catalogues.openenv_tools import ToolEpisode
from treadle.tasks.catalogues.seeds import seed_rows
from treadle.tasks.data.generators import MOST_ROWS
from treadle.tasks.data.rows import Row
from treadle.tasks.environments import EnvResponse, opening_messages, run_episode
from treadle.tasks.episode import Episode

# A server answers so if it has no lists of tasks, or is too old to know of them.
NOT_SERVED = (404, 501)


async def play(
    episode: Episode,
    row: Row,
    *,
    name: str,
    action: str | None = None,
    observation: str | None = None,
    invalid_reward: FiniteFloat = -1,
    split: str | None = None,
) -> float:
    """Play an episode on the server at the address `name`. `split` is an option of `rows`."""
    async with open_session(name) as session:
        # This is asked before the reset, which undoes it if the environment took it for a move.
        has_tools = not action and bool(await session.tools())
        first = await _reset(session, row, ("prompt", "environment"), observation)
        if has_tools:
            messages = opening_messages(row, first.observation)
            return await ToolEpisode(episode, session).play(messages)
        return await _play_text(episode, row, session, first, action, observation, invalid_reward)


async def openenv_task(
    episode: Episode,
    row: Row,
    *,
    url: str,
    action: str | None = None,
    observation: str | None = None,
    invalid_reward: float = -1,
) -> float:
    """Play the environment of an OpenEnv server, with replies as actions and no tools.

    `action` names the field of the server's action that a reply fills. Without it, a reply is the
    whole action in JSON. `observation` names the one field of an observation that the model reads.
    """
    async with open_session(url) as session:
        first = await _reset(session, row, ("prompt",), observation)
        return await _play_text(episode, row, session, first, action, observation, invalid_reward)


async def _reset(
    session: Session, row: Row, own_columns: tuple[str, ...], field: str | None
) -> EnvResponse:
    options = {column: value for column, value in row.items() if column not in own_columns}
    return _only_field(await session.reset(options), field)


async def _play_text(
    episode: Episode,
    row: Row,
    session: Session,
    first: EnvResponse,
    action_field: str | None,
    observation_field: str | None,
    invalid_reward: float,
) -> float:
    async def step(text: str) -> EnvResponse:
        """Send the action that a reply holds."""
        if action_field:
            action = {action_field: text}
        else:
            action = _first_json_object(text)
        return _only_field(await session.step(action), observation_field)

    return await run_episode(episode, row, first, step, invalid_reward)


def _only_field(response: EnvResponse, field: str | None) -> EnvResponse:
    if not field:
        return response
    fields = response.observation
    if not isinstance(fields, dict) or field not in fields:
        detail = f"the observation has no field '{field}': {fields!r:.200}"
        raise EpisodeFailed("bad_observation", detail)
    return response._replace(observation=fields[field])


def _first_json_object(text: str) -> dict[str, Any]:
    try:
        value, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        raise ToolError("reply with a JSON object") from None
    return value


def check(name: str, options: dict[str, Any]) -> None:
    """Refuse an address at which no server answers."""
    if _request(name, "health") is None:
        raise UserError(f"task: what answers at {name} is no OpenEnv server. Check the address.")


def rows(
    name: str, options: dict[str, Any], count: int | None, held_out: bool
) -> list[dict[str, Any]]:
    """Return a row for each of the server's tasks, or seeds if it lists none."""
    check(name, options)
    try:
        env_name = (_request(name, "list_environments") or [name])[0]
        route = quote(env_name, safe="")
        splits = _request(name, f"{route}/splits")
        if not splits:
            if options.get("split"):
                raise UserError(f"task_options.split: the server at {name} lists no tasks.")
            return seed_rows(f"openenv:{env_name}", count, held_out)
        split = _chosen_split(splits, options.get("split"), held_out)
        tasks = _request(name, f"{route}/num_tasks", {"split": split})["num_tasks"]
        indices = range(min(tasks, count or MOST_ROWS))
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"task: the server at {name} lists its tasks in an unknown form ({error!r}). "
            "Name rows with --data."
        ) from None
    row = {"environment": f"openenv:{env_name}", "split": split}
    # With a seed, the episodes of a group meet the same chance events.
    return [row | {"index": index, "seed": index} for index in indices]


def defaults(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that suit a task whose processes only pass messages."""
    return {"processes": 1}


def _chosen_split(splits: list[dict[str, Any]], given: str | None, held_out: bool) -> str:
    """Return the split to train on, which `given` may name, or else the one to test on."""
    names = [split["name"] for split in splits]
    if given and given not in names:
        raise UserError(
            f"task_options.split: the server has no split '{given}'.{did_you_mean(given, names)} "
            f"Choose from {', '.join(names)}."
        )
    if given:
        return given
    for kind in ("test", "validation") if held_out else ("train",):
        for split in splits:
            if split.get("type") == kind:
                return split["name"]
    return names[0]


def _request(url: str, route: str, body: dict[str, Any] | None = None) -> Any:
    """Return a route's JSON, or None if the server lacks the route."""
    remedy = "Give such an address as --task openenv --set task_options.url=ADDRESS."
    refuse_login_or_query(url, remedy)
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise UserError("task: name the server's address, as in openenv:http://127.0.0.1:8000.")
    try:
        method = "GET" if body is None else "POST"
        address = f"{url.rstrip('/')}/{route}"
        response = httpx.request(method, address, json=body, timeout=CONNECT_SECONDS)
        if response.status_code in NOT_SERVED:
            return None
        return response.raise_for_status().json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise UserError(
            f"task: no OpenEnv server answers at {url} ({error}). Start it, or check the address."
        ) from None
