"""Runs one worker's rewards or tasks in an actor of their own, which may be on another node.

The worker starts that actor, so Ray ends it when the worker ends.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from treadle.cluster.actor import RayActor, describe_shortage, wait_for_any
from treadle.cluster.resources import ResourceSpec
from treadle.cluster.settings import ClusterSettings
from treadle.cluster.weights import node_folder
from treadle.errors import UserError
from treadle.tasks.processes.protocol import Command, Event, Pool

POLL_SECONDS = 0.02

# Builds the pool of processes that run the user's code, given the node's folder.
BuildPool = Callable[[Path], Pool]


class RewardProcess:
    """What runs in the actor: an ordinary pool of processes for the user's code."""

    def __init__(self, build: BuildPool) -> None:
        self._stack = ExitStack()
        folder = self._stack.enter_context(node_folder())
        self._pool = build(folder)
        self.info = self._pool.signatures

    def exchange(self, commands: list[Command]) -> list[Event]:
        """Pass the worker's commands to the pool, and return what has happened in it."""
        for command in commands:
            self._pool.send(command)
        return self._pool.poll(POLL_SECONDS)


class RewardActorPool:
    """The worker's side, which it uses like a `Pool` on its own node.

    If the actor is lost then so is the worker, whose leases go out again.
    """

    def __init__(self, build: BuildPool, resources: ResourceSpec, limits: ClusterSettings) -> None:
        """Start the actor, and wait until it has loaded the user's code."""
        self._limits = limits
        self._unsent_commands: list[Command] = []
        self._actor = RayActor(resources, limits.timeout)

        deadline = time.monotonic() + limits.start_timeout
        self._actor.build(RewardProcess, build, timeout=limits.learner_timeout)
        while not self._actor.has_result():
            if not self._actor.is_placed and time.monotonic() > deadline:
                raise UserError(
                    describe_shortage(resources, placed=0, needed=1, seconds=limits.start_timeout)
                )
            wait_for_any([self._actor], POLL_SECONDS)
        self.signatures = self._actor.result()

    def send(self, command: Command) -> None:
        """Keep a command for the next call to the actor."""
        self._unsent_commands.append(command)

    def poll(self, wait: float) -> list[Event]:
        """Send the commands, and return the events that arrive within `wait` seconds."""
        if not self._actor.is_busy:
            timeout = self._limits.learner_timeout
            self._actor.send("exchange", self._unsent_commands, timeout=timeout)
            self._unsent_commands = []
        wait_for_any([self._actor], wait)
        if not self._actor.has_result():
            return []
        return self._actor.result()

    def close(self) -> None:
        """End the actor."""
        self._actor.kill()
