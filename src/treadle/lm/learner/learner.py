"""A new version for each batch of groups."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from treadle.errors import RunFailed, UserError
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.annotations import annotate
from treadle.lm.learner.critic import Critic
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.loss import LossInputs, Objective, TokenStats
from treadle.lm.learner.metrics import MetricsAccumulator
from treadle.lm.learner.microbatches import MicrobatchRunner
from treadle.lm.learner.optimiser import Optimiser
from treadle.lm.learner.packing import ByToken, Pack
from treadle.lm.learner.precision import WorkingCopy
from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.learner.roles import split_by_role
from treadle.lm.model import loading
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import Parity, check_parity
from treadle.lm.model.saving import save_adapter, save_merged
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call, Origin, kept
from treadle.runtime.groups import PROBE, Group, Metrics, Update


class LanguageLearner:
    def __init__(
        self,
        model: loading.Model,
        tokenizer: Any,
        settings: LearnerSettings,
        *,
        parity: Parity,
        hardware: Hardware,
        total_steps: int,
        max_tokens: int,
        pack_tokens: int,
        activation_tokens: int,
        teacher: loading.Model | None = None,
        policy: str = "",
        save_usage: Callable[[Path, torch.dtype], None] = lambda *_: None,
    ) -> None:
        """It learns from the calls of its own `policy`, which has a name only in a run with several.

        `save_usage` completes an exported folder, and is told the coarsest dtype that its model can compute in.
        """
        self._save_usage = save_usage
        self._compute_dtype = hardware.dtype
        self._policy, self._tokenizer, self._settings, ranks = (
            policy,
            tokenizer,
            settings,
            ShardingRanks(hardware),
        )
        self._credit, self._objective = (
            AdvantageEstimator(settings, max_tokens),
            Objective(settings),
        )
        self._passes = MicrobatchRunner(ranks, pack_tokens, activation_tokens)
        self._whole_model = ranks.gatherer(model)
        self._exports = {"adapter": save_adapter} if loading.has_adapter(model) else {}
        self._exports["model"] = (
            save_merged  # last: it needs a float32 copy of the model, and may fail for it
        )
        # The weights that were sampled and scored are the rounded ones. Unrounded, they would be another model.
        self._export_dtype = torch.float32 if loading.has_adapter(model) else hardware.dtype
        self._reference = self._critic = None
        if teacher:
            self._reference = ranks.shard(LogprobModel(teacher, check_parity(teacher), hardware))
        elif (
            settings.kl_coef
        ):  # the model as it is now, adapter included, before any checkpoint is restored
            start = loading.clone(
                model, lambda p: p.to(hardware.dtype, copy=True) if p.requires_grad else p
            )
            self._reference = ranks.shard(LogprobModel(start, parity, hardware))
        if self._credit.needs_values:
            self._critic = Critic(model, settings, parity, hardware, self._passes, total_steps)
        self._working = WorkingCopy(
            model, hardware.dtype if ranks.size == 1 else None
        )  # FSDP2 makes its own
        self._scorer = ranks.shard(
            LogprobModel(self._working.model, parity, hardware, replays=settings.replay_routes)
        )
        self._passes.branches = all(
            scorer.parity.tree for scorer in (self._scorer, self._reference) if scorer
        )
        self._trainable = loading.trainable(model)
        self._optimiser = Optimiser(self._trainable, settings, total_steps, ranks)
        # Several optimiser steps need the log-probabilities from before the first, and a choice by entropy needs those.
        self._looks_ahead = (
            settings.minibatches * settings.update_epochs > 1 or settings.high_entropy_share < 1
        )
        self._begin_step()

    def _begin_step(self) -> None:
        self._tally, self._passes.packed = MetricsAccumulator(), 0
        self._waiting: list[Group] = []  # for the rest of the batch
        self._groups: list[Group] = []
        self._trained_calls: set[Call] = set()
        self._credit.episode_advantages.clear()
        self._unscored: Call | None = None  # one that needed no forward pass
        self._denominator, self._has_gradient = 0.0, False  # of the next optimiser step

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Most advantages need one group only, and the denominator is applied last, so a batch can come in parts."""
        probes = self._by_role([group for group in groups if group.lease.work.split == PROBE])
        self._tally.compare(self._score(_sampled_calls(probes)), step - 1)
        self._waiting += [group for group in groups if group.lease.work.split != PROBE]
        self._groups += [group for group in groups if group.lease.work.split != PROBE]
        if not (self._looks_ahead or self._credit.needs_whole_batch(self._waiting)):
            groups, self._waiting = self._by_role(self._waiting), []
            self._add_gradient(groups, self._advantages(groups), {}, step)

    def update(self, groups: list[Group], step: int) -> Update:
        """Learn from what had to wait for the whole batch, which may be nothing, and step the optimiser."""
        self.accumulate(groups, step)
        rows = [
            self._by_role([group])
            for group in sorted(self._waiting, key=lambda group: group.lease.order)
        ]
        batch, settings = [*chain(*rows)], self._settings
        advantages, old, norms = self._advantages(batch), ByToken(), list[float]()
        if self._looks_ahead:
            old = self._score(self._needed(advantages), entropies=settings.high_entropy_share < 1)
            self._tally.compare(
                {call: old[call] for call in _sampled_calls(batch) if call in old}, step - 1
            )
            advantages = _without_low_entropy(advantages, batch, old, settings.high_entropy_share)
        try:
            for first in [*range(settings.minibatches)] * settings.update_epochs:
                self._add_gradient(
                    [*chain(*rows[first :: settings.minibatches])], advantages, old, step
                )
                norms += (
                    [self._optimiser.step(step, 1 / self._denominator)]
                    if self._has_gradient
                    else []
                )
                self._denominator, self._has_gradient = 0.0, False
            of_the_critic = self._critic.update(step) if self._critic else {}
        except RunFailed as failure:
            if norms:  # the weights are between two versions, and must not be saved
                raise UserError(str(failure)) from None
            raise
        if self._unscored and not norms:  # one call is still scored, to keep watch on the sampler
            self._tally.compare(self._score([self._unscored]), step - 1)
        metrics: Metrics = {"grad_norm": fmean(norms or [0]), "lr": self._optimiser.lr(step)}
        metrics |= {"packed_tokens": self._passes.packed} | self._means() | of_the_critic
        annotations = {
            group.lease.id: annotate(
                group, self._policy, self._credit.episode_advantages, self._trained_calls
            )
            for group in self._groups
        }
        self._begin_step()
        return Update(metrics, annotations)

    def _by_role(self, groups: list[Group]) -> list[Group]:
        return split_by_role(groups, self._policy)

    def _means(self) -> Metrics:
        means = self._tally.means()
        if self._settings.algorithm == "sft":
            return {"loss": means.get("supervised_loss", 0.0)}
        return {"informative_groups": 0.0, "logprob_gap": None, "capped_tokens": 0.0} | means

    def _advantages(self, groups: list[Group]) -> ByToken:
        advantages = self._credit.advantages(groups, self._critic.values if self._critic else None)
        for group in groups:
            calls = [
                call for episode in kept(group) for call in episode.calls if call in advantages
            ]
            teaches = any(
                self._settings.advantage == "none" or advantages[call].any() for call in calls
            )
            self._tally.add("informative_groups", [teaches])
            for episode in kept(group):
                self._tally.count_in(episode.calls[0].role)
        self._unscored = next(iter(_sampled_calls(groups)), self._unscored)
        return advantages

    def _needed(self, advantages: ByToken) -> list[Call]:
        return [
            call
            for call, own in advantages.items()
            if self._objective.needs_every_call or own.any()
        ]

    def _score(self, calls: Collection[Call], *, entropies: bool = False) -> ByToken:
        if calls:
            self._working.refresh()
        return self._passes.run(self._scorer, calls, partial(self._scorer, entropies=entropies))

    def _add_gradient(
        self, groups: list[Group], advantages: ByToken, old: ByToken, step: int
    ) -> None:
        lessons, needed, sampled = (
            dict[Call, LossInputs](),
            set(self._needed(advantages)),
            set(_sampled_calls(groups)),
        )
        for group in groups:
            weights, share = self._credit.weights(group, advantages)
            self._denominator += share
            for call in filter(needed.__contains__, weights):
                before = old[call][:, 0] if old else None
                lessons[call] = LossInputs(
                    advantages[call], weights[call], call not in sampled, before
                )
        self._trained_calls.update(lessons)
        if not lessons:
            return
        self._working.refresh()
        results = self._passes.run(self._scorer, lessons, partial(self._teach, lessons), learn=True)
        self._objective.check(TokenStats(*np.concatenate(list(results.values())).T))
        self._has_gradient = True
        self._tally.observe(results, lessons, has_kl=bool(self._reference))
        if not old:
            self._tally.compare(
                {call: own for call, own in results.items() if call in sampled}, step - 1
            )

    def _teach(self, lessons: Mapping[Call, LossInputs], pack: Pack) -> torch.Tensor:
        with torch.no_grad():
            reference = self._reference(pack) if self._reference else None
        scores = self._scorer(pack, entropies=self._objective.needs_entropies)
        return self._objective.backward(pack.calls, lessons, scores, reference)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The trainable ones, by name; with several ranks, each holds a shard."""
        return self._trainable

    def save(self, checkpoint: Path) -> None:
        self._optimiser.save(checkpoint)
        if self._critic:
            self._critic.save(checkpoint)

    def restore(self, checkpoint: Path | None) -> None:
        if checkpoint:
            self._optimiser.restore(checkpoint)
        if checkpoint and self._critic:
            self._critic.restore(checkpoint)

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        return {name: partial(self._export, save) for name, save in self._exports.items()}

    def _export(self, save: Callable[..., None], folder: Path) -> None:
        if model := self._whole_model():
            save(model, self._tokenizer, folder, self._export_dtype)
            # An adapter is rounded apart from its base, as it was in the run. Once merged, it would be rounded away.
            self._save_usage(
                folder, self._compute_dtype if save is save_adapter else self._export_dtype
            )


def _sampled_calls(groups: Sequence[Group]) -> list[Call]:
    """As opposed to supervised ones."""
    episodes = [episode for group in groups for episode in kept(group)]
    return [
        call
        for episode in episodes
        if episode.origin != Origin.SUPERVISED
        for call in episode.calls
    ]


def _without_low_entropy(
    advantages: ByToken, groups: Sequence[Group], scores: ByToken, share: float
) -> ByToken:
    """DART. Ties stay together, so that equal calls are treated alike."""
    dull: set[Call] = set()
    for group in groups if share < 1 else ():
        if entropies := {
            call: scores[call][:, 1].mean() for call in _sampled_calls([group]) if call in scores
        }:
            least = sorted(entropies.values())[-math.ceil(share * len(entropies))]
            dull |= {call for call, entropy in entropies.items() if entropy < least - 1e-5}
    return {call: own for call, own in advantages.items() if call not in dull}
