"""`serve --learn`: the usual loop, whose worker is a server's traffic."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch

from treadle.config.recipe import LanguageRecipe, ServeSettings
from treadle.config.validation import validate
from treadle.console.terminal import ENDLESS, Terminal
from treadle.domains.base import Warn
from treadle.domains.language.build import LoadedModel, ModelPlan
from treadle.domains.language.domain import LanguageDomain
from treadle.domains.language.held_out import Splits
from treadle.domains.language.inputs import checked_inputs, row_sets
from treadle.domains.language.usage import for_training
from treadle.errors import Interrupted, RunFailed, UserError
from treadle.gateway.api import Refusal
from treadle.gateway.server import Endpoint
from treadle.launch.conflicts import check_run_settings
from treadle.launch.running import run_domain
from treadle.launch.training import OnStep
from treadle.lm.engine.requests import Sampling
from treadle.lm.metrics.reporting import held_out_rewards, metrics
from treadle.lm.model.pins import pinning_models
from treadle.lm.model.usage import Usage
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.lm.settings import MIN_TEMPERATURE, StrategySettings
from treadle.provenance.run_folder import choose_folder
from treadle.remote.settings import RemoteRunSettings
from treadle.runtime.extensions import extensions
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import TRAIN, Work
from treadle.runtime.held_out import counting_excluded, lowest_reward
from treadle.runtime.reporting import Reporter
from treadle.runtime.rollouts import RolloutManager, Worker
from treadle.runtime.source import Source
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
    *extensions("network_setting"),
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
            run_domain(
                _LiveDomain(recipe, examples, code, serving, folder, open_endpoint),
                folder,
                terminal,
                on_step,
            )
        except Interrupted:
            terminal.say(
                f"Saved step {folder.steps_saved()} and {folder.model}. The same command goes on from there."
            )
            raise


class _LiveDomain(LanguageDomain):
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
        # The gate evaluates, before a version is published.
        self.plan = replace(self.plan, probes=False, eval_sets={})
        self.serving = serving
        self.folder = folder
        self.open_endpoint = open_endpoint
        self.splits = dict.fromkeys(examples, Split.for_evaluation(recipe.eval))

    def example_of(self, work: Work) -> Any:
        """Return a held-out row. Training has no rows, because clients send the prompts."""
        if work.split == TRAIN:
            return None
        return super().example_of(work)

    def load(self, warn: Warn, stack: ExitStack) -> Any:
        assert isinstance(self.policy, ModelPlan)
        return _Live(self, self.policy.load(self.recipe.seed, warn, stack), warn, stack)

    def build_source(self, worker: Worker, warn: Warn) -> tuple[Source, Worker]:
        return ReplySource(), worker

    def reporter(self, info: Any, warn: Warn) -> Reporter:
        reporter = super().reporter(info, warn)
        self.diagnose_group = reporter.diagnose_group  # for the gate's evaluations too
        return reporter

    def _describe_data(self) -> str:
        return f"a step for every {self.plan.groups_per_step} rewards"


class _Live:
    def __init__(
        self, domain: _LiveDomain, model: LoadedModel, warn: Warn, stack: ExitStack
    ) -> None:
        self._domain, self._model, self._warn, self._stack = domain, model, warn, stack
        self.info, self.dtype = model.info, model.info.hardware.dtype
        self._lowest_reward = (
            0.0  # of any held-out episode, which is what an excluded one counts as
        )

    def build_worker(self, weights: Weights) -> Worker:
        domain, sampler = self._domain, self._model.sampler_for_clients(weights)

        @cache
        def opened() -> tuple[Traffic, Server]:
            """At the first poll, when the folder is claimed and the checkpoint's weights are published."""
            path = domain.folder.traffic if domain.serving.log_traffic else None
            traffic = self._stack.enter_context(closing(Traffic(path)))
            defaults = Defaults(self._model.policy.prompts)
            sampling = Sampling(domain.recipe.temperature)
            server = Server(
                sampler, self._warn, defaults=defaults, sampling=sampling, keep=traffic.add
            )
            self._stack.enter_context(closing(server)).start()
            domain.open_endpoint(Endpoint(None, server.ask, partial(_reward, traffic)))
            return traffic, server

        def claim(row: int) -> Any:
            traffic, server = opened()
            server.check()
            return traffic.claim(row)

        return TrafficWorker(claim, lambda: weights.load().step)

    def build_learner(self) -> Any:
        domain = self._domain
        learner = self._model.learner(domain.plan.total_steps)
        if not domain.splits:
            return learner
        candidates = Weights(self.dtype)
        worker = self._model.worker(candidates, domain.splits, domain.code, domain.plan.total_steps)
        score = partial(self._score, candidates, worker)
        scratch = domain.folder.path / ".before"
        return GatedLearner(
            learner,
            score,
            earlier_best=self._earlier_best,
            tolerance=domain.serving.tolerance,
            scratch=scratch,
        )

    def _earlier_best(self) -> float | None:
        """Return the bar from before a restart, unless the held-out rows or the reward have changed since."""
        folder = self._domain.folder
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
        worker.refresh_weights()
        rollouts = RolloutManager(
            worker, example_of=self._domain.example_of, on_group=self._domain.diagnose_group
        )
        rewards: list[Any] = []
        try:
            for name, rows in self._domain.examples.items():
                groups = rollouts.evaluate(name, len(rows), 0, HELD_OUT_SECONDS)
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
