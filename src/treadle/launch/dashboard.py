"""The public functions `ui` and `report`."""

import os
from pathlib import Path

from treadle.dashboard import report as reports
from treadle.dashboard.runs import DAMAGE, explained, find_runs
from treadle.dashboard.server import Dashboard
from treadle.errors import UserError
from treadle.runtime.security.tokens import server_token
from treadle.runtime.settings import user_path

StrPath = str | os.PathLike[str]


def ui(path: StrPath = "runs", *, host: str = "127.0.0.1", port: int = 8100) -> Dashboard:
    """Show a run, or a folder of runs, in the background. The result has `url` and `close()`."""
    # The default folder need not exist yet, since the first run makes it.
    if Path(path) == Path("runs") and not Path(path).exists():
        folder = Path(path)
    else:
        folder = _existing_folder(path)
    return Dashboard(folder, host, port, server_token(host))


def report(run: StrPath, out: StrPath) -> Path:
    """Write a run as one HTML file that needs nothing else."""
    path = _existing_folder(run)
    out = user_path(out)
    runs = find_runs(path)
    matching = [candidate for candidate in runs.values() if candidate.folder.path == path.resolve()]
    if not matching:
        example = f", such as {min(runs)}" if runs else ""
        raise UserError(f"{run} is not a run folder. A report is of one run{example}.")
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report's name must end in .html, and is {out}.")
    try:
        text = reports.report(matching[0])
    except DAMAGE as error:
        raise UserError(f"{run} cannot be read. {explained(error)}") from None
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    return out


def _existing_folder(path: StrPath) -> Path:
    folder = user_path(path)
    if not folder.is_dir():
        raise UserError(f"There is no folder {path}. Name a run, or a folder of runs.")
    return folder
