"""Where a run's time went, and which setting would win the most of it back."""

from collections.abc import Mapping
from typing import Any

from treadle.runtime.groups import Metrics

NAMES = {
    "sample": "sampling",
    "reward": "waiting for rewards",
    "learn": "learning",
    "weights": "weight transfer",
    "wait": "waiting for workers",
}


def time_report(steps: list[Metrics], recipe: Mapping[str, Any]) -> str:
    seconds = {kind: sum(line.get(f"{kind}_seconds", 0) for line in steps) for kind in NAMES}
    total, ranked = sum(seconds.values()), sorted(seconds, key=lambda kind: -seconds[kind])
    shares = ", ".join(f"{NAMES[kind]} {seconds[kind] / total:.0%}" for kind in ranked if seconds[kind] >= total / 200)
    return f"Time: {shares}.\nThe bottleneck is {NAMES[ranked[0]]}. {_remedy(ranked[0], steps[-1], recipe)}"


def _remedy(kind: str, last: Metrics, recipe: Mapping[str, Any]) -> str:
    staleness, workers = recipe.get("staleness", 0), last.get("workers", 0)
    overlap = f"--staleness {max(2, 2 * staleness)}"
    adapter = "" if recipe.get("lora_rank") else "--lora-rank 16"
    if kind == "reward":
        return f"{overlap} would hide more of it. Code that is not async also gains from more --processes."
    if kind == "sample":
        if workers and not staleness:
            return f"{overlap} would let the workers sample while the learner learns."
        return (
            f"With more cores or GPUs, --workers {max(2, 2 * workers)}{'' if staleness else f' {overlap}'} would help."
        )
    if kind == "learn":
        ranks = 2 * max(1, recipe.get("learners", 0))
        return (
            f"With more cores or GPUs, --learners {ranks} would help{f'; {adapter} is less work' if adapter else ''}."
        )
    if kind == "weights":
        smaller = f"{adapter} sends only an adapter, and in bfloat16 a lower --lr changes fewer weights."
        return smaller if adapter else f"{overlap} would let the workers fetch while the learner learns."
    return "Workers were starting or missing: see the warnings. --max-workers keeps spares at work."
