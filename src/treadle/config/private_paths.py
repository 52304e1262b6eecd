"""The files that a model must not read through a command, since they give answers or scores."""

from pathlib import Path
from typing import Any

from treadle.config.paths import functions_in, tables_in
from treadle.config.recipe import EvalRecipe, LanguageRecipe
from treadle.runtime.settings import user_path
from treadle.tasks.data.load import data_names


def private_paths(recipe: LanguageRecipe | EvalRecipe) -> list[Path]:
    """Return the data, the rewards' files, the TLS key and the run folder, for all tasks."""
    names: list[str | None] = []
    for settings in (dict(recipe), *tables_in(dict(recipe)).values()):
        names += data_files(settings.get("data")) + data_files(settings.get("eval_data"))
        names += [settings.get("out"), settings.get("tls_key")]
        rewards = functions_in({"reward": settings.get("reward")})
        names += [reward.rpartition(":")[0] for reward in rewards if isinstance(reward, str)]
    return [user_path(name).resolve() for name in names if name]


def data_files(data: Any) -> list[str]:
    """Return the names that `data` or `eval_data` consists of, also in a table of several sets."""
    if type(data) is not dict:
        return data_names(data)
    names = []
    for rows in data.values():
        names += data_names(rows)
    return names
