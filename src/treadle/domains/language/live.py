"""Learning from live traffic: the usual loop, whose worker is a server's rewarded replies."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch

from treadle.config.recipe import LanguageRecipe, ServeSettings
from treadle.domains.base import LoadedPolicy, Warn
from treadle.domains.language.build import LoadedModel, ModelInfo, ModelPlan, RunSetup
from treadle.domains.language.domain import LanguageDomain
from treadle.domains.language.held_out import Splits
from treadle.domains.language.sampling import training_sampling
from treadle.errors import RunFailed
from treadle.gateway.api import ApiError
from treadle.gateway.server import Endpoint
from treadle.lm.metrics.reporting import held_out_rewards, metrics
from treadle.lm.rollout.sampler import EngineSampler
from treadle.lm.rollout.worker import Split
from treadle.runtime.groups import TRAIN, Work
from treadle.runtime.loop import LocalLearner
from treadle.runtime.metrics.held_out import include_excluded_episodes, lowest_reward
from treadle.runtime.reporting import Reporter
from treadle.runtime.rollouts import RolloutManager, Worker
from treadle.runtime.source import Source
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.system.machine import ProcessRole
from treadle.runtime.weights import Weights
from treadle.serving.gate import GatedLearner
from treadle.serving.server import Defaults, Server
from treadle.serving.traffic import ReplySource, Traffic, TrafficWorker
from treadle.tasks.data.examples import Example
from treadle.tasks.scoring import UserCode

# How long scoring one version on one held-out set may take.
HELD_OUT_SECONDS = 3600


class LiveDomain(LanguageDomain):
    """A language run whose prompts and rewards come from clients. Its rows are all held out."""

    def __init__(
        self,
        recipe: LanguageRecipe,
        examples: Splits,
        code: UserCode,
        warn: Warn,
        stack: ExitStack,
        *,
        serve_settings: ServeSettings,
        folder: RunFolder,
        open_endpoint: Callable[[Endpoint], None],
    ) -> None:
        """Plan the run. `open_endpoint` puts an endpoint behind the server's address."""
        super().__init__(recipe, examples, code, warn, stack)
        # The loop evaluates nothing, because the gate does so before each version is published.
        self.plan = replace(self.plan, probes=False, eval_sets={}, has_verdict=False)
        self.plan = replace(self.plan, is_concurrent=True, shares_weights=False)
        self.serve_settings = serve_settings
        self.folder = folder
        self.open_endpoint = open_endpoint
        self._shared_reporter = cache(super().reporter)

    def example_of(self, work: Work) -> Example | None:
        """Return a held-out row. Training has no rows, because clients send the prompts."""
        if work.split == TRAIN:
            return None
        return super().example_of(work)

    def load(self, process_role: ProcessRole, warn: Warn, stack: ExitStack) -> LoadedPolicy:
        """Load the model, which both answers clients and is scored on the held-out rows."""
        assert isinstance(self.model_plan, ModelPlan), "live traffic has one policy"
        splits = dict.fromkeys(self.examples, Split.for_evaluation(self.recipe.eval))
        run = RunSetup(self.recipe.seed, self.plan.total_steps, splits, self.code)
        return LivePolicy(self, self.model_plan.load(process_role, run, warn, stack), warn, stack)

    def build_source(self, worker: Worker, warn: Warn) -> tuple[Source, Worker]:
        """Hand out the numbers of the rewarded replies."""
        return ReplySource(), worker

    def reporter(self, info: ModelInfo, warn: Warn) -> Reporter:
        """Return the one reporter of both the loop and the gate, so that no warning comes twice."""
        return self._shared_reporter(info, warn)

    def _describe_data(self) -> str:
        return f"a step for every {self.plan.groups_per_step} rewards"


