"""Divides a cluster's cores and GPUs between workers, the learner's ranks and rewards."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from treadle.cluster.settings import ScaleSettings
from treadle.errors import UserError

# Fractions of a core or a GPU may add up to this much too many, through rounding.
ROUNDING = 1e-6


@dataclass(frozen=True)
class ResourceSpec:
    """What each process of one role asks of the cluster. A core or a GPU can be shared."""

    name: str  # of the role
    cpus: float
    gpus: float
    labels: Mapping[str, str]  # that its node must have

    @property
    def threads(self) -> int:
        """Return how many threads the process can keep busy."""
        return max(1, int(self.cpus))

    def __str__(self) -> str:
        text = f"{self.cpus:g} CPU"
        if self.gpus:
            text += f" and {self.gpus:g} GPU"
        if self.labels:
            labels = ", ".join(f"{key}={value}" for key, value in self.labels.items())
            text += f" on a node with {labels}"
        return text


@dataclass(frozen=True)
class ClusterLayout:
    """What each role asks for. Without a `reward` role, rewards run beside their worker."""

    worker: ResourceSpec
    learner: ResourceSpec
    reward: ResourceSpec | None


def lay_out(
    settings: ScaleSettings, node_cpus: Sequence[float], gpus: float, warn: Callable[[str], None]
) -> ClusterLayout:
    """Return what each role asks for. What the settings leave open is divided evenly.

    `node_cpus` has each node's number of cores, and `gpus` counts those of all nodes.
    """
    cluster = settings.cluster
    min_workers, max_workers = settings.worker_range
    if not settings.joins:
        # Without workers, the driver samples on the same cores. And a private cluster never grows.
        max_workers = max(1, max_workers)
        min_workers = max_workers
    min_processes = settings.ranks + min_workers

    cpu_share = _cpu_share(
        node_cpus,
        min_processes=min_processes,
        max_processes=settings.ranks + max_workers,
        reserved=max_workers * _given_or(cluster.reward_cpus, 0),
    )
    if cpu_share < 1:
        warn(
            f"{min_processes} processes share {sum(node_cpus):g} cores, so each gets one thread "
            "and they slow each other down. Use fewer workers or learners."
        )
    gpu_share = _gpu_share(gpus, ranks=settings.ranks, processes=min_processes)

    worker = ResourceSpec(
        "worker",
        cpus=_given_or(cluster.worker_cpus, cpu_share),
        gpus=_given_or(cluster.worker_gpus, gpu_share),
        labels=cluster.worker_labels,
    )
    learner = ResourceSpec(
        "learner",
        cpus=_given_or(cluster.learner_cpus, cpu_share),
        gpus=_given_or(cluster.learner_gpus, gpu_share),
        labels=cluster.learner_labels,
    )
    reward = None
    if cluster.places_rewards:
        reward = ResourceSpec(
            "reward",
            cpus=_given_or(cluster.reward_cpus, 0),
            gpus=_given_or(cluster.reward_gpus, 0),
            labels=cluster.reward_labels,
        )

    layout = ClusterLayout(worker, learner, reward)
    if not settings.joins:
        _check_fits_this_machine(layout, settings, cpus=sum(node_cpus), gpus=gpus)
    return layout


def _given_or(value: float | None, default: float) -> float:
    return default if value is None else value


def _cpu_share(
    node_cpus: Sequence[float], *, min_processes: int, max_processes: int, reserved: float
) -> float:
    """Return the most whole cores for each process that leave room for `max_processes`.

    If there are too few cores for that, return a share that leaves room for `min_processes`.
    """
    available = sum(node_cpus) - reserved
    for share in range(int(available // max_processes), 0, -1):
        # A process cannot span two nodes, so what is left over on each node is of no use.
        slots = sum(cpus // share for cpus in node_cpus)
        reserved_slots = math.ceil(reserved / share)
        if slots - reserved_slots >= max_processes:
            return share
    if available <= 0:
        # An autoscaler may add the first node later.
        return 1
    return _fraction_of_one(available, min_processes)


def _gpu_share(gpus: float, *, ranks: int, processes: int) -> float:
    if not gpus:
        return 0.0
    if ranks > 1:
        # NCCL cannot have two ranks on one GPU.
        return 1.0
    return _fraction_of_one(gpus, processes)


def _fraction_of_one(units: float, processes: int) -> float:
    """Return the share of one core or GPU that lets all processes fit, rounded down."""
    processes_on_each = math.ceil(processes / units)
    return math.floor(1000 / processes_on_each) / 1000


def _check_fits_this_machine(
    layout: ClusterLayout, settings: ScaleSettings, *, cpus: float, gpus: float
) -> None:
    """Refuse what a private cluster lacks. It never grows, so waiting would be in vain."""
    workers, _ = settings.worker_range
    processes = [layout.worker] * workers + [layout.learner] * settings.ranks
    if layout.reward is not None:
        processes += [layout.reward] * workers

    for process in processes:
        if process.labels:
            raise UserError(
                f"cluster.{process.name}_labels needs a cluster with such nodes. "
                "Add --ray, or remove it."
            )
    _check_enough("CPU", sum(process.cpus for process in processes), cpus, settings)
    _check_enough("GPU", sum(process.gpus for process in processes), gpus, settings)


def _check_enough(unit: str, needed: float, available: float, settings: ScaleSettings) -> None:
    if needed <= available + ROUNDING:
        return
    suffix = f"_{unit.lower()}s"
    keys = [f"cluster.{key}" for key, value in settings.cluster if key.endswith(suffix) and value]
    if not keys:
        keys = ["workers", "learners"]
    raise UserError(
        f"The run's processes need {needed:g} {unit} in all, and this machine has {available:g}. "
        f"Lower {' or '.join(keys)}, or join a cluster with --ray."
    )
