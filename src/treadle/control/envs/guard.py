"""An environment that raises, hangs or returns NaN stops the run with a message that says so."""

import contextlib
import math
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np

from treadle.control.envs.steps import Envs, Episode, Step
from treadle.control.spaces import MASK, OVERRIDE, Arrays, Team
from treadle.errors import EnvFailed, UserError
from treadle.runtime.abandoning import Abandoned, abandon
from treadle.tasks.functions import user_frames, user_traceback

T = TypeVar("T")

CLOSE_SECONDS = 5


def explained(error: BaseException) -> Exception:
    if isinstance(error, EnvFailed | UserError):
        return error
    return EnvFailed(f"It raised an exception:\n{user_traceback(error)}")


class Watchdog:
    """Runs jobs in turn on a thread of its own. A thread cannot be killed, but it can be left behind."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._opened = timeout, list[Envs]()
        self._called_at: float | None = None  # while an environment's code runs
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="environments", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self._jobs.put((future := Future[T](), job))
        return future

    def run(self, job: Callable[[], T]) -> T:
        future = self.submit(job)
        while not wait([future], 0.05).done:
            self.check()
        return future.result()

    def _work(self) -> None:
        while item := self._jobs.get():
            future, job = item
            if not self._is_closing and future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
        for envs in self._opened:
            with contextlib.suppress(Exception):  # the run's own result or error matters more
                envs.close()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """An environment's code, from within a job."""
        if self._is_closing:
            raise Abandoned
        self._called_at = time.monotonic()
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            raise explained(error) from None
        finally:
            self._called_at = None

    def open(self, make: Callable[[], Envs], teams: Mapping[str, Team]) -> "Guarded":
        """From within a job. The environments are closed with the watchdog, if not before."""
        self._opened.append(envs := self.call(make))
        return Guarded(envs, teams, self)

    def shut(self, envs: Envs) -> None:
        self._opened.remove(envs)
        self.call(envs.close)

    def check(self) -> None:
        called_at, thread = self._called_at, self._thread.ident or 0
        if called_at and time.monotonic() - called_at > self._timeout:
            frames = user_frames(traceback.extract_stack(sys._current_frames()[thread]))
            place = "".join(
                traceback.format_list([f for f in frames if f.filename != threading.__file__][-4:])
            )
            self._called_at, self._is_closing = None, True
            abandon(self._thread)
            raise EnvFailed(
                f"It hangs: it has not answered in {self._timeout:g} s. Raise env_timeout if it needs longer. "
                + (
                    f"It is at:\n{place.rstrip()}"
                    if place
                    else "--env-processes 0 shows where it is."
                )
            )

    def close(self) -> None:
        self._is_closing = True
        self._jobs.put(None)
        self._thread.join(min(CLOSE_SECONDS, 3 * self._timeout))


class Guarded:
    """Nothing that is not finite gets past it, so a policy never acts on such an observation."""

    def __init__(self, envs: Envs, teams: Mapping[str, Team], watchdog: Watchdog) -> None:
        self._envs, self._teams, self._watchdog = envs, teams, watchdog
        self._masks: dict[str, np.ndarray] = {}  # that the next actions are chosen under

    def reset(self, seed: int) -> dict[str, Arrays]:
        observations = self._watchdog.call(self._envs.reset, seed)
        for name, arrays in observations.items():
            self._check(name, arrays)
        return observations

    def step(self, actions: Mapping[str, np.ndarray]) -> tuple[dict[str, Step], list[Episode]]:
        steps, episodes = self._watchdog.call(self._envs.step, actions)
        for name, step in steps.items():
            if name in self._masks:
                _refuse_dead_ends(self._masks[name][step.valid], self._teams[name])
                for lane, action in step.overrides.items():
                    if not self._teams[name].actions.allows(action, self._masks[name][[lane]])[0]:
                        raise EnvFailed(
                            f"Its info['{OVERRIDE}'] is {action.tolist()}, which its mask forbids."
                        )
            _refuse_unless_finite({"reward": step.rewards} | (step.finals or {}))
            self._check(name, step.observations)
        return steps, episodes

    def _check(self, name: str, observations: Arrays) -> None:
        _refuse_unless_finite(observations)
        if MASK in observations:
            self._masks[name] = observations[MASK]

    def unfinished(self) -> Episode:
        return self._watchdog.call(self._envs.unfinished)

    def render(self) -> Any:
        return self._watchdog.call(self._envs.render)

    def close(self) -> None:
        self._watchdog.shut(self._envs)


def _refuse_unless_finite(arrays: Arrays) -> None:
    for key, array in arrays.items():
        if (
            array.dtype.kind == "f"
            and not math.isfinite(np.vdot(array, array))
            and not np.isfinite(array).all()
        ):
            place = np.argwhere(~np.isfinite(array))[0]
            index = f" at index {', '.join(map(str, place[1:]))}" if len(place) > 1 else ""
            value = "NaN" if np.isnan(array[tuple(place)]) else "infinity"
            raise EnvFailed(
                f"It returned {value} in '{key}'{index}. Nothing was learned from that."
            )


def _refuse_dead_ends(masks: np.ndarray, team: Team) -> None:
    if not np.logical_or.reduceat(masks, np.cumsum([0, *team.actions.choices[:-1]]), axis=1).all():
        raise EnvFailed("Its action mask allowed no action, in an episode that had not ended.")
