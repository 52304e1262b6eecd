"""How far a search may go, and whether a folder's earlier trials belong to it."""

import math
import time
import tomllib
from collections.abc import Mapping
from typing import Any

import tomli_w

from treadle.config.files import read_recipe
from treadle.config.tuning import SearchSettings
from treadle.errors import UserError
from treadle.launch.studies.given import as_stored
from treadle.runtime.storage.study import StudyFolder

# A resumed search may change these, since its trials stay comparable.
FREE_SETTINGS = ("trials", "minutes", "prune", "seeds", "parallel", "threads", "ray", "cluster")


class Budget:
    """Counts a search's trials and its time, over all the commands that have worked on it."""

    def __init__(self, settings: SearchSettings, default_trials: int, seconds: float) -> None:
        """`seconds` is the time that the search has taken before this command."""
        self.trials = settings.trials or (math.inf if settings.minutes else default_trials)
        self._minutes = settings.minutes or math.inf
        self._started_at = time.monotonic() - seconds

    @property
    def seconds(self) -> float:
        """Return the time that the search has taken."""
        return time.monotonic() - self._started_at

    def allows_more(self, trials: int) -> bool:
        """Say whether another trial may start, after that many."""
        return trials < self.trials and self.seconds < 60 * self._minutes

    def __str__(self) -> str:
        limits = []
        if math.isfinite(self.trials):
            limits.append(f"{self.trials} trials")
        if math.isfinite(self._minutes):
            limits.append(f"{self._minutes:g} min")
        return " or ".join(limits)


def refuse_another_search(
    folder: StudyFolder, values: Mapping[str, Any], code: Mapping[str, str]
) -> None:
    """Refuse to add trials to a search that had other settings, or other code."""
    old = as_stored(read_recipe(folder.recipe))
    # A tuple comes back from a file as a list.
    new = tomllib.loads(tomli_w.dumps(as_stored(values)))
    changed = [
        key for key in old | new if key not in FREE_SETTINGS and old.get(key) != new.get(key)
    ]
    old_code = folder.read()["code"]
    changed += [f"the code of {key}" for key in code if code[key] != old_code.get(key)]
    if changed:
        raise UserError(
            f"Changed since the search in {folder.path} began: {', '.join(changed)}. Its trials "
            "could not be compared with new ones. Put that back, or choose another --out."
        )
