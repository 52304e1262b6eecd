"""The task `nemo-gym:NAME`, or `nemo-gym:URL`: the loop of NeMo Gym's `simple_agent`.

The row goes to the server's `seed_session`, each tool call to the route of its name, and the row
with all that was said to `verify`, which answers with the reward.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from ssl import SSLContext
from typing import Any
from urllib.parse import quote

import httpx

from treadle.errors import EpisodeFailed, UserError, did_you_mean
from treadle.tasks.catalogues.addresses import refuse_login_or_query
from treadle.tasks.catalogues.installing import Packages
from treadle.tasks.catalogues.nemo_gym_formats import prompt_of, response_of, tools_of
from treadle.tasks.catalogues.own_process import SCRIPTS, OwnProcess
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode
from treadle.tasks.tools.functions import Tool

PACKAGES = Packages(
    "nemo-gym",
    ("nemo-gym==0.4.0", "pandas", "requests", "openapi-schema-validator", "toml", "xmltodict"),
    python=">=3.12,<3.14",
    # Only its launcher and its tools for data sets use these.
    left_out=("ray", "wandb", "mlflow", "mlflow-skinny", "datasets", "anthropic", "fonttools"),
)
# The servers that Treadle starts. Each of the others runs the model's code on the host, or needs a
# judge, Ray, a download or an agent of its own.
SERVERS = (
    "arc_agi",
    "bunsenbench_chemistry_mcq",
    "calendar",
    "equivalence_rule",
    "example_multi_step",
    "example_session_state_mgmt",
    "example_single_tool_call",
    "example_tool_call_multireward",
    "format_verification",
    "gpqa_diamond",
    "graphwalks",
    "hotpotqa_qa",
    "imo_gradingbench",
    "indirect_prompt_injection",
    "math_proof_judgement",
    "mcqa",
    "mrcr",
    "proof_genselect",
    "ruler",
    "structeval",
    "structured_outputs",
    "workplace_assistant",
    "xlam_fc",
)
CONNECT_SECONDS = 10
# The recipe's `timeout` ends an episode whose server hangs, which is not the model's doing.
NO_TOOL_TIMEOUT = 1e6
TOOL_OUTPUT_CHARACTERS = 100_000

# Sends a body to a route, and returns the response's status and text.
Post = Callable[[str, dict[str, Any]], Awaitable[tuple[int, str]]]


async def play(
    episode: Episode,
    row: Row,
    *,
    name: str,
    python: str | None = None,
    configuration: str | None = None,
) -> float:
    """Play one row. `configuration` names a file in the server's `configs` folder."""
    request = dict(row)
    parameters = request.get("responses_create_params")
    if not (isinstance(parameters, dict) and parameters.get("input")):
        raise UserError("A row for NeMo Gym needs responses_create_params, with an input.")
    prompt = prompt_of(parameters)

    async with _session(name, {"python": python, "configuration": configuration}) as post:
        await _json_from(post, "seed_session", request)
        # The calls of one reply reach the server in their order.
        call_tool = partial(_call_tool, post, asyncio.Lock())
        tools = [
            Tool(schema, partial(call_tool, schema["function"]["name"]))
            for schema in tools_of(parameters)
        ]
        reply = await episode.run(
            prompt, tools, tool_timeout=NO_TOOL_TIMEOUT, tool_output=TOOL_OUTPUT_CHARACTERS
        )
        response = response_of(parameters, episode.replies, reply.messages)
        verdict = await _json_from(post, "verify", request | {"response": response})

    if not isinstance(verdict, dict) or verdict.get("reward") is None:
        raise EpisodeFailed("no_reward", f"the server's verdict has no reward: {verdict!r:.200}")
    for key, value in verdict.items():
        if key != "reward" and key not in request and isinstance(value, int | float):
            episode.log(**{key: value})
    return verdict["reward"]


async def _call_tool(post: Post, lock: asyncio.Lock, name: str, arguments: dict[str, Any]) -> str:
    async with lock:
        # As in NeMo Gym, the model reads a refusal of its arguments like any other answer.
        _, text = await post(quote(name, safe=""), arguments)
    return text


async def _json_from(post: Post, route: str, body: dict[str, Any]) -> Any:
    status, text = await post(route, body)
    try:
        if status == httpx.codes.OK:
            return json.loads(text)
    except ValueError:
        pass
    raise EpisodeFailed("server_error", f"the server answered /{route} with {status}: {text:.500}")


@asynccontextmanager
async def _session(name: str, options: dict[str, Any]) -> AsyncIterator[Post]:
    """Open one episode's connection, which keeps the cookie that the server knows it by."""
    if not _is_url(name):
        async with _process(name, options).episode() as remote:
            yield lambda route, body: remote.call("post", route=route, body=body)
        return

    timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
    async with httpx.AsyncClient(base_url=name, timeout=timeout, verify=_certificates()) as client:

        async def post(route: str, body: dict[str, Any]) -> tuple[int, str]:
            """Send one request."""
            try:
                response = await client.post(route, json=body)
            except httpx.TransportError as error:
                raise EpisodeFailed("unreachable", f"/{route} failed: {error!r}") from None
            return response.status_code, response.text

        yield post


@cache
def _certificates() -> SSLContext:
    """Load them once, since that takes longer than many an episode."""
    return httpx.create_ssl_context()


def check(name: str, options: dict[str, Any]) -> None:
    """Refuse a server that Treadle does not start, or one that does not answer."""
    if not _is_url(name):
        _process(name, options).ask("rows")
        return
    refuse_login_or_query(name, "Reach the server through a tunnel or a proxy that adds those.")
    try:
        httpx.get(name, timeout=CONNECT_SECONDS)
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise UserError(f"task: no server answers at that URL ({error}). Start it first.") from None


def defaults(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Start few task processes. Each loads the package anew, and then only waits for it."""
    return {"processes": 2}


def rows(name: str, options: dict[str, Any], count: int | None, held_out: bool) -> list[dict]:
    """Return the example rows that come with a server."""
    if _is_url(name):
        raise UserError("task: a running NeMo Gym server gives no rows. Name a file with --data.")
    return _process(name, options).ask("rows")


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _process(name: str, options: dict[str, Any]) -> OwnProcess:
    if name not in SERVERS:
        raise UserError(
            f"task: '{name}' is not among the NeMo Gym servers that Treadle starts."
            f"{did_you_mean(name, SERVERS)} Those are: {', '.join(SERVERS)}. Others run the "
            "model's code outside any sandbox, or need a judge, Ray or a download. Start such a "
            "server yourself, and write nemo-gym:URL."
        )
    return OwnProcess(
        SCRIPTS / "nemo_gym_script.py",
        PACKAGES,
        python=options.get("python"),
        arguments={"server": name, "configuration": options.get("configuration")},
    )
