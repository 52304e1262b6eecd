"""The policy-gradient algorithm of language models: a new version for each batch of groups."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from treadle.algorithms.schedules import StepSizeController
from treadle.errors import RunFailed, UserError
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.annotations import GroupAnnotation, annotate
from treadle.lm.learner.backend import TrainingBackend
from treadle.lm.learner.critic import Critic
from treadle.lm.learner.last_update import LastUpdate, TrainedCall, watch_update
from treadle.lm.learner.logprob_model import LOGPROB
from treadle.lm.learner.loss import LossInputs, Objective, TokenStats
from treadle.lm.learner.metrics import MetricsAccumulator
from treadle.lm.learner.packing import ByToken
from treadle.lm.learner.roles import split_by_role
from treadle.lm.methods import enabled_extensions
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call, Origin, kept
from treadle.runtime.groups import PROBE, Group, Metrics, Update

# Given one group's sampled calls and their scores, with entropies, returns those not to train on.
CallFilter = Callable[[Sequence[Call], ByToken], Sequence[Call]]


@dataclass
class _StepState:
    """What the learner has gathered since its last update."""

    metrics: MetricsAccumulator
    groups: list[Group] = field(default_factory=list)
    # Those of the groups that have not been learned from yet.
    waiting: list[Group] = field(default_factory=list)
    # The loss is a sum, and its gradient is divided by this in the next optimiser step.
    denominator: float = 0.0
    # The calls that have added to the gradient since the last optimiser step.
    in_gradient: dict[Call, TrainedCall] = field(default_factory=dict)
    # One for each optimiser step so far, and for each of those that changed the weights.
    grad_norms: list[float] = field(default_factory=list)
    updates: list[LastUpdate] = field(default_factory=list)
    # These two make the annotations.
    episode_advantages: dict[Call, float] = field(default_factory=dict)
    trained_calls: set[Call] = field(default_factory=set)


class LanguageLearner:
    """Trains one policy. GRPO, PPO and the other algorithms differ only in its settings.

    `treadle.lm.learner.build.build_learner` makes one.
    """

    def __init__(
        self,
        settings: LearnerSettings,
        *,
        backend: TrainingBackend,
        estimator: AdvantageEstimator,
        objective: Objective,
        step_size: StepSizeController,
        critic: Critic | None,
        exports: Mapping[str, Callable[[Path], None]],
        policy: str,
    ) -> None:
        """It learns from the calls of `policy`, whose name is empty unless a run has several."""
        self._settings = settings
        self._backend = backend
        self._estimator = estimator
        self._objective = objective
        self._step_size = step_size
        self._critic = critic
        self._exports = exports
        self._policy = policy
        self._call_filters: list[CallFilter] = enabled_extensions("call_filter", settings)
        # Several optimiser steps need the log-probabilities from before the first of them, and a
        # filter needs scores to go by. Either takes one more forward pass.
        optimiser_steps = settings.minibatches * settings.update_epochs
        self._needs_old_logprobs = optimiser_steps > 1 or bool(self._call_filters)
        self._state = self._new_state()

    def update(self, groups: list[Group], step: int) -> Update:
        """Learn from a batch, which takes the weights from version `step - 1` to version `step`."""
        self._receive(groups, step)
        batch = _in_order(self._state.waiting)
        advantages = self._estimate_advantages(batch)

        old_scores = None
        if self._needs_old_logprobs:
            old_scores = self._score_with_old_policy(batch, advantages, step)
            advantages = self._filter_calls(batch, advantages, old_scores)

        minibatches = self._settings.minibatches
        with self._fatal_once_weights_change():
            for _ in range(self._settings.update_epochs):
                for index in range(minibatches):
                    minibatch = batch[index::minibatches]
                    self._forward_backward(minibatch, advantages, old_scores, step)
                    self._optim_step(step)
            critic_metrics = self._critic.update(step) if self._critic else {}

        update = Update(self._metrics(step) | critic_metrics, self._annotations())
        self._state = self._new_state()
        return update

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Start on part of a batch while the rest is sampled. It only saves `update` some time.

        Most advantages need only their own group, and the denominator is applied last, so the
        gradient is the same. Where that does not hold, the groups wait for `update`.
        """
        self._receive(groups, step)
        groups = self._state.waiting
        if self._needs_old_logprobs or self._estimator.needs_whole_batch(groups):
            return
        self._state.waiting = []
        advantages = self._estimate_advantages(groups)
        self._forward_backward(groups, advantages, old_scores=None, step=step)

    def _receive(self, groups: list[Group], step: int) -> None:
        """Add groups to the step. A probe is only scored, to see whether the sampler agrees."""
        probes = [group for group in groups if group.lease.work.split == PROBE]
        self._compare_with_sampler(_comparable_calls(self._by_role(probes)), step)
        training_groups = [group for group in groups if group.lease.work.split != PROBE]
        self._state.groups += training_groups
        self._state.waiting += training_groups

    def _estimate_advantages(self, groups: list[Group]) -> ByToken:
        """Return the advantages of each call that has a loss."""
        groups = self._by_role(groups)
        value_fn = self._critic.values if self._critic else None
        advantages = self._estimator.advantages(groups, value_fn)
        self._state.episode_advantages |= advantages.by_episode
        self._state.metrics.observe_advantages(groups, advantages.by_token)
        return advantages.by_token

    def _score_with_old_policy(
        self, groups: list[Group], advantages: ByToken, step: int
    ) -> ByToken:
        """Return the scores of the calls that will be trained, before any optimiser step."""
        calls = [call for call in advantages if self._has_gradient(advantages[call])]
        scores = self._backend.forward(calls, entropies=bool(self._call_filters))
        comparable = _comparable_calls(self._by_role(groups))
        self._state.metrics.compare(comparable, scores, version=step - 1)
        return scores

    def _filter_calls(self, groups: list[Group], advantages: ByToken, scores: ByToken) -> ByToken:
        """Return the advantages of the calls that no filter leaves out."""
        left_out: set[Call] = set()
        for group in self._by_role(groups):
            calls = [call for call in _sampled_calls([group]) if call in scores]
            if not calls:
                continue
            for call_filter in self._call_filters:
                left_out.update(call_filter(calls, scores))
        return {call: values for call, values in advantages.items() if call not in left_out}

    def _forward_backward(
        self, groups: list[Group], advantages: ByToken, old_scores: ByToken | None, step: int
    ) -> None:
        """Add the groups' loss to the gradient, and their share to its denominator."""
        groups = self._by_role(groups)
        sampled = set(_sampled_calls(groups))
        inputs: dict[Call, LossInputs] = {}
        for group in groups:
            weights, denominator_share = self._estimator.weights(group, advantages)
            self._state.denominator += denominator_share
            for call, weight in weights.items():
                if not self._has_gradient(advantages[call]):
                    continue
                inputs[call] = LossInputs(
                    advantages=advantages[call],
                    weight=weight,
                    is_supervised=call not in sampled,
                    old_logprobs=old_scores[call][:, LOGPROB] if old_scores else None,
                )
        if not inputs:
            return
        trained = list(inputs)
        inputs |= _call_to_compare(groups, trained)

        loss_fn = partial(self._objective.compute_loss, inputs)
        stats = self._backend.forward_backward(
            inputs,
            loss_fn,
            entropies=self._objective.needs_entropies,
            loss_inputs=self._objective.loss.inputs,
        )

        all_stats = np.concatenate(list(stats.values()))  # [tokens, columns]
        self._objective.check(TokenStats(*all_stats.T))
        self._state.trained_calls.update(trained)
        self._state.metrics.observe_losses({call: inputs[call] for call in trained}, stats)
        for call in trained:
            self._state.in_gradient[call] = TrainedCall(stats[call][:, LOGPROB], advantages[call])
        if old_scores is None:
            self._state.metrics.compare(_comparable_calls(groups), stats, version=step - 1)

    def _optim_step(self, step: int) -> None:
        """Step the optimiser, unless nothing had a gradient: momentum alone must move nothing."""
        state = self._state
        if self._backend.has_gradient:
            update = self._prepare_update(step)
            grad_norm = self._backend.optim_step(update.lr, scale=1 / state.denominator)
            state.grad_norms.append(grad_norm)
            if math.isfinite(grad_norm):
                self._step_size.review(update, step)
                state.updates.append(update)
        state.denominator = 0.0
        state.in_gradient = {}

    def _prepare_update(self, step: int) -> LastUpdate:
        lr = self._step_size.lr(step)
        if not self._step_size.reviews:
            return LastUpdate(self._backend, lr)
        groups = self._by_role(_in_order(self._state.groups))
        # After a first optimiser step, the weights are no version that a sampler has had.
        version = -1 if self._state.updates else step - 1
        return watch_update(lr, groups, self._state.in_gradient, self._backend, version)

    def _has_gradient(self, advantages: np.ndarray) -> bool:
        """Return whether a call with these advantages is worth a pass through the model."""
        return self._objective.needs_every_call or bool(advantages.any())

    def _by_role(self, groups: list[Group]) -> list[Group]:
        return split_by_role(groups, self._policy)

    @contextmanager
    def _fatal_once_weights_change(self) -> Iterator[None]:
        """Turn RunFailed into UserError once the optimiser has stepped.

        A run saves itself after RunFailed, and half-updated weights must not be saved.
        """
        try:
            yield
        except RunFailed as failure:
            if self._state.grad_norms:
                raise UserError(str(failure)) from None
            raise

    def _compare_with_sampler(self, calls: list[Call], step: int) -> None:
        self._state.metrics.compare(calls, self._backend.forward(calls), version=step - 1)

    def _metrics(self, step: int) -> Metrics:
        grad_norm = 0.0
        if self._state.grad_norms:
            grad_norm = fmean(self._state.grad_norms)
        else:
            # Nothing went through the model, so one call is scored to keep watch on the sampler.
            groups = self._by_role(_in_order(self._state.groups))
            self._compare_with_sampler(_comparable_calls(groups)[:1], step)
        packed_tokens = self._backend.take_packed_tokens()
        if self._critic:
            packed_tokens += self._critic.take_packed_tokens()
        metrics = {"grad_norm": grad_norm, "packed_tokens": packed_tokens}
        if self._backend.memory_retries:
            metrics["memory_retries"] = self._backend.memory_retries
        return metrics | self._step_size_metrics(step) | self._state.metrics.summary()

    def _step_size_metrics(self, step: int) -> Metrics:
        updates = self._state.updates
        if not updates:
            return {"lr": self._step_size.lr(step)}
        metrics: Metrics = {"lr": updates[-1].lr}
        if updates[-1].moved is not None:
            metrics["movement"] = updates[-1].moved
            metrics["shortened"] = len([update for update in updates if update.was_shortened])
        return metrics

    def _annotations(self) -> dict[int, GroupAnnotation]:
        state = self._state
        return {
            group.lease.id: annotate(
                group, self._policy, state.episode_advantages, state.trained_calls
            )
            for group in state.groups
        }

    def _new_state(self) -> _StepState:
        return _StepState(MetricsAccumulator(self._settings, has_kl=self._backend.has_reference))

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """Return the trainable weights by name. With several ranks, each holds a shard."""
        return self._backend.parameters

    def sampling_weights(self) -> Mapping[str, torch.Tensor]:
        """Return the same in the sampler's dtype, without a copy. The next update changes them."""
        return self._backend.sampling_weights()

    def save(self, checkpoint: Path) -> None:
        """Write the weights, and the state of the optimiser, the step size and the critic."""
        self._backend.save(checkpoint, extra_state=self._step_size.state_dict())
        if self._critic:
            self._critic.save(checkpoint)

    def restore(self, checkpoint: Path | None) -> None:
        """Load what `save` wrote. Without a checkpoint the learner stays as it was built."""
        if checkpoint is None:
            return
        extra_state = self._backend.restore(checkpoint)
        self._step_size.load_state_dict(extra_state)
        if self._critic:
            self._critic.restore(checkpoint)

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """Return the function that writes each of the run's result folders, by its name."""
        return self._exports


