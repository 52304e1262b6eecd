"""Which metrics share a chart, and what to look for in it."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from treadle.dashboard.curves import Curve, known, thinned
from treadle.dashboard.episodes import facets
from treadle.dashboard.metrics import Columns, amounts, between, history
from treadle.dashboard.runs import StoredRun, Unreadable
from treadle.runtime.best import EXCLUDED
from treadle.runtime.folder import FACTS, ROWS_CHANGED_AT

MOST_WARNINGS = 200


class Panel(NamedTuple):
    title: str
    keys: str  # a pattern, whose groups name the lines
    hint: str = ""


LEADING = {
    "language": (
        Panel(
            "Reward",
            "reward|eval_reward",
            "If training rises and held-out does not, read the episodes.",
        ),
        Panel(
            "Reward parts",
            "reward/(.+)",
            "Before weighting. One that rises alone may be being gamed.",
        ),
        Panel("Loss", "loss|supervised_loss", "Of imitation, in nats a token."),
    ),
    "control": (
        Panel(
            "Return",
            "reward|eval_reward|(data)_reward",
            "Held-out episodes are played without exploration.",
        ),
        Panel("Return by team", "reward/(.+)"),
        Panel(
            "Imitation",
            "loss|imitation_loss",
            "How far the actor is from the log's actions, or the teacher's.",
        ),
        Panel(
            "Value",
            "value(?:/(.+))?",
            "The critic's mean target. It should settle, within what rewards add up to.",
        ),
        Panel("Guide", "guided_steps", "The steps of each episode that the guide plays."),
    ),
}
PANELS = (
    Panel(
        "Held-out scores", "eval_reward/(.+)|eval/([^/]+)/reward(?:/(.+))?|eval_task/(.+)/reward"
    ),
    Panel("Reward by task", "task/(.+)/reward"),
    Panel("Reward by role", "role/(.+)/reward"),
    Panel(
        "Length",
        "(?:eval_)?(?:completion_tokens|episode_length)",
        "Of an episode, in tokens or environment steps.",
    ),
    Panel("Cut off", "truncated|eval_truncated", "The share that hit the limit on length."),
    Panel("Entropy", "entropy(?:/(.+))?", "When it collapses, the policy has stopped exploring."),
    Panel(
        "Gradient norm",
        "grad_norm(?:/(.+))?|policy/(.+)/grad_norm",
        "Before clipping; 0 without a signal.",
    ),
    Panel(
        "Informative groups",
        "informative_groups",
        "The share of groups with something to learn from.",
    ),
    Panel(
        "Sampler gap",
        "logprob_(gap|drift)",
        "Sampler against learner, in nats. Drift is what lag adds.",
    ),
    Panel("Staleness", "staleness_(max|mean)", "How many versions old the experience was."),
)


def chart(panel: Panel, columns: Columns) -> dict[str, Any] | None:
    series = []
    scored = "training rows, scored" if amounts(columns, "eval_trained_rows").any() else "held out"
    for key, values in columns.items():
        if (found := re.fullmatch(panel.keys, key)) and len(
            (curve := known(columns["step"], values)).x
        ):
            name = " ".join(filter(None, found.groups())) or (
                scored if key.startswith("eval") else "training"
            )
            series.append(
                {"key": key, "name": name, "last": curve.y[-1], **thinned(curve).to_json()}
            )
    series.sort(key=lambda own: own["name"] != "training")
    return {"title": panel.title, "hint": panel.hint, "series": series} if series else None


def charts(panels: Iterable[Panel], columns: Columns) -> list[dict[str, Any]]:
    return list(filter(None, (chart(panel, columns) for panel in panels)))


def overview(run: StoredRun, first: int | None, last: int | None) -> dict[str, Any]:
    summary, (whole, problems) = run.summary(), history(run)
    columns, clips = between(whole, first, last), run.clips()
    held_out = _curve(whole, "eval_reward")
    scores = dict(zip(held_out.x, held_out.y, strict=True))
    return {
        "problems": [*problems, *_database_problems(run)],
        "warnings": run.warnings()[:MOST_WARNINGS],
        "figures": _metrics(whole)
        | _scores(whole, run.lines(run.folder.changes.path), _rows_changed_at(run)),
        "charts": charts([*LEADING[summary["kind"]], *PANELS], columns),
        "clips": [clip | {"score": scores.get(clip["step"])} for clip in clips],
        "settings": run.settings(),
    }


def _database_problems(run: StoredRun) -> list[str]:
    try:
        if run.folder.episodes.path.exists():
            facets(run)
    except Unreadable as error:
        return [str(error)]
    return []


def other_metrics(run: StoredRun, first: int | None, last: int | None) -> list[dict[str, Any]]:
    """All that no panel shows, each with its held-out twin."""
    columns, shown = (
        between(history(run).columns, first, last),
        [*LEADING[run.summary()["kind"]], *PANELS],
    )
    keys = [
        key
        for key in columns
        if key != "step" and not any(re.fullmatch(own.keys, key) for own in shown)
    ]
    names = sorted(
        {key.removeprefix("eval_") if key.removeprefix("eval_") in keys else key for key in keys}
    )
    return charts([Panel(name, f"(?:eval_)?{re.escape(name)}") for name in names], columns)


def _curve(columns: Columns, key: str) -> Curve:
    return known(columns["step"], columns.get(key, columns["step"] * np.nan))


def _rows_changed_at(run: StoredRun) -> int:
    step = run.settings().get(f"{FACTS}.{ROWS_CHANGED_AT}", "")
    return int(step) if step.isdecimal() else 0


def _scores(
    columns: Columns, changes: list[dict[str, Any]], rows_changed_at: int
) -> dict[str, Any]:
    """Return the first and the latest scores since a resume last changed how the run is scored."""
    change = changes[-1] if changes else {}
    if change:
        columns = between(columns, change["step"] + 1, None)
    rewards = _curve(between(columns, rows_changed_at + 1, None), "reward").y
    recent = _recent_steps(len(rewards))
    held_out = _curve(columns, "eval_reward")
    scores = list(held_out.y)
    if change.get("eval_reward") is not None:  # the resumed weights, scored in the new way
        scores.insert(0, change["eval_reward"])
    excluded = 0.0
    if len(held_out.x):
        latest = between(columns, held_out.x[-1], held_out.x[-1])
        excluded = sum(amounts(latest, key).sum() for key in latest if re.fullmatch(EXCLUDED, key))
    return {
        "reward": [rewards[:recent].mean(), rewards[-recent:].mean()] if len(rewards) else None,
        "recent": recent,
        "held_out": [scores[0], scores[-1]] if scores else None,
        "held_out_excluded": excluded,
        "scores_training_rows": bool(amounts(columns, "eval_trained_rows").any()),
    }


def _recent_steps(steps: int) -> int:
    """Return the number of steps whose mean stands for now."""
    return int(np.clip(steps // 2, 1, max(5, steps // 50)))


def _metrics(columns: Columns) -> dict[str, Any]:
    seconds = amounts(columns, "step_seconds")
    recent = _recent_steps(len(_curve(columns, "reward").y))
    return {
        "seconds": seconds.sum(),
        "step_seconds": seconds[-recent:].mean() if len(seconds) else None,
        "episodes": amounts(columns, "episodes").sum(),
        "env_steps": amounts(columns, "env_steps").max(initial=0),
        "updates": amounts(columns, "updates").max(initial=0),
        "excluded": amounts(columns, "excluded").sum(),
    }
