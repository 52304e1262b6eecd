"""Runs each job as a task on a Ray cluster, whose nodes share the study's folder."""

import math
import pickle
import signal
from concurrent.futures import Future, wait
from contextlib import chdir
from pathlib import Path
from typing import Any

import ray

from treadle.cluster.resources import ResourceSpec
from treadle.errors import UserError
from treadle.launch.studies.pools import (
    SAVING_SECONDS,
    Job,
    Outcome,
    Pool,
    attempt_quietly,
    pickled,
)
from treadle.runtime.system.signals import StopRequest
from treadle.tasks.pinning import pinned, pinned_sources
from treadle.tasks.source_code import Sources


def room_for(resources: ResourceSpec) -> int:
    """Return how many jobs of that size the cluster's nodes can hold at once."""
    room = 0
    for node in ray.nodes():
        if not (node["Alive"] and resources.labels.items() <= node["Labels"].items()):
            continue
        fitting = node["Resources"].get("CPU", 0) / resources.cpus
        if resources.gpus:
            fitting = min(fitting, node["Resources"].get("GPU", 0) / resources.gpus)
        room += math.floor(fitting)
    if not room:
        raise UserError(
            f"No node of the Ray cluster has room for a run's {resources}. "
            "Change the cluster.learner_ settings, or add nodes."
        )
    return room


class RayPool(Pool):
    """Runs jobs on the cluster that this process has joined."""

    def __init__(
        self, size: int, resources: ResourceSpec, folder: Path, stop_request: StopRequest
    ) -> None:
        self.size = size
        self._threads = resources.threads
        self._folder = folder.resolve()
        self._stop_request = stop_request
        self._task = ray.remote(_run_on_node).options(
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            label_selector=dict(resources.labels),
            max_retries=0,
        )
        # Ray's reference to each task, by the outcome that is awaited from it.
        self._tasks: dict[Future[Outcome], Any] = {}

    def _start(self, job: Job) -> Future[Outcome]:
        reference = self._task.remote(
            pickled(job), pinned_sources(), self._threads, self._folder, Path.cwd()
        )
        future: Future[Outcome] = Future()
        reference.future().add_done_callback(lambda task: future.set_result(_outcome_of(task)))
        self._tasks = {other: task for other, task in self._tasks.items() if not other.done()}
        self._tasks[future] = reference
        return future

    def _check_stop(self) -> None:
        self._stop_request.check()

    def close(self) -> None:
        """Let the jobs that are under way save their runs. Ray interrupts them as Ctrl-C would."""
        for future, reference in self._tasks.items():
            if not future.done():
                ray.cancel(reference)
        wait(self._tasks, SAVING_SECONDS)


def _outcome_of(task: Future[Outcome]) -> Outcome:
    try:
        return task.result()
    except ray.exceptions.TaskCancelledError:
        return Outcome(signal_number=signal.SIGINT)
    except ray.exceptions.RayTaskError as error:
        return Outcome(error=str(error))
    except ray.exceptions.RayError as error:
        return Outcome(error=f"Its process or its node died ({type(error).__name__}).")


def _run_on_node(
    pickled_job: bytes, sources: Sources, threads: int, folder: Path, working_folder: Path
) -> Outcome:
    for needed in (folder, working_folder):
        if not needed.is_dir():
            problem = (
                f"The node {ray.util.get_node_ip_address()} does not have {needed}. All nodes must "
                "share your project's folder and --out, under the same paths."
            )
            return Outcome(error=problem, is_user_error=True)
    with chdir(working_folder), pinned(sources):
        return attempt_quietly(lambda: pickle.loads(pickled_job)(), threads)
