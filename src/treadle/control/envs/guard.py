"""Stops the run, with a message that says why, if an environment raises, hangs or returns NaN."""

import contextlib
import math
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treadle.control.envs.steps import Envs, EpisodeOutcome, Step
from treadle.control.spaces import MASK, OVERRIDE, Arrays, Space, Team
from treadle.errors import EnvFailed, UserError
from treadle.runtime.system.threads import Abandoned, abandon
from treadle.tasks.functions import user_frames, user_traceback

T = TypeVar("T")

CLOSE_SECONDS = 5
POLL_SECONDS = 0.05
SHOWN_FRAMES = 4  # of the stack of an environment that hangs


def as_env_error(error: BaseException) -> Exception:
    """Return the error to report for an exception from an environment's code."""
    if isinstance(error, EnvFailed | UserError):
        return error
    return EnvFailed(f"It raised an exception:\n{user_traceback(error)}")


class _Job(NamedTuple):
    """A function for the watchdog's thread, and the future that gets its result."""

    function: Callable[[], Any]
    future: Future[Any]


class Watchdog:
    """Runs jobs in turn on a thread of its own, and notices when an environment hangs in one.

    A thread cannot be killed, but it can be left behind.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout  # seconds
        self._open_envs: list[Envs] = []
        self._called_at: float | None = None  # set while an environment's code runs
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_jobs, name="environments", daemon=True)
        self._thread.start()

    # These are for the thread that owns the watchdog.

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue a job. The caller must call `check` while it waits for the result."""
        future = Future[T]()
        self._jobs.put(_Job(job, future))
        return future

    def run(self, job: Callable[[], T]) -> T:
        """Run a job on the watchdog's thread, and return its result."""
        future = self.submit(job)
        while not wait([future], POLL_SECONDS).done:
            self.check()
        return future.result()

    def check(self) -> None:
        """Abandon the thread and raise `EnvFailed`, if an environment has taken too long."""
        called_at = self._called_at
        if called_at is None or time.monotonic() - called_at <= self._timeout:
            return
        where = self._where_it_hangs()
        self._called_at = None
        self._is_closing = True
        abandon(self._thread)
        raise EnvFailed(
            f"It hangs: it has not answered in {self._timeout:g} s. "
            f"Raise env_timeout if it needs longer. {where}"
        )

    def _where_it_hangs(self) -> str:
        assert self._thread.ident is not None
        # Despite its name this is Python's documented way, and its only one, to another's stack.
        stack = traceback.extract_stack(sys._current_frames()[self._thread.ident])
        frames = [frame for frame in user_frames(stack) if frame.filename != threading.__file__]
        if not frames:
            return "--env-processes 0 shows where it is."
        lines = "".join(traceback.format_list(frames[-SHOWN_FRAMES:]))
        return f"It is at:\n{lines.rstrip()}"

    def close(self) -> None:
        """Drop the jobs that have not started, and close the environments that are still open."""
        self._is_closing = True
        self._jobs.put(None)
        self._thread.join(min(CLOSE_SECONDS, 3 * self._timeout))

    # These run on the watchdog's thread. Jobs call the public ones.

    def _run_jobs(self) -> None:
        for job in iter(self._jobs.get, None):
            if self._is_closing or not job.future.set_running_or_notify_cancel():
                continue
            try:
                job.future.set_result(job.function())
            except BaseException as error:
                job.future.set_exception(error)
        for envs in self._open_envs:
            # The run's own result or error matters more than a failure to close.
            with contextlib.suppress(Exception):
                envs.close()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call an environment's code, under the time limit."""
        if self._is_closing:
            raise Abandoned
        self._called_at = time.monotonic()
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            raise as_env_error(error) from None
        finally:
            self._called_at = None

    def open(self, make: Callable[[], Envs], teams: Mapping[str, Team]) -> "GuardedEnvs":
        """Make environments, which are closed with the watchdog if not before."""
        envs = self.call(make)
        self._open_envs.append(envs)
        return GuardedEnvs(envs, teams, self)

    def close_envs(self, envs: Envs) -> None:
        """Close environments that `open` made."""
        self._open_envs.remove(envs)
        self.call(envs.close)


class GuardedEnvs:
    """Calls environments through a watchdog, and checks what they return.

    Nothing that is not finite gets past it, so a policy never acts on such an observation.
    """

    def __init__(self, envs: Envs, teams: Mapping[str, Team], watchdog: Watchdog) -> None:
        self._envs = envs
        self._teams = teams
        self._watchdog = watchdog
        self._masks: dict[str, np.ndarray] = {}  # by team, that the next actions are chosen under

    def reset(self, seed: int) -> dict[str, Arrays]:
        """Reset the environments, and check their observations."""
        observations_by_team = self._watchdog.call(self._envs.reset, seed)
        for name, observations in observations_by_team.items():
            self._accept_observations(name, observations)
        return observations_by_team

    def step(
        self, actions: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Step], list[EpisodeOutcome]]:
        """Step the environments, and check their masks, rewards and observations."""
        steps, episodes = self._watchdog.call(self._envs.step, actions)
        for name, step in steps.items():
            if name in self._masks:
                _check_masks(self._masks[name], step, self._teams[name].actions)
            _refuse_unless_finite({"reward": step.rewards})
            if step.final_observations:
                _refuse_unless_finite(step.final_observations)
            self._accept_observations(name, step.observations)
        return steps, episodes

    def _accept_observations(self, team: str, observations: Arrays) -> None:
        _refuse_unless_finite(observations)
        if MASK in observations:
            self._masks[team] = observations[MASK]

    def unfinished(self) -> EpisodeOutcome:
        """Return the first environment's episode so far."""
        return self._watchdog.call(self._envs.unfinished)

    def render(self) -> Any:
        """Return the first environment's picture."""
        return self._watchdog.call(self._envs.render)

    def close(self) -> None:
        """Close the environments."""
        self._watchdog.close_envs(self._envs)


def _refuse_unless_finite(arrays: Arrays) -> None:
    for key, array in arrays.items():
        if array.dtype.kind != "f":
            continue
        # The dot product is the quick test. It can overflow, so the exact one follows.
        if math.isfinite(np.vdot(array, array)) or np.isfinite(array).all():
            continue
        slot, *index = np.argwhere(~np.isfinite(array))[0]
        value = "NaN" if np.isnan(array[(slot, *index)]) else "infinity"
        place = f"'{key}'"
        if index:
            place += f" at index {', '.join(map(str, index))}"
        raise EnvFailed(f"It returned {value} in {place}. Nothing was learned from that.")


def _check_masks(masks: np.ndarray, step: Step, space: Space) -> None:
    """Raise `EnvFailed` unless the masks allowed each valid slot an action, and each override."""
    allows_a_choice = np.logical_or.reduceat(masks[step.valid], space.mask_offsets, axis=1)
    if not allows_a_choice.all():
        raise EnvFailed("Its action mask allowed no action, in an episode that had not ended.")
    for slot, action in step.overrides.items():
        if not space.allows(action, masks[[slot]])[0]:
            raise EnvFailed(f"Its info['{OVERRIDE}'] is {action.tolist()}, which its mask forbids.")
