"""The folder of a study: several seeds of one recipe, or the trials of a search."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.errors import UserError
from treadle.runtime.security.redaction import redact
from treadle.runtime.storage import atomic

# The kinds of study.
SEEDS = "seeds"
SETTINGS = "settings"
CONTROLLER = "controller"


class StudyFolder:
    """The files of one study. Its runs are ordinary run folders within it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The settings as they were given.
        self.recipe = path / "recipe.toml"
        # All that the study has done and found. Only the command's own process writes it.
        self.report = path / "study.json"
        # What a search has found, as a recipe.
        self.best = path / "best.toml"

    def exists(self) -> bool:
        """Say whether the folder holds a study."""
        return self.report.is_file()

    def read(self) -> dict[str, Any]:
        """Return the report."""
        try:
            report = json.loads(self.report.read_text("utf-8-sig"))
        except (ValueError, RecursionError):
            report = None
        if not isinstance(report, dict) or report.get("kind") not in (SEEDS, SETTINGS, CONTROLLER):
            raise UserError(
                f"{self.report} is damaged. Put a copy back, or start anew with another --out."
            )
        return report

    def write(self, report: Mapping[str, Any]) -> None:
        """Replace the report. A kill leaves either the old one or the new one."""
        self.path.mkdir(parents=True, exist_ok=True)
        atomic.write_text(self.report, json.dumps(redact(dict(report)), indent=2))

    @property
    def kind(self) -> str:
        """Return which kind of study this is."""
        return self.read()["kind"]

    def chosen_run(self) -> Path:
        """Return the run whose model is the one to use."""
        report = self.read()
        if report["kind"] == CONTROLLER:
            raise UserError(
                f"{self.path} holds a controller's numbers, and no model. To score them, give "
                f"treadle eval the controller that {self.best} names, in quotes, and its --env."
            )
        if not report.get("use"):
            raise UserError(
                f"{self.path} has not chosen a model yet. Name one of the runs within it, "
                f"or finish it with: treadle resume {self.path}"
            )
        return self.path / report["use"]

    def refuse_as_model(self) -> None:
        """If the folder holds a study, say which of its runs to name in its place."""
        if self.exists():
            raise UserError(f"{self.path} holds several runs. Name one: {self.chosen_run()}")
