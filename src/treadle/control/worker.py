"""The control worker. A lease is one rollout of a cohort, or one episode of an evaluation."""

from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial

import torch

from treadle.control.acting import ActingPolicyFactory, ActorRunner, Controller
from treadle.control.clip import Clip
from treadle.control.collector import Cohort, ExpertPolicies, play
from treadle.control.correlated_noise import correlation_steps
from treadle.control.env_replay import EnvSnapshot
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.guard import Watchdog
from treadle.control.envs.making import find_function
from treadle.control.envs.paced import PacedEnvs
from treadle.control.envs.previous_actions import with_previous_actions
from treadle.control.envs.steps import Envs
from treadle.control.envs.subprocesses import open_envs
from treadle.control.fragments import Experience
from treadle.control.initial_action import starting_as_in
from treadle.control.learners.trained import TrainedPolicy, actor_tensors
from treadle.control.networks.actor import Actor
from treadle.control.seeds import eval_seed, exploration_generator, reset_seed, validation_seed
from treadle.control.spaces import SOLO, Team
from treadle.control.trajectory import RecordedEnvs
from treadle.runtime.groups import TRAIN, VALIDATION, Group, Lease
from treadle.runtime.rollouts import Activity
from treadle.runtime.weights import Version, Weights
from treadle.tasks.settings import Function

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class CollectionConfig:
    """How a run collects experience, in a form that can go to another process."""

    teams: Mapping[str, Team]
    env_timeout: float  # seconds
    env_factory: EnvFactory | None  # None where only a log is learned from
    eval_env_factory: EnvFactory | None
    cohort_sizes: list[int]  # environments
    processes: int  # for each cohort
    rollout_steps: int
    seed: int
    deterministic: bool
    record_video: bool = False  # whether each evaluation's first episode is recorded
    control_rate: float | None = None  # actions a second
    exploration_steps: int | None = None  # environment steps for which noise is correlated
    guide: TrainedPolicy | Function | None = None
    teacher: TrainedPolicy | Function | None = None


def acting_policy_factory(
    source: TrainedPolicy | Function, team: Team, setting: str
) -> ActingPolicyFactory:
    """Return what makes an acting policy from the model or the controller that a setting gave."""
    if isinstance(source, TrainedPolicy):
        return partial(ActorRunner, source.policy().actors[SOLO])
    return partial(Controller, find_function(source, setting), team.unlimited)


def _expert_policies(config: CollectionConfig) -> ExpertPolicies:
    guide = None
    if config.guide:
        guide = acting_policy_factory(config.guide, config.teams[SOLO], "guide")
    teacher = None
    if config.teacher:
        teacher = acting_policy_factory(config.teacher, config.teams[SOLO], "teacher")
    return ExpertPolicies(guide, teacher)


def _set_torch_threads(threads: int) -> None:
    """Set how many threads torch uses for the calling thread's operations."""
    # A thread's first use of torch would otherwise overwrite the number.
    torch.get_num_threads()
    torch.set_num_threads(threads)