class LivePolicy:
    """Builds a worker that serves clients, and a learner whose versions have to pass a gate."""

    def __init__(
        self, domain: LiveDomain, model: LoadedModel, warn: Warn, stack: ExitStack
    ) -> None:
        self.info = model.info
        self.dtype = model.dtype
        self._domain = domain
        self._model = model
        self._warn = warn
        self._stack = stack
        # The lowest reward of any held-out episode, which is what an excluded one counts as.
        self._lowest_reward = 0.0

    def build_worker(self, weights: Weights) -> Worker:
        """Return a worker whose groups are the replies that clients have rewarded."""
        sampler = self._model.build_sampler_for_clients(weights)
        # The server starts at the first poll. By then the run's folder is claimed, and the
        # checkpoint's weights are published.
        start_once = cache(partial(self._start_server, sampler))

        def claim(row: int) -> Any:
            traffic, server = start_once()
            server.check()
            return traffic.claim(row)

        return TrafficWorker(claim, lambda: weights.get().step)

    def _start_server(self, sampler: EngineSampler) -> tuple[Traffic, Server]:
        domain = self._domain
        log_path = domain.folder.traffic if domain.serve_settings.log_traffic else None
        traffic = self._stack.enter_context(closing(Traffic(log_path)))
        server = Server(
            sampler,
            self._warn,
            defaults=Defaults(
                self._model.plan.prompt_settings, prompt_template=domain.recipe.prompt_template
            ),
            sampling=training_sampling(domain.recipe),
            keep=traffic.add,
        )
        self._stack.enter_context(closing(server))
        server.start()
        domain.open_endpoint(Endpoint(None, server.ask, partial(_accept_reward, traffic)))
        return traffic, server

    def build_learner(self) -> LocalLearner:
        """Return the learner, behind a gate if there are held-out rows to score its versions on."""
        domain = self._domain
        learner = self._model.build_learner()
        if not domain.examples:
            return learner
        candidates = Weights(self.dtype)
        return GatedLearner(
            learner,
            partial(self._score, candidates, self._model.build_worker(candidates)),
            earlier_best=self._earlier_best,
            tolerance=domain.serve_settings.tolerance,
            scratch=domain.folder.path / ".before",
        )

    def _earlier_best(self) -> float | None:
        """Return the best score from before a restart, unless the scoring has changed since."""
        folder = self._domain.folder
        changed_at = folder.last_change().get("step", 0)
        comparable = [line for line in folder.metrics.read() if line["step"] > changed_at]
        if not comparable:
            return None
        return comparable[-1].get("best_reward")

    def _score(
        self, candidates: Weights, worker: Worker, tensors: Mapping[str, torch.Tensor]
    ) -> float | None:
        """Return the mean held-out reward of these weights, or None if they cannot be scored."""
        domain = self._domain
        candidates.publish(0, tensors)
        worker.refresh_weights()
        reporter = domain.reporter(self.info, self._warn)
        rollouts = RolloutManager(
            worker, example_of=domain.example_of, on_group=reporter.diagnose_group
        )
        set_rewards: list[Any] = []
        try:
            for name, rows in domain.examples.items():
                groups = rollouts.evaluate(name, len(rows), 0, HELD_OUT_SECONDS)
                rewards = held_out_rewards(groups)
                set_metrics = include_excluded_episodes(
                    metrics(groups), rewards, self._lowest_reward
                )
                set_rewards.append(set_metrics["reward"])
                self._lowest_reward = min(self._lowest_reward, lowest_reward(rewards))
        except RunFailed as failure:
            # That is no reason to stop serving.
            rollouts.abandon()
            self._warn(f"A version could not be scored, so it is not served. {failure}")
            set_rewards.append(None)
        worker.sleep()
        if None in set_rewards:
            return None
        return fmean(set_rewards)


def _accept_reward(traffic: Traffic, response_id: str, reward: float) -> None:
    """Give a reply its reward, or tell the client why that cannot be done."""
    recorded = traffic.reward(response_id, reward)
    if recorded is None:
        message = f"No response has the id {response_id!r:.80}, or it is no longer kept."
        raise ApiError(404, message, "not_found")
    if recorded != reward:
        raise ApiError(409, f"That response has the reward {recorded:g} already.", "conflict")
