"""One process on the cluster, and the handle with which the driver calls it and notices its death.

`ActorHost` runs in that process, around the object that does the work. `RayActor` is the handle.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import ray

from treadle.cluster.resources import ResourceSpec
from treadle.errors import ProcessLost, RunFailed, UserError

PING_SECONDS = 1.0
# How long a result that is ready may take to reach the caller's node.
TRANSFER_SECONDS = 60


class _DeliberateError(NamedTuple):
    """An error for the user. It is returned, because one that is raised counts as a crash."""

    error: Exception


class ActorHost:
    """Holds one object, such as a `WorkerProcess`, and runs the calls to it on one thread.

    Pings and reads of weights have threads of their own, so they are answered during a long call.
    """

    def __init__(self) -> None:
        self._target: Any = None
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()

    def build(self, constructor: Callable[..., Any], *arguments: Any) -> Any:
        """Build the object, and return its `info`, which is what it has to tell the caller."""
        try:
            self._target = constructor(*arguments)
        except (UserError, RunFailed) as error:
            return _DeliberateError(error)
        return self._target.info

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the object, and return its result."""
        try:
            return getattr(self._target, method)(*arguments)
        except (UserError, RunFailed) as error:
            return _DeliberateError(error)

    @ray.method(concurrency_group="pings")
    def ping(self) -> str:
        """Return where this process runs, in words."""
        return f"process {os.getpid()} on {ray.util.get_node_ip_address()}"

    @ray.method(concurrency_group="reads")
    def read(self, digest: str) -> Any:
        """Return a blob of the weights that a rank has published, or None if it is gone."""
        return self._target.read(digest)


def _exit_with_parent(parent_pid: int) -> None:
    """End this process when the Ray node that started it dies.

    Ray itself misses that where nothing reaps dead processes, as in a container without an init.
    """
    while os.getppid() == parent_pid:
        time.sleep(PING_SECONDS)
    os._exit(1)


@cache
def _actor_class(role: str) -> Any:
    """Return `ActorHost` as a Ray class with the role's name, which `ps` and Ray's tools show."""
    named_class = type(f"Treadle{role.title()}", (ActorHost,), {})
    return ray.remote(concurrency_groups={"pings": 1, "reads": 4})(named_class)


class _PendingCall(NamedTuple):
    """A call that has been sent, and whose result has not been taken yet."""

    reference: Any  # Ray's future of the result
    method: str
    timeout: float  # seconds
    sent_at: float


class RayActor:
    """The handle of one actor, which takes one call at a time.

    Nothing here blocks, so one thread can look after many actors: it sends a call, asks
    `has_result` from time to time, and then takes the `result`.
    """

    def __init__(self, resources: ResourceSpec, silence_timeout: float) -> None:
        """Ask the cluster for a process. It starts whenever the cluster has room for it."""
        self._role = resources.name
        self._silence_timeout = silence_timeout
        actor_class = _actor_class(resources.name).options(
            num_cpus=resources.cpus, num_gpus=resources.gpus, label_selector=dict(resources.labels)
        )
        self.handle = actor_class.remote()
        self.pending_call: _PendingCall | None = None
        # Where the process runs. Its answer to the first ping tells that.
        self._location: str | None = None
        # The ping that has not been answered yet, if there is one.
        self._ping: Any = self.handle.ping.remote()
        self._pinged_at = time.monotonic()

    def __str__(self) -> str:
        if not self.is_placed:
            return f"{self._role} (not started yet)"
        return f"{self._role} ({self._location})"

    @property
    def is_placed(self) -> bool:
        """Say whether the cluster has found room for the process, and has started it."""
        return self._location is not None

    @property
    def is_busy(self) -> bool:
        """Say whether a call has been sent whose result has not been taken."""
        return self.pending_call is not None

    def build(self, constructor: Callable[..., Any], *arguments: Any, timeout: float) -> None:
        """Start to build the object that the process holds. The result is the object's `info`."""
        reference = self.handle.build.remote(constructor, *arguments)
        self.pending_call = _PendingCall(reference, "build", timeout, time.monotonic())

    def send(self, method: str, *arguments: Any, timeout: float) -> None:
        """Start a call to a method of the object that the process holds."""
        reference = self.handle.call.remote(method, *arguments)
        self.pending_call = _PendingCall(reference, method, timeout, time.monotonic())

    def has_result(self) -> bool:
        """Say whether the pending call has ended. If it never will, raise an error instead."""
        self.check_alive()
        call = self.pending_call
        if call is None:
            return False
        if _is_ready(call.reference):
            return True
        if time.monotonic() - call.sent_at > call.timeout:
            raise ProcessLost(f"its {call.method} took over {call.timeout:g} s")
        return False

    def result(self) -> Any:
        """Return the result of the call that has ended, or raise its error."""
        call = self.pending_call
        assert call is not None
        self.pending_call = None
        result = _get(call.reference)
        if isinstance(result, _DeliberateError):
            raise result.error
        return result

    def check_alive(self) -> None:
        """Keep pinging the process, and raise an error if it has died or has fallen silent.

        Ray reports a process that has died. Only a ping finds one that is frozen or cut off.
        """
        seconds_since_ping = time.monotonic() - self._pinged_at
        if self._ping is not None and _is_ready(self._ping):
            self._location = _get(self._ping)
            self._ping = None

        if self._ping is None:
            if seconds_since_ping > PING_SECONDS:
                self._ping = self.handle.ping.remote()
                self._pinged_at = time.monotonic()
        elif self.is_placed and seconds_since_ping > self._silence_timeout:
            raise ProcessLost(f"it was silent for {self._silence_timeout:g} s")

    def kill(self) -> None:
        """End the process, or withdraw the request for one."""
        ray.kill(self.handle)


def wait_for_any(actors: Sequence[RayActor], seconds: float) -> None:
    """Wait until a call to one of the actors has ended, or for that many seconds at most."""
    references = [actor.pending_call.reference for actor in actors if actor.pending_call]
    if references:
        ray.wait(references, timeout=seconds)
    else:
        time.sleep(seconds)


def describe_shortage(resources: ResourceSpec, *, placed: int, needed: int, seconds: float) -> str:
    """Return a message that sets what a role has waited for beside what the cluster has."""
    total = ray.cluster_resources()
    free = ray.available_resources()
    supply = " and ".join(
        f"{total.get(kind, 0):g} {kind} ({free.get(kind, 0):g} free)" for kind in ("CPU", "GPU")
    )
    labels_by_node = [node["Labels"] for node in ray.nodes() if node["Alive"]]
    for key in resources.labels:
        values = sorted({labels[key] for labels in labels_by_node if key in labels})
        supply += f"; its nodes' {key} labels are: {', '.join(values) or 'none'}"
    role = resources.name
    return (
        f"Waited {seconds:g} s for room for each {role}'s {resources}, and only {placed} of "
        f"{needed} found it. The cluster has {supply}. Change the cluster.{role}_ settings, "
        "add nodes, or raise cluster.start_timeout."
    )


def _is_ready(reference: Any) -> bool:
    ready, _ = ray.wait([reference], timeout=0)
    return bool(ready)


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference, timeout=TRANSFER_SECONDS)
    except ray.exceptions.RayTaskError as error:
        raise ProcessLost(f"it raised {error.cause!r}", str(error)) from error
    except ray.exceptions.RayError as error:
        raise ProcessLost("its process or its node died") from error
