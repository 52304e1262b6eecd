"""What each role asks of the cluster."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from treadle.cluster.settings import ScaleSettings
from treadle.errors import UserError


@dataclass(frozen=True)
class ResourceSpec:
    name: str
    cpus: float
    gpus: float
    labels: Mapping[str, str]

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        labels = (
            f" on a node with {', '.join(f'{k}={v}' for k, v in self.labels.items())}"
            if self.labels
            else ""
        )
        return f"{self.cpus:g} CPU{gpus}{labels}"


@dataclass(frozen=True)
class ClusterLayout:
    worker: ResourceSpec
    learner: ResourceSpec
    reward: ResourceSpec | None


def lay_out(
    settings: ScaleSettings, node_cpus: Sequence[float], gpus: float, warn: Callable[[str], None]
) -> ClusterLayout:
    """Cores and GPUs that the settings leave open are divided evenly."""
    asked, (least, most), ranks = settings.cluster, settings.worker_range, settings.ranks
    if not settings.joins:  # this process samples on the same cores; a private cluster never grows
        least = most = max(1, most)
    cpus = _even_share(node_cpus, ranks + least, ranks + most, most * (asked.reward_cpus or 0))
    if cpus < 1:
        warn(
            f"{ranks + least} processes share {sum(node_cpus):g} cores, so each gets one thread and they slow each "
            "other down. Use fewer workers or learners."
        )
    gpu = (
        0.0 if not gpus else 1.0 if ranks > 1 else _fraction(gpus, ranks + least)
    )  # NCCL's ranks cannot share one

    def role(name: str, default_cpus: float, default_gpus: float) -> ResourceSpec:
        own_cpus, own_gpus, labels = (
            getattr(asked, f"{name}_{kind}") for kind in ("cpus", "gpus", "labels")
        )
        return ResourceSpec(
            name, _given(own_cpus, default_cpus), _given(own_gpus, default_gpus), labels
        )

    reward = role("reward", 0, 0) if asked.places_rewards else None
    worker, learner, workers = (
        role("worker", cpus, gpu),
        role("learner", cpus, gpu),
        settings.worker_range[0],
    )
    if not settings.joins:
        roles = [worker] * workers + [learner] * ranks + ([reward] * workers if reward else [])
        _refuse_unless_here(roles, settings, {"cpus": sum(node_cpus), "gpus": gpus})
    return ClusterLayout(worker, learner, reward)


def _refuse_unless_here(
    roles: Sequence[ResourceSpec], settings: ScaleSettings, machine: Mapping[str, float]
) -> None:
    """A private cluster never grows, so waiting for room would be in vain."""
    for role in roles:
        if role.labels:
            raise UserError(
                f"cluster.{role.name}_labels needs a cluster with such nodes. Add --ray, or remove it."
            )
    for kind, has in machine.items():
        if (needs := sum(getattr(role, kind) for role in roles)) > has + 1e-6:
            keys = [
                f"cluster.{key}" for key, value in settings.cluster if key.endswith(kind) and value
            ]
            raise UserError(
                f"The run's processes need {needs:g} {kind[:3].upper()} in all, and this machine has {has:g}. "
                f"Lower {' or '.join(keys) or 'workers or learners'}, or join a cluster with --ray."
            )


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def _even_share(node_cpus: Sequence[float], needed: int, wanted: int, reserved: float) -> float:
    """The most whole cores that leave room for every wanted process, or else for the needed ones."""
    total = sum(node_cpus) - reserved
    for share in range(int(total // wanted), 0, -1):
        if sum(cpus // share for cpus in node_cpus) - math.ceil(reserved / share) >= wanted:
            return share
    return (
        _fraction(total, needed) if total > 0 else 1
    )  # an autoscaler may add the first node later


def _fraction(units: float, processes: int) -> float:
    return math.floor(1000 / math.ceil(processes / units)) / 1000
