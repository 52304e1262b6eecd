"""A language run, as the loop sees it."""

from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from treadle.cluster.resources import ClusterLayout
from treadle.config.policies import policies_of
from treadle.config.recipe import LanguageRecipe, imitates
from treadle.config.tasks import tasks_of
from treadle.console.text import count
from treadle.domains.base import Domain, LoadedPolicy, LoadOnNode, RunPlan, Warn
from treadle.domains.language.build import ModelInfo, ModelPlan, RunSetup, training_splits
from treadle.domains.language.commonest_answers import commonest_answers
from treadle.domains.language.concluding import Conclusion, has_fixed_rate, limit_fits_answers
from treadle.domains.language.held_out import Splits
from treadle.domains.language.image_files import ImageFiles
from treadle.domains.language.inputs import with_stored_holdout
from treadle.domains.language.methods import (
    checked_methods,
    describe_method,
    open_added_strategies,
)
from treadle.domains.language.multi_policy import plan_models
from treadle.domains.language.reward_traits import lowest
from treadle.domains.language.run_length import run_length
from treadle.domains.language.self_check import plan_validation
from treadle.domains.language.storing import store_with_rows
from treadle.lm.metrics.diagnoses import Diagnoses
from treadle.lm.metrics.records import records
from treadle.lm.metrics.reporting import metrics, same_reply_share
from treadle.lm.strategies.planner import Planner
from treadle.lm.strategies.worker import StrategyWorker
from treadle.lm.trajectory import codec
from treadle.runtime.extensions import extensions
from treadle.runtime.groups import PROBE, TRAIN, VALIDATION, Group, Metrics, Work
from treadle.runtime.reporting import Reporter
from treadle.runtime.rollouts import Worker
from treadle.runtime.settings import omit
from treadle.runtime.source import MixSource, RowSource, Source
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.system.machine import ProcessRole, find_device
from treadle.tasks.data.examples import Example
from treadle.tasks.scoring import UserCode

# A resume cannot change these settings, of the run or of any of its policies.
FIXED_SETTINGS = (
    "model",
    "seed",
    "holdout",
    "lora_rank",
    "lora",
    "quantize",
    *extensions("fixed_setting"),
    "train_vision",
    "frozen",
    "past_of",
    "past_versions",
)


