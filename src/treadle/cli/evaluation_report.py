"""Puts the scores of `treadle eval` into words."""

import math
from collections.abc import Iterator

from treadle.cli.analysis_report import analysis_lines
from treadle.cli.control_report import comparison_lines, control_heading, risk_lines
from treadle.cli.reports import Report
from treadle.console.log_estimates import estimate_lines
from treadle.console.text import count, format_number


def evaluation_lines(result: Report) -> Iterator[str]:
    """Yield the lines that `treadle eval` prints."""
    if "results" in result:
        yield from comparison_lines(result["results"])
    elif "estimates" in result:
        yield from estimate_lines(result)
    elif "rows" in result:
        yield from _language_heading(result)
        yield from _metric_lines(result)
        yield from analysis_lines(result)
    else:
        yield control_heading(result)
        yield from _metric_lines(result)
        yield from risk_lines(result)

    for key in ("video", "record", "plot", "out"):
        if key in result:
            yield f"Wrote {result[key]}"


def _metric_lines(result: Report) -> Iterator[str]:
    labels = _metric_labels(result)
    width = max(len(label) for label in labels.values())
    for key, label in labels.items():
        yield f"{label:<{width}}  {_metric_text(result, key)}"


def _language_heading(result: Report) -> Iterator[str]:
    sampling = "greedy"
    if result["temperature"]:
        sampling = f"temperature {result['temperature']:g}"
    if "comparison" in result:
        yield f"{result['comparison']['model']}:"
    samples = count(result.get("samples", 1), "sample")
    yield f"{count(result['rows'], 'row')}, {samples} each, {sampling}"
    if result.get("trained_rows"):
        yield "These are training rows, so this is not a held-out score."
    if result.get("trained_rows_left_out"):
        yield f"Left out: {count(result['trained_rows_left_out'], 'training row')}"


def _metric_labels(result: Report) -> dict[str, str]:
    """Return the label of each metric to show, by its key and in order."""
    keys = [key for key in result["intervals"] if key != "violations"]
    # With a reward that is either full or nothing, the two say the same.
    if "pass@1" in keys and math.isclose(result["pass@1"], result["reward"]):
        keys.remove("pass@1")
    if "data_reward" in result:
        keys.append("data_reward")
    keys.extend(key for key in result if key.startswith(("reward/", "role/", "log/", "log_mean/")))
    if "rows" in result:
        keys.append("completion_tokens")
    else:
        keys.append("episode_length")
    keys.append("truncated")
    keys.extend(key for key in result if key.startswith("excluded/"))

    labels = {key: key for key in keys}
    labels["reward"] = "reward"
    if result.get("samples", 1) > 1:
        labels["reward"] = f"reward (avg@{result['samples']})"
    return labels


def _metric_text(result: Report, key: str) -> str:
    """Return a metric's value, with its confidence interval if it has one."""
    if key.startswith("excluded/"):
        return str(result[key])
    text = format_number(result[key])
    if result["intervals"].get(key):
        low, high = result["intervals"][key]
        text += f"  (95%: {format_number(low)} to {format_number(high)})"
    if key.startswith("pass@"):
        text += f"  {_meaning_of_pass(key, result['pass_threshold'])}"
    if key == "reward" and "scored_reward" in result:
        excluded = count(result["excluded"], "excluded episode")
        without = format_number(result["scored_reward"])
        text += f"  with {excluded} counted as the lowest score; {without} without"
    return text


def _meaning_of_pass(key: str, threshold: float) -> str:
    samples = key.removeprefix("pass@")
    if samples == "1":
        return f"the share of replies with a reward of at least {threshold:g}"
    return f"the chance that at least one of {samples} replies has such a reward"
