"""A language run, as the loop sees it."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from treadle.cluster.resources import ClusterLayout, ResourceSpec
from treadle.config.private_paths import data_files
from treadle.config.recipe import LanguageRecipe
from treadle.console.text import count
from treadle.domains.base import LoadOnNode, RunPlan, Warn
from treadle.domains.language.build import LoadedModel, ModelInfo, ModelPlan, training_splits
from treadle.domains.language.held_out import Splits
from treadle.domains.language.image_files import ImageFiles
from treadle.domains.language.inputs import (
    imitates,
    model_files,
    model_name,
    tasks_of,
    user_code,
)
from treadle.domains.language.methods import checked_methods, describe_method
from treadle.domains.language.multi_policy import LoadedMultiPolicy, plan_models
from treadle.domains.language.policies import local_models, policies_of, with_models
from treadle.domains.language.storing import store_with_rows
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.learner.multi_policy import MultiPolicyLearner
from treadle.lm.metrics import reporting
from treadle.lm.metrics.diagnoses import Diagnoses
from treadle.lm.strategies.base import Strategy
from treadle.lm.strategies.planner import Planner
from treadle.lm.strategies.worker import StrategyWorker
from treadle.lm.trajectory import codec
from treadle.runtime.extensions import extensions
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import PROBE, TRAIN, Group, Metrics, Work
from treadle.runtime.machine import ProcessRole
from treadle.runtime.reporting import Reporter
from treadle.runtime.rollouts import Worker
from treadle.runtime.source import MixSource, RowSource, Source
from treadle.runtime.weights import Weights
from treadle.tasks.data.examples import Example
from treadle.tasks.processes.protocol import Pool
from treadle.tasks.scoring import UserCode, local_pool

if TYPE_CHECKING:  # Ray is optional
    from treadle.domains.bundle import JobBundle


@dataclass(frozen=True)
class LoadedLanguagePolicy:
    """One process's copy of the model, or of a run's several models."""

    recipe: LanguageRecipe
    model: LoadedModel | LoadedMultiPolicy
    total_steps: int
    split_names: list[str]
    # The user's rewards or task, which only a process that samples has started.
    code: UserCode | None

    @property
    def info(self) -> ModelInfo:
        """Return the model's hardware and size."""
        return self.model.info

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype that sampling computes in."""
        return self.info.hardware.dtype

    def build_worker(self, weights: Weights) -> Worker:
        """Return a worker that samples with the versions in `weights`."""
        assert self.code is not None
        splits = training_splits(self.recipe, self.split_names, self.model.renderer)
        return self.model.worker(weights, splits, self.code, self.total_steps)

    def build_learner(self) -> LanguageLearner | MultiPolicyLearner:
        """Return a learner that takes the model over."""
        return self.model.learner(self.total_steps)


def _file_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rows travel to other nodes as examples. Only their files' names stay, so that a command is kept from those."""
    return {key: data_files(settings.get(key)) or None for key in ("data", "eval_data")}


FIXED_SETTINGS = (
    "model",
    "seed",
    "lora_rank",
    "lora",
    *extensions("fixed_setting"),
    "train_vision",
    "frozen",
    "past_of",
    "past_versions",
)


