"""Opens a control run: its inputs are checked before the slow imports that training needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from treadle.config.recipe import ControlRecipe
from treadle.domains.control.inputs import checked_control
from treadle.runtime.folder import RunFolder

if TYPE_CHECKING:
    from treadle.domains.base import Domain


@contextmanager
def open_control(
    recipe: ControlRecipe,
    folder: RunFolder,
    warn: Callable[[str], None],
    later_stages: Sequence[ControlRecipe],
) -> Iterator["Domain"]:
    """Try the environments, read the logs, and yield the run's domain."""
    inputs = checked_control(recipe, {}, has_weights=bool(folder.checkpoints.latest()))

    from treadle.domains.control.domain import ControlDomain

    saved_step = folder.steps_saved()
    progress = next((line for line in folder.metrics.read() if line["step"] == saved_step), {})
    yield ControlDomain(inputs, progress, warn)