class ControlWorker:
    """Runs its leases one after another on the watchdog's thread.

    That thread goes on while the learner learns, which hides the time that environments wait. So
    the worker is never saturated.
    """

    saturated = False

    def __init__(
        self, config: CollectionConfig, actors: Mapping[str, Actor], weights: Weights, threads: int
    ) -> None:
        self._config = config
        self._actors = actors
        self._weights = weights
        self._tensors = actor_tensors(actors)
        self._loaded_version: Version | None = None
        self._experts = _expert_policies(config)
        self._watchdog = Watchdog(config.env_timeout)
        self._watchdog.submit(partial(_set_torch_threads, threads))

        self._waiting: list[Lease] = []
        self._running: dict[Lease, Future[Group]] = {}
        self._aborted: list[Group] = []
        # Both are by the cohort's number.
        self._cohorts: dict[int, Cohort] = {}
        self._last_orders: dict[int, int] = {}
        self._eval_envs: Envs | None = None
        self._greedy_policies: dict[str, ActingPolicyFactory] = {
            name: partial(ActorRunner, actor, recordings={}) for name, actor in actors.items()
        }

    def start(self, lease: Lease) -> None:
        """Accept a lease. It begins at the next `poll`, by when its weights have arrived."""
        self._waiting.append(lease)

    def refresh_weights(self) -> None:
        """Do nothing, because each rollout copies its weights when it starts, on its own thread."""

    def poll(self) -> list[Group]:
        """Begin the new leases, wait briefly for one to end, and return the groups that have."""
        for lease in self._waiting:
            self._running[lease] = self._watchdog.submit(partial(self._run, lease))
        self._waiting = []
        timeout = 0 if self._aborted else POLL_SECONDS
        done = wait(self._running.values(), timeout, FIRST_COMPLETED).done
        self._watchdog.check()

        groups = self._aborted
        self._aborted = []
        for lease, future in list(self._running.items()):
            if future in done:
                del self._running[lease]
                groups.append(future.result())
        return groups

    def abort(self, lease: Lease, reason: str) -> None:
        """Give a lease up, if it has not ended. The next `poll` returns it as dropped."""
        if lease in self._waiting:
            self._waiting.remove(lease)
        elif lease in self._running:
            self._running.pop(lease).cancel()
        else:
            return
        self._aborted.append(Group(lease, lease.version, dropped=reason))

    @property
    def activity(self) -> Activity:
        """Return what the timeline shows the worker doing."""
        if self._waiting or self._running:
            return Activity.SAMPLE
        return Activity.WAIT

    def sleep(self) -> None:
        """Do nothing, because it holds little memory."""

    def close(self) -> None:
        """Stop the thread, and close the environments."""
        self._watchdog.close()

    # The rest runs on the watchdog's thread.

    def _run(self, lease: Lease) -> Group:
        version = self._load_weights(lease)
        if lease.work.split == VALIDATION:
            return Group(lease, version, self._validate(episode_number=lease.work.row))
        if lease.work.split != TRAIN:
            return Group(lease, version, self._evaluate(episode_number=lease.work.row))
        if not self._config.env_factory:
            # A run that learns from a log still needs a group to set each update off.
            return Group(lease, version, Experience(fragments={}, episodes=[]))
        return Group(lease, version, self._collect(lease), length=self._config.rollout_steps)

    def _load_weights(self, lease: Lease) -> int:
        """Copy the newest weights into the actors, and return their version.

        A deterministic run takes the lease's version instead, which does not depend on timing.
        """
        version = self._weights.get(lease.version if self._config.deterministic else None)
        if version is not self._loaded_version:
            for name, tensor in self._tensors.items():
                tensor.copy_(version.tensors[name])
            self._loaded_version = version
        return version.step

    def _collect(self, lease: Lease) -> Experience:
        """Return one rollout of the lease's cohort."""
        snapshot: EnvSnapshot | None = lease.note
        cohort = self._cohort_for(lease, snapshot)
        replay_mismatch = snapshot is not None and cohort.digest != snapshot.digest
        generator = exploration_generator(self._config.seed, lease.order)
        correlation = self._correlation_steps(lease.order)
        experience = cohort.collect(self._config.rollout_steps, generator, correlation)
        gaps = []
        if isinstance(cohort.envs, PacedEnvs):
            gaps = cohort.envs.take_gaps()
        return replace(experience, replay_mismatch=replay_mismatch, gaps=gaps)

    def _correlation_steps(self, order: int) -> float:
        """Return for how many steps noise may be correlated in the rollout of that order."""
        config = self._config
        if not config.exploration_steps:
            return 1
        steps_done = order // len(config.cohort_sizes)
        env_steps = steps_done * sum(config.cohort_sizes) * config.rollout_steps
        return correlation_steps(env_steps, config.exploration_steps)

    def _cohort_for(self, lease: Lease, snapshot: EnvSnapshot | None) -> Cohort:
        """Return the lease's cohort, in the state that its rollout starts from."""
        sizes = self._config.cohort_sizes
        # A run may resume with fewer cohorts.
        number = lease.work.row % len(sizes)
        if number in self._cohorts and self._config.deterministic:
            ran_previous_rollout = self._last_orders[number] == lease.order - len(sizes)
            if snapshot is None or not ran_previous_rollout:
                self._cohorts.pop(number).envs.close()
        if number not in self._cohorts:
            self._cohorts[number] = self._new_cohort(sizes[number], lease.order, snapshot)
        self._last_orders[number] = lease.order
        return self._cohorts[number]

    def _new_cohort(self, size: int, order: int, snapshot: EnvSnapshot | None) -> Cohort:
        """Return a cohort that starts new episodes, unless a snapshot says where it stood."""
        config = self._config
        factory = config.env_factory
        assert factory
        envs = self._open_envs(partial(open_envs, factory, size, config.processes), factory)
        reset_order = snapshot.began if snapshot else order
        seed = reset_seed(config.seed, reset_order)
        cohort = Cohort(envs, size, self._actors, seed, self._experts)
        if snapshot:
            cohort.replay(snapshot.actions, snapshot.memories)
        return cohort

    def _validate(self, episode_number: int) -> Experience:
        """Play one validation episode. There are many, so neither its steps nor a clip are kept."""
        seed = validation_seed(self._config.seed, episode_number)
        episode = play(self._envs_for_evaluations(), self._greedy_policies, seed)
        return Experience(fragments={}, episodes=[episode])

    def _evaluate(self, episode_number: int) -> Experience:
        """Play one episode of an evaluation, without exploration."""
        factory = self._config.eval_env_factory
        assert factory
        envs = RecordedEnvs(self._envs_for_evaluations(), factory.teams)
        policies = self._greedy_policies
        seed = eval_seed(self._config.seed, episode_number)
        if episode_number > 0 or not self._config.record_video:
            episode = play(envs, policies, seed)
            return Experience(fragments={}, episodes=[episode], trajectory=envs.trajectory())
        clip = Clip(factory.frames_per_second)
        episode = play(envs, policies, seed, on_step=partial(clip.record_frame, envs))
        gif = clip.encode(".gif")
        return Experience(fragments={}, episodes=[episode], clip=gif, trajectory=envs.trajectory())

    def _envs_for_evaluations(self) -> Envs:
        if self._eval_envs is None:
            assert self._config.eval_env_factory
            self._eval_envs = self._open_eval_envs(self._config.eval_env_factory)
        return self._eval_envs

    def _open_eval_envs(self, factory: EnvFactory) -> Envs:
        size = factory.fixed_size or 1
        processes = 1 if factory.settings.env_processes else 0
        arguments = factory.render_arguments if self._config.record_video else {}
        make = partial(open_envs, factory, size, processes, native=False, **arguments)
        return self._open_envs(make, factory)

    def _open_envs(self, make: Callable[[], Envs], factory: EnvFactory) -> Envs:
        teams = starting_as_in(self._config.teams, factory.teams)
        envs = with_previous_actions(self._watchdog.open(make, factory.teams), teams)
        if self._config.control_rate:
            return PacedEnvs(envs, self._config.control_rate)
        return envs
