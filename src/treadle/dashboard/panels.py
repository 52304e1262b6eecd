"""Says which metrics share a chart and what to look for in it, and builds those charts."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from treadle.dashboard.curves import Curve, known_points, reaching_over, thinned
from treadle.dashboard.metrics import Columns, column_or_zeros


class Panel(NamedTuple):
    """One chart. It shows the metrics that `pattern` matches, whose groups name the lines."""

    title: str
    pattern: str
    hint: str = ""


# The first panels of the overview, for each kind of run.
LEADING_PANELS = {
    "language": (
        Panel(
            "Reward",
            "reward|eval_reward|(validation)_reward",
            "If training rises and held-out does not, read the episodes.",
        ),
        Panel(
            "Reward parts",
            "reward/(.+)",
            "Before weighting. One that rises alone may be being gamed.",
        ),
        Panel("Loss", "loss|supervised_loss", "Of imitation, in nats a token."),
        Panel("Cut off", "truncated|eval_truncated", "The share of replies that hit max_tokens."),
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
        Panel(
            "Reached the time limit",
            "truncated|eval_truncated",
            "The share of episodes that the environment had not ended by then.",
        ),
    ),
}
# The panels that follow, for both kinds.
SHARED_PANELS = (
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
    Panel("Entropy", "entropy(?:/(.+))?", "When it collapses, the policy has stopped exploring."),
    Panel(
        "Gradient norm",
        "grad_norm(?:/(.+))?|policy/(.+)/grad_norm",
        "Before clipping; 0 without a signal.",
    ),
    Panel("Movement", "movement", "How far an update moved the trained replies. The aim is 1."),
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


def overview_panels(kind: str) -> list[Panel]:
    """Return the panels of the overview, for a "language" or a "control" run."""
    return [*LEADING_PANELS[kind], *SHARED_PANELS]


def charts(
    panels: Iterable[Panel], columns: Columns, first: int | None, last: int | None
) -> list[dict[str, Any]]:
    """Return a chart of the steps from `first` to `last`, for each panel that has a metric."""
    shown = []
    for panel in panels:
        series = _series(panel, columns, first, last)
        if series:
            shown.append({"title": panel.title, "hint": panel.hint, "series": series})
    return shown


def scores_training_rows(columns: Columns) -> bool:
    """Return True if the run's evaluations were made on rows that it trains on."""
    return bool(column_or_zeros(columns, "eval_trained_rows").any())


def _series(
    panel: Panel, columns: Columns, first: int | None, last: int | None
) -> list[dict[str, Any]]:
    """Return the panel's lines, with that of training first."""
    series = []
    for key, values in columns.items():
        match = re.fullmatch(panel.pattern, key)
        if not match:
            continue
        curve = known_points(columns["step"], values)
        if not len(curve.x):
            continue
        line = {"key": key, "name": _line_name(match, columns), "last": _last_point(curve, last)}
        series.append(line | thinned(reaching_over(curve, first, last)).to_json())
    series.sort(key=lambda line: line["name"] != "training")
    return series


def _last_point(curve: Curve, last: int | None) -> dict[str, float] | None:
    """Return the curve's latest value up to a step, with the step that it is from."""
    count = len(curve.x)
    if last is not None:
        count = int(np.searchsorted(curve.x, last, side="right"))
    if count == 0:
        return None
    return {"step": curve.x[count - 1], "value": curve.y[count - 1]}


def _line_name(match: re.Match[str], columns: Columns) -> str:
    words = [group for group in match.groups() if group]
    if words:
        return " ".join(words)
    if not match[0].startswith("eval"):
        return "training"
    if scores_training_rows(columns):
        return "training rows, scored"
    return "held out"
