"""Makes a system message or a template variable that all rows share a setting of the run.

Data for fine-tuning often repeats one system message in every row. As a setting, it is saved with
the model. The rows' own values win over the settings, so no row's prompt changes.
"""

import itertools
from typing import Any

from treadle.config.files import read_recipe
from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.inputs import Examples
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import as_messages


def with_shared_prompting(
    recipe: LanguageRecipe, examples: Examples, folder: RunFolder
) -> LanguageRecipe:
    """Return the recipe with what all the examples share, for its run in `folder`."""
    rows = itertools.chain.from_iterable(examples.values())
    first = next(rows)
    system = _system_of(first)
    variables = first.template_kwargs
    for example in rows:
        if not (system or variables):
            break
        if _system_of(example) != system:
            system = ""
        variables = {
            name: value
            for name, value in variables.items()
            if example.template_kwargs.get(name) == value
        }

    shared: dict[str, Any] = {}
    if system:
        shared["system"] = system
    if variables:
        shared["chat_template_kwargs"] = recipe.chat_template_kwargs | variables

    # A new setting would count as a change in how a resumed run is scored.
    if folder.is_run():
        stored = read_recipe(folder.recipe)
        shared = {key: value for key, value in shared.items() if stored.get(key)}
    return recipe.model_copy(update=shared)


def _system_of(example: Example) -> str:
    """Return the row's own system message. A task's row has none, since it has no prompt."""
    if not example.prompt:
        return ""
    opening = example.chat().with_system(as_messages(example.prompt))[0]
    if opening["role"] != "system":
        return ""
    return opening["content"]
