"""The results of `check` and `eval`, in words."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.console.text import count, excerpt, figure
from treadle.lm.trajectory import UNNAMED


class Result(NamedTuple):
    text: str
    value: Any  # for --json


def check_lines(report: dict[str, Any]) -> Iterator[str]:
    for name, stage in report.get("stages", {}).items():
        yield from (f"Stage {name}", *check_lines(stage), "")
    if "stage" in report:
        yield f"Stage {report['stage']}"
    yield from _environment_lines(report) if "policies" in report else _language_lines(report)
    yield from (f"Warning: {warning}" for warning in report["warnings"])


def _language_lines(report: dict[str, Any]) -> Iterator[str]:
    splits = ", ".join(f"{rows:,} {split}" for split, rows in report["rows"].items())
    yield f"Rows: {splits}; {count(report['steps'], 'step')}"
    yield f"Columns: {', '.join(report['columns'])}"
    answer = (
        f", whose answer is {excerpt(report['answer_text'], 60)}" if "answer_text" in report else ""
    )
    if report["rewards"]:
        row = "held-out row" if "taught" in report else "row"
        yield f"Reward on the first {row}{answer}:"
    width = max([11, *map(len, report["rewards"])])
    for name, result in report["rewards"].items():
        parts = result.get("parts", {})
        detail = (
            "  ".join(f"{part} {figure(value)}" for part, value in parts.items())
            if len(parts) > 1
            else ""
        )
        yield f"  {name:<{width}} {result.get('failure') or figure(result['reward'])}  {detail}".rstrip()
    if "prompt" in report:
        yield "The first prompt, as the model sees it:"
        yield from (f"  | {line}" for line in report["prompt"].split("\n"))
    for number, text in enumerate(report.get("taught", ()), 1):
        which = f" (reply {number} of {len(report['taught'])})" if len(report["taught"]) > 1 else ""
        yield f"What the first row teaches{which}:"
        yield from (f"  | {line}" for line in text.split("\n"))
    if lengths := report.get("prompt_tokens"):
        yield f"Prompt tokens: median {lengths['median']:g}, longest {lengths['max']}"
    yield from (f"Policy {line}" for line in report.get("team", ()))
    if roles := report.get("roles"):
        yield f"Roles in the trial: {', '.join(f'{role or UNNAMED} ({name})' for role, name in roles.items())}"
    if "method" in report:
        yield f"Method: {report['method']}"
    if "remote_workers" in report:
        yield f"Remote workers are {report['remote_workers']}"
    if server := report.get("server"):
        yield f"Server: {server['program']} (not started), with {server['memory_share']:.0%} of its device's memory"
    if memory := report.get("memory"):
        least, free = memory["least_bytes"] / 1e9, memory["free_bytes"] / 1e9
        yield f"Memory ({report['hardware']}): at least {least:.1f} GB, and {free:.1f} GB are free"
    else:
        yield "No model is set, so the method, prompts and memory were not checked."


def _environment_lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{count(report['steps'], 'step')} of {report['plan']}"
    for name, policy in report["policies"].items():
        if policy["agents"]:
            yield f"The policy '{name}' plays {excerpt(', '.join(map(str, policy['agents'])), 90)}"
        yield from (f"  sees  {key}: {space}" for key, space in policy["observations"].items())
        yield from (
            f"  its critic also sees  {key}: {space}" for key, space in policy["privileged"].items()
        )
        yield f"  acts  {policy['actions']}{', with masks' if policy['masked'] else ''}"
    if data := report.get("data"):
        mean = f", with a mean return of {figure(data['reward'])}" if data["episodes"] else ""
        yield f"Data: {count(data['transitions'], 'transition')}; {count(data['episodes'], 'whole episode')}{mean}"
        yield from (f"  {note}" for note in data.get("notes", ()))
        yield from (f"  {role}: {', '.join(columns)}" for role, columns in data["columns"].items())
    if not (random := report.get("random")):
        return
    yield f"At random: {count(random['env_steps'], 'step')} of {random['step_seconds'] * 1000:.2g} ms each"
    if random["episodes"]:
        episodes = count(random["episodes"], "episode")
        yield f"  {episodes}, with a mean return of {figure(random['reward'])} in {random['episode_length']:.0f} steps"


def evaluation_lines(result: dict[str, Any]) -> Iterator[str]:
    intervals, samples = result["intervals"], result.get("samples", 1)
    if "rows" in result:
        how = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
        yield f"{count(result['rows'], 'row')}, {count(samples, 'sample')} each, {how}"
        if result.get("trained_rows"):
            yield "These are training rows, so this is not a held-out score."
        if result.get("trained_rows_left_out"):
            yield f"Left out: {count(result['trained_rows_left_out'], 'training row')}"
    else:
        how = f"with noise {result['noise']:g}" if "noise" in result else "without exploration"
        yield f"{count(result['episodes'], 'episode')}, {how}"
    parts = [key for key in result if key.startswith(("reward/", "role/", "log/", "log_mean/"))]
    counts = [key for key in result if key.startswith("excluded/")]
    length = "completion_tokens" if "rows" in result else "episode_length"
    labels = {
        key: key
        for key in (
            *intervals,
            *result.keys() & {"data_reward"},
            *parts,
            length,
            "truncated",
            *counts,
        )
    }
    labels["reward"] = f"reward (avg@{samples})" if samples > 1 else "reward"
    for key, label in labels.items():
        span = (
            f"  (95%: {figure(intervals[key][0])} to {figure(intervals[key][1])})"
            if intervals.get(key)
            else ""
        )
        value = result[key] if key in counts else figure(result[key])
        if key == "reward" and "scored_reward" in result:
            excluded = count(result["excluded"], "excluded episode")
            span += f"  with {excluded} counted as the lowest score; {figure(result['scored_reward'])} without"
        yield f"{label:<{max(map(len, labels.values()))}}  {value}{span}"
    yield from (f"Wrote {result[key]}" for key in ("video", "record") if key in result)
