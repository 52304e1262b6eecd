"""Decides which step `model/` holds: the last, or the best by a metric."""

import json

from treadle.errors import UserError, did_you_mean
from treadle.runtime import atomic
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Metrics
from treadle.runtime.loop import Learner


class Exporter:
    def __init__(self, folder: RunFolder, learner: Learner, keep_best: str | None) -> None:
        self._folder, self._learner = folder, learner
        self._key = keep_best.removesuffix(":min") if keep_best else None
        self._sign = -1 if keep_best != self._key else 1
        # The metrics of the exported step are kept with the model, so that they are true of it after any crash.
        record = folder.model / "metrics.json"
        self.exported: Metrics = json.loads(record.read_text()) if record.exists() else {}

    def consider(self, line: Metrics) -> None:
        """Export the current weights if this line's metric beats the exported model's."""
        if self._key is None:
            return
        if self._key not in line:
            if self._should_have(self._key, line):
                raise UserError(
                    f"keep_best: this run has no metric '{self._key}'.{did_you_mean(self._key, line)} "
                    f"It has: {', '.join(line)}."
                )
            return
        value, best = line[self._key], self.exported.get(self._key)
        if value is not None and (best is None or self._sign * value > self._sign * best):
            self._export(line)

    def finish(self, line: Metrics) -> None:
        if self._key not in self.exported:
            self._export(line)

    def _should_have(self, key: str, line: Metrics) -> bool:
        right_kind_of_line = "eval_reward" in line if key.startswith("eval") else line["step"] > 0
        return right_kind_of_line and key not in self.exported

    def _export(self, line: Metrics) -> None:
        with atomic.new_folders(self._folder.path) as draft:
            self._learner.export(draft)
            (draft / "model" / "metrics.json").write_text(json.dumps(line))
        self.exported = dict(line)
