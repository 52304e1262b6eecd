"""The language domain, as the commands see it.

Modules that import torch or transformers are imported only when they are needed. That is slow, and
a mistake in the inputs should be reported first.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.compatibility import Scope, refuse_conflicts
from treadle.config.files import StrPath
from treadle.config.policies import policies_of
from treadle.config.recipe import LanguageRecipe
from treadle.console.picks import pick_lines
from treadle.console.terminal import Terminal
from treadle.domains.domain_type import DomainType, ExportOptions, Report, stages_after
from treadle.domains.language.catalogue_picks import refuse_conflicts_of_opponent
from treadle.domains.language.checking import check_stages, read_rows
from treadle.domains.language.inputs import checked_inputs
from treadle.domains.language.model_names import model_name
from treadle.domains.language.network import check_network
from treadle.domains.language.picking import (
    PickedRecipe,
    with_picks,
    with_stored_picks,
)
from treadle.domains.language.policies import errors_of_policy, local_models
from treadle.domains.language.shared_prompting import with_shared_prompting
from treadle.domains.language.usage import for_training, usage_of
from treadle.domains.run_settings import check_keep_best
from treadle.errors import UserError
from treadle.lm.model.pins import pinning_models
from treadle.lm.model.usage import PROMPT_KEYS
from treadle.lm.presets import NOT_FOR_SFT
from treadle.lm.settings import QUALITY_METRICS, LoraSettings
from treadle.remote.settings import RemoteRunSettings
from treadle.runtime.extensions import extensions
from treadle.runtime.groups import Metrics
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.picking.picks import PICKED_SETTINGS
from treadle.tasks.settings import Function

if TYPE_CHECKING:
    from treadle.domains.base import Domain
    from treadle.domains.language.prediction.model import LanguageModel

# A stage of supervised learning leaves these shared settings to the other stages.
SKIPPED_BY_SFT = (
    *NOT_FOR_SFT,
    "method_options",
    "roles",
    "policies",
    *RemoteRunSettings.model_fields,
    *extensions("network_setting"),
)


class LanguageType(DomainType[LanguageRecipe]):
    """Language models, which answer prompts or play a part in a user's task."""

    recipe_class = LanguageRecipe
    inherited_settings = (*PROMPT_KEYS, *PICKED_SETTINGS, "eval")

    def recognises(self, values: Mapping[str, Any]) -> bool:
        """Take any settings, since this is the default domain."""
        return True

    @contextmanager
    def open(
        self,
        recipe: LanguageRecipe,
        folder: RunFolder,
        warn: Callable[[str], None],
        later_stages: Sequence[LanguageRecipe],
    ) -> Iterator["Domain"]:
        """Read the rows, start the user's code, and yield the run's domain."""
        with ExitStack() as stack:
            stack.enter_context(pinning_models(folder.model_revisions()))
            if folder.is_run():
                picked = PickedRecipe(with_stored_picks(recipe, folder))
                picked.add_catalogue_defaults()
            else:
                picked = with_picks(recipe, usage_of(recipe.model))
            picked.recipe = for_training(picked.recipe, folder, warn)
            later_stages = [with_picks(stage).recipe for stage in later_stages]
            examples, code = stack.enter_context(
                checked_inputs(picked.recipe, later_stages=later_stages)
            )
            for notice in [*picked.warnings, *examples.notices]:
                warn(notice)
            # This refuses a model whose folder does not exist.
            local_models(picked.recipe)
            picked.add_length_limit(examples)
            for line in pick_lines(picked.values, picked.unused_columns):
                Terminal().say(line)
            recipe = with_shared_prompting(picked.recipe, examples, folder)

            from treadle.domains.language.domain import LanguageDomain

            yield LanguageDomain(recipe, examples, code, warn, stack)

    def check_settings(self, recipe: LanguageRecipe) -> None:
        """Refuse conflicts in the run and in each policy, and a network that cannot work."""
        refuse_conflicts(recipe, Scope.LANGUAGE)
        refuse_conflicts(recipe, Scope.SCORING)
        for name, policy in policies_of(recipe).items():
            if policy.settings.is_trained:
                with errors_of_policy(name):
                    refuse_conflicts(policy.recipe, Scope.LEARNER)
        refuse_conflicts(recipe, Scope.LEARNER)
        check_keep_best(recipe.keep_best, QUALITY_METRICS)
        check_network(recipe)

    def shared_settings_to_skip(self, values: Mapping[str, Any]) -> Collection[str]:
        """Return the settings that have no meaning for a stage, if it only imitates."""
        if values.get("algorithm") == "sft":
            return SKIPPED_BY_SFT
        return ()

    def check_stage_settings(
        self, shared_keys: Collection[str], stages: Sequence[LanguageRecipe]
    ) -> None:
        """Refuse in an earlier stage what only the last can have."""
        for stage in stages[:-1]:
            refuse_conflicts(stage, Scope.EARLIER_STAGE)

    def check_stage_inputs(self, stages: Mapping[str, LanguageRecipe]) -> None:
        """Read each stage's rows, start its code and try its methods."""
        stages = {name: with_picks(recipe).recipe for name, recipe in stages.items()}
        for name, recipe in stages.items():
            later_stages = stages_after(name, stages)
            if later_stages:
                refuse_conflicts_of_opponent(recipe, Scope.EARLIER_STAGE)
            with checked_inputs(recipe, later_stages=later_stages) as (examples, code):
                model_name(recipe.model)
                from treadle.domains.language.methods import checked_methods

                checked_methods(recipe, examples, code)

    def start_after(
        self, recipe: LanguageRecipe, previous: LanguageRecipe, previous_folder: RunFolder
    ) -> Mapping[str, Any]:
        """Start from the previous stage's model, or from its adapter if that has the same shape.

        The adapter is then trained further, so that the last one still fits the first model.
        """
        is_alike = recipe.lora_rank == previous.lora_rank and recipe.lora == previous.lora
        # Several policies each need an adapter of their own, and take `lora_rank` for that.
        if previous_folder.adapter.exists() and is_alike and not recipe.policies:
            adapter = str(previous_folder.adapter.resolve())
            return {"model": adapter, "lora_rank": 0, "lora": LoraSettings()}
        return {"model": str(previous_folder.model.resolve())}

    def check(self, stages: Mapping[str, LanguageRecipe]) -> dict[str, Report]:
        """Read each stage's data, try its rewards, and plan its model."""
        return check_stages(stages)

    def read_rows(self, recipe: LanguageRecipe) -> tuple[Sequence[Any], list[str]]:
        """Return the training rows as they were read, and warnings about them."""
        return read_rows(recipe)

    def recognises_model(self, model: StrPath | Function) -> bool:
        """Take any model, since a name that is no folder may be a Hub id."""
        return True

    def evaluate(self, model: StrPath | Function, settings: Mapping[str, Any]) -> Metrics:
        """Score a model, an adapter or a run on rows."""
        from treadle.domains.language.analysis.evaluate import evaluate_model

        assert not callable(model), "a function is a controller"
        if isinstance(settings.get("against"), list):
            raise UserError("Language models are compared two at a time. Name only two.")
        return evaluate_model(model, settings)

    def export(self, model: StrPath, out: StrPath | None, options: ExportOptions) -> Path:
        """Write a model to a new folder, for use outside Treadle."""
        from treadle.domains.language.exporting import export_model

        return export_model(model, out, options)

    def load(self, model: StrPath, settings: Mapping[str, Any]) -> "LanguageModel":
        """Load a model into this process, with the settings that it was scored with."""
        from treadle.domains.language.prediction.model import LanguageModel, ModelSetup

        terminal = Terminal()
        return LanguageModel(ModelSetup(model, settings, terminal.warn), terminal)
