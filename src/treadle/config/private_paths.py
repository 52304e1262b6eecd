"""The files of a run that the model must not read through a command: they hold the answers, or tell the scores."""

from pathlib import Path
from typing import Any

from treadle.config.paths import functions_in, tables_in
from treadle.config.recipe import EvalRecipe, LanguageRecipe
from treadle.runtime.settings import user_path
from treadle.tasks.data.load import data_names


def private_paths(recipe: LanguageRecipe | EvalRecipe) -> list[Path]:
    """Return the data, the rewards' files, the TLS key and the run folder, of all the tasks of a mix."""
    names: list[str | None] = []
    for settings in (dict(recipe), *tables_in(dict(recipe)).values()):
        names += data_files(settings.get("data")) + data_files(settings.get("eval_data"))
        names += [settings.get("out"), settings.get("tls_key")]
        rewards = functions_in({"reward": settings.get("reward")})
        names += [reward.rpartition(":")[0] for reward in rewards if isinstance(reward, str)]
    return [user_path(name).resolve() for name in names if name]


def data_files(data: Any) -> list[str]:
    """Return the names that `data` or `eval_data` consists of, also where it is a table of several sets."""
    if type(data) is dict:
        return [name for rows in data.values() for name in data_names(rows)]
    return data_names(data)
