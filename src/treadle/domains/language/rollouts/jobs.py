"""What the HTTP service does: it keeps clients' jobs, rolls their rows out, and loads weights.

All of it runs on one thread. A client names each job and numbers each version itself, which is how
a request that is repeated is known, and applied only once.
"""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from treadle.config.rollouts import MAX_SAMPLES
from treadle.domains.language.rollouts.models import RolloutModels
from treadle.domains.language.rollouts.rows import RolloutInputs, RolloutRow
from treadle.domains.language.rollouts.runner import RolloutRunner
from treadle.errors import UserError
from treadle.gateway.api import ApiError
from treadle.lm.trajectory import Trajectory, trajectories
from treadle.runtime.groups import Lease
from treadle.runtime.settings import user_path

MAX_ROWS_IN_A_JOB = 4096
# Of the rows that wait, and of the episodes that have not been fetched.
MAX_WAITING_BYTES = 2**27
MAX_UNFETCHED_BYTES = 2**29
# What a waiting row is taken to need, beside its text.
ROW_BYTES = 2**10
# An answer has no more episodes than fit into this, but at least one.
MAX_ANSWER_BYTES = 2**24
# Beyond this many jobs, the oldest that is over is forgotten.
MAX_JOBS = 100_000


class JobRequest(BaseModel):
    """The body of a request to start a job. It cannot name code, or change how rows are scored."""

    model_config = ConfigDict(extra="forbid")

    # It has either rows of its own, or the numbers of some of the server's.
    rows: list[dict[str, Any]] = Field([], max_length=MAX_ROWS_IN_A_JOB)
    row_numbers: list[NonNegativeInt] = Field([], max_length=MAX_ROWS_IN_A_JOB)
    samples: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    # The name of the task in the server's mix that `rows` are for.
    task: str = ""


class WeightsRequest(BaseModel):
    """The body of a request to load weights."""

    model_config = ConfigDict(extra="forbid")

    path: str = Field(min_length=1, max_length=4096)
    policy: str = ""


@dataclass(eq=False)
class Job:
    """The rows of one request, and their episodes in the order in which they ended."""

    request_digest: bytes
    rows: int
    samples: int
    # The size of its request counts as memory until its last row has ended.
    waiting_bytes: int
    ended_rows: int = 0
    is_cancelled: bool = False
    # The episodes before `first_kept` were fetched. The others are here, as lines of JSON.
    first_kept: int = 0
    kept: list[bytes] = field(default_factory=list)

    @property
    def is_over(self) -> bool:
        """Say whether no episode is left to sample or to fetch."""
        return not self.kept and (self.is_cancelled or self.ended_rows == self.rows)

    def describe(self) -> dict[str, Any]:
        """Return what a client is told about it."""
        return {
            "rows": self.rows,
            "samples": self.samples,
            "ended_rows": self.ended_rows,
            "cancelled_rows": self.rows - self.ended_rows if self.is_cancelled else 0,
            "done": self.is_over,
        }


