"""Runs the learning suite, reports on its results, or pretrains its stand-in model."""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

import treadle
from benchmarks.suite.arms import CONDITIONS, arms_named
from benchmarks.suite.report import plot, report
from benchmarks.suite.results import CURVES, read_results
from benchmarks.suite.runner import Runner, is_stand_in
from benchmarks.suite.tasks import (
    FIRST_REPORTING_SEED,
    REPORTING_TASKS,
    TASKS,
    TUNING_TASKS,
    Sources,
)
from treadle.cli.flags import recipe_settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK_SETS = {"all": tuple(TASKS), "tuning": TUNING_TASKS, "reporting": REPORTING_TASKS}
GOAL = 0.9
STAND_IN_STEPS = 1200


def task_names(given):
    """Return the tasks that some names of tasks and of sets of tasks stand for."""
    names = [name for word in given for name in TASK_SETS.get(word, [word])]
    return list(dict.fromkeys(names))


def chosen_arms(arguments, is_small):
    """Return the arms that the arguments name, each with the further settings."""
    arms = [arm for text in arguments.arms for arm in arms_named(text, is_small)]
    name = arguments.name or ",".join(arguments.set)
    if not name:
        return arms
    settings = recipe_settings([], {}, arguments.set)
    return [arm.changed(name, settings) for arm in arms]


def run_command(arguments):
    """Do the runs that the results file lacks, and then report on the whole file."""
    is_small = is_stand_in(arguments.model)
    arms = chosen_arms(arguments, is_small)
    sources = Sources(arguments.snips, is_small)
    tasks = {name: TASKS[name](sources) for name in task_names(arguments.tasks)}
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(arguments.model, arguments.results, Path(scratch), arguments.keep)
        # Seeds come last, so that a suite that is stopped early has one seed of everything.
        for seed, name, arm in product(arguments.seeds, tasks, arms):
            if arm.suits(tasks[name]):
                result = runner.run(name, tasks[name], arm, seed)
                if result is not None:
                    print(describe(result), flush=True)
    print()
    show(read_results(arguments.results).values(), arguments)


def describe(result):
    """Return a line on one run."""
    name = f"{result['task']}, {result['arm']}, seed {result['seed']}"
    if "error" in result:
        return f"{name}: failed: {result['error']}"
    before = result["before"]
    after = result["after"]
    return (
        f"{name}: {before['score']:.3f} to {after['score']:.3f}, {after['tokens']:.1f} tokens, "
        f"{result['steps']} steps, {result['rollouts']} rollouts, {result['seconds']:.0f} s"
    )


def report_command(arguments):
    """Report on the chosen tasks and arms of a results file."""
    chosen = []
    for result in read_results(arguments.results).values():
        has_arm = not arguments.arms or result["arm"] in arguments.arms
        if has_arm and result["task"] in task_names(arguments.tasks):
            chosen.append(result)
    show(chosen, arguments)


def show(results, arguments):
    """Print the tables, and draw the curves if that was asked for."""
    if not results:
        raise treadle.UserError(f"{arguments.results} has no results of these tasks and arms.")
    print(report(results, arguments.goal, arguments.curve))
    if arguments.plot and any("curve" in result for result in results):
        plot(results, arguments.curve, arguments.plot)


def stand_in_command(arguments):
    """Pretrain the stand-in."""
    # It imports torch, which a report does not need.
    from benchmarks.suite.stand_in import pretrain

    pretrain(arguments.folder, arguments.steps, arguments.seed)


def make_parser():
    """Return the parser of the three subcommands."""
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("results", type=Path, help="a JSONL file, with a line for each run")
    shared.add_argument("--tasks", nargs="+", choices=[*TASK_SETS, *TASKS], default=["all"])
    shared.add_argument("--goal", type=float, default=GOAL, help="the score whose cost is shown")
    shared.add_argument("--curve", choices=CURVES, default="train")
    shared.add_argument("--plot", type=Path, help="an SVG file for the curves")

    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    commands = parser.add_subparsers(required=True)

    run = commands.add_parser("run", parents=[shared], help=run_command.__doc__)
    run.set_defaults(command=run_command)
    run.add_argument("--model", default=MODEL)
    run.add_argument("--snips", type=Path, help="the folder of SNIPS, which a stand-in never needs")
    run.add_argument(
        "--arms",
        nargs="+",
        default=["auto", "grpo", "sft"],
        help=f"each as ALGORITHM[@RATE][+CONDITION...], with {', '.join(CONDITIONS)}",
    )
    first = FIRST_REPORTING_SEED
    run.add_argument("--seeds", type=int, nargs="+", default=[first, first + 1, first + 2])
    run.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting for every arm. eval_every=N gives a held-out curve",
    )
    run.add_argument("--name", help="what the arms' names end with; by default their --set")
    run.add_argument("--keep", type=Path, help="a folder in which the runs' folders stay")

    read = commands.add_parser("report", parents=[shared], help=report_command.__doc__)
    read.set_defaults(command=report_command)
    read.add_argument("--arms", nargs="+", help="names as in the tables; by default all")

    stand_in = commands.add_parser("stand-in", help=stand_in_command.__doc__)
    stand_in.set_defaults(command=stand_in_command)
    stand_in.add_argument("folder", type=Path)
    stand_in.add_argument("--steps", type=int, default=STAND_IN_STEPS)
    stand_in.add_argument("--seed", type=int, default=0)
    return parser


def main(words=None):
    """Run a subcommand, and return the exit status."""
    arguments = make_parser().parse_args(words)
    try:
        arguments.command(arguments)
    except treadle.UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
