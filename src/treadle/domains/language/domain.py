"""A language run, as the loop sees it."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.private_paths import data_files
from treadle.config.recipe import LanguageRecipe
from treadle.console.text import count
from treadle.domains.base import LoadOnNode, Warn
from treadle.domains.bundle import JobBundle
from treadle.domains.language.build import LoadedModel, ModelInfo, ModelPlan, training_splits
from treadle.domains.language.held_out import Splits
from treadle.domains.language.image_files import ImageFiles
from treadle.domains.language.inputs import (
    Examples,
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
from treadle.lm.strategies.planner import Planner
from treadle.lm.strategies.swarm import Exchange, Swarm
from treadle.lm.strategies.worker import StrategyWorker
from treadle.lm.trajectory import codec
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN, Group, Metrics
from treadle.runtime.machine import ProcessRole
from treadle.runtime.rollouts import Worker
from treadle.runtime.source import MixSource, RowSource, Source
from treadle.runtime.training import Reporter
from treadle.runtime.weights import Weights
from treadle.tasks.processes.protocol import Pool
from treadle.tasks.scoring import UserCode, local_pool

if TYPE_CHECKING:  # Ray is optional
    from treadle.cluster.placement import Placement, ResourceSpec


class _Loaded:
    def __init__(
        self,
        recipe: LanguageRecipe,
        model: LoadedModel | LoadedMultiPolicy,
        total_steps: int,
        inputs: tuple[Examples, UserCode] | None,
    ) -> None:
        """Only a worker needs `inputs`."""
        self._recipe, self.model, self._total_steps, self._inputs = (
            recipe,
            model,
            total_steps,
            inputs,
        )
        self.facts, self.dtype = model.facts, model.facts.hardware.dtype

    def worker(self, weights: Weights) -> Worker:
        assert self._inputs
        examples, code = self._inputs
        splits = training_splits(self._recipe, examples, self.model.renderer)
        return self.model.worker(weights, splits, code, self._total_steps)

    def learner(self) -> LanguageLearner | MultiPolicyLearner:
        return self.model.learner(self._total_steps)


def _file_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rows travel to other nodes as examples. Only their files' names stay, so that a command is kept from those."""
    return {key: data_files(settings.get(key)) or None for key in ("data", "eval_data")}


