"""The task `inspect:FILE.py@TASK`: Inspect runs the solver, and its scorers give the reward."""

from pathlib import Path
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.tasks.catalogues.installing import Packages
from treadle.tasks.catalogues.own_process import SCRIPTS, OwnProcess
from treadle.tasks.catalogues.sandbox_relay import play_in
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode

# The script uses private parts of Inspect, so the version is exact.
PACKAGES = Packages("inspect", ("inspect-ai==0.3.299", "openai>=3.4,<4"))
# The keys with which a task can load its data and call its graders.
VARIABLES = ("HF_TOKEN", "OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY")


async def play(
    episode: Episode,
    row: Row,
    *,
    name: str,
    python: str | None = None,
    arguments: dict[str, Any] | None = None,
    model_roles: dict[str, str] | None = None,
    scorer: str | None = None,
) -> dict[str, float]:
    """Play one sample. The reward is the score of `scorer`, or else of the task's first."""
    options = {"python": python, "arguments": arguments, "model_roles": model_roles}
    result = await play_in(_process(name, options), episode, row)
    if result["limit"]:
        episode.log(limit_reached=1, limit=result["limit"])
    scores = result["scores"]
    scorer = scorer or result["first_scorer"]
    if scorer not in scores:
        raise UserError(
            f"The sample has no score '{scorer}'.{did_you_mean(scorer, scores)} "
            f"Set task_options.scorer to one of: {', '.join(scores)}."
        )
    return scores | {"score": scores[scorer]}


def check(name: str, options: dict[str, Any]) -> None:
    """Refuse a task that cannot be loaded, or that needs an image."""
    file, _, _ = name.partition("@")
    if file.endswith(".py") and not Path(file).is_file():
        raise UserError(f"task: there is no file {file}. Check the path.")
    _process(name, options).ask("check")


def defaults(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Start few task processes. Each loads the package anew, and then only waits for it."""
    return {"processes": 2}


def rows(name: str, options: dict[str, Any], count: int | None, held_out: bool) -> list[dict]:
    """Return the task's samples."""
    return _process(name, options).ask("rows")


def _process(name: str, options: dict[str, Any]) -> OwnProcess:
    packages = PACKAGES
    if name.startswith("inspect_evals/"):
        packages = PACKAGES._replace(requirements=(*PACKAGES.requirements, "inspect-evals"))
    return OwnProcess(
        SCRIPTS / "inspect_script.py",
        packages,
        python=options.get("python"),
        arguments={
            "task": name,
            "arguments": options.get("arguments") or {},
            "model_roles": options.get("model_roles") or {},
        },
        variables=VARIABLES,
    )
