"""The commands for remote workers."""

import argparse
from collections.abc import Iterator
from typing import Any

import treadle
from treadle.cli.flags import add_flag
from treadle.cli.reports import Result
from treadle.console.text import count
from treadle.launch.remote.planning import PlanSettings
from treadle.launch.remote.tokens import issue_token, revoke_token
from treadle.remote.settings import WorkerSettings
from treadle.runtime.settings import Settings


def _add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    for name, field in kind.model_fields.items():
        add_flag(parser, name, field)


def _given(arguments: argparse.Namespace, kind: type[Settings]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in kind.model_fields}


def worker_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--join", required=True, metavar="URL", help="The run's URL. Its token is in TREADLE_TOKEN."
    )
    _add_flags(parser, WorkerSettings)


def worker(arguments: argparse.Namespace) -> Result:
    rows = treadle.worker(arguments.join, **_given(arguments, WorkerSettings))
    return Result(f"The run has ended. This worker sent {count(rows, 'row')}.", {"rows": rows})


def token_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", help="the worker's; its token is made from this and the run's TREADLE_TOKEN"
    )
    parser.add_argument(
        "--revoke", metavar="RUN", help="bar it from the run in this folder, even a running one"
    )


def token(arguments: argparse.Namespace) -> Result:
    if arguments.revoke:
        doubt = (
            ""
            if revoke_token(arguments.name, arguments.revoke)
            else " No worker of that name is on its list."
        )
        return Result(
            f"{arguments.name} is barred from {arguments.revoke}.{doubt}",
            {"revoked": arguments.name},
        )
    return Result(issued := issue_token(arguments.name), {"token": issued})


def plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", nargs="?", help="a run folder, whose measured figures the flags override"
    )
    _add_flags(parser, PlanSettings)


def plan(arguments: argparse.Namespace) -> Result:
    result = treadle.plan(arguments.run, **_given(arguments, PlanSettings))
    return Result("\n".join(_plan_lines(result)), result)


def _plan_lines(plan: dict[str, Any]) -> Iterator[str]:
    yield f"The learner takes {plan['learner_seconds']:.3g} s a step, and a version {plan['delay']:.3g} s to arrive."
    if not plan["delay"]:
        yield "That takes no account of the network: it needs --update-mb, and --uplink-mbit or the column mbit."
    if plan.get("ignored_columns"):
        yield f"These columns of the table mean nothing to the plan: {', '.join(plan['ignored_columns'])}."
    flags = f"--staleness {plan['staleness']} --publish-every {plan['publish_every']}"
    if plan["rollouts_needed"]:
        yield f"With {flags}, {plan['rollouts_needed']:.3g} rollouts a second keep it busy."
    else:
        yield f"With {flags}, no number of workers keeps it busy."
        yield "Raise staleness, get quicker links, or send less, as an adapter does."
    if "workers" not in plan:
        yield "For the cheapest workers and the cost, give a table with --pool."
        return
    prices = f"{plan['price']:,.2f} an hour, where all would cost {plan['price_of_all']:,.2f}"
    yield f"These workers give {plan['rollouts']:.3g} a second, for {prices}:"
    yield from (f"  {number:>5} {name}" for name, number in plan["workers"].items())
    yield f"A step takes {plan['step_seconds']:.3g} s, and a thousand cost {1000 * plan['cost_a_step']:,.2f}."
    yield f"The learner is busy {plan['utilisation']:.0%} of the time."
