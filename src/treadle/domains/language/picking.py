"""Completes a recipe with the settings that are picked from its rows.

Picks become ordinary settings, which the run's folder stores. A resume takes them from there.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from treadle.config.files import read_recipe, refuse_placeholders
from treadle.config.layers import overlay
from treadle.config.paths import tables_in
from treadle.config.recipe import EvalRecipe, LanguageRecipe, imitates
from treadle.config.tasks import tasks_of
from treadle.domains.language.catalogue_picks import AGAINST_ITSELF, catalogue_picks
from treadle.domains.language.chat_format import renderer_for
from treadle.domains.language.inputs import Examples
from treadle.domains.language.length_limit import length_limit, raised_limit
from treadle.errors import UserError
from treadle.lm.model.usage import PROMPT_KEYS, Usage
from treadle.runtime.settings import omit, pick
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.data.load import collect_rows
from treadle.tasks.picking.draft import Picks
from treadle.tasks.picking.instructions import OPENING
from treadle.tasks.picking.picks import PICKED_KEYS, PICKED_SETTINGS, pick_settings
from treadle.tasks.prompt_templates import PromptTemplate, parse_template
from treadle.tasks.settings import MixedTask

R = TypeVar("R", LanguageRecipe, EvalRecipe)


@dataclass
class PickedRecipe(Generic[R]):
    """A recipe, and which of its settings the user did not give."""

    recipe: R
    # The picked settings. Those of a mix's tasks are under `tasks`, by name.
    values: dict[str, Any] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, values: Mapping[str, Any]) -> None:
        """Put more picks into the recipe."""
        self.recipe = self.recipe.model_copy(update=values)
        self.values |= values

    def add_catalogue_defaults(self) -> None:
        """Pick the rows and the limits of each task that comes from a catalogue."""
        picks = catalogue_picks(self.recipe)
        self.recipe = self.recipe.model_copy(update=picks.fields)
        self.values = overlay(self.values, picks.picked)
        if isinstance(self.recipe, EvalRecipe) and "policies" in picks.picked:
            self.warnings.append(AGAINST_ITSELF)

    def add_length_limit(self, examples: Examples) -> None:
        """Pick `max_tokens` if it is not set, and the examples' answers say what it should be."""
        limit = length_limit(self.recipe, examples) or raised_limit(self.recipe, examples)
        if limit is not None:
            self.add({"max_tokens": limit})


def with_picks(recipe: R, usage: Usage | None = None) -> PickedRecipe[R]:
    """Pick all but the length limit. `usage` is that of the recipe's model."""
    picked = PickedRecipe(with_rows_as_list(recipe))
    picked.add_catalogue_defaults()
    if isinstance(recipe, LanguageRecipe) and recipe.tasks:
        # Supervised learning has its transcripts at the top of the recipe, and no task's rows.
        if not imitates(recipe):
            _pick_for_mix(picked, usage)
        return picked

    is_evaluation = isinstance(recipe, EvalRecipe)
    saved = {}
    if usage:
        saved = usage.table_settings(with_reward=is_evaluation)
    task = tasks_of(recipe)[""].model_copy(update={"data": picked.recipe.data})
    picks = pick_settings(task, imitates=imitates(recipe), is_held_out=is_evaluation, saved=saved)
    picked.add(picks.values)
    picked.unused_columns = picks.unused_columns
    picked.warnings += picks.warnings
    if picks.usage:
        picked.add(_settings_of_episodes(recipe, picks.usage))
    if picks.instruction and _takes_instruction(recipe, usage):
        picked.add(_instruction_settings(recipe, task, picks, may_be_system=True))
    return picked


def _settings_of_episodes(recipe: LanguageRecipe | EvalRecipe, usage_text: str) -> dict[str, Any]:
    """Return what a recipe leaves unset of how the episodes that it imitates were sampled.

    So the trained model is scored and used with the prompts that it has learned to answer.
    """
    try:
        usage = Usage.model_validate_json(usage_text)
    except ValidationError:
        raise UserError("data: the first episode's usage is damaged. Remove that line.") from None
    values = usage.model_dump(exclude_defaults=True)
    given = pick(dict(recipe), recipe.model_fields_set)
    prompting = omit(pick(values, PROMPT_KEYS), given)
    return prompting | _stored_for(given, pick(values, [*PICKED_KEYS, "max_tokens"]))


