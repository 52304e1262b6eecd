"""Loads a control policy in a process on a Ray cluster."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle.config.recipe import ControlRecipe
from treadle.control.learners.learner import ControlRunContext
from treadle.control.settings import EnvSettings, NetworkSettings, TrialSettings, UpdateSettings
from treadle.control.worker import CollectionConfig
from treadle.domains.base import LoadOnNode, Warn
from treadle.domains.bundle import JobBundle
from treadle.domains.control.build import LoadedControlPolicy
from treadle.runtime.system.machine import ProcessRole


def node_loader(
    recipe: ControlRecipe, collection: CollectionConfig, run_context: ControlRunContext
) -> LoadOnNode:
    """Pack a run for the nodes, and return what loads it there."""
    # The log has been read, and travels in the run's context.
    without_data = recipe.model_copy(update={"data": None})
    return partial(_load_on_node, JobBundle.pack(without_data, (collection, run_context)))


def _load_on_node(
    bundle: JobBundle,
    folder: Path,
    process_role: ProcessRole,
    device: str,
    warn: Warn,
    stack: ExitStack,
) -> LoadedControlPolicy:
    recipe, (collection, run_context) = bundle.open(folder)
    recipe = recipe.model_copy(update={"device": device})
    return LoadedControlPolicy(
        network=recipe.part(NetworkSettings),
        update=recipe.part(UpdateSettings),
        collection=_with_files_on_node(collection, recipe),
        run_context=run_context,
        process_role=process_role,
        stack=stack,
    )


def _with_files_on_node(collection: CollectionConfig, recipe: ControlRecipe) -> CollectionConfig:
    """Name the user's Python files as the node's recipe does, since they may have moved."""
    env_settings = recipe.part(EnvSettings)
    if collection.env_factory:
        factory = replace(collection.env_factory, settings=env_settings)
        collection = replace(collection, env_factory=factory)
    if collection.eval_env_factory:
        eval_settings = recipe.part(TrialSettings).environment(env_settings)
        factory = replace(collection.eval_env_factory, settings=eval_settings)
        collection = replace(collection, eval_env_factory=factory)
    if isinstance(collection.guide, str):
        collection = replace(collection, guide=recipe.guide)
    if isinstance(collection.teacher, str):
        collection = replace(collection, teacher=recipe.teacher)
    return collection
