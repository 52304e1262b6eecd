"""The control domain, as the commands see it.

Each command imports its own module when it is called, because those import torch, which is slow.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.files import StrPath, read_recipe
from treadle.config.recipe import ControlRecipe, is_control
from treadle.control.defaults import implied_by, unused_settings
from treadle.control.settings import (
    DEFAULT_OFFLINE,
    OFFLINE,
    PLANNING,
    QUALITY_METRICS,
    TABLE_SETTINGS,
)
from treadle.domains.control.finding import CONTROLLER, SavedPolicy, find_policy
from treadle.domains.domain_type import DomainType, ExportOptions, Report, models_to_compare
from treadle.domains.run_settings import check_keep_best
from treadle.errors import UserError
from treadle.runtime.groups import Metrics
from treadle.runtime.metrics.ranking import LAST
from treadle.runtime.settings import omit, user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.settings import Function

if TYPE_CHECKING:
    from treadle.control.policy import Policy
    from treadle.domains.base import Domain


class ControlType(DomainType[ControlRecipe]):
    """Policies that act in a Gymnasium or PettingZoo environment, or learn from its logs."""

    recipe_class = ControlRecipe

    def recognises(self, values: Mapping[str, Any]) -> bool:
        """Return whether the settings have an environment, or learn from logged transitions."""
        return is_control(values)

    @contextmanager
    def open(
        self,
        recipe: ControlRecipe,
        folder: RunFolder,
        warn: Callable[[str], None],
        later_stages: Sequence[ControlRecipe],
    ) -> Iterator["Domain"]:
        """Try the environments, read the logs, and yield the run's domain."""
        from treadle.domains.control.inputs import checked_inputs

        inputs = checked_inputs(recipe, {}, has_weights=bool(folder.checkpoints.latest()))

        # A mistake in the inputs is reported before torch is imported.
        from treadle.domains.control.domain import ControlDomain

        saved_step = folder.steps_saved()
        progress = next((line for line in folder.metrics.read() if line["step"] == saved_step), {})
        yield ControlDomain(inputs, progress, warn)

    def make_recipe(self, values: Mapping[str, Any], origin: Mapping[str, str]) -> ControlRecipe:
        """Return the recipe, with the defaults that its kind of run implies."""
        recipe = super().make_recipe({**values, "algorithm": _algorithm(values)}, origin)
        implied = implied_by(dict(recipe)) | _episodes_so_far(recipe)
        not_given = {key: value for key, value in implied.items() if values.get(key) is None}
        recipe = recipe.model_copy(update=not_given)
        # Only validation chooses within a limit. Evaluations would go by the return alone.
        is_unvalidated = recipe.eval_episodes and not recipe.validation_episodes
        if recipe.cost_limit is not None and is_unvalidated and not recipe.keep_best:
            return recipe.model_copy(update={"keep_best": LAST})
        return recipe

    def check_settings(self, recipe: ControlRecipe) -> None:
        """Refuse conflicts, and a `keep_best` that no control run measures."""
        refuse_conflicts(recipe, Scope.CONTROL)
        check_keep_best(recipe.keep_best, QUALITY_METRICS)

    def shared_settings_to_skip(self, values: Mapping[str, Any]) -> Collection[str]:
        """Return the settings that only other stages' algorithms or data have a use for."""
        skipped = _unused_by_stage(str(_algorithm(values)).lower())
        if values.get("data") is None:
            skipped |= {"action_range", *TABLE_SETTINGS}
        return skipped

    def check_stage_settings(
        self, shared_keys: Collection[str], stages: Sequence[ControlRecipe]
    ) -> None:
        """Refuse a shared setting that every stage has skipped."""
        for key in sorted(shared_keys):
            if all(key in _unused_by_stage(stage.algorithm) for stage in stages):
                raise UserError(f"{key} applies to none of the stages' algorithms. Remove it.")

    def check_stage_inputs(self, stages: Mapping[str, ControlRecipe]) -> None:
        """Try each stage's environment, and check that the model of the one before will fit it."""
        from treadle.domains.control.inputs import checked_stages

        checked_stages(stages)

    def start_after(
        self, recipe: ControlRecipe, previous: ControlRecipe, previous_folder: RunFolder
    ) -> Mapping[str, Any]:
        """Make the previous stage's policy this one's model, or its teacher."""
        return recipe.following(str(previous_folder.model.resolve()))

    def check(self, stages: Mapping[str, ControlRecipe]) -> dict[str, Report]:
        """Read each stage's data, and play its environment at random."""
        from treadle.domains.control.checking import check_control

        return check_control(stages)

    def read_rows(self, recipe: ControlRecipe) -> tuple[Sequence[Any], list[str]]:
        """Return the logged transitions."""
        self.check_settings(recipe)
        from treadle.domains.control.checking import read_transitions

        return read_transitions(recipe), []

    def recognises_model(self, model: StrPath | Function) -> bool:
        """Return whether this is a controller, an ONNX file, a control run or its model folder."""
        return _is_controller(model) or _is_onnx(model) or find_policy(model) is not None

    def evaluate(self, model: StrPath | Function, settings: Mapping[str, Any]) -> Metrics:
        """Score a policy or a controller, beside those that it is `against`."""
        models = models_to_compare(model, settings)
        settings = omit(settings, ["against"])
        if _is_for_a_log(models, settings):
            from treadle.domains.control.estimating import evaluate_on_log

            return evaluate_on_log(models, settings)
        from treadle.domains.control.evaluation.command import evaluate_in_env

        return evaluate_in_env(models, settings)

    def export(self, model: StrPath, out: StrPath | None, options: ExportOptions) -> Path:
        """Write a policy as ONNX or C."""
        if options.adapter or options.dtype not in (None, "float32"):
            raise UserError(
                "adapter and dtype apply to language models, and this is a control policy. "
                "Remove them."
            )
        saved = _saved_policy(model)
        _refuse_a_planner(saved)
        from treadle.domains.control.exporting import export_policy

        return export_policy(saved, out, options.encoder, options.format)

    def load(self, model: StrPath, settings: Mapping[str, Any]) -> "Policy":
        """Return a run's policy, on the CPU."""
        for key in settings.keys() - {"encoder"}:
            raise UserError(f"A control policy is loaded without the setting '{key}'. Remove it.")
        return _saved_policy(model).read(settings.get("encoder")).policy()


