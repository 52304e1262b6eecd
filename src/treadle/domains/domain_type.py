"""What the commands need of a domain. Importing a `DomainType` has to be quick."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from treadle.config.files import StrPath
from treadle.config.recipe import Recipe
from treadle.config.validation import validate
from treadle.errors import UserError
from treadle.runtime.groups import Metrics
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.settings import Function

# It imports torch, which is slow.
if TYPE_CHECKING:
    from treadle.domains.base import Domain

R = TypeVar("R", bound=Recipe)

# What `treadle check` has found out about one stage.
Report = dict[str, Any]


class ExportOptions(NamedTuple):
    """The options of `treadle export`. A domain refuses those that do not apply to it."""

    adapter: bool
    dtype: str | None
    score: bool
    encoder: Function | None
    format: str | None = None
    # The export will be uploaded, so it needs a folder of its own, and must work elsewhere.
    is_for_hub: bool = False


class DomainType(ABC, Generic[R]):
    """One kind of policy, such as language models: how its runs are set up and its models used.

    Training needs only `recipe_class`, `recognises` and `open`. Each further method adds a command
    or a feature, and by default says that the domain lacks it.
    """

    recipe_class: type[R]
    # A stage takes these settings from the model that it starts from, unless it sets them.
    inherited_settings: Collection[str] = ()

    @abstractmethod
    def recognises(self, values: Mapping[str, Any]) -> bool:
        """Return whether settings, as they were given, are meant for this domain."""

    @abstractmethod
    def open(
        self, recipe: R, folder: RunFolder, warn: Callable[[str], None], later_stages: Sequence[R]
    ) -> AbstractContextManager["Domain"]:
        """Read and check a run's inputs, and yield its `Domain` for as long as the run lasts."""

    def make_recipe(self, values: Mapping[str, Any], origin: Mapping[str, str]) -> R:
        """Return the values as a recipe. `origin` names the place that each key came from."""
        return validate(self.recipe_class, values, origin)

    def check_settings(self, recipe: R) -> None:
        """Refuse settings that cannot work, without reading any input."""
        return

    # Recipes with stages.

    def shared_settings_to_skip(self, values: Mapping[str, Any]) -> Collection[str]:
        """Return the shared settings that a stage with these values does not take."""
        return ()

    def check_stage_settings(self, shared_keys: Collection[str], stages: Sequence[R]) -> None:
        """Refuse stages that cannot follow each other. `shared_keys` are set for all of them."""
        return

    def check_stage_inputs(self, stages: Mapping[str, R]) -> None:
        """Check all stages' inputs before the first runs, so that a late mistake costs no time."""
        return

    def start_after(self, recipe: R, previous: R, previous_folder: RunFolder) -> Mapping[str, Any]:
        """Return the settings that make a stage start from the model of the one before."""
        raise _lacking("stages")

    # `treadle check`.

    def check(self, stages: Mapping[str, R]) -> dict[str, Report]:
        """Try each stage without training, and return the reports by name."""
        raise _lacking("check")

    def read_rows(self, recipe: R) -> tuple[Sequence[Any], list[str]]:
        """Return the recipe's data as it is learned from, and any warnings about it."""
        raise _lacking("rows")

    # Trained models.

    def recognises_model(self, model: StrPath | Function) -> bool:
        """Return whether a run, a model or a function is one of this domain's."""
        return False

    def evaluate(self, model: StrPath | Function, settings: Mapping[str, Any]) -> Metrics:
        """Score a model."""
        raise _lacking("evaluation")

    def export(self, model: StrPath, out: StrPath | None, options: ExportOptions) -> Path:
        """Write a model for use outside Treadle, and return its path."""
        raise _lacking("export")

    def load(self, model: StrPath, settings: Mapping[str, Any]) -> Any:
        """Return a model as an object that a user's program can act with."""
        raise _lacking("policy to load")


def stages_after(name: str, stages: Mapping[str, R]) -> list[R]:
    """Return the stages that follow the named one."""
    position = list(stages).index(name)
    return list(stages.values())[position + 1 :]


def models_to_compare(model: StrPath | Function, settings: Mapping[str, Any]) -> list[Any]:
    """Return the one or several models that an evaluation is `against`, and then the model."""
    against = settings.get("against")
    if against is None:
        return [model]
    if isinstance(against, list | tuple):
        return [*against, model]
    return [against, model]


def _lacking(what: str) -> UserError:
    return UserError(f"This kind of run has no {what}.")
