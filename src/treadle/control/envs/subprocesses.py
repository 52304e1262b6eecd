"""Spreads slow environments over child processes."""

import contextlib
import itertools
import queue
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.steps import Envs, EpisodeOutcome, Step
from treadle.control.spaces import Arrays, join
from treadle.errors import EnvFailed
from treadle.tasks.processes.child import Child

CLOSE_SECONDS = 2
POLL_SECONDS = 0.1  # short, so that the watchdog can end a thread that waits for a child


def open_envs(factory: EnvFactory, size: int, processes: int, **arguments: Any) -> Envs:
    """Return `size` environments in that many child processes, or with 0 in this process."""
    if processes:
        return SubprocessEnvs(factory, size, processes, **arguments)
    return factory.make(size, **arguments)


def even_shares(total: int, parts: int) -> list[int]:
    """Split a number into at most `parts` positive numbers that differ by at most 1."""
    return [len(range(part, total, parts)) for part in range(min(parts, total))]


class SubprocessEnvs:
    """Environments in child processes, which step at the same time."""

    def __init__(self, factory: EnvFactory, size: int, processes: int, **arguments: Any) -> None:
        self._teams = factory.teams
        sizes = even_shares(size, processes)
        # The number of each child's first environment.
        self._first_envs = [0, *itertools.accumulate(sizes[:-1])]
        # A reply is a result in a tuple, an exception, or None once the child has exited.
        self._replies: queue.SimpleQueue[tuple[Child, Any]] = queue.SimpleQueue()
        self._children = []
        for share in sizes:
            program = cloudpickle.dumps(partial(factory.make, share, **arguments))
            self._children.append(Child(program, self._on_reply, "treadle.control.envs"))

    def _on_reply(self, child: Child, reply: object) -> None:
        self._replies.put((child, reply))

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method in one child for each tuple of arguments, and return the results."""
        children = self._children[: len(arguments)]
        for child, child_arguments in zip(children, arguments, strict=True):
            child.send(cloudpickle.dumps((method, child_arguments)))

        results: dict[Child, Any] = {}
        while len(results) < len(children):
            try:
                child, reply = self._replies.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if reply is None:
                self._children.remove(child)
                how_it_ended = child.kill()
                raise EnvFailed(f"Its process {how_it_ended}.")
            if isinstance(reply, Exception):
                raise reply
            (results[child],) = reply
        return [results[child] for child in children]

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Reset every child's environments, with the seeds that one process would give them."""
        results = self._call("reset", [(seed + first,) for first in self._first_envs])
        return {name: join([result[name] for result in results]) for name in self._teams}

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Give each child its slots' actions, and join what they return."""
        results = self._call("step", [(share,) for share in self._split(actions)])
        steps_by_child = []
        episodes = []
        for first_env, (child_steps, ended) in zip(self._first_envs, results, strict=True):
            steps_by_child.append(child_steps)
            for episode in ended:
                episodes.append(episode._replace(env=first_env + episode.env))
        steps = {name: _joined([steps[name] for steps in steps_by_child]) for name in self._teams}
        return steps, episodes

    def _split(self, actions: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Return each child's actions, by team."""
        shares: list[dict[str, np.ndarray]] = [{} for _ in self._first_envs]
        for name, team in self._teams.items():
            slots_per_env = max(1, len(team.agents))
            boundaries = [first * slots_per_env for first in self._first_envs[1:]]
            for share, part in zip(shares, np.split(actions[name], boundaries), strict=True):
                share[name] = part
        return shares

    def unfinished(self) -> EpisodeOutcome:
        """Return the first environment's episode so far."""
        (episode,) = self._call("unfinished", [()])
        return episode

    def render(self) -> Any:
        """Return the first environment's picture."""
        (picture,) = self._call("render", [()])
        return picture

    def close(self) -> None:
        """Ask each child to close its environments and exit, and kill those that do not."""
        for child in self._children:
            child.send(cloudpickle.dumps(("close", ())))
        running = set(self._children)
        with contextlib.suppress(queue.Empty):
            while running:
                child, reply = self._replies.get(timeout=CLOSE_SECONDS)
                if reply is None:
                    running.discard(child)
        while self._children:
            self._children.pop().kill()


def _joined(steps: Sequence[Step]) -> Step:
    """Return one step whose slots are those of all these steps."""
    overrides = {}
    first_slot = 0
    for step in steps:
        for slot, action in step.overrides.items():
            overrides[first_slot + slot] = action
        first_slot += len(step.valid)
    finals = [step.final_observations for step in steps if step.final_observations]
    costs = [step.costs for step in steps if step.costs is not None]
    return Step(
        observations=join([step.observations for step in steps]),
        rewards=np.concatenate([step.rewards for step in steps]),
        valid=np.concatenate([step.valid for step in steps]),
        ended=np.concatenate([step.ended for step in steps]),
        terminated=np.concatenate([step.terminated for step in steps]),
        final_observations=join(finals) if finals else None,
        overrides=overrides,
        resets_next_step=steps[0].resets_next_step,
        costs=np.concatenate(costs) if len(costs) == len(steps) else None,
    )
