"""Says where a run's time went, and which setting would win the most of it back."""

from collections.abc import Mapping
from typing import Any

from treadle.config.recipe import is_control
from treadle.runtime.groups import Metrics

# Below this, calls between processes cost more than they save.
QUICK_STEP_SECONDS = 0.25
ACTIVITY_NAMES = {
    "sample": "sampling",
    "reward": "waiting for rewards",
    "learn": "learning",
    "weights": "weight transfer",
    "wait": "waiting for workers",
    "checkpoint": "saving checkpoints",
    "evaluate": "evaluation",
}
EVALUATION_SECONDS = ("eval_seconds", "validation_seconds")
ADAPTER_FLAG = "--lora-rank 16"


def evaluation_seconds(lines: list[Metrics]) -> float:
    """Return how long all the evaluations and validations in these lines took."""
    return sum(line.get(key, 0) for line in lines for key in EVALUATION_SECONDS)


def time_report(steps: list[Metrics], lines: list[Metrics], recipe: Mapping[str, Any]) -> str:
    """Return each activity's share of the time, and a remedy for the largest.

    `lines` are all that may hold an evaluation: the steps, step 0 and the changes of scoring.
    """
    if "control_rate" in recipe or "updates_per_step" in recipe:
        # A real machine sets the time, or there is nothing but learning.
        return ""

    recent_steps = _steps_in_present_layout(steps)
    seconds = {}
    for activity in ACTIVITY_NAMES:
        seconds[activity] = sum(step.get(f"{activity}_seconds", 0) for step in recent_steps)
    # The evaluation before the first of those steps counts too.
    since = recent_steps[-1]["step"] - 1
    seconds["evaluate"] = evaluation_seconds([line for line in lines if line["step"] >= since])
    total = sum(seconds.values())
    ranked = sorted(seconds, key=lambda activity: -seconds[activity])

    names = ACTIVITY_NAMES
    # Such a run spends this time on reading its rows and turning them into tokens.
    samples_nothing = all(step.get("rollouts") == 0 for step in recent_steps)
    if samples_nothing:
        names = ACTIVITY_NAMES | {"sample": "preparing rows"}

    shares = []
    for activity in ranked:
        # A smaller share would be shown as 0%.
        if seconds[activity] >= total / 200:
            shares.append(f"{names[activity]} {seconds[activity] / total:.0%}")

    bottleneck = ranked[0]
    if bottleneck == "evaluate":
        remedy = _evaluation_remedy(recipe)
    elif bottleneck == "checkpoint":
        remedy = _checkpoint_remedy(recipe)
    elif bottleneck == "sample" and samples_nothing:
        remedy = "Fewer or shorter rows would take less time."
    elif is_control(recipe):
        remedy = _control_remedy(bottleneck, steps[-1], recipe)
    else:
        remedy = _language_remedy(bottleneck, steps[-1], recipe)
    return f"Time: {', '.join(shares)}.\nThe bottleneck is {names[bottleneck]}. {remedy}"


def _steps_in_present_layout(steps: list[Metrics]) -> list[Metrics]:
    """Return the steps since the run last moved onto Ray or off it, the newest first.

    Earlier ones would suggest a remedy for a layout that the run no longer has.
    """
    recent_steps = []
    for step in reversed(steps):
        if _is_distributed(step) != _is_distributed(steps[-1]):
            break
        recent_steps.append(step)
    return recent_steps


def _is_distributed(step: Metrics) -> bool:
    return "weight_bytes" in step


def _more_workers_flag(last_step: Metrics) -> str:
    return f"--workers {max(2, 2 * last_step.get('workers', 0))}"


def _evaluation_remedy(recipe: Mapping[str, Any]) -> str:
    fewer = "Fewer --eval-episodes" if is_control(recipe) else "Fewer held-out rows"
    if recipe.get("validation_episodes"):
        fewer += " or --validation-episodes"
    if recipe.get("eval_every"):
        fewer += " or a higher --eval-every"
    return f"{fewer} would take less time, and show less."


def _checkpoint_remedy(recipe: Mapping[str, Any]) -> str:
    if recipe.get("checkpoint_every"):
        return "A higher --checkpoint-every, or --out on a faster disk, would help."
    return "--out on a faster disk would help."


def _control_remedy(bottleneck: str, last_step: Metrics, recipe: Mapping[str, Any]) -> str:
    is_quick = last_step["step_seconds"] < QUICK_STEP_SECONDS
    if is_quick and _is_distributed(last_step):
        return "Steps this short are quicker in one process, without --workers and --learners."

    if bottleneck == "sample":
        if is_quick:
            return "More --num-envs would share each of the policy's calls."
        return f"With more cores, {_more_workers_flag(last_step)} --staleness 1 would help."

    if bottleneck == "learn":
        change = "Smaller --hidden layers"
        if "update_ratio" in recipe:
            change += " or a lower --update-ratio"
        elif "update_epochs" in recipe:
            change += " or a lower --update-epochs"
        return f"{change} would be less work, and may learn less."

    return "A larger --rollout-steps would make for fewer, longer steps."


def _language_remedy(bottleneck: str, last_step: Metrics, recipe: Mapping[str, Any]) -> str:
    if recipe.get("listen") and bottleneck in ("sample", "weights", "wait"):
        return (
            "`treadle plan` on this run shows which workers and settings "
            "would keep the learner busy."
        )
    staleness = recipe.get("staleness", 0)
    more_staleness = f"--staleness {max(2, 2 * staleness)}"
    has_adapter = bool(recipe.get("lora_rank"))

    if bottleneck == "reward":
        return (
            f"{more_staleness} would hide more of it. "
            "Code that is not async also gains from more --processes."
        )

    if bottleneck == "sample":
        more_workers = _more_workers_flag(last_step)
        if staleness:
            return f"With more cores or GPUs, {more_workers} would help."
        if last_step.get("workers"):
            return f"{more_staleness} would let the workers sample while the learner learns."
        return f"With more cores or GPUs, {more_workers} {more_staleness} would help."

    if bottleneck == "learn":
        if recipe.get("quantize") in ("4bit", "8bit"):
            return "Where the memory allows, a run without --quantize is quicker."
        ranks = 2 * max(1, recipe.get("learners", 0))
        remedy = f"With more cores or GPUs, --learners {ranks} would help"
        if not has_adapter:
            remedy += f"; {ADAPTER_FLAG} is less work"
        return f"{remedy}."

    if bottleneck == "weights":
        if has_adapter:
            return f"{more_staleness} would let the workers fetch while the learner learns."
        return (
            f"{ADAPTER_FLAG} sends only an adapter, "
            "and in bfloat16 a lower --lr changes fewer weights."
        )

    return "Workers were starting or missing: see the warnings. --max-workers keeps spares at work."