class LanguageDomain(Domain):
    """A run that trains a language model, or several."""

    recipe: LanguageRecipe

    def __init__(
        self, recipe: LanguageRecipe, examples: Splits, code: UserCode, warn: Warn, stack: ExitStack
    ) -> None:
        """Check the methods and the models' files against the rows. No weights are read yet."""
        recipe = with_stored_holdout(recipe)
        self.recipe = recipe
        self.examples = examples
        self.code = code
        self._row_count = len(examples.get(TRAIN, ()))
        self._length = run_length(recipe, examples)
        self._commonest = commonest_answers(recipe, examples.get(TRAIN, ()))
        self._image_files = ImageFiles()

        self._strategies, self._run_context = checked_methods(recipe, examples, code)
        for strategy in open_added_strategies(recipe, warn, stack):
            strategy.run_context = self._run_context
            self._strategies.append(strategy)

        self.model_plan = plan_models(_for_this_machine(recipe), examples, warn)
        self.plan = self._plan_run()

    def _plan_run(self) -> RunPlan:
        recipe = self.recipe
        older_versions = sum(strategy.older_versions for strategy in self._strategies)
        policies_staleness = [policy.settings.staleness for policy in policies_of(recipe).values()]
        _, most_workers = recipe.worker_range
        notices = [self.examples.about_holdout]
        if recipe.has_server and (most_workers or not recipe.listen):
            notices.append(f"Starting {recipe.engine}, which can take minutes.")
        eval_sets = omit(self.examples, (TRAIN, VALIDATION))
        full_marks = lowest(self._run_context.full_marks)
        versions = recipe.versions_in_use + older_versions
        return RunPlan(
            groups_per_step=recipe.prompts_per_step,
            total_steps=self._length.steps,
            staleness=max([recipe.staleness, *policies_staleness]),
            versions=versions,
            shares_weights=versions == 1 and not recipe.policies,
            eval_sets={name: len(rows) for name, rows in eval_sets.items()},
            fixed_settings=FIXED_SETTINGS,
            wants_threads=True,
            device=recipe.device,
            probes=not imitates(recipe),
            has_remote_workers=bool(recipe.listen),
            publish_every=recipe.publish_every,
            startup_notice="\n".join(filter(None, notices)),
            validation=plan_validation(recipe, self.examples, full_marks, self._commonest.values()),
            has_verdict=True,
        )

    def load(self, process_role: ProcessRole, warn: Warn, stack: ExitStack) -> LoadedPolicy:
        """Load the model in this process, if it fits the memory in that role."""
        splits = training_splits(self.recipe, self.examples, self.model_plan.renderer)
        run = RunSetup(self.recipe.seed, self.plan.total_steps, splits, self.code)
        return self.model_plan.load(process_role, run, warn, stack)

    def for_nodes(self, layout: ClusterLayout) -> LoadOnNode:
        """Return what loads the model on a node."""
        # Ray is optional.
        from treadle.domains.language.nodes import NodeLoader

        return NodeLoader.pack(
            self.recipe,
            self.examples,
            total_steps=self.plan.total_steps,
            has_code=bool(self.code.reward_specs),
            reward_resources=layout.reward,
        )

    def example_of(self, work: Work) -> Example | None:
        """Return a piece of work's row. A probe takes the first training row."""
        split = TRAIN if work.split == PROBE else work.split
        return self.examples[split][work.row]

    def build_source(self, worker: Worker, warn: Warn) -> tuple[Source, Worker]:
        """Hand out the rows. Any strategies wrap both the source and the worker."""
        source = self._row_source()
        if not self._strategies:
            return source, worker
        planner = Planner(source, self._strategies, self._run_context, warn)
        return planner, StrategyWorker(worker, planner)

    def _row_source(self) -> Source:
        seed = self.recipe.seed
        epochs = self._length.epochs
        rows_by_task = Counter(example.task for example in self.examples[TRAIN])
        if len(rows_by_task) == 1:
            return RowSource(self._row_count, epochs=epochs, seed=seed)
        weights = [task.weight for task in tasks_of(self.recipe).values()]
        limit = None if epochs is None else epochs * self._row_count
        return MixSource(rows_by_task, weights, seed=seed, limit=limit)

    def reporter(self, info: ModelInfo, warn: Warn) -> Reporter:
        """Return what turns groups of episodes into metrics, records and warnings."""
        diagnoses = Diagnoses(
            warn,
            self.examples,
            dtype=info.hardware.dtype,
            rows_per_step=self.plan.groups_per_step,
            total_steps=self.plan.total_steps,
            is_task=self.code.is_task,
            has_fixed_rate=has_fixed_rate(self.recipe),
            limit_fits_answers=cache(partial(limit_fits_answers, self.recipe, self.examples)),
            explores=self.recipe.algorithm == "auto",
            already_said=self.model_plan.warnings_given,
            filters=[strategy.name for strategy in self._strategies if strategy.key == "keep"],
        )

        def diagnose_group(group: Group) -> None:
            work = group.lease.work
            # Probes and live traffic have no split of their own.
            if self._image_files.fingerprints and work.split in self.examples:
                self._image_files.check(self.examples[work.split][work.row])
            diagnoses.observe_group(group)

        return Reporter(
            metrics=self._metrics,
            records=partial(
                records, cache(self.model_plan.detokenizer), example_of=self.example_of
            ),
            codec=codec(),
            diagnose=diagnoses.observe_step,
            diagnose_group=diagnose_group,
            diagnose_end=diagnoses.observe_end,
            conditions=diagnoses.conditions,
        )

    def _metrics(self, groups: list[Group]) -> Metrics:
        split = groups[0].lease.work.split if groups else TRAIN
        result = metrics(groups) | self.examples.trained_rows(split)
        if split != TRAIN:
            result["same_reply"] = same_reply_share(groups)
        return result

    def describe(self, info: ModelInfo) -> str:
        """Return a line that names the model, the method and the data."""
        model = self.model_plan.describe(info)
        return f"{model}; {describe_method(self.recipe)}; {self._describe_data()}"

    def _describe_data(self) -> str:
        return count(self._row_count, "row")

    def describe_compute_paths(self, info: ModelInfo) -> str:
        """Return the line that says which fast paths the model takes, and why it lacks others."""
        return info.describe_compute_paths()

    def store(self, folder: RunFolder, info: ModelInfo, warn: Warn) -> dict[str, Any]:
        """Write `recipe.toml` and the record of the trained rows, and return the settings."""
        recipe = self.recipe
        # The default rate depends on the model, so the one that was chosen is stored.
        if isinstance(self.model_plan, ModelPlan) and self.model_plan.learner_settings:
            recipe = recipe.model_copy(update={"lr": self.model_plan.learner_settings.lr})
        metadata = {"hardware": str(info.hardware), "tree_attention": info.has_tree_attention}
        if self.examples.changes_old_scores:
            metadata["reads_held_out_rows_anew"] = True
        values = store_with_rows(folder, recipe, self.examples, self._image_files, metadata, warn)
        self.examples.record.write(folder)
        return values

    def conclude(self, folder: RunFolder, stopped: str | None) -> None:
        """Write `verdict.json`, which says whether the delivered model is a better one."""
        validation = self.plan.validation
        validation_chose = validation is not None and validation.chooses_model
        full_marks = self._run_context.full_marks
        conclusion = Conclusion(
            self.recipe, self.examples, self.code, folder, full_marks, self._commonest
        )
        verdict = conclusion.verdict(stopped, validation_chose=validation_chose)
        if verdict:
            folder.write_verdict(verdict)


def _for_this_machine(recipe: LanguageRecipe) -> LanguageRecipe:
    """Return the recipe with the device of the command's own process, and refuse a missing one."""
    _, most_workers = recipe.worker_range
    samples_elsewhere = most_workers or recipe.listen
    # The head of a cluster may have no GPU.
    if recipe.joins and samples_elsewhere:
        return recipe.model_copy(update={"device": "cpu"})
    find_device(recipe.device)
    return recipe
