"""Each command declares its arguments, calls a public function and words the result."""

import argparse
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import treadle
from treadle.cli.flags import add_flags, settings_from
from treadle.launch.recipe import EvalRecipe, TrainRecipe
from treadle.launch.text import count, excerpt, figure, harmless, readable_json


class Result(NamedTuple):
    text: str
    value: Any  # for --json


def init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "example", nargs="?", default="orders", help="orders (a reward; the default) or followup (a task)"
    )
    parser.add_argument("folder", nargs="?", help="where to write it; by default a folder named after the example")


def init(arguments: argparse.Namespace) -> Result:
    recipe = treadle.init(arguments.example, arguments.folder)
    path = shlex.quote(str(recipe))
    return Result(f"Wrote {recipe}. Next:\n  treadle check {path}\n  treadle train {path}", {"recipe": recipe})


def train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", help="a TOML file of settings, which flags override")
    add_flags(parser, TrainRecipe)


def train(arguments: argparse.Namespace) -> Result:
    return _finished(treadle.train(arguments.recipe, **settings_from(arguments, TrainRecipe)))


def resume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="the run folder; flags override its settings")
    add_flags(parser, TrainRecipe, without=("out", "resume"))


def resume(arguments: argparse.Namespace) -> Result:
    return _finished(treadle.resume(arguments.folder, **settings_from(arguments, TrainRecipe)))


def _finished(run: "treadle.Run") -> Result:
    value = {"path": run.path, "model_path": run.model_path, "metrics": run.metrics[-1], "warnings": run.warnings}
    return Result(run.summary(), value)


def check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", action="store_true", help="only print each row as it was read, as JSON")
    train_arguments(parser)


def check(arguments: argparse.Namespace) -> Result:
    settings = settings_from(arguments, TrainRecipe)
    if arguments.rows:
        from treadle.launch.checking import read_rows

        rows, problem = read_rows(arguments.recipe, **settings)
        if problem:
            print(harmless(f"Warning: only a task could train on these rows. {problem}"), file=sys.stderr)
        return Result("\n".join(map(readable_json, rows)), rows)
    report = treadle.check(arguments.recipe, **settings)
    return Result("\n".join(_check_lines(report)), report)


def _check_lines(report: dict[str, Any]) -> Iterator[str]:
    splits = ", ".join(f"{rows:,} {split}" for split, rows in report["rows"].items())
    yield f"Rows: {splits}; {count(report['steps'], 'step')}"
    yield f"Columns: {', '.join(report['columns'])}"
    answer = "" if report["answer"] is None else f", whose answer is {excerpt(repr(report['answer']), 60)}"
    yield f"Reward on the first row{answer}:"
    for name, result in report["rewards"].items():
        parts = result.get("parts", {})
        detail = "  ".join(f"{part} {figure(value)}" for part, value in parts.items()) if len(parts) > 1 else ""
        yield f"  {name:<11} {result.get('failure') or figure(result['reward'])}  {detail}".rstrip()
    if "prompt" in report:
        yield "The first prompt, as the model sees it:"
        yield from (f"  | {line}" for line in report["prompt"].split("\n"))
    if lengths := report.get("prompt_tokens"):
        yield f"Prompt tokens: median {lengths['median']:g}, longest {lengths['max']}"
    if memory := report.get("memory"):
        least, free = memory["least_bytes"] / 1e9, memory["free_bytes"] / 1e9
        yield f"Memory ({report['hardware']}): at least {least:.1f} GB, and {free:.1f} GB are free"
    else:
        yield "No model is set, so prompts and memory were not checked."
    yield from (f"Warning: {warning}" for warning in report["warnings"])


def eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="model_or_run", help="a run folder, a model or adapter folder, or a Hub id")
    add_flags(parser, EvalRecipe, without=("model",))


def evaluate(arguments: argparse.Namespace) -> Result:
    result = treadle.evaluate(**{"model": arguments.target} | settings_from(arguments, EvalRecipe))
    samples, intervals = result["samples"], result["intervals"]
    how = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    lines = [f"{count(result['rows'], 'row')}, {count(samples, 'sample')} each, {how}"]
    parts = [key for key in result if key.startswith(("reward/", "log/"))]
    counts = [key for key in result if key.startswith("excluded/")]
    labels = {key: key for key in (*intervals, *parts, "completion_tokens", "truncated", *counts)}
    labels["reward"] = f"reward (avg@{samples})" if samples > 1 else "reward"
    for key, label in labels.items():
        span = f"  (95%: {figure(intervals[key][0])} to {figure(intervals[key][1])})" if intervals.get(key) else ""
        value = result[key] if key in counts else figure(result[key])
        lines.append(f"{label:<{max(map(len, labels.values()))}}  {value}{span}")
    return Result("\n".join(lines), result)


def export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="model_or_run", help="a run folder, or a model or adapter folder")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="write the adapter alone, not merged weights")
    parser.add_argument("--dtype", default="float32", help="float32 (the default), bfloat16 or float16")


def export(arguments: argparse.Namespace) -> Result:
    path = treadle.export(arguments.target, arguments.out, adapter=arguments.adapter, dtype=arguments.dtype)
    return Result(f"Wrote {path}", {"path": path})


COMMANDS = {
    "init": (init_arguments, init),
    "check": (check_arguments, check),
    "train": (train_arguments, train),
    "resume": (resume_arguments, resume),
    "eval": (eval_arguments, evaluate),
    "export": (export_arguments, export),
}
