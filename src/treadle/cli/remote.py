"""The commands for remote workers: `worker`, `token` and `plan`."""

from collections.abc import Iterator
from typing import Any

import click

import treadle
from treadle.cli.flags import field_options, given_values
from treadle.cli.subcommand import CommandOutput, Subcommand
from treadle.console.text import count
from treadle.launch.remote.planning import PlanSettings
from treadle.launch.remote.tokens import issue_token, revoke_token
from treadle.remote.settings import WorkerSettings

JOIN_OPTION = click.Option(
    ["--join"], required=True, metavar="URL", help="The run's URL. Its token is in TREADLE_TOKEN."
)


@click.command(cls=Subcommand, params=[JOIN_OPTION, *field_options(WorkerSettings)])
def worker(join: str, **flags: Any) -> CommandOutput:
    """Sample for a run elsewhere, which was started with --listen."""
    rows = treadle.worker(join, **given_values(flags))
    text = f"The run has ended. This worker sent {count(rows, 'row')}."
    return CommandOutput(text, {"rows": rows})


@click.command(cls=Subcommand)
@click.argument("name")
@click.option(
    "--revoke", "run", metavar="RUN", help="Bar it from the run in this folder, even a running one."
)
def token(name: str, run: str | None) -> CommandOutput:
    """Make or revoke a worker's own token.

    NAME is the worker's; its token is made from this and the run's TREADLE_TOKEN.
    """
    if not run:
        new_token = issue_token(name)
        return CommandOutput(new_token, {"token": new_token})

    was_listed = revoke_token(name, run)
    text = f"{name} is barred from {run}."
    if not was_listed:
        text += " No worker of that name is on its list."
    return CommandOutput(text, {"revoked": name})


@click.command(cls=Subcommand, params=field_options(PlanSettings))
@click.argument("run", required=False)
def plan(run: str | None, **flags: Any) -> CommandOutput:
    """Work out the workers that a learner needs, and what a step will cost.

    RUN is a run folder, whose measured figures the flags override.
    """
    result = treadle.plan(run, **given_values(flags))
    lines = [*_demand_lines(result), *_pool_lines(result)]
    return CommandOutput("\n".join(lines), result)


def _demand_lines(plan: dict[str, Any]) -> Iterator[str]:
    """Say how many rollouts the learner needs."""
    yield (
        f"The learner takes {plan['learner_seconds']:.3g} s a step, "
        f"and a version {plan['delay']:.3g} s to arrive."
    )
    if not plan["delay"]:
        yield (
            "That takes no account of the network: "
            "it needs --update-mb, and --uplink-mbit or the column mbit."
        )
    if plan.get("ignored_columns"):
        columns = ", ".join(plan["ignored_columns"])
        yield f"These columns of the table mean nothing to the plan: {columns}."

    flags = f"--staleness {plan['staleness']} --publish-every {plan['publish_every']}"
    if plan["rollouts_needed"]:
        yield f"With {flags}, {plan['rollouts_needed']:.3g} rollouts a second keep it busy."
    else:
        yield f"With {flags}, no number of workers keeps it busy."
        yield "Raise staleness, get quicker links, or send less, as an adapter does."


def _pool_lines(plan: dict[str, Any]) -> Iterator[str]:
    """Say which workers supply those rollouts, and at what cost."""
    if "workers" not in plan:
        yield "For the cheapest workers and the cost, give a table with --pool."
        return
    prices = f"{plan['price']:,.2f} an hour, where all would cost {plan['price_of_all']:,.2f}"
    yield f"These workers give {plan['rollouts']:.3g} a second, for {prices}:"
    for name, number in plan["workers"].items():
        yield f"  {number:>5} {name}"
    thousand_steps = 1000 * plan["cost_a_step"]
    yield f"A step takes {plan['step_seconds']:.3g} s, and a thousand cost {thousand_steps:,.2f}."
    yield f"The learner is busy {plan['utilisation']:.0%} of the time."
