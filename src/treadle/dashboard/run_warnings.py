"""A run's warnings: which of them still apply, and what to do about an exception."""

from typing import Any

from treadle.dashboard.commands import advice_on
from treadle.dashboard.runs import StoredRun, number_in
from treadle.runtime.security.redaction import redact

MAX_WARNINGS = 200


def warnings(run: StoredRun) -> list[dict[str, Any]]:
    """Return each distinct warning with how often it came, the latest first."""
    by_message: dict[str, dict[str, Any]] = {}
    for line in run.json_lines(run.folder.warnings.path):
        message = redact(str(line.get("message")))
        # Taking a repeated warning out moves it to the end.
        earlier = by_message.pop(message, {"times": 0})
        by_message[message] = {
            "message": message,
            "step": number_in(line, "step"),
            "ended_at": number_in(line, "ended_at"),
            "times": earlier["times"] + 1,
            "advice": advice_on(run, message),
        }
    return list(reversed(by_message.values()))[:MAX_WARNINGS]
