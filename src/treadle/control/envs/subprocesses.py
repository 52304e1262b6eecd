"""Slow environments, dealt out over child processes."""

import contextlib
import itertools
import queue
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.steps import Envs, Episode, Step
from treadle.control.spaces import Arrays, join
from treadle.errors import EnvFailed
from treadle.tasks.processes.child import Child

CLOSE_SECONDS = 2


def even_shares(total: int, parts: int) -> list[int]:
    return [len(range(part, total, parts)) for part in range(min(parts, total))]


class Subprocesses:
    def __init__(self, world: EnvFactory, size: int, processes: int, **arguments: Any) -> None:
        self._teams, self._sizes = world.teams, even_shares(size, processes)
        self._firsts = [0, *itertools.accumulate(self._sizes)][:-1]
        self._replies: queue.SimpleQueue[tuple[Child, Any]] = queue.SimpleQueue()
        programs = [
            cloudpickle.dumps(partial(world.make, share, **arguments)) for share in self._sizes
        ]
        self._children = [
            Child(program, self._hear, "treadle.control.envs") for program in programs
        ]

    def _hear(self, child: Child, message: object) -> None:
        self._replies.put((child, message))

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        children, results = self._children[: len(arguments)], dict[Child, Any]()
        for child, own in zip(children, arguments, strict=True):
            child.send(cloudpickle.dumps((method, own)))
        while len(results) < len(children):
            with contextlib.suppress(
                queue.Empty
            ):  # short waits, so that the watchdog can end this one
                child, reply = self._replies.get(timeout=0.1)
                if reply is None:
                    self._children.remove(child)
                    raise EnvFailed(f"Its process {child.kill()}.")
                if isinstance(reply, Exception):
                    raise reply
                (results[child],) = reply
        return [results[child] for child in children]

    def reset(self, seed: int) -> dict[str, Arrays]:
        parts = self._call("reset", [(seed + first,) for first in self._firsts])
        return {name: join([part[name] for part in parts]) for name in self._teams}

    def step(self, actions: Mapping[str, np.ndarray]) -> tuple[dict[str, Step], list[Episode]]:
        shares = {
            name: np.split(
                actions[name], [first * max(1, len(team.agents)) for first in self._firsts[1:]]
            )
            for name, team in self._teams.items()
        }
        parts = self._call(
            "step", [({name: shares[name][i] for name in shares},) for i in range(len(self._sizes))]
        )
        episodes = [
            episode._replace(env=first + episode.env)
            for first, (_, ended) in zip(self._firsts, parts, strict=True)
            for episode in ended
        ]
        return {
            name: _joined([steps[name] for steps, _ in parts]) for name in self._teams
        }, episodes

    def unfinished(self) -> Episode:
        return self._call("unfinished", [()])[0]

    def render(self) -> Any:
        return self._call("render", [()])[0]

    def close(self) -> None:
        """Each child closes its environments and exits, or is killed."""
        for child in self._children:
            child.send(cloudpickle.dumps(("close", ())))
        with contextlib.suppress(queue.Empty):
            gone = set[Child]()
            while not gone.issuperset(self._children):
                child, reply = self._replies.get(timeout=CLOSE_SECONDS)
                gone |= {child} if reply is None else set()
        while self._children:
            self._children.pop().kill()


def _joined(steps: Sequence[Step]) -> Step:
    observations, *flat, finals, _, _ = zip(*steps, strict=True)
    rewards, valid, ended, terminated = map(np.concatenate, flat)
    last = join([final for final in finals if final]) if ended.any() else None
    overrides, first = dict[int, np.ndarray](), 0
    for step in steps:
        overrides |= {first + lane: action for lane, action in step.overrides.items()}
        first += len(step.valid)
    return Step(
        join(observations), rewards, valid, ended, terminated, last, overrides, steps[0].lingers
    )


def open_envs(world: EnvFactory, size: int, processes: int, **arguments: Any) -> Envs:
    return (
        Subprocesses(world, size, processes, **arguments)
        if processes
        else world.make(size, **arguments)
    )
