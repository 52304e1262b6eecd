"""Which rows a model has been trained on. A row is known by its identities, of 64 bits each."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from treadle.config.files import read_recipe
from treadle.config.paths import tables_in
from treadle.errors import UserError
from treadle.runtime.settings import user_path
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import RunFolder, run_of

RECORD_FILE = "trained-rows.json"
# With this type the file has 16 hexadecimal digits for each identity, on any machine.
STORED_TYPE = ">u8"


def union(identities: Sequence[np.ndarray] = ()) -> np.ndarray:
    """Return the identities that are in any of the arrays, sorted."""
    return np.unique(np.concatenate([np.empty(0, np.uint64), *identities]))


@dataclass(frozen=True)
class SetAside:
    """The identities of the rows that a run has taken out of its own data, for `holdout`."""

    # These two are by the name of the rows' task, which is empty outside a mix.
    test: Mapping[str, np.ndarray] = field(default_factory=dict)
    validation: Mapping[str, np.ndarray] = field(default_factory=dict)
    # The rows that later stages will set aside.
    reserved: np.ndarray = field(default_factory=union)

    @property
    def identities(self) -> np.ndarray:
        """Return those of all the rows that are not trained on."""
        return union([*self.test.values(), *self.validation.values(), self.reserved])

    def to_json(self) -> dict[str, Any]:
        """Return it as the record's file holds it."""
        return {
            "test": {task: _to_text(rows) for task, rows in self.test.items()},
            "validation": {task: _to_text(rows) for task, rows in self.validation.items()},
            "reserved": _to_text(self.reserved),
        }

    @classmethod
    def from_json(cls, texts: Mapping[str, Any] | None) -> "SetAside":
        """Read what `to_json` returned. A run that stored nothing has set nothing aside."""
        if texts is None:
            return cls()
        return cls(
            test={task: _from_text(text) for task, text in texts["test"].items()},
            validation={task: _from_text(text) for task, text in texts["validation"].items()},
            reserved=_from_text(texts["reserved"]),
        )


@dataclass(frozen=True)
class TrainedRows:
    """What a run keeps of its rows, so that it knows them when their files have changed or gone."""

    # The rows that were trained on, by this run or by those that its model came from.
    trained: np.ndarray = field(default_factory=union)
    # The rows in its data that it leaves out, since they are held out.
    withheld: np.ndarray = field(default_factory=union)
    set_aside: SetAside = field(default_factory=SetAside)

    def write(self, folder: RunFolder) -> None:
        """Write the record into a run's folder."""
        texts = {
            "trained": _to_text(self.trained),
            "withheld": _to_text(self.withheld),
            "set_aside": self.set_aside.to_json(),
        }
        atomic.write_text(folder.path / RECORD_FILE, json.dumps(texts))

    @classmethod
    def read(cls, folder: RunFolder) -> "TrainedRows | None":
        """Return a run's record, or None if it keeps none."""
        path = folder.path / RECORD_FILE
        if not path.exists():
            return None
        try:
            texts = json.loads(path.read_bytes())
            set_aside = SetAside.from_json(texts.get("set_aside"))
            return cls(_from_text(texts["trained"]), _from_text(texts["withheld"]), set_aside)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            remedy = "Remove it, and the run's data files are read in its place."
            raise UserError(f"{path} is damaged ({error}). {remedy}") from None


def _to_text(identities: np.ndarray) -> str:
    return identities.astype(STORED_TYPE).tobytes().hex()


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
    run_paths = set()
    for name in models:
        run = run_holding(user_path(name).resolve())
        if run is not None and run.path not in seen:
            run_paths.add(run.path)

    identities = []
    for path in sorted(run_paths):
        record = TrainedRows.read(RunFolder(path))
        if record:
            identities.append(record.trained)
            continue
        try:
            stored = read_recipe(RunFolder(path).recipe)
            starts = models_without_provider(stored)
            identities.append(trained_into(starts, read_training_rows, notices, [*seen, path]))
            identities.append(read_training_rows(stored))
        except UserError as error:
            notices.append(
                f"The training rows of {path} cannot be read, "
                f"so scored rows may be among them. {error}"
            )
    return union(identities)


def models_without_provider(settings: Mapping[str, Any]) -> list[str]:
    """Return the models that the settings and their policies name, unless a provider runs them."""
    tables = (settings, *tables_in(settings, "policies").values())
    return [
        str(table["model"]) for table in tables if table.get("model") and not table.get("base_url")
    ]


def run_holding(model: Path) -> RunFolder | None:
    """Return the run whose folder this is, or whose model or adapter, or that of a policy."""
    if RunFolder(model).is_run():
        return RunFolder(model)
    origin = run_of(model)
    if origin is None:
        return None
    run, _ = origin
    return run
