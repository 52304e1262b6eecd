"""The public function `init`."""

import shutil
from pathlib import Path

from treadle.config.files import StrPath
from treadle.errors import UserError, did_you_mean
from treadle.runtime.settings import user_path

EXAMPLES = Path(__file__).parents[1] / "examples"


def init(example: str = "orders", folder: StrPath | None = None) -> Path:
    """Copy a working recipe, with its data and code, into a folder. Return the recipe's path."""
    names = sorted(recipe.parent.name for recipe in EXAMPLES.glob("*/recipe.toml"))
    if example not in names:
        raise UserError(
            f"There is no example '{example}'.{did_you_mean(example, names)} "
            f"Choose from {', '.join(names)}; "
            f"a folder comes second, as in: treadle init orders {example}"
        )
    target = user_path(example if folder is None else folder)
    files = [path for path in (EXAMPLES / example).iterdir() if path.is_file()]
    for file in files:
        if (target / file.name).exists():
            raise UserError(f"{target / file.name} exists already. Choose another folder.")
    target.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, target / file.name)
    return target / "recipe.toml"
