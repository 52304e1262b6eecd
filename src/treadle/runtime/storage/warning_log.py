"""`warnings.jsonl`: a run's warnings, and since when some of them no longer apply."""

import threading
from collections.abc import Mapping

from treadle.runtime.groups import Metrics
from treadle.runtime.metrics.health import Condition
from treadle.runtime.security.redaction import redact
from treadle.runtime.storage.step_log import StepLog

# The key that names the condition of a warning, if that is one which can end.
KIND = "kind"
# The key for the step since which that condition has not held.
ENDED_AT = "ended_at"

# A server's thread may add a warning while the run rewrites the file.
_WRITING = threading.Lock()


class WarningLog(StepLog):
    """A log with a line for each warning, which has its `step` and its `message`."""

    def append(self, line: Metrics) -> None:
        """Add a warning at the end."""
        with _WRITING:
            super().append(line)

    def note_conditions(self, step: int, conditions: Mapping[str, Condition]) -> None:
        """Mark the warnings whose conditions do not hold at this step, and unmark the others."""
        kind_of_message = {
            redact(condition.warning): kind
            for kind, condition in conditions.items()
            if condition.warning
        }
        with _WRITING:
            old_lines = self.read()
            lines = [dict(line) for line in old_lines]
            for line in lines:
                if line["message"] in kind_of_message:
                    line[KIND] = kind_of_message[line["message"]]
                if line.get(KIND) not in conditions:
                    continue
                if conditions[line[KIND]].holds:
                    line.pop(ENDED_AT, None)
                else:
                    line.setdefault(ENDED_AT, step)
            if lines != old_lines:
                self.replace(lines)

    def rewind(self, step: float) -> None:
        """Forget that conditions ended after a step, and remove an unfinished line.

        What the warnings told of did happen, so they all stay.
        """
        with _WRITING:
            lines = self.read()
            for line in lines:
                if line.get(ENDED_AT, step) > step:
                    line.pop(ENDED_AT)
            self.replace(lines)

    def ended(self) -> list[Metrics]:
        """Return the latest warning of each kind whose condition has ended."""
        latest = {line[KIND]: line for line in self.read() if KIND in line}
        return [line for line in latest.values() if ENDED_AT in line]
