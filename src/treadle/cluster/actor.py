"""A process on the cluster that holds one part of the run, and the handle that notices when it is gone."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import ray

from treadle.cluster.resources import ResourceSpec
from treadle.errors import Lost, RunFailed, UserError

PING_SECONDS = 1.0


class _Raised(NamedTuple):
    error: Exception


class Host:
    """One thread does the work, and others answer meanwhile."""

    part: Any

    def __init__(self) -> None:
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self if method == "build" else self.part, method)(*arguments)
        except (UserError, RunFailed) as error:
            return _Raised(error)

    def build(self, kind: Callable[..., Any], *arguments: Any) -> Any:
        self.part = kind(*arguments)
        return self.part.info

    @ray.method(concurrency_group="pings")
    def ping(self) -> str:
        return f"process {os.getpid()} on {ray.util.get_node_ip_address()}"

    @ray.method(concurrency_group="reads")
    def read(self, digest: str) -> Any:
        return self.part.read(digest)


def _exit_with_parent(parent: int) -> None:
    """Ray misses its node's death where nothing reaps the dead, as in a container without an init."""
    while os.getppid() == parent:
        time.sleep(PING_SECONDS)
    os._exit(1)


@cache
def _host_class(role: str) -> Any:
    """Named after the role, which is what `ps` and Ray's dashboard show."""
    named = type(f"Treadle{role.title()}", (Host,), {})
    return ray.remote(concurrency_groups={"pings": 1, "reads": 4})(named)


class Actor:
    """Takes one call at a time. Nothing here blocks."""

    def __init__(self, role: ResourceSpec, silence: float) -> None:
        self.role, self._silence = role, silence
        host = _host_class(role.name).options(
            num_cpus=role.cpus, num_gpus=role.gpus, label_selector=dict(role.labels)
        )
        self.handle = host.remote()
        self.place: str | None = None  # once the cluster has found room for it
        self.call: Any = None
        self._ping, self._pinged_at = self.handle.ping.remote(), time.monotonic()
        self._answered = False

    def __str__(self) -> str:
        return f"{self.role.name} ({self.place or 'not started yet'})"

    def send(self, method: str, *arguments: Any, limit: float) -> None:
        self.call = self.handle.call.remote(method, *arguments)
        self._method, self._limit, self._sent_at = method, limit, time.monotonic()

    def has_result(self) -> bool:
        """Raises Lost if it never will."""
        self.keep_in_touch()
        if self.call and _is_ready(self.call):
            return True
        if self.call and time.monotonic() - self._sent_at > self._limit:
            raise Lost(f"its {self._method} took over {self._limit:g} s")
        return False

    def result(self) -> Any:
        call, self.call = self.call, None
        if isinstance(result := _get(call), _Raised):
            raise result.error
        return result

    def keep_in_touch(self) -> None:
        """Learns its `place`. Raises Lost if it is dead or silent."""
        waited = time.monotonic() - self._pinged_at
        if not self._answered and _is_ready(self._ping):
            self.place, self._answered = _get(self._ping), True
        if self._answered and waited > PING_SECONDS:
            self._ping, self._pinged_at, self._answered = (
                self.handle.ping.remote(),
                time.monotonic(),
                False,
            )
        elif not self._answered and self.place and waited > self._silence:
            raise Lost(f"it was silent for {self._silence:g} s")

    def kill(self) -> None:
        ray.kill(self.handle)


def wait_for_any(actors: Sequence[Actor], seconds: float) -> None:
    if calls := [actor.call for actor in actors if actor.call]:
        ray.wait(calls, timeout=seconds)
    else:
        time.sleep(seconds)


def no_room(role: ResourceSpec, placed: int, needed: int, seconds: float) -> str:
    total, free = ray.cluster_resources(), ray.available_resources()
    has = " and ".join(
        f"{total.get(kind, 0):g} {kind} ({free.get(kind, 0):g} free)" for kind in ("CPU", "GPU")
    )
    alive = [node["Labels"] for node in ray.nodes() if node["Alive"]]
    for key in role.labels:
        has += f"; its nodes' {key} labels are: {', '.join(sorted({n[key] for n in alive if key in n})) or 'none'}"
    return (
        f"Waited {seconds:g} s for room for each {role.name}'s {role}, and only {placed} of {needed} found it. The "
        f"cluster has {has}. Change the cluster.{role.name}_ settings, add nodes, or raise cluster.start_timeout."
    )


def _is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference, timeout=60)
    except ray.exceptions.RayTaskError as error:
        raise Lost(f"it raised {error.cause!r}", str(error)) from error
    except ray.exceptions.RayError as error:
        raise Lost("its process or its node died") from error
