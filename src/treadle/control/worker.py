"""The control worker: a lease is one rollout of a cohort, or one episode of an evaluation."""

from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from treadle.control.acting import Controller, MakePilot, Player
from treadle.control.clip import Clip
from treadle.control.collector import Advisers, Cohort, play
from treadle.control.env_replay import EnvSnapshot
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.guard import Watchdog
from treadle.control.envs.making import find_function
from treadle.control.envs.paced import Paced
from treadle.control.envs.steps import Envs
from treadle.control.envs.subprocesses import open_envs
from treadle.control.fragments import Experience
from treadle.control.networks.actor import Actor
from treadle.control.spaces import SOLO, Team
from treadle.control.trained import Trained, actor_tensors
from treadle.runtime.groups import TRAIN, Group, Lease
from treadle.runtime.rollouts import Activity
from treadle.runtime.weights import Version, Weights
from treadle.tasks.settings import Function

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Plan:
    """How a run collects, in whichever process."""

    teams: Mapping[str, Team]
    env_timeout: float
    world: EnvFactory | None  # None where only logs are learned from
    eval_world: EnvFactory | None
    cohort_sizes: list[int]
    processes: int  # for each cohort
    rollout_steps: int
    seed: int
    deterministic: bool
    films: bool = False  # each evaluation's first episode
    control_rate: float | None = None
    guide: Trained | Function | None = None
    teacher: Trained | Function | None = None


def pilot_of(adviser: Trained | Function, team: Team, key: str) -> MakePilot:
    """`key` is the setting that named it."""
    if isinstance(adviser, Trained):
        return partial(Player, adviser.policy().actors[SOLO])
    return partial(Controller, find_function(adviser, key), team)


def eval_seed(seed: int, episode: int) -> int:
    """Every evaluation of a run plays the same episodes."""
    return int(np.random.default_rng([seed, 0, episode]).integers(2**30))


def _use_threads(threads: int) -> None:
    """For the calling thread."""
    torch.get_num_threads()  # its first use would otherwise overwrite the number
    torch.set_num_threads(threads)


class ControlWorker:
    saturated = (
        False  # its thread goes on while the learner learns, which hides environments that wait
    )

    def __init__(
        self, plan: Plan, actors: Mapping[str, Actor], weights: Weights, threads: int
    ) -> None:
        self._plan, self._actors, self._weights = plan, actors, weights
        self._tensors, self._loaded = actor_tensors(actors), Version(-1, {})
        self._watchdog = Watchdog(plan.env_timeout)
        named = {"guide": plan.guide, "teacher": plan.teacher}
        self._advisers = Advisers(
            **{key: pilot_of(own, plan.teams[SOLO], key) for key, own in named.items() if own}
        )
        self._watchdog.submit(partial(_use_threads, threads))
        self._open: dict[Lease, Future[Group] | None] = {}
        self._aborted: list[Group] = []
        self._cohorts: dict[int, tuple[Cohort, int]] = {}  # each with the order of its last rollout
        self._eval_envs: Envs | None = None

    def start(self, lease: Lease) -> None:
        self._open[lease] = None  # until the next poll, by when its weights have arrived

    def refresh_weights(self) -> None:
        """Do nothing, because each rollout copies its weights when it starts, on its own thread."""

    def poll(self) -> list[Group]:
        futures = {
            lease: own or self._watchdog.submit(partial(self._run, lease))
            for lease, own in self._open.items()
        }
        self._open.update(futures)
        done = wait(futures.values(), 0 if self._aborted else POLL_SECONDS, FIRST_COMPLETED).done
        self._watchdog.check()
        ended, self._aborted = self._aborted, []
        for lease in [lease for lease, future in futures.items() if future in done]:
            del self._open[lease]
            ended.append(futures[lease].result())
        return ended

    def abort(self, lease: Lease, reason: str) -> None:
        if lease in self._open:
            if future := self._open.pop(lease):
                future.cancel()
            self._aborted.append(Group(lease, lease.version, dropped=reason))

    @property
    def activity(self) -> Activity:
        return Activity.SAMPLE if self._open else Activity.WAIT

    def sleep(self) -> None:
        """It holds little memory."""

    def close(self) -> None:
        self._watchdog.close()

    def _run(self, lease: Lease) -> Group:
        version = self._weights.load(lease.version if self._plan.deterministic else None)
        if version is not self._loaded:
            for name, tensor in self._tensors.items():
                tensor.copy_(version.tensors[name])
            self._loaded = version
        if lease.work.split == TRAIN and not self._plan.world:
            return Group(lease, version.step, Experience({}, []))
        if lease.work.split == TRAIN:
            return Group(lease, version.step, self._collect(lease), length=self._plan.rollout_steps)
        return Group(lease, version.step, self._evaluate(lease.work.row))

    def _evaluate(self, number: int) -> Experience:
        plan, world = self._plan, self._plan.eval_world
        assert world
        processes, filming = (
            min(1, world.settings.env_processes or 0),
            world.filming if plan.films else {},
        )
        make = partial(open_envs, world, world.fixed_size or 1, processes, native=False, **filming)
        envs = self._eval_envs = self._eval_envs or self._open_envs(make, world)
        players = {name: partial(Player, actor) for name, actor in self._actors.items()}
        if number or not plan.films:
            return Experience({}, [play(envs, players, eval_seed(plan.seed, number))])
        clip = Clip(world.frames_per_second)
        episode = play(envs, players, eval_seed(plan.seed, number), partial(clip.film, envs))
        return Experience({}, [episode], clip=clip.encode(".gif"))

    def _collect(self, lease: Lease) -> Experience:
        """A cohort that comes to this worker anew starts new episodes, unless a bookmark says where it stood."""
        plan, bookmark = self._plan, lease.note
        number = lease.work.row % len(plan.cohort_sizes)  # a run may resume with fewer
        cohort, last_order = self._cohorts.pop(number, (None, 0))
        if (
            cohort
            and plan.deterministic
            and not (bookmark and last_order == lease.order - len(plan.cohort_sizes))
        ):
            cohort.envs.close()
            cohort = None
        cohort = cohort or self._cohort(plan.cohort_sizes[number], lease.order, bookmark)
        self._cohorts[number] = cohort, lease.order
        strayed = bool(bookmark) and cohort.digest != bookmark.digest
        experience = cohort.collect(
            plan.rollout_steps, np.random.default_rng([plan.seed, 1, lease.order])
        )
        gaps = cohort.envs.take_gaps() if isinstance(cohort.envs, Paced) else []
        return replace(experience, strayed=strayed, gaps=gaps)

    def _open_envs(self, make: Callable[[], Envs], world: EnvFactory) -> Envs:
        envs, rate = self._watchdog.open(make, world.teams), self._plan.control_rate
        return Paced(envs, rate) if rate else envs

    def _cohort(self, size: int, order: int, bookmark: EnvSnapshot | None) -> Cohort:
        plan = self._plan
        assert plan.world
        envs = self._open_envs(partial(open_envs, plan.world, size, plan.processes), plan.world)
        seed = np.random.default_rng(
            [plan.seed, 2, bookmark.began if bookmark else order]
        ).integers(2**30)
        cohort = Cohort(envs, size, self._actors, int(seed), self._advisers)
        if bookmark:
            cohort.repeat(bookmark.actions, bookmark.memories)
        return cohort
