"""What each role asks of the cluster."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from treadle.cluster.settings import ScaleSettings


@dataclass(frozen=True)
class Role:
    name: str
    cpus: float
    gpus: float
    labels: Mapping[str, str]

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        labels = f" on a node with {', '.join(f'{k}={v}' for k, v in self.labels.items())}" if self.labels else ""
        return f"{self.cpus:g} CPU{gpus}{labels}"


@dataclass(frozen=True)
class Placement:
    worker: Role
    learner: Role
    reward: Role | None


def place(settings: ScaleSettings, node_cpus: Sequence[float], gpus: float, warn: Callable[[str], None]) -> Placement:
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
    gpu = 0.0 if not gpus else 1.0 if ranks > 1 else _fraction(gpus, ranks + least)  # NCCL's ranks cannot share one

    def role(name: str, default_cpus: float, default_gpus: float) -> Role:
        own_cpus, own_gpus, labels = (getattr(asked, f"{name}_{kind}") for kind in ("cpus", "gpus", "labels"))
        return Role(name, _given(own_cpus, default_cpus), _given(own_gpus, default_gpus), labels)

    reward = role("reward", 0, 0) if asked.places_rewards else None
    return Placement(role("worker", cpus, gpu), role("learner", cpus, gpu), reward)


def _given(value: float | None, default: float) -> float:
    return default if value is None else value


def _even_share(node_cpus: Sequence[float], needed: int, wanted: int, reserved: float) -> float:
    """The most whole cores that leave room for every wanted process, or else for the needed ones."""
    total = sum(node_cpus) - reserved
    for share in range(int(total // wanted), 0, -1):
        if sum(cpus // share for cpus in node_cpus) - math.ceil(reserved / share) >= wanted:
            return share
    return _fraction(total, needed) if total > 0 else 1  # an autoscaler may add the first node later


def _fraction(units: float, processes: int) -> float:
    return math.floor(1000 / math.ceil(processes / units)) / 1000
