"""The paragraphs of a summary that come from a run's verdict."""

from collections.abc import Mapping
from typing import Any

from treadle.console.text import count, excerpt, format_number
from treadle.runtime.metrics.stopping import AT_LIMIT, WHY_CONTROL_STOPPED, StopReason

ANSWER_WIDTH = 30  # characters
WHY_STOPPED = {
    StopReason.SOLVED: "It stopped by itself, because next to every row gets full marks.",
    StopReason.NO_RISE: "It stopped by itself, because the score no longer rose.",
    StopReason.GOT_WORSE: "It stopped by itself, because the validation score had fallen.",
    AT_LIMIT: (
        "It reached its limit on steps while the score may still have been rising. "
        "To go on, resume it with a higher --steps."
    ),
}

Verdict = Mapping[str, Any]


def outcome(verdict: Verdict) -> str:
    """Say what the run has achieved, and what to do about it if that is too little."""
    return "\n".join(filter(None, [verdict.get("message"), verdict.get("remedy")]))


def why_stopped(verdict: Verdict) -> str:
    """Say why a run of no given length has ended."""
    if _is_of_control(verdict):
        return WHY_CONTROL_STOPPED.get(verdict.get("stopped", ""), "")
    assumed = verdict.get("assumed_full_marks")
    if verdict.get("stopped") == StopReason.SOLVED and assumed is not None:
        return (
            f"It stopped by itself, because next to every row gets a reward of {assumed:g}. "
            "If your reward can give more, give its best value as --pass-threshold."
        )
    return WHY_STOPPED.get(verdict.get("stopped", ""), "")


def before_and_after(verdict: Verdict) -> str:
    """Return the test rows' scores with their intervals, beside that of the commonest answer."""
    if "after" not in verdict:
        return ""
    figures = {
        "before": verdict["before"],
        f"after (step {verdict['step']})": verdict["after"],
        "gain": verdict["gain"],
    }
    baseline = verdict["baseline"]
    if baseline and len(baseline["answers"]) == 1:
        figures[f'always "{excerpt(baseline["answers"][0], ANSWER_WIDTH)}"'] = baseline
    elif baseline:
        figures["always the commonest answer"] = baseline

    width = max(map(len, figures))
    lines = [f"On {_rows(verdict)}, with 95% intervals:"]
    for label, figure in figures.items():
        line = f"  {label:{width}} {format_number(figure['mean']):>9}"
        if figure["interval"]:
            low, high = figure["interval"]
            line += f"  ({format_number(low)} to {format_number(high)})"
        lines.append(line)
    if verdict["rows_chose_model"]:
        rows = "episodes" if _is_of_control(verdict) else "rows"
        lines.append(f"These {rows} also chose the model, so its score may be a little too high.")
    return "\n".join(lines)


def _is_of_control(verdict: Verdict) -> bool:
    return "standing" in verdict


def _rows(verdict: Verdict) -> str:
    if _is_of_control(verdict):
        return count(verdict["rows"], "held-out episode")
    if verdict["are_training_rows"]:
        return count(verdict["rows"], "training row")
    return count(verdict["rows"], "held-out row")