def with_rows_as_list(recipe: R) -> R:
    """Turn an iterator of rows into a list, since the run reads them again."""
    if not isinstance(recipe.data, Iterator):
        return recipe
    return recipe.model_copy(update={"data": collect_rows(recipe.data, "data")})


def _pick_for_mix(picked: PickedRecipe[Any], usage: Usage | None) -> None:
    recipe = picked.recipe
    tables = {}
    picked_tables = {}
    for name, task in tasks_of(recipe).items():
        table = dict(recipe.tasks[name])
        if isinstance(task.data, Iterator):
            table["data"] = collect_rows(task.data, f"tasks.{name}.data")
            task = task.model_copy(update={"data": table["data"]})
        picks = pick_settings(task)
        picked.warnings += picks.warnings
        values = picks.values
        if picks.instruction and _takes_instruction(recipe, usage):
            # The tasks share one system message, so each has its instruction in its template.
            values = overlay(
                values, _instruction_settings(recipe, task, picks, may_be_system=False)
            )
        tables[name] = overlay(table, values)
        if values:
            picked_tables[name] = values
    picked.recipe = recipe.model_copy(update={"tasks": tables})
    if picked_tables:
        picked.values = overlay(picked.values, {"tasks": picked_tables})


def _takes_instruction(recipe: LanguageRecipe | EvalRecipe, usage: Usage | None) -> bool:
    """Return whether it is left to Treadle what the model is told."""
    if recipe.system is not None or recipe.plain_text or recipe.policies:
        return False
    if usage is None:
        return True
    # A trained model is scored as it was prompted. Further training may bring other labels.
    if isinstance(recipe, EvalRecipe) or usage.plain_text:
        return False
    return not usage.system or usage.system.startswith(OPENING)


def _instruction_settings(
    recipe: LanguageRecipe | EvalRecipe, task: MixedTask, picks: Picks, *, may_be_system: bool
) -> dict[str, Any]:
    """Return the instruction as the system message, or else as the start of a prompt template."""
    instruction = picks.instruction
    renderer = renderer_for(recipe)
    if renderer:
        # A label must not be able to begin or end a turn.
        instruction = renderer.writer.escape(instruction)
        if renderer.writer.template.source and not renderer.writer.turns.takes_system:
            may_be_system = False
    if may_be_system:
        return {"system": instruction}

    task = task.model_copy(update=picks.values)
    template = PromptTemplate(("", ""), (str(task.prompt_column),))
    if task.prompt_template:
        template = parse_template(task.prompt_template)
    texts = (f"{instruction}\n\n{template.texts[0]}", *template.texts[1:])
    return {"prompt_column": None, "prompt_template": str(template._replace(texts=texts))}


def with_stored_picks(recipe: LanguageRecipe, folder: RunFolder) -> LanguageRecipe:
    """Fill in what a recipe leaves unset from the run that it goes on with. Nothing is picked."""
    stored = read_recipe(folder.recipe)
    given = pick(dict(recipe), recipe.model_fields_set)
    changes = _stored_for(given, pick(stored, PICKED_SETTINGS))
    tables = {}
    for name, table in recipe.tasks.items():
        stored_table = pick(tables_in(stored, "tasks").get(name, {}), PICKED_KEYS)
        tables[name] = table | _stored_for(given | table, stored_table)
        # A picked instruction joins the task's own column or template.
        template = stored_table.get("prompt_template", "")
        if template.startswith(OPENING):
            tables[name] = overlay(tables[name], {"prompt_template": template})
    if tables:
        changes["tasks"] = tables
    if stored.get("prompt_template", "").startswith(OPENING):
        changes |= {"prompt_column": None, "prompt_template": stored["prompt_template"]}
    refuse_placeholders(pick(changes, ["reward"]))
    return recipe.model_copy(update=changes)


def _stored_for(given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored values that neither a given setting nor its alternative replaces."""
    replaced = {key for key in PICKED_SETTINGS if given.get(key) not in (None, [])}
    if given.get("task"):
        replaced.update(PICKED_KEYS)
    if given.get("reward"):
        replaced.add("reward_weights")
    if given.get("prompt_column") or given.get("prompt_template"):
        replaced.update(["prompt_column", "prompt_template"])
    return omit(stored, replaced)
