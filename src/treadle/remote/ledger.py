"""Writes down what each remote worker has done and cost, in a table that `treadle plan` reads."""

import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from treadle.remote.coordinator import Coordinator
from treadle.remote.dispatch import WorkerState
from treadle.runtime.groups import Metrics
from treadle.runtime.storage import atomic


class Ledger:
    """The table of a run's workers, with one line of JSON for each."""

    def __init__(self, path: Path, group_size: int) -> None:
        self._path = path
        self._group_size = group_size
        self._previous_totals: dict[str, float] = {}

    def write(self, coordinator: Coordinator) -> Metrics:
        """Write the table anew, and return the metrics of the time since the last call."""
        dispatcher = coordinator.dispatcher
        barred = coordinator.auth.revoked_names()
        with coordinator.lock:
            lines = [self._line(worker, barred) for worker in dispatcher.workers.values()]
        atomic.write_text(self._path, "".join(json.dumps(line) + "\n" for line in lines))

        totals = {
            "cost": sum(line["spent"] for line in lines),
            "repeated": dispatcher.repeated,
            "sent_bytes": coordinator.sent_bytes,
        }
        metrics = {key: total - self._previous_totals.get(key, 0) for key, total in totals.items()}
        self._previous_totals = totals

        states = Counter(line["state"] for line in lines)
        return metrics | {"workers": states["active"], "parked": states["parked"]}

    def _line(self, worker: WorkerState, barred: Collection[str]) -> dict[str, Any]:
        return {
            "name": worker.name,
            "state": _state_of(worker, barred),
            # The table counts rollouts a second, and the dispatcher rows.
            "speed": worker.speed * self._group_size,
            "price": worker.price,
            "delay": worker.delay,
            "rows": worker.rows,
            "spent": worker.spent,
        }


def _state_of(worker: WorkerState, barred: Collection[str]) -> str:
    if worker.name in barred:
        return "barred"
    if worker.is_active:
        return "active"
    if worker.is_present:
        return "parked"
    return "gone"
