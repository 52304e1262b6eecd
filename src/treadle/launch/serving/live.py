"""`serve --learn`: the usual loop, whose worker is a server's traffic."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch

from treadle.config.recipe import LanguageRecipe, ServeSettings
from treadle.config.validation import validate
from treadle.console.terminal import ENDLESS, Terminal
from treadle.domains.base import Warn
from treadle.domains.language.build import LoadedModel, ModelPlan
from treadle.domains.language.domain import LanguageJob
from treadle.domains.language.held_out import Splits
from treadle.domains.language.inputs import checked_inputs, row_sets
from treadle.domains.language.usage import for_training
from treadle.errors import Interrupted, RunFailed, UserError
from treadle.gateway.api import Refusal
from treadle.gateway.server import Endpoint
from treadle.launch.conflicts import check_run_settings
from treadle.launch.training import OnStep, run_job
from treadle.lm.engine.requests import Sampling
from treadle.lm.metrics.reporting import held_out_rewards, metrics
from treadle.lm.model.pins import pinning_models
from treadle.lm.model.usage import Usage
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.lm.settings import MIN_TEMPERATURE, StrategySettings
from treadle.provenance.run_folder import choose_folder
from treadle.remote.settings import RemoteRunSettings
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN
from treadle.runtime.held_out import counting_excluded, lowest_reward
from treadle.runtime.rollouts import RolloutManager, Worker
from treadle.runtime.source import Source
from treadle.runtime.training import Reporter
from treadle.runtime.weights import Weights
from treadle.serving.gate import GatedLearner
from treadle.serving.server import Defaults, Server
from treadle.serving.traffic import ReplySource, Traffic, TrafficWorker
from treadle.tasks.scoring import UserCode

DEFAULTS = {
    "steps": ENDLESS,
    "prompts_per_step": 16,
    "staleness": 8,
    "checkpoint_every": 1,
    "group_timeout": 1e9,
}
IDLE = {
    "data",
    "epochs",
    "tasks",
    "stages",
    "group_size",
    "algorithm",
    "credit",
    "keep_best",
    "deterministic",
}
IDLE |= {
    "advantage",
    "roles",
    "policies",
    *StrategySettings.model_fields,
    *RemoteRunSettings.model_fields,
}
IDLE |= {"workers", "max_workers", "learners", "ray", "cluster"}
HELD_OUT_SECONDS = 3600


def serve_and_learn(
    values: Mapping[str, Any],
    usage: Usage | None,
    serving: ServeSettings,
    open_endpoint: Callable[[Endpoint], None],
    terminal: Terminal,
    on_step: OnStep | None,
) -> None:
    for key in values.keys() & IDLE:
        raise UserError(f"'{key}' does not apply to learning from live traffic. Remove it.")
    forgetful = {} if serving.log_traffic else {"keep_episodes": 0}
    if usage and usage.temperature >= MIN_TEMPERATURE:  # nothing can be learned from greedy replies
        values = {"temperature": usage.temperature, **values}
    recipe = validate(LanguageRecipe, {**DEFAULTS, **values, **forgetful, "resume": True})
    if recipe.has_server:
        raise UserError("Learning from live traffic needs the built-in engine. Remove engine.")
    folder = choose_folder(recipe)
    check_run_settings(recipe)
    recipe = for_training(recipe, folder, terminal.warn)
    if recipe.eval_data is None:
        terminal.warn(
            "Without --eval-data every new version is served, however bad the rewards have made it."
        )
    held_out = [rows for rows in row_sets(recipe) if rows.split != TRAIN]
    with (
        pinning_models(folder.model_revisions()),
        checked_inputs(recipe, held_out) as (examples, code),
    ):
        for notice in examples.notices:
            terminal.warn(notice)
        try:
            run_job(
                _LiveJob(recipe, examples, code, serving, folder, open_endpoint),
                folder,
                terminal,
                on_step,
            )
        except Interrupted:
            terminal.say(
                f"Saved step {folder.steps_saved()} and {folder.model}. The same command goes on from there."
            )
            raise


class _LiveJob(LanguageJob):
    def __init__(
        self,
        recipe: LanguageRecipe,
        examples: Splits,
        code: UserCode,
        serving: ServeSettings,
        folder: RunFolder,
        open_endpoint: Callable[[Endpoint], None],
    ) -> None:
        super().__init__(recipe, examples, code)
        self.probes, self.eval_sets = False, {}  # the gate evaluates, before a version is published
        self.serving, self.folder, self.open_endpoint = serving, folder, open_endpoint
        self.splits = {
            name: Split.for_evaluation(rows, recipe.eval) for name, rows in examples.items()
        }

    def load(self, warn: Warn, stack: ExitStack) -> Any:
        assert isinstance(self.policy, ModelPlan)
        return _Live(self, self.policy.load(self.recipe.seed, warn, stack), warn, stack)

    def supply(self, worker: Worker) -> tuple[Source, Worker]:
        return ReplySource(), worker

    def reporter(self, facts: Any, warn: Warn) -> Reporter:
        reporter = super().reporter(facts, warn)
        self.diagnose_group = reporter.diagnose_group  # for the gate's evaluations too
        return reporter

    def _describe_data(self) -> str:
        return f"a step for every {self.groups_per_step} rewards"


class _Live:
    def __init__(self, job: _LiveJob, model: LoadedModel, warn: Warn, stack: ExitStack) -> None:
        self._job, self._model, self._warn, self._stack = job, model, warn, stack
        self.facts, self.dtype = model.facts, model.facts.hardware.dtype
        self._lowest_reward = (
            0.0  # of any held-out episode, which is what an excluded one counts as
        )

    def worker(self, weights: Weights) -> Worker:
        job, sampler = self._job, self._model.sampler_for_clients(weights)

        @cache
        def opened() -> tuple[Traffic, Server]:
            """At the first poll, when the folder is claimed and the checkpoint's weights are published."""
            path = job.folder.traffic if job.serving.log_traffic else None
            traffic = self._stack.enter_context(closing(Traffic(path)))
            defaults = Defaults(self._model.policy.prompts)
            sampling = Sampling(job.recipe.temperature)
            server = Server(
                sampler, self._warn, defaults=defaults, sampling=sampling, keep=traffic.add
            )
            self._stack.enter_context(closing(server)).start()
            job.open_endpoint(Endpoint(None, server.ask, partial(_reward, traffic)))
            return traffic, server

        def claim(row: int) -> Any:
            traffic, server = opened()
            server.check()
            return traffic.claim(row)

        return TrafficWorker(claim, lambda: weights.load().step)

    def learner(self) -> Any:
        job = self._job
        learner = self._model.learner(job.total_steps)
        if not job.splits:
            return learner
        candidates = Weights(self.dtype)
        worker = self._model.worker(candidates, job.splits, job.code, job.total_steps)
        score = partial(self._score, candidates, worker)
        scratch = job.folder.path / ".before"
        return GatedLearner(
            learner,
            score,
            earlier_best=self._earlier_best,
            tolerance=job.serving.tolerance,
            scratch=scratch,
        )

    def _earlier_best(self) -> float | None:
        """Return the bar from before a restart, unless the held-out rows or the reward have changed since."""
        folder = self._job.folder
        comparable = [
            line
            for line in folder.metrics.read()
            if line["step"] > folder.last_change().get("step", 0)
        ]
        return comparable[-1].get("best_reward") if comparable else None

    def _score(
        self, candidates: Weights, worker: LanguageWorker, tensors: Mapping[str, torch.Tensor]
    ) -> float | None:
        candidates.publish(0, tensors)
        rollouts, rewards = RolloutManager(worker, lambda _: None, self._job.diagnose_group), []
        try:
            for name, split in self._job.splits.items():
                groups = rollouts.evaluate(name, len(split.examples), 0, HELD_OUT_SECONDS)
                scores = held_out_rewards(groups)
                rewards.append(
                    counting_excluded(metrics(groups), scores, self._lowest_reward)["reward"]
                )
                self._lowest_reward = min(self._lowest_reward, lowest_reward(scores))
        except RunFailed as failure:  # which is no reason to stop serving
            rollouts.abandon()
            self._warn(f"A version could not be scored, so it is not served. {failure}")
            rewards.append(None)
        worker.sleep()
        return None if None in rewards else fmean(rewards)


def _reward(traffic: Traffic, identity: str, reward: float) -> None:
    standing = traffic.reward(identity, reward)
    if standing is None:
        raise Refusal(
            404, f"No response has the id {identity!r:.80}, or it is no longer kept.", "not_found"
        )
    if standing != reward:
        raise Refusal(409, f"That response has the reward {standing:g} already.", "conflict")
