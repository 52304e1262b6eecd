"""The tasks of a language recipe: those of its mix, or else its only one."""

from treadle.config.layers import overlay
from treadle.config.paths import with_absolute_paths
from treadle.config.recipe import EvalRecipe, LanguageRecipe
from treadle.config.validation import validate
from treadle.tasks.settings import DataSettings, MixedTask, ScoringSettings

# The settings that a mix's tasks take from the top of the recipe, unless they set their own.
SHARED_SETTINGS = {*ScoringSettings.model_fields, *DataSettings.model_fields} - {"data"}


def tasks_of(recipe: LanguageRecipe | EvalRecipe) -> dict[str, MixedTask]:
    """Return each task's settings by name. Without a mix there is one, whose name is empty."""
    tables: dict[str, dict[str, object]] = {"": {}}
    if isinstance(recipe, LanguageRecipe) and recipe.tasks:
        tables = recipe.tasks
    # Distillation learns from its teacher alone, so it can do without a reward.
    needs_no_reward = isinstance(recipe, LanguageRecipe) and recipe.advantage == "none"

    shared = {key: getattr(recipe, key) for key in SHARED_SETTINGS}
    tasks = {}
    for name, table in tables.items():
        values = overlay(shared, table)
        if needs_no_reward and not (values.get("reward") or values.get("task")):
            values["reward"] = ["none"]
        # A command runs in another folder.
        values |= with_absolute_paths({"command": values.get("command")})
        tasks[name] = validate(MixedTask, values, dict.fromkeys(table, f"tasks.{name}"))
    return tasks
