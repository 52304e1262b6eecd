"""What each remote worker has done and cost."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.remote.coordinator import Coordinator
from treadle.remote.dispatch import WorkerState
from treadle.runtime import atomic
from treadle.runtime.groups import Metrics


@dataclass
class Ledger:
    path: Path  # of a table that `treadle plan` can read
    group_size: int
    _totals: dict[str, float] = field(default_factory=dict)

    def write(self, coordinator: Coordinator) -> Metrics:
        """And give the figures since the last time."""
        dispatcher, barred = coordinator.dispatcher, coordinator.auth.revoked
        with coordinator.lock:
            lines = [self._line(member, barred) for member in dispatcher.members.values()]
        atomic.write_text(self.path, "".join(json.dumps(line) + "\n" for line in lines))
        before, states = self._totals, Counter(line["state"] for line in lines)
        self._totals = {
            "cost": sum(line["spent"] for line in lines),
            "repeated": dispatcher.repeated,
            "sent_bytes": coordinator.sent_bytes,
        }
        metrics = {key: total - before.get(key, 0) for key, total in self._totals.items()}
        return metrics | {"workers": states["active"], "parked": states["parked"]}

    def _line(self, member: WorkerState, barred: Collection[str]) -> dict[str, Any]:
        state = "active" if member.is_active else "parked" if member.is_present else "gone"
        return {
            "name": member.name,
            "state": "barred" if member.name in barred else state,
            "speed": member.speed * self.group_size,
            **{key: getattr(member, key) for key in ("price", "delay", "rows", "spent")},
        }
