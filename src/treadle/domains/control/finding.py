"""Tells a control run, or its model folder, from a language model."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.files import read_recipe, refuse_placeholders
from treadle.config.recipe import is_control
from treadle.control.settings import POLICY_FILE
from treadle.errors import UserError
from treadle.runtime.folder import RunFolder
from treadle.runtime.settings import user_path
from treadle.tasks.settings import Function

if TYPE_CHECKING:
    from treadle.control.description import Description
    from treadle.control.trained import Trained


@dataclass(frozen=True)
class SavedPolicy:
    named: Path  # the run, or the model folder if it stands alone
    folder: Path
    recipe: dict[str, Any]  # empty without a run

    @cached_property
    def description(self) -> "Description":
        from treadle.control.description import Description  # slow

        return Description.read(self.folder)

    def read(self, encoder: Function | None) -> "Trained":
        from treadle.control.trained import Trained  # slow

        encoder = encoder or self.recipe.get("encoder") or self.description.network.encoder
        refuse_placeholders({"encoder": encoder})
        return Trained.read(
            self.folder, self.description.with_network(encoder=encoder, device="cpu")
        )


def find_policy(name: object) -> SavedPolicy | None:
    if not isinstance(name, str | os.PathLike):
        return None
    path = user_path(name)
    is_model = (path / POLICY_FILE).is_file()
    run = RunFolder(path.parent if is_model else path)
    recipe = read_recipe(run.recipe) if run.is_run() else {}
    if is_model:
        return SavedPolicy(run.path if recipe else path, path, recipe)
    if is_control(recipe) and not run.model.exists():
        raise UserError(
            f"The run {name} has not written its model yet. If it was killed: treadle resume {name}"
        )
    return SavedPolicy(path, run.model, recipe) if is_control(recipe) else None
