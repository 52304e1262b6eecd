"""A language run, as the loop sees it."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.launch.job import LoadOnNode, Warn
from treadle.launch.language.inputs import Examples, imitates, model_name, tasks_of, user_code
from treadle.launch.language.methods import checked_methods, describe_method
from treadle.launch.language.storing import store_with_rows
from treadle.launch.language.wiring import Facts, LoadedModel, Policy, describe, diagnoses_for, training_splits
from treadle.launch.recipe import LanguageRecipe
from treadle.launch.text import count
from treadle.lm import reporting
from treadle.lm.episodes import codec
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.strategies.planner import Planner
from treadle.lm.strategies.steward import Steward
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN
from treadle.runtime.machine import Seat
from treadle.runtime.rollouts import Worker
from treadle.runtime.source import MixSource, RowSource, Source
from treadle.runtime.training import Reporter
from treadle.runtime.weights import Weights
from treadle.tasks.processes.protocol import Pool
from treadle.tasks.scoring import UserCode, local_pool

if TYPE_CHECKING:  # Ray is optional
    from treadle.cluster.placement import Placement, Role
    from treadle.launch.portable import Portable


class _Loaded:
    def __init__(
        self, recipe: LanguageRecipe, model: LoadedModel, total_steps: int, inputs: tuple[Examples, UserCode] | None
    ) -> None:
        """Only a worker needs `inputs`."""
        self._recipe, self._model, self._total_steps, self._inputs = recipe, model, total_steps, inputs
        self.facts, self.dtype = model.facts, model.facts.hardware.dtype

    def worker(self, weights: Weights) -> Worker:
        assert self._inputs
        examples, code = self._inputs
        return self._model.worker(
            weights, training_splits(self._recipe, examples, self._model.policy.renderer), code, self._total_steps
        )

    def learner(self) -> LanguageLearner:
        return self._model.learner(self._total_steps)


class LanguageJob:
    fixed: Collection[str] = ("model", "seed", "lora_rank", "lora", "critic_attention")
    sticky, wants_threads = False, True

    def __init__(self, recipe: LanguageRecipe, examples: Examples, code: UserCode) -> None:
        self.recipe, self._examples, self._code, self._rows = recipe, examples, code, len(examples.get(TRAIN, ()))
        self.groups_per_step, (self.total_steps, self._epochs) = recipe.prompts_per_step, recipe.length(self._rows)
        self.probes = not imitates(recipe)
        self._strategies, self._course = checked_methods(recipe, examples, code)
        self.versions = recipe.versions_in_use + sum(strategy.older_versions for strategy in self._strategies)
        self.eval_sets: Mapping[str, int] = {
            name: len(held_out) for name, held_out in examples.items() if name != TRAIN
        }

    def take_seat(self, seat: Seat, warn: Warn) -> None:
        on_a_head = self.recipe.joins and not seat.samples  # which may have no GPU
        recipe = self.recipe.model_copy(update={"device": "cpu"}) if on_a_head else self.recipe
        self._policy, self._warn = Policy(recipe, self._examples, warn, seat), warn

    def load(self, warn: Warn, stack: ExitStack) -> _Loaded:
        model = LoadedModel(self._policy, self.recipe.seed, warn, stack)
        return _Loaded(self.recipe, model, self.total_steps, (self._examples, self._code))

    def for_nodes(self, placement: "Placement") -> LoadOnNode:
        from treadle.launch.portable import Portable

        model, base = model_name(self.recipe.model), self._policy.files.base
        tasks = {name: own | {"data": None, "eval_data": None} for name, own in self.recipe.tasks.items()}
        elsewhere = {"model": model, "teacher": self.recipe.teacher and model_name(self.recipe.teacher, "teacher")}
        recipe = self.recipe.model_copy(update=elsewhere | {"data": None, "eval_data": None, "tasks": tasks})
        portable = Portable.pack(recipe, self._examples, [model, base])
        return _OnNode(portable, placement.reward, base, self.total_steps, bool(self._code.scorers)).load

    def supply(self, worker: Worker) -> tuple[Source, Worker]:
        if not self._strategies:
            return self._source(), worker
        planner = Planner(self._source(), self._strategies, self._course, self._warn)
        return planner, Steward(worker, planner)

    def _source(self) -> Source:
        rows, seed = Counter(example.task for example in self._examples[TRAIN]), self.recipe.seed
        if len(rows) == 1:
            return RowSource(self._rows, epochs=self._epochs, seed=seed)
        weights = [task.weight for task in tasks_of(self.recipe).values()]
        return MixSource(rows, weights, seed=seed, limit=self._epochs and self._epochs * self._rows)

    def reporter(self, facts: Facts, warn: Warn) -> Reporter:
        filters = [strategy.name for strategy in self._strategies if strategy.key == "keep"]
        heard = diagnoses_for(
            self._policy, facts, self._examples, self._code, warn, self.groups_per_step, self.total_steps, filters
        )
        return Reporter(
            reporting.figures, reporting.records, codec(), heard.hear_step, heard.hear_group, heard.hear_end
        )

    def describe(self, facts: Facts) -> str:
        return f"{describe(self._policy, facts)}; {describe_method(self.recipe)}; {count(self._rows, 'row')}"

    def store(self, folder: RunFolder, facts: Facts, warn: Warn) -> dict[str, Any]:
        assert self._policy.learning
        recipe = self.recipe.model_copy(update={"lr": self._policy.learning.lr})
        stored = {"hardware": str(facts.hardware), "tree_attention": facts.tree}
        return store_with_rows(folder, recipe, self._examples, stored, warn)


@dataclass(frozen=True)
class _OnNode:
    portable: "Portable"
    reward_role: "Role | None"
    base_model: str
    total_steps: int
    has_code: bool

    def load(self, folder: Path, seat: Seat, device: str, warn: Warn, stack: ExitStack) -> _Loaded:
        recipe, base, inputs = self.portable.open(folder), self.base_model, None
        if seat.samples:
            model, base = (self.portable.model_on_node(name, folder) for name in (recipe.model, base))
            recipe = recipe.model_copy(update={"model": model, "teacher": None})
            code = user_code(recipe, self._start_pool(recipe), needed=self.has_code)  # first: it may find no room
            inputs = self.portable.cargo(), code
        policy = Policy(recipe.model_copy(update={"device": device}), {}, warn, seat, base)
        return _Loaded(recipe, LoadedModel(policy, recipe.seed, warn, stack), self.total_steps, inputs)

    def _start_pool(self, recipe: LanguageRecipe) -> Callable[..., Pool]:
        from treadle.cluster.rewards import RemotePool

        role = self.reward_role
        return (lambda *_: RemotePool(self._rewards, role, recipe.cluster)) if role else local_pool

    def _rewards(self, folder: Path) -> Pool:
        return user_code(self.portable.open(folder), needed=self.has_code).pool
