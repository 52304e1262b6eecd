"""A worker's rewards or tasks on a node of their own. They are that worker's, and end with it."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from treadle.cluster.actor import Actor, no_room, wait_for_any
from treadle.cluster.resources import ResourceSpec
from treadle.cluster.settings import ClusterSettings
from treadle.cluster.weights import node_folder
from treadle.errors import UserError
from treadle.tasks.processes.protocol import Command, Event, Pool

POLL_SECONDS = 0.02

BuildPool = Callable[[Path], Pool]  # given the node's folder


class PoolProcess:
    def __init__(self, build: BuildPool) -> None:
        self._stack = ExitStack()
        self._pool = build(self._stack.enter_context(node_folder()))
        self.info = self._pool.signatures

    def exchange(self, commands: list[Command]) -> list[Event]:
        for command in commands:
            self._pool.send(command)
        return self._pool.poll(POLL_SECONDS)


class RemotePool:
    """A `Pool`. If its process is lost, so is its worker, whose leases then go out again."""

    def __init__(self, build: BuildPool, role: ResourceSpec, limits: ClusterSettings) -> None:
        self._actor, self._limits = Actor(role, limits.timeout), limits
        self._commands: list[Command] = []
        deadline = time.monotonic() + limits.start_timeout
        self._actor.send("build", PoolProcess, build, limit=limits.learner_timeout)
        while not self._actor.has_result():
            if not self._actor.place and time.monotonic() > deadline:
                raise UserError(no_room(role, 0, 1, limits.start_timeout))
            wait_for_any([self._actor], POLL_SECONDS)
        self.signatures = self._actor.result()

    def send(self, command: Command) -> None:
        self._commands.append(command)

    def poll(self, wait: float) -> list[Event]:
        if not self._actor.call:
            self._actor.send("exchange", self._commands, limit=self._limits.learner_timeout)
            self._commands = []
        wait_for_any([self._actor], wait)
        return self._actor.result() if self._actor.has_result() else []

    def close(self) -> None:
        self._actor.kill()