def _in_order(groups: Sequence[Group]) -> list[Group]:
    """Sort groups by their place in the run, so that the order of arrival does not matter."""
    return sorted(groups, key=lambda group: group.lease.order)


def _call_to_compare(groups: Sequence[Group], trained: Sequence[Call]) -> dict[Call, LossInputs]:
    """Return a sampled call with no weight, if only demonstrations are trained.

    The sampler is then still checked, and the call costs little, since it shares its prompt.
    """
    comparable = _comparable_calls(groups)
    if not set(comparable).isdisjoint(trained):
        return {}
    for call in comparable:
        if call.context == trained[0].context:
            return {call: LossInputs(np.zeros(len(call.tokens)), weight=0.0)}
    return {}


def _sampled_calls(groups: Sequence[Group]) -> list[Call]:
    """Return the calls that the learner sees in the groups, except for demonstrations."""
    calls: list[Call] = []
    for group in groups:
        for episode in kept(group):
            if episode.origin != Origin.SUPERVISED:
                calls += episode.calls
    return calls


def _comparable_calls(groups: Sequence[Group]) -> list[Call]:
    """Return the calls that have this policy's log-probabilities, for the learner to check."""
    calls: list[Call] = []
    for group in groups:
        for episode in kept(group):
            if episode.traits.has_own_logprobs:
                calls += episode.calls
    return calls