class LanguageDomain:
    """A run that trains a language model, or several."""

    def __init__(self, recipe: LanguageRecipe, examples: Splits, code: UserCode) -> None:
        self.recipe = recipe
        self.examples = examples
        self.code = code
        self._rows = len(examples.get(TRAIN, ()))
        self._images = ImageFiles()
        self._strategies, self._run_context = checked_methods(recipe, examples, code)
        total_steps, self._epochs = recipe.length(self._rows)
        older_versions = sum(strategy.older_versions for strategy in self._strategies)
        policies_staleness = [policy.settings.staleness for policy in policies_of(recipe).values()]
        startup_notice = ""
        if recipe.has_server and (recipe.worker_range[1] or not recipe.listen):
            startup_notice = f"Starting {recipe.engine}, which can take minutes."
        self.plan = RunPlan(
            groups_per_step=recipe.prompts_per_step,
            total_steps=total_steps,
            staleness=max([recipe.staleness, *policies_staleness]),
            versions=recipe.versions_in_use + older_versions,
            eval_sets={name: len(rows) for name, rows in examples.items() if name != TRAIN},
            fixed_settings=FIXED_SETTINGS,
            wants_threads=True,
            probes=not imitates(recipe),
            has_remote_workers=bool(recipe.listen),
            publish_every=recipe.publish_every,
            startup_notice=startup_notice,
        )

    def check(self, process_role: ProcessRole, warn: Warn) -> None:
        """Check the model against the rows, and against this machine's memory."""
        recipe = self.recipe
        if recipe.joins and not process_role.samples:
            # The head of a cluster may have no GPU.
            recipe = recipe.model_copy(update={"device": "cpu"})
        self.policy = plan_models(recipe, self.examples, warn, process_role)

    def load(self, warn: Warn, stack: ExitStack) -> LoadedLanguagePolicy:
        """Load the model in this process."""
        model = self.policy.load(self.recipe.seed, warn, stack)
        return LoadedLanguagePolicy(
            self.recipe, model, self.plan.total_steps, list(self.examples), self.code
        )

    def for_nodes(self, layout: ClusterLayout) -> LoadOnNode:
        """Return what loads the model on a node. Rows reach the nodes later, in their leases."""
        from treadle.domains.bundle import JobBundle, pickled  # Ray is optional

        # A row that cannot be sent is found now, and not in the middle of the run.
        pickled(self.examples)
        bases = {name: model_files(name).base for name in local_models(self.recipe)}
        tasks = {name: task | _file_names(task) for name, task in self.recipe.tasks.items()}
        changes = _file_names(dict(self.recipe)) | {"tasks": tasks}
        recipe = with_models(self.recipe, model_name).model_copy(update=changes)
        bundle = JobBundle.pack(recipe, list(self.examples), [*bases, *bases.values()])
        return _OnNode(
            bundle, layout.reward, bases, self.plan.total_steps, bool(self.code.scorers)
        ).load

    def example_of(self, work: Work) -> Example:
        """Return a piece of work's row. A probe takes the first training row."""
        split = TRAIN if work.split == PROBE else work.split
        return self.examples[split][work.row]

    def add_strategy(self, strategy: Strategy) -> None:
        strategy.run_context = self._run_context
        self._strategies.append(strategy)

    def build_source(self, worker: Worker, warn: Warn) -> tuple[Source, Worker]:
        if not self._strategies:
            return self._source(), worker
        planner = Planner(self._source(), self._strategies, self._run_context, warn)
        return planner, StrategyWorker(worker, planner)

    def _source(self) -> Source:
        rows, seed = Counter(example.task for example in self.examples[TRAIN]), self.recipe.seed
        if len(rows) == 1:
            return RowSource(self._rows, epochs=self._epochs, seed=seed)
        weights = [task.weight for task in tasks_of(self.recipe).values()]
        return MixSource(rows, weights, seed=seed, limit=self._epochs and self._epochs * self._rows)

    def reporter(self, info: ModelInfo, warn: Warn) -> Reporter:
        filters = [strategy.name for strategy in self._strategies if strategy.key == "keep"]
        heard = Diagnoses(
            warn,
            self.examples,
            dtype=info.hardware.dtype,
            rows_per_step=self.plan.groups_per_step,
            total_steps=self.plan.total_steps,
            is_task=self.code.is_task,
            already_said=self.policy.warned_of,
            filters=filters,
        )
        records = partial(reporting.records, cache(self.policy.detokenizer))

        def observe_group(group: Group) -> None:
            work = group.lease.work
            if (
                self._images.fingerprints and work.split in self.examples
            ):  # live traffic has no rows
                self._images.check(self.examples[work.split][work.row])
            heard.observe_group(group)

        return Reporter(
            self._metrics, records, codec(), heard.observe_step, observe_group, heard.observe_end
        )

    def _metrics(self, groups: list[Group]) -> Metrics:
        split = groups[0].lease.work.split if groups else TRAIN
        return reporting.metrics(groups) | self.examples.trained_rows(split)

    def describe(self, info: ModelInfo) -> str:
        return (
            f"{self.policy.describe(info)}; {describe_method(self.recipe)}; {self._describe_data()}"
        )

    def _describe_data(self) -> str:
        return count(self._rows, "row")

    def store(self, folder: RunFolder, info: ModelInfo, warn: Warn) -> dict[str, Any]:
        learning = self.policy.learning if isinstance(self.policy, ModelPlan) else None
        recipe = self.recipe.model_copy(update={"lr": learning.lr} if learning else {})
        stored = {"hardware": str(info.hardware), "tree_attention": info.tree}
        if self.examples.changes_old_scores:
            stored["reads_held_out_rows_anew"] = True
        values = store_with_rows(folder, recipe, self.examples, self._images, stored, warn)
        self.examples.record.write(folder)
        return values


@dataclass(frozen=True)
class _OnNode:
    portable: "JobBundle"
    reward_role: ResourceSpec | None
    bases: dict[str, str]  # by model
    total_steps: int
    has_code: bool

    def load(
        self, folder: Path, process_role: ProcessRole, device: str, warn: Warn, stack: ExitStack
    ) -> LoadedLanguagePolicy:
        recipe, bases, code = self.portable.open(folder), self.bases, None
        if process_role.samples:
            moved = partial(self.portable.model_on_node, node_folder=folder)
            bases = {moved(model): moved(base) for model, base in bases.items()}
            recipe = with_models(recipe, lambda name, key: moved(name) if key == "model" else None)
            code = user_code(
                recipe, self._start_pool(recipe), needed=self.has_code
            )  # first: it may find no room
        policy = plan_models(
            recipe.model_copy(update={"device": device}), {}, warn, process_role, bases
        )
        return LoadedLanguagePolicy(
            recipe,
            policy.load(recipe.seed, warn, stack),
            self.total_steps,
            self.portable.cargo(),
            code,
        )

    def _start_pool(self, recipe: LanguageRecipe) -> Callable[..., Pool]:
        from treadle.cluster.rewards import RemotePool

        role = self.reward_role
        return (lambda *_: RemotePool(self._rewards, role, recipe.cluster)) if role else local_pool

    def _rewards(self, folder: Path) -> Pool:
        return user_code(self.portable.open(folder), needed=self.has_code).pool
