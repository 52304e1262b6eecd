"""Builds what samples in a remote worker, from the settings and files that its run has sent."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from treadle.config.recipe import LanguageRecipe
from treadle.console.terminal import Terminal
from treadle.domains.language.build import LoadedModel, RunSetup, training_splits
from treadle.domains.language.inputs import user_code
from treadle.domains.language.multi_policy import plan_models
from treadle.domains.language.policies import with_models
from treadle.errors import UserError
from treadle.launch.remote.setup import recipe_from
from treadle.lm.model.loading import trainable
from treadle.lm.model.preparing import round_frozen_weights
from treadle.lm.trajectory import codec
from treadle.remote.client import WorkerParts
from treadle.remote.payloads import Note
from treadle.remote.protocol import WorkerSetup
from treadle.remote.settings import WorkerSettings
from treadle.runtime.groups import Lease
from treadle.runtime.rollouts import Worker
from treadle.runtime.system.machine import ProcessRole, torch_settings
from treadle.runtime.weights import Weights

# Beside those in use, a worker holds the version that is arriving, and the model as it was loaded.
SPARE_VERSIONS = 2


def build_worker(
    settings: WorkerSettings,
    terminal: Terminal,
    setup: WorkerSetup,
    download: Callable[[], Path],
    stack: ExitStack,
) -> WorkerParts:
    """Start the task, `download` the models and load them, and return the worker's parts."""
    recipe = recipe_from(setup, settings)
    # To a verifier, weights that are rounded otherwise than its own are other weights.
    verified_dtype = setup.settings["dtype"] if recipe.verify else None
    if verified_dtype in (str(torch.float32), str(torch.float16)):
        recipe = _in_dtype(recipe, verified_dtype.removeprefix("torch."))
    code = stack.enter_context(closing(user_code(recipe, needed=True)))

    terminal.show_activity("downloading the model")
    locate = partial(_model_folder, download().resolve())
    recipe = with_models(recipe, lambda name, _: locate(name))
    bases = {locate(name): locate(base) for name, base in setup.settings["bases"].items()}

    terminal.show_activity("loading the model")
    stack.enter_context(torch_settings(settings.threads, deterministic=False))
    plan = plan_models(recipe, {}, terminal.warn, bases)
    process_role = ProcessRole(learns=False, versions=setup.settings["versions"] + SPARE_VERSIONS)
    splits = training_splits(recipe, setup.settings["splits"], renderer=None)
    # Only rewards are told the number of steps, and they are computed by the run.
    run = RunSetup(recipe.seed, total_steps=0, splits=splits, code=code)
    policy = plan.load(process_role, run, terminal.warn, stack)
    # The trained weights arrive rounded already.
    if verified_dtype == str(torch.bfloat16) and isinstance(policy, LoadedModel):
        round_frozen_weights(policy.model, torch.bfloat16)

    weights = Weights(policy.dtype)
    worker = policy.build_worker(weights)
    terminal.say(policy.info.describe_compute_paths())
    terminal.say(f"Sampling on {policy.info.hardware}.")
    terminal.show_activity("sampling")

    loaded_tensors = {}
    if isinstance(policy, LoadedModel):
        loaded_tensors = trainable(policy.model)
    start = partial(_start_lease, worker)
    return WorkerParts(worker, start, weights, codec().encode, loaded_tensors)


def _in_dtype(recipe: LanguageRecipe, dtype: str) -> LanguageRecipe:
    if recipe.dtype not in ("auto", dtype):
        raise UserError(
            f"The run verifies in {dtype}, and weights in {recipe.dtype} would not pass. "
            f"Remove --dtype here, or give the run --dtype {recipe.dtype}."
        )
    return recipe.model_copy(update={"dtype": dtype})


def _model_folder(downloads: Path, name: str) -> str:
    """Return the folder of a model that the run has sent. Its name there is a number."""
    if not (name.isdigit() and (downloads / name).is_dir()):
        raise UserError("The run names a model that it has not sent.")
    return str(downloads / name)


def _start_lease(worker: Worker, lease: Lease) -> None:
    """Start a lease as it came over the wire, whose note holds the row and how to sample it."""
    try:
        note = Note.from_json(lease.note)
    except ValueError as error:
        raise UserError(f"A row is refused: {error}.") from None
    worker.start(replace(lease, example=note.example, note=note.spec))
