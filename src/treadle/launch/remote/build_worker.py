"""Builds what samples in a remote worker."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch

from treadle.console.terminal import Terminal
from treadle.domains.language.build import LoadedModel, training_splits
from treadle.domains.language.inputs import user_code
from treadle.domains.language.multi_policy import plan_models
from treadle.domains.language.policies import with_models
from treadle.errors import UserError
from treadle.launch.remote.setup import recipe_from
from treadle.lm.model.loading import trainable
from treadle.lm.trajectory import codec
from treadle.remote.client import WorkerParts
from treadle.remote.payloads import Note
from treadle.remote.protocol import Setup
from treadle.remote.settings import WorkerSettings
from treadle.runtime.groups import Lease
from treadle.runtime.machine import ProcessRole, computing
from treadle.runtime.weights import Weights


def build_worker(
    own: WorkerSettings,
    terminal: Terminal,
    setup: Setup,
    download: Callable[[], Path],
    stack: ExitStack,
) -> WorkerParts:
    recipe, facts = recipe_from(setup, own), setup.settings
    verified_in = (
        facts["dtype"] if recipe.verify else None
    )  # rounded weights are other weights to the verifier
    if verified_in == str(torch.float32):
        if own.dtype == "bfloat16":
            raise UserError(
                "The run verifies in float32, and weights in bfloat16 would not pass. Remove --dtype here, or give "
                "the run --dtype bfloat16."
            )
        recipe = recipe.model_copy(update={"dtype": "float32"})
    code = stack.enter_context(closing(user_code(recipe, needed=True)))
    terminal.show_activity("downloading the model")
    folder = download().resolve()

    def located(name: str) -> str:
        if not (name.isdigit() and (folder / name).is_dir()):
            raise UserError("The run names a model that it has not sent.")
        return str(folder / name)

    terminal.show_activity("loading the model")
    stack.enter_context(computing(own.threads, deterministic=False))
    recipe = with_models(recipe, lambda name, _: located(name))
    bases = {located(name): located(base) for name, base in facts["bases"].items()}
    process_role = ProcessRole(
        learns=False, versions=facts["versions"] + 2
    )  # one that is arriving, and the model as it was loaded
    loaded = plan_models(recipe, {}, terminal.warn, process_role, bases).load(
        recipe.seed, terminal.warn, stack
    )
    if verified_in == str(torch.bfloat16) and isinstance(loaded, LoadedModel):
        for frozen in (weight for weight in loaded.model.parameters() if not weight.requires_grad):
            frozen.data = frozen.data.bfloat16().to(frozen.dtype)  # the trained ones arrive rounded
    splits = training_splits(recipe, facts["splits"], None)
    weights = Weights(loaded.info.hardware.dtype)
    worker = loaded.worker(weights, splits, code, total_steps=0)  # which only rewards are told
    terminal.say(f"Sampling on {loaded.info.hardware}.")
    terminal.show_activity("sampling")

    def start(lease: Lease) -> None:
        try:
            note = Note.from_json(lease.note)
        except ValueError as error:
            raise UserError(f"A row is refused: {error}.") from None
        worker.start(replace(lease, example=note.example, note=note.brief))

    tensors = trainable(loaded.model) if isinstance(loaded, LoadedModel) else {}
    return WorkerParts(worker, start, weights, codec().encode, tensors)
