"""`ui` and `report`."""

import os
from pathlib import Path

from treadle.dashboard import report as reports
from treadle.dashboard.runs import DAMAGE, explained, find_runs
from treadle.dashboard.server import Dashboard
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.runtime.tokens import server_token

StrPath = str | os.PathLike[str]


def ui(path: StrPath = "runs", *, host: str = "127.0.0.1", port: int = 8100) -> Dashboard:
    """Show a run, or a folder of runs, in the background. The result has the page's `url`, and `close()`."""
    is_awaited = Path(path) == Path("runs") and not Path(path).exists()  # the first run makes it
    return Dashboard(Path(path) if is_awaited else _folder(path), host, port, server_token(host))


def report(run: StrPath, out: StrPath) -> Path:
    """Write a run as one HTML file that needs nothing else."""
    runs, out = find_runs(path := _folder(run)), user_path(out)
    if not (own := [found for found in runs.values() if found.folder.path == path.resolve()]):
        raise UserError(
            f"{run} is not a run folder. A report is of one run{f', such as {min(runs)}' if runs else ''}."
        )
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report's name must end in .html, and is {out}.")
    try:
        text = reports.report(own[0])
    except DAMAGE as error:
        raise UserError(f"{run} cannot be read. {explained(error)}") from None
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    return out


def _folder(path: StrPath) -> Path:
    if not (folder := user_path(path)).is_dir():
        raise UserError(f"There is no folder {path}. Name a run, or a folder of runs.")
    return folder
