"""GEM's games and reasoning tasks, as `gem:game:ID` and `gem:rg:NAME`.

GEM pins another version of reasoning-gym than Treadle needs, so it runs in a process of its own.
"""

import json
from functools import cache
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.catalogues.installing import Packages
from treadle.tasks.catalogues.own_process import SCRIPTS, OwnProcess
from treadle.tasks.catalogues.seeds import seed_rows, whole_number_in
from treadle.tasks.data.rows import Row
from treadle.tasks.environments import EnvResponse, checked_observation, run_episode
from treadle.tasks.episode import Episode

PACKAGES = Packages("gem", ("gem-llm>=0.1,<0.2",))
MOVE_TOKENS = 32
MOVE_INSTRUCTION = "Reply with only your move, inside \\boxed{}."
# GEM looks for the box, though a reasoning task's question does not ask for one.
ANSWER_INSTRUCTION = "Put your final answer inside \\boxed{}."
# A game ends by its own limit, and none has a higher one than this.
MAX_TURNS = 100


async def play(
    episode: Episode,
    row: Row,
    *,
    name: str,
    instruction: str | None = None,
    env_args: dict[str, Any] | None = None,
    python: str | None = None,
) -> float:
    """Play one episode, and return the sum of its rewards."""
    if instruction is None:
        instruction = MOVE_INSTRUCTION if _is_game(name) else ANSWER_INSTRUCTION

    def as_response(answer: dict[str, Any]) -> EnvResponse:
        parts = [checked_observation(answer["observation"]), answer["suffix"], instruction]
        text = "\n".join(str(part).strip() for part in parts if part)
        return EnvResponse(text, answer["reward"], answer["done"])

    async with _process(python).episode() as remote:

        async def step(text: str) -> EnvResponse:
            return as_response(await remote.call("step", action=text))

        seed = whole_number_in(row, "seed")
        first = await remote.call("reset", name=name, seed=seed, env_args=env_args or {})
        reward = await run_episode(episode, row, as_response(first), step, invalid_reward=0)
    # GEM has its own reward for a reply that is no move, and does not say that it was one.
    episode.log(invalid_actions=None)
    return reward


def check(name: str, options: dict[str, Any]) -> None:
    """Refuse a task that does not exist, or cannot start here."""
    _starts_at_random(name, options.get("python"), json.dumps(options.get("env_args") or {}))


def rows(
    name: str, options: dict[str, Any], count: int | None, held_out: bool
) -> list[dict[str, Any]]:
    """Return seeds, from each of which GEM makes a problem."""
    return seed_rows(f"gem:{name}", count, held_out)


def defaults(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return limits that fit the task."""
    # The tasks' processes only pass messages, and each has to load GEM.
    settings: dict[str, Any] = {"processes": 1}
    if _is_game(name):
        settings |= {"max_turns": MAX_TURNS, "max_calls": MAX_TURNS}
        if "instruction" not in options:
            settings["max_tokens"] = MOVE_TOKENS
    env_args = json.dumps(options.get("env_args") or {})
    if not _starts_at_random(name, options.get("python"), env_args):
        # With greedy replies, all held-out episodes would be the same one.
        settings["eval"] = {"temperature": 1.0}
    return settings


def _is_game(name: str) -> bool:
    return name.startswith("game:")


def _process(python: str | None) -> OwnProcess:
    return OwnProcess(SCRIPTS / "gem_script.py", PACKAGES, python=python)


@cache
def _starts_at_random(name: str, python: str | None, env_args_json: str) -> bool:
    """Start the task on trial, and say whether its seed makes a difference."""
    process = _process(python)
    names = process.ask("names")
    if name not in names:
        hint = did_you_mean(name, names) or did_you_mean(f"game:{name}", names)
        raise UserError(f"task: GEM has no task '{name}'.{hint}")
    return process.ask("starts_at_random", name=name, env_args=json.loads(env_args_json))
