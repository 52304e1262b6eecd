"""Checkpoints are folders of safetensors and JSON. An old one goes only after a new one is complete."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.runtime import atomic


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def all(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def latest(self) -> Path | None:
        return next(reversed(self.all()), None)

    def save(self, state: dict[str, Any], save_tensors: Callable[[Path], None], keep: int) -> None:
        name, text = f"step-{state['step']:06d}", json.dumps(state)
        if (self.path / name).exists():  # the same step has the same tensors
            atomic.write_text(self.path / name / "state.json", text)
            return
        with atomic.new_folder(self.path / name) as draft:
            save_tensors(draft)
            (draft / "state.json").write_text(text)
        for old in self.all()[:-keep]:
            atomic.remove_folder(old)

    @staticmethod
    def state(checkpoint: Path) -> dict[str, Any]:
        return json.loads((checkpoint / "state.json").read_text())
