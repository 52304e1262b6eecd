"""Loads a language run's models in a process on a Ray cluster."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from treadle.cluster.resources import ResourceSpec
from treadle.cluster.rewards import RewardActorPool
from treadle.config.private_paths import data_files
from treadle.config.recipe import LanguageRecipe
from treadle.domains.base import LoadedPolicy, Warn
from treadle.domains.bundle import JobBundle, pickled
from treadle.domains.language.build import RunSetup, training_splits
from treadle.domains.language.inputs import Examples, user_code
from treadle.domains.language.model_names import model_files, model_name
from treadle.domains.language.multi_policy import plan_models
from treadle.domains.language.policies import local_models, with_models
from treadle.runtime.system.machine import ProcessRole
from treadle.tasks.processes.protocol import Pool
from treadle.tasks.scoring import UserCode


@dataclass(frozen=True)
class NodeLoader:
    """A language run's `LoadOnNode`. It holds no rows, which reach a node in their leases."""

    # Its inputs are the names of the splits.
    bundle: JobBundle
    # Each model's base, which is the model itself unless it is an adapter.
    bases: dict[str, str]
    total_steps: int
    has_code: bool
    # What the rewards' own actors get. Without it, rewards run on their worker's node.
    reward_resources: ResourceSpec | None

    @classmethod
    def pack(
        cls,
        recipe: LanguageRecipe,
        examples: Examples,
        *,
        total_steps: int,
        has_code: bool,
        reward_resources: ResourceSpec | None,
    ) -> "NodeLoader":
        """Pack a run for the nodes."""
        # A row that cannot be sent is found now, and not in the middle of the run.
        pickled(examples)
        bases = {name: model_files(name).base for name in local_models(recipe)}
        tasks = {name: task | _data_file_names(task) for name, task in recipe.tasks.items()}
        changes = _data_file_names(dict(recipe)) | {"tasks": tasks}
        recipe = with_models(recipe, model_name).model_copy(update=changes)
        bundle = JobBundle.pack(recipe, list(examples), [*bases, *bases.values()])
        return cls(bundle, bases, total_steps, has_code, reward_resources)

    def __call__(
        self, folder: Path, process_role: ProcessRole, device: str, warn: Warn, stack: ExitStack
    ) -> LoadedPolicy:
        """Load the models on this node. A worker also starts the user's code."""
        recipe, split_names = self.bundle.open(folder)
        bases = self.bases
        code = None
        if process_role.samples:
            on_node = partial(self.bundle.model_on_node, node_folder=folder)

            def for_worker(name: str, setting: str) -> str | None:
                # A worker needs no teacher.
                return on_node(name) if setting == "model" else None

            bases = {on_node(model): on_node(base) for model, base in bases.items()}
            recipe = with_models(recipe, for_worker)
            # This comes before the slow load, since the cluster may have no room for it.
            code = self._start_code(recipe)

        plan = plan_models(recipe.model_copy(update={"device": device}), {}, warn, bases)
        splits = training_splits(recipe, split_names, plan.renderer)
        run = RunSetup(recipe.seed, self.total_steps, splits, code)
        return plan.load(process_role, run, warn, stack)

    def _start_code(self, recipe: LanguageRecipe) -> UserCode:
        resources = self.reward_resources
        if resources is None:
            return user_code(recipe, needed=self.has_code)

        def start_actor(*_: object) -> Pool:
            return RewardActorPool(self._start_pool_in_actor, resources, recipe.cluster)

        return user_code(recipe, start_actor, needed=self.has_code)

    def _start_pool_in_actor(self, folder: Path) -> Pool:
        recipe, _ = self.bundle.open(folder)
        return user_code(recipe, needed=self.has_code).pool


def _data_file_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `data` and `eval_data` without their rows. A command is still kept from the files."""
    return {key: data_files(settings.get(key)) or None for key in ("data", "eval_data")}
