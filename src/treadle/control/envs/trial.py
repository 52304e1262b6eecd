"""Tries an environment with random actions, to find its faults and its speed before a run."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.guard import Watchdog
from treadle.control.envs.previous_actions import with_previous_actions
from treadle.control.envs.steps import EpisodeOutcome
from treadle.control.rate_limit import actions_for_env
from treadle.control.settings import EnvSettings
from treadle.control.spaces import Team, digest, random_actions
from treadle.errors import EnvFailed, UserError

SLOW_SECONDS = 1e-3  # a step, above which a subprocess is worth its messages
MAX_PROCESSES = 16  # for environments that wait, and so need no core


class EnvTrial(NamedTuple):
    """What playing one environment at random showed."""

    digests: list[str]  # of the observations after the reset, and after each step
    episodes: list[EpisodeOutcome]
    seconds: float  # of the median step
    waits: bool  # true if it spends most of its time off the processor

    def processes(self, factory: EnvFactory, size: int, cores: int) -> int:
        """Return how many child processes `size` of these environments should get."""
        if factory.settings.env_processes is not None:
            return factory.settings.env_processes
        if not factory.can_split or self.seconds <= SLOW_SECONDS:
            return 0
        limit = MAX_PROCESSES if self.waits else cores
        processes = min(size, limit)
        if processes > 1:
            return processes
        return 0


@contextmanager
def _watchdog_before_a_run(settings: EnvSettings) -> Iterator[Watchdog]:
    """Yield a watchdog. Before a run has started, an environment's fault is the user's mistake."""
    with closing(Watchdog(settings.env_timeout)) as watchdog:
        try:
            yield watchdog
        except EnvFailed as error:
            raise UserError(str(error)) from None


def inspect_env(settings: EnvSettings) -> EnvFactory:
    """Return the settings' `EnvFactory`, or raise `UserError` if the environment fails or hangs."""
    with _watchdog_before_a_run(settings) as watchdog:
        return watchdog.run(partial(watchdog.call, EnvFactory.from_settings, settings))


def run_random_trial(
    factory: EnvFactory, teams: Mapping[str, Team], max_steps: int, max_seconds: float
) -> EnvTrial:
    """Play one environment at random, always with the same seed, until either limit is reached.

    The actions keep any rate limit that the `teams` have.
    """
    with _watchdog_before_a_run(factory.settings) as watchdog:
        play = partial(_play_at_random, factory, teams, watchdog, max_steps, max_seconds)
        return watchdog.run(play)


def _play_at_random(
    factory: EnvFactory,
    teams: Mapping[str, Team],
    watchdog: Watchdog,
    max_steps: int,
    max_seconds: float,
) -> EnvTrial:
    make_envs = partial(factory.make, factory.fixed_size or 1, native=False)
    envs = with_previous_actions(watchdog.open(make_envs, factory.teams), teams)
    observations = envs.reset(0)
    generator = np.random.default_rng(0)
    digests = [digest(observations)]
    episodes: list[EpisodeOutcome] = []
    step_seconds: list[float] = []
    processor_start = time.thread_time()

    while len(step_seconds) < max_steps and sum(step_seconds) < max_seconds:
        actions = {}
        for name, team in teams.items():
            drawn = random_actions(team.actions, observations[name], generator)
            actions[name] = actions_for_env(team.actions, drawn, observations[name])
        start = time.perf_counter()
        steps, ended = envs.step(actions)
        step_seconds.append(time.perf_counter() - start)
        observations = {name: step.observations for name, step in steps.items()}
        digests.append(digest(observations))
        episodes.extend(ended)

    median_seconds = float(np.median(step_seconds))
    processor_seconds = time.thread_time() - processor_start
    waits = processor_seconds < sum(step_seconds) / 4
    return EnvTrial(digests, episodes, median_seconds, waits)