class RolloutService:
    """Starts rows in the order in which they came, as far as memory allows."""

    def __init__(
        self,
        inputs: RolloutInputs,
        models: RolloutModels,
        runner: RolloutRunner,
        samples: int,
        warn: Callable[[str], None],
    ) -> None:
        """A job that does not say how many `samples` it wants gets this many."""
        self._inputs = inputs
        self._models = models
        self._runner = runner
        self._samples = samples
        self._warn = warn
        self._jobs: dict[str, Job] = {}  # by name, with the oldest first
        # One of the server's own rows waits as its number.
        self._waiting: deque[tuple[Job, RolloutRow | int]] = deque()
        self._running: dict[Lease, Job] = {}
        self._positions = itertools.count()
        self._waiting_bytes = 0
        self._unfetched_bytes = 0
        # The request that loaded each version, and its answer.
        self._loads: dict[int, tuple[WeightsRequest, dict[str, Any]]] = {}
        self._warned_of: set[str] = set()

    @property
    def is_busy(self) -> bool:
        """Say whether `step` has anything to do."""
        return bool(self._running) or self._may_start_a_row

    @property
    def _may_start_a_row(self) -> bool:
        has_memory = self._unfetched_bytes < MAX_UNFETCHED_BYTES
        return bool(self._waiting) and has_memory and self._runner.has_room

    def step(self) -> None:
        """Start the rows that there is room for, work for a moment, and keep what has ended."""
        while self._may_start_a_row:
            job, row = self._waiting.popleft()
            if isinstance(row, int):
                row = self._inputs.rows[row]
            position = next(self._positions)
            version = self._models.version
            lease = self._runner.start(row, job.samples, position=position, version=version)
            self._running[lease] = job
        for group, episodes in self._runner.poll():
            job = self._running.pop(group.lease)
            lines = [episode.as_line() for episode in episodes]
            job.kept += lines
            self._unfetched_bytes += sum(map(len, lines))
            job.ended_rows += 1
            if job.ended_rows == job.rows:
                self._release_rows(job)
            for trajectory in trajectories(group):
                self._report(trajectory)

    def status(self) -> dict[str, Any]:
        """Return the newest version, how many rows the server has, and the work that it holds."""
        return {
            "version": self._models.version,
            "rows": len(self._inputs.rows),
            "waiting_rows": len(self._waiting),
            "running_rows": len(self._running),
            "unfetched_bytes": self._unfetched_bytes,
        }

    def submit(self, name: str, body: bytes) -> dict[str, Any]:
        """Take all of a job's rows or none, unless this very request has been taken before."""
        request_digest = hashlib.sha256(body).digest()
        if name in self._jobs:
            if self._jobs[name].request_digest != request_digest:
                raise ApiError(409, f"Another request has made the job {name}. Choose a new name.")
            return self._jobs[name].describe()

        request = JobRequest.model_validate_json(body)
        size = len(body) + ROW_BYTES * (len(request.rows) + len(request.row_numbers))
        if self._waiting_bytes + size > MAX_WAITING_BYTES or not self._make_room_for_a_job():
            raise ApiError(429, "Too much is waiting. Fetch or cancel jobs, and try again.")
        rows = self._rows_of(request)
        job = Job(request_digest, len(rows), request.samples or self._samples, size)
        self._jobs[name] = job
        self._waiting_bytes += job.waiting_bytes
        self._waiting.extend((job, row) for row in rows)
        return job.describe()

    def _rows_of(self, request: JobRequest) -> Sequence[RolloutRow | int]:
        if bool(request.rows) == bool(request.row_numbers):
            raise UserError("A job has either rows or row_numbers.")
        if request.rows:
            return self._inputs.read_sent_rows(request.rows, request.task)
        if request.task:
            raise UserError("task: each of the server's rows has its own. Leave it out.")
        total = len(self._inputs.rows)
        if max(request.row_numbers) >= total:
            raise UserError(f"row_numbers: the server has {total:,} rows, counted from 0.")
        return request.row_numbers

    def fetch(self, name: str, after: int) -> tuple[dict[str, Any], list[bytes]]:
        """Return the job's state and its episodes after the first `after`, which are then freed."""
        job = self._job(name)
        if job.is_cancelled:
            return job.describe() | {"next": after}, []
        if after < job.first_kept:
            raise ApiError(410, f"The first {job.first_kept} episodes were fetched, and are gone.")
        if after > job.first_kept + len(job.kept):
            raise ApiError(
                400, f"after: only {job.first_kept + len(job.kept)} episodes have ended."
            )
        self._free_episodes(job, after - job.first_kept)

        lines: list[bytes] = []
        size = 0
        for line in job.kept:
            size += len(line)
            if lines and size > MAX_ANSWER_BYTES:
                break
            lines.append(line)
        return job.describe() | {"next": after + len(lines)}, lines

    def cancel(self, name: str) -> dict[str, Any]:
        """Stop a job's unfinished rows, and drop the episodes that have not been fetched."""
        job = self._job(name)
        job.is_cancelled = True
        self._waiting = deque(entry for entry in self._waiting if entry[0] is not job)
        for lease, owner in list(self._running.items()):
            if owner is job:
                del self._running[lease]
                self._runner.cancel(lease)
        # This tells the user's code, also if no other row is left to make a step necessary.
        self.step()
        self._release_rows(job)
        self._free_episodes(job, len(job.kept))
        return job.describe()

    def load_weights(self, version: int, body: bytes) -> dict[str, Any]:
        """Sample with a folder's weights from now on, unless this request was answered before."""
        request = WeightsRequest.model_validate_json(body)
        if version in self._loads and self._loads[version][0] == request:
            return self._loads[version][1]
        if version <= self._models.version:
            newest = self._models.version
            raise ApiError(
                409, f"The server is at version {newest}. Give new weights a higher one."
            )
        # So there are never more than two copies of a model.
        while self._models.holds_an_old_model:
            self.step()
        identity = self._models.load_weights(request.policy, user_path(request.path), version)
        answer = {"version": version, "model": identity.name, "model_id": identity.model_id}
        self._loads[version] = (request, answer)
        return answer

    def _job(self, name: str) -> Job:
        if name not in self._jobs:
            raise ApiError(404, f"There is no job {name}. A server that restarts forgets its jobs.")
        return self._jobs[name]

    def _make_room_for_a_job(self) -> bool:
        if len(self._jobs) < MAX_JOBS:
            return True
        oldest = next((name for name, job in self._jobs.items() if job.is_over), None)
        if oldest is None:
            return False
        del self._jobs[oldest]
        return True

    def _release_rows(self, job: Job) -> None:
        self._waiting_bytes -= job.waiting_bytes
        job.waiting_bytes = 0

    def _free_episodes(self, job: Job, number: int) -> None:
        self._unfetched_bytes -= sum(map(len, job.kept[:number]))
        del job.kept[:number]
        job.first_kept += number

    def _report(self, trajectory: Trajectory) -> None:
        """Show each notice once, and the first episode that is excluded for each cause."""
        warnings = {notice: notice for notice in trajectory.notices}
        if trajectory.failure:
            cause = trajectory.failure.reason
            warnings[cause] = f"An episode was excluded ({cause}):\n{trajectory.failure.detail}"
        for kind, warning in warnings.items():
            if kind not in self._warned_of:
                self._warned_of.add(kind)
                self._warn(warning)