def _algorithm(values: Mapping[str, Any]) -> Any:
    """Return the algorithm that the settings name, or else the default for their kind of run."""
    if values.get("algorithm") is not None:
        return values["algorithm"]
    if values.get("data") is not None and values.get("env") is None:
        return DEFAULT_OFFLINE
    return "ppo"


def _episodes_so_far(recipe: ControlRecipe) -> dict[str, int]:
    """Return how many episodes have scored a run that goes on.

    Their defaults follow from whether a length is given, and other numbers would void its scores.
    """
    if not (recipe.resume and recipe.out and recipe.eval_episodes):
        return {}
    folder = RunFolder(user_path(recipe.out))
    # With stages, this folder holds only the last one's settings.
    if not folder.is_run() or folder.plan.exists():
        return {}
    stored = read_recipe(folder.recipe)
    if not stored.get("eval_episodes"):
        return {}
    return {key: stored.get(key, 0) for key in ("eval_episodes", "validation_episodes")}


def _is_for_a_log(models: Sequence[StrPath | Function], settings: Mapping[str, Any]) -> bool:
    """Return whether a log is named, or else a run has one and nothing brings an environment."""
    if settings.get("data") is not None:
        return True
    recipes = [saved.recipe for saved in map(find_policy, models) if saved]
    if any(values.get("env") is not None for values in [settings, *recipes]):
        return False
    return any("data" in recipe for recipe in recipes)


def _unused_by_stage(algorithm: str) -> set[str]:
    # A control rate is never skipped, because a machine must not go unpaced.
    unused = unused_settings(algorithm) - {"control_rate"}
    if algorithm in OFFLINE:
        unused |= {"workers", "max_workers", "staleness"}
    return unused


def _refuse_a_planner(saved: SavedPolicy) -> None:
    algorithm = saved.description.network.algorithm
    if algorithm in PLANNING:
        raise UserError(
            f"A policy of {algorithm} plans its actions, which an exported file cannot do. Run it "
            "with treadle.load, or export a student of it: --algorithm distill --teacher RUN."
        )


def _is_controller(model: StrPath | Function) -> bool:
    return callable(model) or CONTROLLER.fullmatch(str(model)) is not None


def _is_onnx(model: StrPath | Function) -> bool:
    return str(model).endswith(".onnx")


def _saved_policy(model: StrPath) -> SavedPolicy:
    saved = find_policy(model)
    if saved is None:
        raise UserError(f"{model} is not a control run or its model folder.")
    return saved
