"""Puts the results of `train` and `check` into words."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import treadle
from treadle.cli.subcommand import CommandOutput
from treadle.console.picks import pick_lines
from treadle.console.text import count, excerpt, format_number, sanitise
from treadle.lm.trajectory import UNNAMED
from treadle.runtime.groups import VALIDATION

MIN_LABEL_WIDTH = 11  # columns

Report = dict[str, Any]


def show_warnings(warnings: Iterable[str]) -> None:
    """Print each warning on standard error."""
    for warning in warnings:
        print(sanitise(f"Warning: {warning}"), file=sys.stderr)


def finished_run(run: "treadle.Run") -> CommandOutput:
    """Return the result of a command that trained."""
    if isinstance(run, treadle.Study):
        return CommandOutput(run.summary(), {"path": run.path} | run.report)
    value = {
        "path": run.path,
        "model_path": run.model_path,
        "metrics": run.metrics[-1],
        "verdict": run.verdict,
        "warnings": run.warnings,
    }
    return CommandOutput(run.summary(), value)


def check_lines(report: Report) -> Iterator[str]:
    """Yield the lines that `treadle check` prints, beginning with any earlier stages."""
    for name, stage_report in report.get("stages", {}).items():
        yield f"Stage {name}"
        yield from check_lines(stage_report)
        yield ""
    if "stage" in report:
        yield f"Stage {report['stage']}"

    if "policies" in report:
        yield from _control_check_lines(report)
    else:
        yield from _language_check_lines(report)
    for warning in report["warnings"]:
        yield f"Warning: {warning}"


def _language_check_lines(report: Report) -> Iterator[str]:
    names = {VALIDATION: "validation"}
    splits = ", ".join(f"{rows:,} {names.get(name, name)}" for name, rows in report["rows"].items())
    length = count(report["steps"], "step")
    if report["may_stop_sooner"]:
        length = f"at most {length}, and fewer once the score no longer rises"
    yield f"Rows: {splits}; {length}"
    if report["holdout"]:
        yield report["holdout"]
    yield f"Columns: {', '.join(report['columns'])}"
    yield from pick_lines(report["picked"], report["unused_columns"])
    yield from _reward_lines(report)
    yield from _prompt_lines(report)
    yield from _method_lines(report)
    yield from _hardware_lines(report)
    if "time" in report:
        yield from _time_lines(report["time"])


def _reward_lines(report: Report) -> Iterator[str]:
    """Show what the reward gave each of the trial texts."""
    trials = report["rewards"]
    if not trials:
        return
    row = "held-out row" if "taught" in report else "row"
    heading = f"Reward on the first {row}"
    if "answer_text" in report:
        heading += f", whose answer is {excerpt(report['answer_text'], 60)}"
    yield f"{heading}:"

    width = max(MIN_LABEL_WIDTH, *map(len, trials))
    for name, trial in trials.items():
        if trial.get("failure"):
            outcome = trial["failure"]
        else:
            outcome = format_number(trial["reward"])
        line = f"  {name:<{width}} {outcome}"
        parts = trial.get("parts", {})
        if len(parts) > 1:
            for part, value in parts.items():
                line += f"  {part} {format_number(value)}"
        yield line.rstrip()


def _prompt_lines(report: Report) -> Iterator[str]:
    if "prompt" in report:
        yield "The first prompt, as the model sees it:"
        yield from _quoted(report["prompt"])

    replies = report.get("taught", ())
    for number, reply in enumerate(replies, 1):
        if len(replies) > 1:
            yield f"What the first row teaches (reply {number} of {len(replies)}):"
        else:
            yield "What the first row teaches:"
        yield from _quoted(reply)

    lengths = report.get("prompt_tokens")
    if lengths:
        yield f"Prompt tokens: median {lengths['median']:g}, longest {lengths['max']}"


def _quoted(text: str) -> list[str]:
    return [f"  | {line}" for line in text.split("\n")]


def _method_lines(report: Report) -> Iterator[str]:
    for description in report.get("team", ()):
        yield f"Policy {description}"
    if report.get("roles"):
        roles = [f"{role or UNNAMED} ({policy})" for role, policy in report["roles"].items()]
        yield f"Roles in the trial: {', '.join(roles)}"
    if "method" in report:
        yield f"Method: {report['method']}"
    if "remote_workers" in report:
        yield f"Remote workers are {report['remote_workers']}"


def _hardware_lines(report: Report) -> Iterator[str]:
    server = report.get("server")
    if server:
        yield (
            f"Server: {server['program']} (not started), "
            f"with {server['memory_share']:.0%} of its device's memory"
        )
    memory = report.get("memory")
    if not memory:
        yield "No model is set, so the method, prompts and memory were not checked."
        return
    least_gb = memory["least_bytes"] / 1e9
    free_gb = memory["free_bytes"] / 1e9
    facts = [report["hardware"]]
    if memory["bits"]:
        facts.append(f"a {memory['bits']}-bit base")
    if memory["ranks"] > 1:
        facts.append(f"each of {memory['ranks']} learners")
    yield f"Memory ({', '.join(facts)}): at least {least_gb:.1f} GB, and {free_gb:.1f} GB are free"
    if "gpu" in memory:
        yield from _gpu_lines(memory["gpu"])
    yield (
        f"Disk: {memory['checkpoint_bytes'] / 1e9:.1f} GB for each checkpoint, "
        f"and {memory['model_bytes'] / 1e9:.1f} GB for the model"
    )


def _gpu_lines(plan: Report) -> Iterator[str]:
    choices = [f"packs of {plan['pack_tokens']:,} tokens"]
    if plan["cache_tokens"]:
        choices.insert(0, f"a cache of {plan['cache_tokens']:,} tokens")
    if plan["recomputes"]:
        choices.append("activations recomputed")
    if plan["optimiser_state"] == "host":
        choices.append("the optimiser's state in main memory")
    yield f"For episodes of up to {plan['longest_episode']:,} tokens: {', '.join(choices)}"
    yield f"Main memory: up to {plan['host_bytes'] / 1e9:.1f} GB for one process"


def _time_lines(estimate: Report) -> Iterator[str]:
    step = _duration_range(*estimate["step_seconds"])
    yield f"Time, as a rough estimate for this machine: {step} a step"
    fewest, most = estimate["steps"]
    run = _duration_range(*estimate["run_seconds"])
    if fewest == most:
        yield f"  {run} for {count(most, 'step')}"
    else:
        yield f"  {run} for the run, which stops by itself after {fewest:,} to {most:,} steps"
    for remark in estimate["remarks"]:
        yield f"  {remark}"


def _duration_range(least: float, most: float) -> str:
    """Return two durations, each in one unit, or one if they read the same."""
    texts = []
    for seconds in (least, most):
        if seconds < 1:
            texts.append(f"{seconds:.1g} s")
        elif seconds < 100:
            texts.append(f"{seconds:.0f} s")
        elif seconds < 3600:
            texts.append(f"{seconds / 60:.0f} min")
        else:
            texts.append(f"{seconds / 3600:,.1f} h")
    return " to ".join(dict.fromkeys(texts))


def _control_check_lines(report: Report) -> Iterator[str]:
    yield f"{count(report['steps'], 'step')} of {report['plan']}"
    for name, policy in report["policies"].items():
        yield from _policy_lines(name, policy)
    if report.get("data"):
        yield from _logged_data_lines(report["data"])
    if report.get("random"):
        yield from _random_play_lines(report["random"])


def _policy_lines(name: str, policy: Report) -> Iterator[str]:
    if policy["agents"]:
        agents = ", ".join(str(agent) for agent in policy["agents"])
        yield f"The policy '{name}' plays {excerpt(agents, 90)}"
    for key, space in policy["observations"].items():
        yield f"  sees  {key}: {space}"
    for key, space in policy["privileged"].items():
        yield f"  its critic also sees  {key}: {space}"
    actions = f"  acts  {policy['actions']}"
    if policy["masked"]:
        actions += ", with masks"
    yield actions


def _logged_data_lines(data: Report) -> Iterator[str]:
    transitions = count(data["transitions"], "transition")
    line = f"Data: {transitions}; {count(data['episodes'], 'whole episode')}"
    if data["episodes"]:
        line += f", with a mean return of {format_number(data['reward'])}"
    yield line
    for note in data.get("notes", ()):
        yield f"  {note}"
    for role, columns in data["columns"].items():
        yield f"  {role}: {', '.join(data['headings'].get(key, key) for key in columns)}"
    if data["ranges"]:
        yield "  Lowest and highest values:"
    for name, (lowest, highest) in data["ranges"].items():
        yield f"    {name}: {lowest:.6g} to {highest:.6g}"


def _random_play_lines(trial: Report) -> Iterator[str]:
    milliseconds = trial["step_seconds"] * 1000
    yield f"At random: {count(trial['env_steps'], 'step')} of {milliseconds:.2g} ms each"
    if trial["episodes"]:
        yield (
            f"  {count(trial['episodes'], 'episode')}, with a mean return of "
            f"{format_number(trial['reward'])} in {trial['episode_length']:.0f} steps"
        )
