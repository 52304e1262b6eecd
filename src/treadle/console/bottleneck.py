"""Where a run's time went, and which setting would win the most of it back."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from treadle.config.recipe import is_control
from treadle.runtime.groups import Metrics

QUICK_STEP_SECONDS = 0.25
NAMES = {
    "sample": "sampling",
    "reward": "waiting for rewards",
    "learn": "learning",
    "weights": "weight transfer",
    "wait": "waiting for workers",
}


def time_report(steps: list[Metrics], recipe: Mapping[str, Any]) -> str:
    """Of the steps since the run last moved onto Ray or off it, since the remedy is for the layout that it has now."""
    steps = list(
        takewhile(
            lambda line: ("weight_bytes" in line) == ("weight_bytes" in steps[-1]), reversed(steps)
        )
    )
    seconds = {kind: sum(line.get(f"{kind}_seconds", 0) for line in steps) for kind in NAMES}
    total, ranked = sum(seconds.values()), sorted(seconds, key=lambda kind: -seconds[kind])
    shares = ", ".join(
        f"{NAMES[kind]} {seconds[kind] / total:.0%}"
        for kind in ranked
        if seconds[kind] >= total / 200
    )
    if "control_rate" in recipe or "updates_per_step" in recipe:
        return ""  # the machine sets the time, or there is only learning
    remedy = (_control_remedy if is_control(recipe) else _remedy)(ranked[0], steps[0], recipe)
    return f"Time: {shares}.\nThe bottleneck is {NAMES[ranked[0]]}. {remedy}"


def _control_remedy(kind: str, last: Metrics, recipe: Mapping[str, Any]) -> str:
    """Calls between processes cost more than they save, unless a step is long."""
    is_quick, workers = last["step_seconds"] < QUICK_STEP_SECONDS, last.get("workers", 0)
    if is_quick and "weight_bytes" in last:
        return "Steps this short are quicker in one process, without --workers and --learners."
    if kind == "sample":
        more = f"With more cores, --workers {max(2, 2 * workers)} --staleness 1 would help."
        return "More --num-envs would share each of the policy's calls." if is_quick else more
    if kind == "learn":
        less = (
            "--update-ratio"
            if "update_ratio" in recipe
            else "--update-epochs"
            if "update_epochs" in recipe
            else ""
        )
        return f"Smaller --hidden layers{f' or a lower {less}' if less else ''} would be less work, and may learn less."
    return "A larger --rollout-steps would make for fewer, longer steps."


def _remedy(kind: str, last: Metrics, recipe: Mapping[str, Any]) -> str:
    staleness, workers = recipe.get("staleness", 0), last.get("workers", 0)
    overlap = f"--staleness {max(2, 2 * staleness)}"
    adapter = "" if recipe.get("lora_rank") else "--lora-rank 16"
    if recipe.get("listen") and kind in ("sample", "weights", "wait"):
        return "`treadle plan` on this run shows which workers and settings would keep the learner busy."
    if kind == "reward":
        return f"{overlap} would hide more of it. Code that is not async also gains from more --processes."
    if kind == "sample":
        if workers and not staleness:
            return f"{overlap} would let the workers sample while the learner learns."
        return f"With more cores or GPUs, --workers {max(2, 2 * workers)}{'' if staleness else f' {overlap}'} would help."
    if kind == "learn":
        ranks = 2 * max(1, recipe.get("learners", 0))
        return f"With more cores or GPUs, --learners {ranks} would help{f'; {adapter} is less work' if adapter else ''}."
    if kind == "weights":
        smaller = (
            f"{adapter} sends only an adapter, and in bfloat16 a lower --lr changes fewer weights."
        )
        return (
            smaller
            if adapter
            else f"{overlap} would let the workers fetch while the learner learns."
        )
    return "Workers were starting or missing: see the warnings. --max-workers keeps spares at work."
