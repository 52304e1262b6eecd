"""The command `ui`."""

import sys
import time
from contextlib import closing

import click

import treadle
from treadle.cli.subcommand import CommandOutput, Subcommand
from treadle.console.text import sanitise
from treadle.runtime.security.tokens import server_token
from treadle.runtime.settings import TOKEN_VARIABLE


@click.command(cls=Subcommand)
@click.argument("folder", default="runs")
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="HOST",
    help="Any but loopback needs a password in TREADLE_TOKEN.",
)
@click.option(
    "--port", type=int, default=8100, metavar="N", help="8100 by default; 0 takes any that is free."
)
@click.option(
    "--report", metavar="FILE.html", help="Only write the run as one file, to send to somebody."
)
def ui(folder: str, host: str, port: int, report: str | None) -> CommandOutput:
    """Show a run, or a folder of runs, in a browser; or write a report.

    FOLDER is a run, or a folder of runs; by default runs.
    """
    if report:
        path = treadle.report(folder, report)
        return CommandOutput(f"Wrote {path}", {"path": path})

    with closing(treadle.ui(folder, host=host, port=port)) as dashboard:
        message = f"Showing {folder} at {dashboard.url} until Ctrl-C."
        if server_token(host):
            message += f" The password is {TOKEN_VARIABLE}, with any name."
        print(sanitise(message), file=sys.stderr)
        # The server runs in a thread of its own.
        while True:
            time.sleep(3600)
