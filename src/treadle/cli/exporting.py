"""The command `export`."""

from pathlib import Path

import click

import treadle
from treadle.cli.subcommand import CommandOutput, Subcommand
from treadle.domains.control.exporting import onnx_signature


@click.command(cls=Subcommand)
@click.argument("model_or_run")
@click.option(
    "--out",
    type=Path,
    metavar="PATH",
    help="A new folder; for a policy also FILE.onnx, by default in model/.",
)
@click.option("--adapter", is_flag=True, help="Write the adapter alone, not merged weights.")
@click.option(
    "--dtype",
    default="float32",
    metavar="DTYPE",
    help="float32 (the default), bfloat16 or float16.",
)
@click.option("--no-score", is_flag=True, help="Do not score an export whose weights were rounded.")
@click.option(
    "--encoder",
    metavar="ENCODER",
    help="FILE.py:CLASS, if a policy's own has moved or was given in Python.",
)
def export(
    model_or_run: str,
    out: Path | None,
    adapter: bool,
    dtype: str,
    no_score: bool,
    encoder: str | None,
) -> CommandOutput:
    """Write a model for other programs, or a control policy as ONNX.

    MODEL_OR_RUN is a run folder, or a model or adapter folder.
    """
    earlier_graphs: set[Path] = set()
    if out is not None:
        earlier_graphs = set(out.glob("*.onnx"))
    path = treadle.export(
        model_or_run, out, adapter=adapter, dtype=dtype, score=not no_score, encoder=encoder
    )

    if path.is_file():
        graphs = [path]
    else:
        graphs = sorted(set(path.glob("*.onnx")) - earlier_graphs)
    if not graphs:
        return CommandOutput(f"Wrote {path}", {"path": path})
    text = "\n".join(f"Wrote {graph}\n{onnx_signature(graph)}" for graph in graphs)
    return CommandOutput(text, {"path": path})
