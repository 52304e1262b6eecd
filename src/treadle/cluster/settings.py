"""The settings that say how many processes a run has, and where on a cluster they go."""

from typing import Annotated

from pydantic import Field

from treadle.errors import UserError, require
from treadle.runtime.settings import CommaSeparated, Settings

# The value of `ray` that stands for a private cluster on this machine.
LOCAL = "local"


class ClusterSettings(Settings):
    """Cluster"""

    worker_cpus: float | None = Field(None, ge=0)
    """Cores for each worker; by default an even share of the cluster's."""
    worker_gpus: float | None = Field(None, ge=0)
    """GPUs for each worker; by default 1, or a share if there are too few. More need
    `server.tensor_parallel`."""
    worker_labels: dict[str, str] = {}
    """Ray node labels that a worker's node must have, such as
    `--set cluster.worker_labels.pool=spot`."""
    learner_cpus: float | None = Field(None, ge=0)
    """As `worker_cpus`, for each rank."""
    learner_gpus: float | None = Field(None, ge=0, le=1)
    """As `worker_gpus`, for each rank; at most 1."""
    learner_labels: dict[str, str] = {}
    """As `worker_labels`, for each rank."""
    reward_cpus: float | None = Field(None, ge=0)
    """Cores for each worker's rewards or tasks. They run on its node unless one of the `reward_`
    settings is set."""
    reward_gpus: float | None = Field(None, ge=0)
    """GPUs for each worker's rewards or tasks."""
    reward_labels: dict[str, str] = {}
    """As `worker_labels`, for rewards and tasks."""
    files: Annotated[list[str], CommaSeparated] = []
    """Patterns, such as `prompts/*.txt`, of files in a task's folder that nodes need besides the
    Python ones."""
    timeout: float = Field(60.0, gt=0)
    """Seconds that a worker or a rank may be silent before it is replaced."""
    learner_timeout: float = Field(3600.0, gt=0)
    """Seconds that loading a model, an update or a checkpoint may take before its process is
    replaced."""
    start_timeout: float = Field(30.0, gt=0)
    """Seconds to wait for the cluster to answer, or to have room. Raise it for an autoscaler."""

    @property
    def places_rewards(self) -> bool:
        """Say whether rewards and tasks run in actors of their own."""
        has_resources = self.reward_cpus is not None or self.reward_gpus is not None
        return has_resources or bool(self.reward_labels)


class ScaleSettings(Settings):
    """Scale"""

    workers: int | None = Field(None, ge=0)
    """Processes that sample. By default 0, which samples in this process, or 1 on a cluster."""
    max_workers: int | None = Field(None, ge=1)
    """Use up to this many workers whenever a cluster that is joined has room; `workers` is then
    the least."""
    learners: int = Field(0, ge=0)
    """Ranks that the learner is sharded over. 0 learns in this process, or in one rank if there
    are workers."""
    tensor_parallel: int = Field(1, ge=1)
    """So many of a language model's `learners` split each layer between them, and run the same
    tokens."""
    ray: str = LOCAL
    """A Ray cluster to join, as HOST:PORT or `auto`. `local` starts a private one if workers or
    learners need it."""
    threads: int | None = Field(None, ge=1)
    """Threads of each process that computes; by default its share of the cores, or 1 with
    `deterministic`."""
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)

    @property
    def joins(self) -> bool:
        """Say whether the run joins a cluster that is there already."""
        return self.ray != LOCAL

    @property
    def on_ray(self) -> bool:
        """Say whether any part of the run is on Ray, be the cluster private or joined."""
        return bool(self.joins or self.workers or self.max_workers or self.learners)

    @property
    def ranks(self) -> int:
        """Return how many processes the learner has."""
        return max(1, self.learners)

    @property
    def worker_range(self) -> tuple[int, int]:
        """Return the least and the greatest number of worker processes."""
        if self.workers is not None:
            least = self.workers
        elif self.joins or self.max_workers is not None:
            least = 1
        else:
            least = 0
        if self.max_workers is None:
            return least, least
        return least, self.max_workers

    def check_scale(self) -> None:
        """Refuse settings that contradict each other, and a run on Ray where Ray is missing."""
        least, most = self.worker_range
        if self.max_workers is not None and not 1 <= least <= most:
            raise UserError(
                f"workers is {least}, and must be from 1 to max_workers ({most}). "
                "Change one of them."
            )
        if self.ranks % self.tensor_parallel:
            raise UserError(
                f"tensor_parallel is {self.tensor_parallel}, so learners must be a multiple of it."
            )
        if self.ray not in (LOCAL, "auto") and not _is_host_and_port(self.ray):
            raise UserError(
                f"ray cannot be '{self.ray}'. Start the run on one of the cluster's nodes, "
                "and give the head's HOST:PORT or auto."
            )
        if not self.on_ray:
            return
        require("ray", "A run with workers, learners or a cluster")


def _is_host_and_port(address: str) -> bool:
    _, _, port = address.rpartition(":")
    return port.isdigit() and "://" not in address
