"""Each command declares its arguments, calls a public function and words the result."""

import argparse
import json
import shlex
import sys
import time
from contextlib import closing
from pathlib import Path

import treadle
from treadle.cli import remote
from treadle.cli.flags import add_flag, add_flags, settings_from
from treadle.cli.reports import Result, check_lines, evaluation_lines
from treadle.config.recipe import ControlRecipe, EvalRecipe, LanguageRecipe, PlayRecipe, ServeRecipe
from treadle.console.text import harmless, readable_json
from treadle.domains.control.exporting import onnx_signature
from treadle.runtime.settings import TOKEN_VARIABLE
from treadle.runtime.tokens import server_token

TRAINING, EVALUATING = (LanguageRecipe, ControlRecipe), (EvalRecipe, PlayRecipe)
LEARNING_FLAGS = (
    "out",
    "eval_data",
    "reward",
    "task",
    "prompts_per_step",
    "temperature",
    "lr",
    "lora_rank",
    "kl_coef",
    "staleness",
    "steps",
    "checkpoint_every",
)


def init_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "example",
        nargs="?",
        default="orders",
        help="orders (a reward; the default), followup (a task), lookup (a tool), relay, checker, router or game "
        "(teams), shapes (images), lander (control) or dock (control from demonstrations)",
    )
    parser.add_argument(
        "folder", nargs="?", help="where to write it; by default a folder named after the example"
    )


def init(arguments: argparse.Namespace) -> Result:
    recipe = treadle.init(arguments.example, arguments.folder)
    path = shlex.quote(str(recipe))
    return Result(
        f"Wrote {recipe}. Next:\n  treadle check {path}\n  treadle train {path}", {"recipe": recipe}
    )


def train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", help="a TOML file of settings, which flags override")
    add_flags(parser, TRAINING)


def train(arguments: argparse.Namespace) -> Result:
    return _finished(treadle.train(arguments.recipe, **settings_from(arguments, TRAINING)))


def resume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="the run folder; flags override its settings")
    add_flags(parser, TRAINING, without=("out", "resume"))


def resume(arguments: argparse.Namespace) -> Result:
    return _finished(treadle.resume(arguments.folder, **settings_from(arguments, TRAINING)))


def _finished(run: "treadle.Run") -> Result:
    value = {
        "path": run.path,
        "model_path": run.model_path,
        "metrics": run.metrics[-1],
        "warnings": run.warnings,
    }
    return Result(run.summary(), value)


def check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rows", action="store_true", help="only print each row as it was read, as JSON"
    )
    train_arguments(parser)


def check(arguments: argparse.Namespace) -> Result:
    settings = settings_from(arguments, TRAINING)
    if arguments.rows:
        from treadle.launch.using import rows_as_read

        rows, warnings = rows_as_read(arguments.recipe, settings)
        for warning in warnings:
            print(harmless(f"Warning: {warning}"), file=sys.stderr)
        return Result("\n".join(map(readable_json, rows)), rows)
    report = treadle.check(arguments.recipe, **settings)
    return Result("\n".join(check_lines(report)), report)


def eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="model_or_run",
        help="a run folder, a model or adapter folder, a Hub id, or a controller as FILE.py:FUNCTION",
    )
    add_flags(parser, EVALUATING, without=("model",))


def evaluate(arguments: argparse.Namespace) -> Result:
    result = treadle.evaluate(**{"model": arguments.target} | settings_from(arguments, EVALUATING))
    for warning in result.get("warnings", ()):
        print(f"Warning: {warning}", file=sys.stderr)
    return Result("\n".join(evaluation_lines(result)), result)


def serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="model_or_run",
        help="a run folder, a model or adapter folder, or a Hub id",
    )
    add_flags(parser, [ServeRecipe], without=("model", "max_calls", "max_tokens"))
    add_flag(
        parser,
        "max_tokens",
        ServeRecipe.model_fields["max_tokens"],
        help="The most in a reply. Default: 2048, or more if the model was trained with more.",
    )
    group = parser.add_argument_group(
        "With --learn, as in `treadle train`; --set reaches the others"
    )
    for name in LEARNING_FLAGS:
        add_flag(group, name, LanguageRecipe.model_fields[name], help=None)


def serve(arguments: argparse.Namespace) -> Result:
    settings = settings_from(arguments, (ServeRecipe, LanguageRecipe))
    treadle.serve(arguments.target, **settings)
    return _finished(
        treadle.Run(Path(settings["out"]))
    )  # only one that learns for some steps ever returns


def ui_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default="runs", help="a run, or a folder of runs; by default runs"
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="any but loopback needs a password in TREADLE_TOKEN"
    )
    parser.add_argument(
        "--port", type=int, default=8100, help="8100 by default; 0 takes any that is free"
    )
    parser.add_argument(
        "--report", metavar="FILE.html", help="only write the run as one file, to send to somebody"
    )


def ui(arguments: argparse.Namespace) -> Result:
    if arguments.report:
        return Result(
            f"Wrote {(path := treadle.report(arguments.folder, arguments.report))}", {"path": path}
        )
    with closing(
        treadle.ui(arguments.folder, host=arguments.host, port=arguments.port)
    ) as dashboard:
        key = (
            f" The password is {TOKEN_VARIABLE}, with any name."
            if server_token(arguments.host)
            else ""
        )
        print(
            harmless(f"Showing {arguments.folder} at {dashboard.url} until Ctrl-C.{key}"),
            file=sys.stderr,
        )
        while True:
            time.sleep(3600)


def export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="model_or_run", help="a run folder, or a model or adapter folder"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="PATH",
        help="a new folder; for a policy also FILE.onnx, by default in model/",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write the adapter alone, not merged weights"
    )
    parser.add_argument(
        "--dtype", default="float32", help="float32 (the default), bfloat16 or float16"
    )
    parser.add_argument(
        "--no-score", action="store_true", help="do not score an export whose weights were rounded"
    )
    parser.add_argument(
        "--encoder", help="FILE.py:CLASS, if a policy's own has moved or was given in Python"
    )


def export(arguments: argparse.Namespace) -> Result:
    others = set(arguments.out.glob("*.onnx")) if arguments.out else set()
    path = treadle.export(
        arguments.target,
        arguments.out,
        adapter=arguments.adapter,
        dtype=arguments.dtype,
        score=not arguments.no_score,
        encoder=arguments.encoder,
    )
    graphs = [path] if path.is_file() else sorted(set(path.glob("*.onnx")) - others)
    text = "\n".join(f"Wrote {graph}\n{onnx_signature(graph)}" for graph in graphs)
    return Result(text or f"Wrote {path}", {"path": path})


def merge_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", help="two or more runs, model folders or Hub ids")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--method", default="ram", help="ram (the default) or average")
    parser.add_argument(
        "--base",
        metavar="MODEL",
        help="what they were trained from; by default what their runs say",
    )


def merge(arguments: argparse.Namespace) -> Result:
    path = treadle.merge(
        arguments.models, arguments.out, method=arguments.method, base=arguments.base
    )
    made = json.loads((path / "merge.json").read_text())
    return Result(
        f"Wrote {path}, by {made['method']} on the base {made['base']}", {"path": path} | made
    )


COMMANDS = {
    "init": (init_arguments, init),
    "check": (check_arguments, check),
    "train": (train_arguments, train),
    "resume": (resume_arguments, resume),
    "eval": (eval_arguments, evaluate),
    "ui": (ui_arguments, ui),
    "serve": (serve_arguments, serve),
    "export": (export_arguments, export),
    "merge": (merge_arguments, merge),
    "worker": (remote.worker_arguments, remote.worker),
    "token": (remote.token_arguments, remote.token),
    "plan": (remote.plan_arguments, remote.plan),
}
