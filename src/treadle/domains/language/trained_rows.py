"""Which rows a model has been trained on. A row is known by its identities, which are 64-bit numbers."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from treadle.config.files import read_recipe
from treadle.config.paths import tables_in
from treadle.errors import UserError
from treadle.runtime import atomic
from treadle.runtime.folder import RunFolder, run_of
from treadle.runtime.settings import user_path

RECORD_FILE = "trained-rows.json"
STORED_TYPE = ">u8"  # so that the file has 16 hexadecimal digits for each identity, on any machine


def united(identities: Sequence[np.ndarray] = ()) -> np.ndarray:
    return np.unique(np.concatenate([np.empty(0, np.uint64), *identities]))


@dataclass(frozen=True)
class TrainedRows:
    """What a run keeps of its rows, so that it knows them when their files have changed or gone."""

    trained: np.ndarray = field(
        default_factory=united
    )  # by this run, or by those that its model came from
    withheld: np.ndarray = field(
        default_factory=united
    )  # in its data, and left out since they are held out

    def write(self, folder: RunFolder) -> None:
        texts = {
            name: identities.astype(STORED_TYPE).tobytes().hex()
            for name, identities in vars(self).items()
        }
        atomic.write_text(folder.path / RECORD_FILE, json.dumps(texts))

    @classmethod
    def read(cls, folder: RunFolder) -> "TrainedRows | None":
        """Return None for a run that keeps no such record."""
        path = folder.path / RECORD_FILE
        if not path.exists():
            return None
        try:
            texts = json.loads(path.read_bytes())
            return cls(_from_text(texts["trained"]), _from_text(texts["withheld"]))
        except (OSError, ValueError, LookupError, TypeError) as error:
            remedy = "Remove it, and the run's data files are read in its place."
            raise UserError(f"{path} is damaged ({error}). {remedy}") from None


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), STORED_TYPE).astype(np.uint64)


def trained_into(
    models: Iterable[str],
    read_training_rows: Callable[[Mapping[str, Any]], np.ndarray],
    notices: list[str],
    seen: Collection[Path] = (),
) -> np.ndarray:
    """Return the identities of the rows that earlier runs trained these models on.

    For a run that keeps no record, `read_training_rows` is given its stored recipe.
    """
    runs = filter(None, (_run_holding(user_path(name).resolve()) for name in models))
    found = []
    for path in sorted({run.path for run in runs}.difference(seen)):
        record = TrainedRows.read(RunFolder(path))
        if record:
            found.append(record.trained)
            continue
        try:
            stored = read_recipe(RunFolder(path).recipe)
            found.append(
                trained_into(own_models(stored), read_training_rows, notices, [*seen, path])
            )
            found.append(read_training_rows(stored))
        except UserError as error:
            notices.append(
                f"The training rows of {path} cannot be read, so scored rows may be among them. {error}"
            )
    return united(found)


def own_models(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the models that no provider runs."""
    tables = (settings, *tables_in(settings, "policies").values())
    return [
        str(table["model"]) for table in tables if table.get("model") and not table.get("base_url")
    ]


def _run_holding(model: Path) -> RunFolder | None:
    """Return the run that this is the folder of, or a model of: `model`, `adapter`, or a policy's within them."""
    if RunFolder(model).is_run():
        return RunFolder(model)
    origin = run_of(model)
    return origin[0] if origin else None
