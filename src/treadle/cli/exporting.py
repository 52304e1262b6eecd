"""The command `export`."""

from pathlib import Path

import click

import treadle
from treadle.cli.subcommand import CommandOutput, Subcommand
from treadle.domains.control.exporting import signature
from treadle.runtime.storage.export import is_c_export


@click.command(cls=Subcommand)
@click.argument("model_or_run")
@click.option(
    "--out",
    type=Path,
    metavar="PATH",
    help="A new folder; for a policy also FILE.onnx or FILE.c, by default in model/.",
)
@click.option(
    "--format",
    "format_name",
    metavar="FORMAT",
    help="transformers (the default), or gguf for llama.cpp and Ollama. For a policy onnx (the "
    "default), or c for a microcontroller.",
)
@click.option("--adapter", is_flag=True, help="Write the adapter alone, not merged weights.")
@click.option(
    "--dtype",
    metavar="DTYPE",
    help="float32, bfloat16, float16, or for gguf q8_0. By default float32, and for gguf float16.",
)
@click.option("--no-score", is_flag=True, help="Do not score an export whose weights were rounded.")
@click.option(
    "--encoder",
    metavar="ENCODER",
    help="FILE.py:CLASS, if a policy's own has moved or was given in Python.",
)
@click.option("--push", metavar="NAME", help="Upload the folder to this repository on the Hub.")
@click.option(
    "--public", is_flag=True, help="Let anyone read the upload. By default it is private."
)
def export(
    model_or_run: str,
    out: Path | None,
    format_name: str | None,
    adapter: bool,
    dtype: str | None,
    no_score: bool,
    encoder: str | None,
    push: str | None,
    public: bool,
) -> CommandOutput:
    """Write a model for other programs, or a control policy as ONNX or C.

    MODEL_OR_RUN is a run folder, or a model or adapter folder. With --push and no --out, it is an
    earlier export.
    """
    earlier_files: set[Path] = set()
    if out is not None:
        earlier_files = _policy_files(out, format_name)
    path = treadle.export(
        model_or_run,
        out,
        format=format_name,
        adapter=adapter,
        dtype=dtype,
        score=not no_score,
        encoder=encoder,
        push=push,
        public=public,
    )
    if push and out is None:
        return CommandOutput(f"Uploaded {path}", {"path": path})

    if path.is_file():
        policy_files = [path]
    else:
        policy_files = sorted(_policy_files(path, format_name) - earlier_files)
    if not policy_files:
        lines = [f"Wrote {path}"]
        for file in path.glob("*.gguf"):
            lines.append(f"Its README.md says how to run {file.name} in llama-server and Ollama.")
        return CommandOutput("\n".join(lines), {"path": path})
    text = "\n".join(f"Wrote {file}\n{signature(file)}" for file in policy_files)
    return CommandOutput(text, {"path": path})


def _policy_files(folder: Path, format_name: str | None) -> set[Path]:
    if format_name == "c":
        return set(filter(is_c_export, folder.glob("*.c")))
    return set(folder.glob("*.onnx"))