class LanguageJob:
    fixed: Collection[str] = (
        "model",
        "seed",
        "lora_rank",
        "lora",
        "critic_attention",
        "train_vision",
        "frozen",
        "past_of",
        "past_versions",
    )
    sticky, wants_threads = False, True

    def __init__(self, recipe: LanguageRecipe, examples: Splits, code: UserCode) -> None:
        self.recipe, self.examples, self.code, self._rows = (
            recipe,
            examples,
            code,
            len(examples.get(TRAIN, ())),
        )
        self.groups_per_step, (self.total_steps, self._epochs) = (
            recipe.prompts_per_step,
            recipe.length(self._rows),
        )
        self.probes = not imitates(recipe)
        self._images = ImageFiles()
        self._strategies, self._run_context = checked_methods(recipe, examples, code)
        self.versions = recipe.versions_in_use + sum(
            strategy.older_versions for strategy in self._strategies
        )
        self.staleness = max(
            [recipe.staleness, *(own.settings.staleness for own in policies_of(recipe).values())]
        )
        self.eval_sets: Mapping[str, int] = {
            name: len(rows) for name, rows in examples.items() if name != TRAIN
        }

    def take_seat(self, process_role: ProcessRole, warn: Warn) -> None:
        on_a_head = self.recipe.joins and not process_role.samples  # which may have no GPU
        recipe = self.recipe.model_copy(update={"device": "cpu"}) if on_a_head else self.recipe
        self.policy, self._warn = plan_models(recipe, self.examples, warn, process_role), warn

    def load(self, warn: Warn, stack: ExitStack) -> _Loaded:
        model = self.policy.load(self.recipe.seed, warn, stack)
        return _Loaded(self.recipe, model, self.total_steps, (self.examples, self.code))

    def for_nodes(self, placement: "Placement") -> LoadOnNode:
        bases = {name: model_files(name).base for name in local_models(self.recipe)}
        tasks = {name: own | _file_names(own) for name, own in self.recipe.tasks.items()}
        changes = _file_names(dict(self.recipe)) | {"tasks": tasks}
        recipe = with_models(self.recipe, model_name).model_copy(update=changes)
        portable = JobBundle.pack(recipe, self.examples, [*bases, *bases.values()])
        return _OnNode(
            portable, placement.reward, bases, self.total_steps, bool(self.code.scorers)
        ).load

    def join_swarm(self, exchange: Exchange) -> None:
        tokenizer = model_files(model_name(self.recipe.model)).tokenizer
        swarm = Swarm(
            exchange,
            tokenizer,
            self.recipe.foreign_share,
            uses_logprobs=self.recipe.correction == "f_tis",
        )
        swarm.run_context = self._run_context
        self._strategies.append(swarm)

    def supply(self, worker: Worker) -> tuple[Source, Worker]:
        if not self._strategies:
            return self._source(), worker
        planner = Planner(self._source(), self._strategies, self._run_context, self._warn)
        return planner, StrategyWorker(worker, planner)

    def _source(self) -> Source:
        rows, seed = Counter(example.task for example in self.examples[TRAIN]), self.recipe.seed
        if len(rows) == 1:
            return RowSource(self._rows, epochs=self._epochs, seed=seed)
        weights = [task.weight for task in tasks_of(self.recipe).values()]
        return MixSource(rows, weights, seed=seed, limit=self._epochs and self._epochs * self._rows)

    def reporter(self, facts: ModelInfo, warn: Warn) -> Reporter:
        filters = [strategy.name for strategy in self._strategies if strategy.key == "keep"]
        heard = Diagnoses(
            warn,
            self.examples,
            dtype=facts.hardware.dtype,
            rows_per_step=self.groups_per_step,
            total_steps=self.total_steps,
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

    def describe(self, facts: ModelInfo) -> str:
        return f"{self.policy.describe(facts)}; {describe_method(self.recipe)}; {self._describe_data()}"

    def _describe_data(self) -> str:
        return count(self._rows, "row")

    def store(self, folder: RunFolder, facts: ModelInfo, warn: Warn) -> dict[str, Any]:
        learning = self.policy.learning if isinstance(self.policy, ModelPlan) else None
        recipe = self.recipe.model_copy(update={"lr": learning.lr} if learning else {})
        stored = {"hardware": str(facts.hardware), "tree_attention": facts.tree}
        if self.examples.changes_old_scores:
            stored["reads_held_out_rows_anew"] = True
        values = store_with_rows(folder, recipe, self.examples, self._images, stored, warn)
        self.examples.record.write(folder)
        return values


@dataclass(frozen=True)
class _OnNode:
    portable: JobBundle
    reward_role: "ResourceSpec | None"
    bases: dict[str, str]  # by model
    total_steps: int
    has_code: bool

    def load(
        self, folder: Path, process_role: ProcessRole, device: str, warn: Warn, stack: ExitStack
    ) -> _Loaded:
        recipe, bases, inputs = self.portable.open(folder), self.bases, None
        if process_role.samples:
            moved = partial(self.portable.model_on_node, node_folder=folder)
            bases = {moved(model): moved(base) for model, base in bases.items()}
            recipe = with_models(recipe, lambda name, key: moved(name) if key == "model" else None)
            code = user_code(
                recipe, self._start_pool(recipe), needed=self.has_code
            )  # first: it may find no room
            inputs = self.portable.cargo(), code
        policy = plan_models(
            recipe.model_copy(update={"device": device}), {}, warn, process_role, bases
        )
        return _Loaded(recipe, policy.load(recipe.seed, warn, stack), self.total_steps, inputs)

    def _start_pool(self, recipe: LanguageRecipe) -> Callable[..., Pool]:
        from treadle.cluster.rewards import RemotePool

        role = self.reward_role
        return (lambda *_: RemotePool(self._rewards, role, recipe.cluster)) if role else local_pool

    def _rewards(self, folder: Path) -> Pool:
        return user_code(self.portable.open(folder), needed=self.has_code).pool
