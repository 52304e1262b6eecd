"""Tells a control run, or its model folder, from a language model."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.files import read_recipe, refuse_placeholders
from treadle.config.recipe import is_control
from treadle.control.settings import POLICY_FILE
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.study import StudyFolder
from treadle.tasks.settings import Function

# These are slow to import, and most commands only ask whether something is a policy.
if TYPE_CHECKING:
    from treadle.control.description import PolicyDescription
    from treadle.control.learners.trained import TrainedPolicy

# A user's controller: FILE.py:NAME, perhaps with arguments in brackets.
CONTROLLER = re.compile(r"(?P<function>.*?\.py:\w+)(?P<arguments>\s*\(.*)?", re.DOTALL)


@dataclass(frozen=True)
class SavedPolicy:
    """A control policy on disk, whose weights have not been read yet."""

    # Its run's folder, or the model folder if that stands alone.
    path: Path
    model_folder: Path
    # Its run's settings. They are empty without a run.
    recipe: dict[str, Any]

    @cached_property
    def description(self) -> "PolicyDescription":
        """Return what the policy sees and does, and the shape of its networks."""
        from treadle.control.description import PolicyDescription

        return PolicyDescription.read(self.model_folder)

    def read(self, encoder: Function | None) -> "TrainedPolicy":
        """Read the weights onto the CPU. An `encoder` takes the place of the stored one's name."""
        from treadle.control.learners.trained import TrainedPolicy

        encoder = encoder or self.recipe.get("encoder") or self.description.network.encoder
        refuse_placeholders({"encoder": encoder})
        description = self.description.with_network(encoder=encoder, device="cpu")
        return TrainedPolicy.read(self.model_folder, description)


def find_policy(name: object) -> SavedPolicy | None:
    """Return the policy of a control run or of its model folder, and None for anything else."""
    if not isinstance(name, str | os.PathLike):
        return None
    path = user_path(name)
    StudyFolder(path).refuse_as_model()
    if (path / POLICY_FILE).is_file():
        run = RunFolder(path.parent)
        if run.is_run():
            return SavedPolicy(run.path, path, read_recipe(run.recipe))
        return SavedPolicy(path, path, {})

    run = RunFolder(path)
    if not run.is_run():
        return None
    recipe = read_recipe(run.recipe)
    if not is_control(recipe):
        return None
    if not run.model.exists():
        raise UserError(
            f"The run {name} has not written its model yet. If it was killed: treadle resume {name}"
        )
    return SavedPolicy(path, run.model, recipe)
