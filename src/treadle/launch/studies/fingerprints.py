"""Fingerprints of all that a study's results depend on, so that a change of it is noticed."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.config.paths import tables_in
from treadle.errors import UserError
from treadle.launch.studies.given import as_stored, without_arguments
from treadle.provenance.fingerprints import code_fingerprints, digest
from treadle.provenance.named_files import data_files_of_code, file_digest
from treadle.runtime.security.redaction import masked
from treadle.runtime.settings import omit
from treadle.runtime.storage.study import StudyFolder
from treadle.tasks.data.files import data_files
from treadle.tasks.data.load import data_names

# A resume may change these, since the results so far stay comparable.
FREE_SETTINGS = ("trials", "minutes", "prune", "seeds", "parallel", "threads", "ray", "cluster")

# Each fingerprint is under the words by which a message names its change.
Fingerprints = dict[str, str]


def study_fingerprints(values: Mapping[str, Any]) -> Fingerprints:
    """Return a fingerprint of each setting, of the code that they name, and of the files read."""
    fingerprints = {}
    for key, value in masked(as_stored(omit(values, FREE_SETTINGS))).items():
        fingerprints[key] = digest([json.dumps(value, sort_keys=True, default=str)])
    for key, code in code_fingerprints(values).items():
        fingerprints[f"the code of {key}"] = code
    for number, stage in tables_in(values, "stages").items():
        for key, code in code_fingerprints(stage).items():
            fingerprints[f"the code of {key} in stage {number + 1}"] = code
    if "controller" in values:
        fingerprints["the code of controller"] = code_fingerprints(_as_run(values))["guide"]
    return fingerprints | file_fingerprints(values)


def file_fingerprints(values: Mapping[str, Any]) -> Fingerprints:
    """Return a fingerprint of each data file, and of each file that the user's code reads."""
    paths: list[Path] = []
    for recipe in (_as_run(values), *tables_in(values, "stages").values()):
        paths += [file.path for file in data_files_of_code(recipe).values() if file.is_read]
        for table in (recipe, *tables_in(recipe, "tasks").values()):
            paths += _files_of(table.get("data"))
            paths += _files_of(table.get("eval_data"))
    return {f"the file {path}": file_digest(path) for path in paths}


def _as_run(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Name any controller as `guide`, which is the setting by which a run knows one."""
    if "controller" not in values:
        return values
    return {**values, "guide": without_arguments(values["controller"])}


def _files_of(data: Any) -> Iterator[Path]:
    # Several held-out sets are a table of their names.
    for rows in data.values() if type(data) is dict else [data]:
        for name in data_names(rows):
            # It may be a Hub id. If it is a mistake, the run says so.
            with suppress(UserError):
                yield from data_files(name, "data").files


def refuse_another_search(folder: StudyFolder, new: Fingerprints) -> None:
    """Refuse to add trials to a search that had other settings, other code or other files."""
    old = folder.read()["fingerprints"]
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    if changed:
        raise UserError(
            f"Changed since the search in {folder.path} began: {', '.join(changed)}. Its trials "
            "could not be compared with new ones. Put that back, or choose another --out."
        )
