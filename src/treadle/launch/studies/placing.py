"""Decides where a study's jobs run, and how many at once."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from treadle.cluster.resources import ResourceSpec
from treadle.config.recipe import LanguageRecipe, Recipe
from treadle.config.tuning import ControllerRecipe
from treadle.errors import UserError
from treadle.launch.studies.given import STUDY_SETTINGS
from treadle.launch.studies.pools import InProcessPool, Pool, ProcessPool
from treadle.runtime.settings import omit
from treadle.runtime.system.signals import StopRequest

AnyRecipe = Recipe | ControllerRecipe

# A run with one of these has a machine, a port or processes of its own.
EXCLUSIVE_SETTINGS = ("control_rate", "listen", "workers", "max_workers", "learners")


def settings_of_a_run(values: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Return those of a study's settings that each of its runs gets."""
    if _sends_jobs_to_ray(recipe):
        # The whole run is one task on the cluster, so it does not join the cluster itself.
        return omit(values, [*STUDY_SETTINGS, "ray", "cluster"])
    return omit(values, STUDY_SETTINGS)


def check_placing(recipe: AnyRecipe) -> None:
    """Refuse runs side by side where they would get in each other's way."""
    if (recipe.parallel or 1) == 1:
        return
    if getattr(recipe, "control_rate", None):
        raise UserError("Runs with control_rate would drive one machine at once. Remove parallel.")
    if getattr(recipe, "listen", None):
        raise UserError("Runs with listen would need the same port at once. Remove parallel.")


@contextmanager
def open_pool(
    recipe: AnyRecipe, folder: Path, most_jobs: int, *, may_be_in_process: bool
) -> Iterator[Pool]:
    """Yield a pool for up to `most_jobs` jobs at once, and stop its jobs when the block ends."""
    # This imports torch, which is slow. A mistake in the settings is reported before that.
    from treadle.runtime.system.machine import usable_cores

    cores = usable_cores()
    # A language model uses all cores by itself, and copies of it may not fit the memory.
    runs_alone = isinstance(recipe, LanguageRecipe) or _is_exclusive(recipe)
    size = recipe.parallel or (1 if runs_alone else cores)
    size = max(1, min(size, most_jobs))

    with ExitStack() as stack:
        if _sends_jobs_to_ray(recipe):
            yield _ray_pool(recipe, folder, most_jobs, stack)
        elif size == 1 and may_be_in_process:
            yield InProcessPool()
        else:
            threads = max(1, cores // size) if size > 1 else None
            stop_request = stack.enter_context(StopRequest(lambda: None))
            yield stack.enter_context(closing(ProcessPool(size, threads, stop_request)))


def _is_exclusive(recipe: AnyRecipe) -> bool:
    return any(getattr(recipe, key, None) for key in EXCLUSIVE_SETTINGS)


def _sends_jobs_to_ray(recipe: AnyRecipe) -> bool:
    """Say whether jobs are tasks on a cluster. A run with workers uses the cluster by itself."""
    return recipe.joins and not _is_exclusive(recipe)


def _ray_pool(recipe: AnyRecipe, folder: Path, most_jobs: int, stack: ExitStack) -> Pool:
    # Ray is an extra.
    import ray

    from treadle.cluster.session import connected
    from treadle.launch.studies.ray_pool import RayPool, room_for

    stack.enter_context(connected(recipe, cpus=0))
    cluster = recipe.cluster
    gpus = cluster.learner_gpus
    if gpus is None:
        wants_gpu = isinstance(recipe, LanguageRecipe) and recipe.device != "cpu"
        gpus = 1 if wants_gpu and ray.cluster_resources().get("GPU") else 0
    resources = ResourceSpec("run", cluster.learner_cpus or 1, gpus, cluster.learner_labels)
    room = room_for(resources)
    size = max(1, min(recipe.parallel or room, most_jobs))
    stop_request = stack.enter_context(StopRequest(lambda: None))
    return stack.enter_context(closing(RayPool(size, resources, folder, stop_request)))
