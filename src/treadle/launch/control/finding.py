"""Tells a control run, or its model folder, from a language model."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.control.settings import POLICY_FILE
from treadle.errors import UserError
from treadle.launch.recipe_file import StrPath, read_recipe, refuse_placeholders
from treadle.runtime.folder import RunFolder
from treadle.runtime.settings import user_path
from treadle.tasks.settings import Function

if TYPE_CHECKING:
    from treadle.control.policy import Policy


@dataclass(frozen=True)
class SavedPolicy:
    named: Path  # the run, or the model folder if it stands alone
    folder: Path
    recipe: dict[str, Any]  # empty without a run

    def load(self, encoder: Function | None) -> "Policy":
        from treadle.control.policy import Policy  # slow

        encoder = encoder or self.recipe.get("encoder")
        encoder = encoder or json.loads((self.folder / POLICY_FILE).read_text())["network"]["encoder"]
        refuse_placeholders({"encoder": encoder})
        return Policy.load(self.folder, encoder)


def find_policy(name: StrPath) -> SavedPolicy | None:
    if not isinstance(name, str | os.PathLike):
        return None
    path = user_path(name)
    is_model = (path / POLICY_FILE).is_file()
    run = RunFolder(path.parent if is_model else path)
    recipe = read_recipe(run.recipe) if run.is_run() else {}
    if is_model:
        return SavedPolicy(run.path if recipe else path, path, recipe)
    if "env" in recipe and not run.model.exists():
        raise UserError(f"The run {name} has not written its model yet. If it was killed: treadle resume {name}")
    return SavedPolicy(path, run.model, recipe) if "env" in recipe else None
