"""Tries an environment with random actions, to find its faults and its speed before a run depends on it."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.guard import Watchdog
from treadle.control.envs.steps import Episode
from treadle.control.settings import EnvSettings
from treadle.control.spaces import digest, random_actions
from treadle.errors import EnvFailed, UserError

SLOW_SECONDS = 1e-3  # a step, above which a subprocess is worth its messages
MOST_PROCESSES = 16  # for environments that wait, and so need no core


class Trial(NamedTuple):
    digests: list[str]  # of each step's observations
    episodes: list[Episode]
    seconds: float  # of the median step
    waits: bool  # it spends most of its time off the processor

    def processes(self, world: EnvFactory, size: int, cores: int) -> int:
        """For that many environments."""
        if world.settings.env_processes is not None:
            return world.settings.env_processes
        useful = min(size, MOST_PROCESSES if self.waits else cores)
        return useful if world.can_split and useful > 1 and self.seconds > SLOW_SECONDS else 0


@contextmanager
def _before_a_run(settings: EnvSettings) -> Iterator[Watchdog]:
    with closing(Watchdog(settings.env_timeout)) as watchdog:
        try:
            yield watchdog
        except EnvFailed as error:
            raise UserError(str(error)) from None


def survey(settings: EnvSettings) -> EnvFactory:
    with _before_a_run(settings) as watchdog:
        return watchdog.run(partial(watchdog.call, EnvFactory.survey, settings))


def try_out(world: EnvFactory, most_steps: int, most_seconds: float) -> Trial:
    def play() -> Trial:
        envs = watchdog.open(partial(world.make, world.fixed_size or 1, native=False), world.teams)
        spaces = [(name, team.actions) for name, team in world.teams.items()]
        observations, generator = envs.reset(0), np.random.default_rng(0)
        digests, episodes, seconds, computed = (
            [digest(observations)],
            [],
            list[float](),
            time.thread_time(),
        )
        while len(seconds) < most_steps and sum(seconds) < most_seconds:
            actions = {
                name: own.for_env(random_actions(own, observations[name], generator))
                for name, own in spaces
            }
            started = time.perf_counter()
            steps, ended = envs.step(actions)
            seconds.append(time.perf_counter() - started)
            observations = {name: step.observations for name, step in steps.items()}
            digests.append(digest(observations))
            episodes += ended
        return Trial(
            digests,
            episodes,
            float(np.median(seconds)),
            time.thread_time() - computed < sum(seconds) / 4,
        )

    with _before_a_run(world.settings) as watchdog:
        return watchdog.run(play)
