"""One optimiser step for each batch of groups. A demonstration is an episode whose advantage is 1."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from treadle.algorithms.losses import CORRECTIONS, importance_ratios, kl_to_reference, policy_gradient
from treadle.errors import RunFailed
from treadle.lm import models
from treadle.lm.episodes import Call
from treadle.lm.hardware import Hardware
from treadle.lm.learner.credit import across_the_batch, assign_credit, needs_whole_batch
from treadle.lm.learner.optimiser import Optimiser
from treadle.lm.learner.packing import Pack, pack_for_ranks
from treadle.lm.learner.precision import WorkingCopy
from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.learner.scorer import Scorer
from treadle.lm.parity import Parity
from treadle.lm.settings import LearnerSettings
from treadle.runtime.groups import PROBE, Group, Metrics
from treadle.runtime.machine import to_device

TOKEN_SUMS = ("tokens", "fresh_tokens", "gap", "drift", "kl", "capped", "surprise")


class LanguageLearner:
    annotates = True  # with advantages

    def __init__(
        self,
        model: models.Model,
        tokenizer: Any,
        settings: LearnerSettings,
        *,
        parity: Parity,
        hardware: Hardware,
        temperature: float,
        total_steps: int,
        pack_tokens: int,
        activation_tokens: int,
    ) -> None:
        """A pack of more than `activation_tokens` recomputes its activations in the backward pass."""
        self._tokenizer, self._settings, self._device = tokenizer, settings, hardware.device
        self._pack_tokens, self._activation_tokens = pack_tokens, activation_tokens
        self._ranks = ShardingRanks(hardware)
        self._whole_model = self._ranks.gatherer(model)
        self._exports = {"adapter": models.save_adapter} if models.has_adapter(model) else {}
        # The weights that were sampled and scored are the rounded ones. Unrounded, they would be another model.
        self._export_dtype = torch.float32 if models.has_adapter(model) else hardware.dtype
        self._exports["model"] = models.save_merged  # last: it needs a float32 copy of the model, and may fail for it
        self._reference = None
        if settings.kl_coef:  # the model as it is now, adapter included, before any checkpoint is restored
            start = models.clone(model, lambda p: p.to(hardware.dtype, copy=True) if p.requires_grad else p)
            self._reference = self._ranks.shard(Scorer(start, parity, hardware, temperature))
        self._working = WorkingCopy(model, hardware.dtype if self._ranks.size == 1 else None)  # FSDP2 makes its own
        scorer = Scorer(self._working.model, parity, hardware, temperature, replays=settings.replay_routes)
        self._scorer = self._ranks.shard(scorer)
        self._trainable = models.trainable(model)
        self._optimiser = Optimiser(self._trainable, settings, total_steps, self._ranks)
        self._sums: Counter[str] = Counter()  # over the step so far
        self._unscored: dict[Call, float] = {}  # the step's calls that needed no forward pass
        self._early: list[Group] = []  # whose advantages have to wait for the rest of the batch
        self._imitates = settings.algorithm == "sft"

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Most advantages need one group only, and the mean over tokens is taken last, so a batch can come in parts."""
        for probe in (group for group in groups if group.lease.work.split == PROBE):
            sums = self._score(assign_credit(probe, self._settings.credit), step, learn=False)
            self._sums.update(gap=sums["gap"], fresh_tokens=sums["fresh_tokens"])
        groups = [group for group in groups if group.lease.work.split != PROBE]
        if needs_whole_batch(groups, self._settings.credit):
            self._early += groups
            for group in groups:  # a learner elsewhere sends their advantages back now
                assign_credit(group, self._settings.credit)
        else:
            self._learn_from(groups, step)

    def _learn_from(self, groups: list[Group], step: int) -> None:
        credits: dict[Call, float] = {}
        for group in groups:
            credits |= (own := assign_credit(group, self._settings.credit))
            self._sums.update(groups=1, sampled=sum(sum(call.chosen) for call in own), informative=any(own.values()))
        credits = across_the_batch(credits, groups, self._settings.credit)
        needed = {call: credit for call, credit in credits.items() if credit or self._reference}
        self._unscored |= {call: credit for call, credit in credits.items() if call not in needed}
        self._sums.update(self._score(needed, step, learn=True))

    def update(self, groups: list[Group], step: int) -> Metrics:
        self.accumulate(groups, step)
        waiting, self._early = self._early, []
        self._learn_from(waiting, step)
        sums, unscored, self._sums, self._unscored = self._sums, self._unscored, Counter(), {}
        has_signal = bool(sums["tokens"])
        if unscored and not has_signal:  # one call is still scored, to keep watch on the sampler
            sums.update(self._score(dict([unscored.popitem()]), step, learn=False))
        tokens = sums["tokens"] or 1
        figures = {
            "grad_norm": self._optimiser.step(step, 1 / sums["sampled"]) if has_signal else 0.0,
            **({"kl": sums["kl"] / tokens} if self._reference else {}),
            "lr": self._optimiser.lr(step),
            "packed_tokens": sums["packed"],
        }
        if self._imitates:
            return figures | {"loss": sums["surprise"] / tokens}
        return figures | {
            "informative_groups": sums["informative"] / sums["groups"],
            "logprob_gap": sums["gap"] / sums["fresh_tokens"] if sums["fresh_tokens"] else None,
            **({"logprob_drift": sums["drift"] / tokens} if sums["drift"] else {}),
            "capped_tokens": sums["capped"] / tokens,
        }

    def _score(self, credits: Mapping[Call, float], step: int, *, learn: bool) -> Counter[str]:
        """With `learn`, add the calls' gradient."""
        if not credits:
            return Counter()
        packs = pack_for_ranks(credits, self._pack_tokens, self._ranks.size, branching=self._scorer.parity.tree)
        self._working.refresh()
        totals = torch.zeros(len(TOKEN_SUMS), device=self._device)
        for pack in packs[self._ranks.rank :: self._ranks.size]:
            try:
                with torch.set_grad_enabled(learn):
                    totals += self._score_pack(pack, credits, step - 1)
            except torch.OutOfMemoryError:
                raise RunFailed(
                    f"Out of memory while learning from {len(pack.tokens)} tokens at once. "
                    "Lower pack_tokens or max_tokens, or train an adapter with --lora-rank."
                ) from None
        sums: dict[str, Any] = dict(zip(TOKEN_SUMS, self._ranks.add_up(totals).tolist(), strict=True))
        return Counter(sums | {"packed": sum(len(pack.tokens) for pack in packs)})

    def _score_pack(self, pack: Pack, credits: Mapping[Call, float], version: int) -> torch.Tensor:
        per_token = [
            (logprob, sampled_at == version, credits.get(call, 0), chosen and call in credits)  # a filler has none
            for call in pack.calls
            for logprob, sampled_at, chosen in zip(call.logprobs, call.token_versions, call.chosen, strict=True)
        ]
        sampled, is_fresh, advantage, is_real = to_device(np.array(per_token, np.float32), self._device).T
        with torch.no_grad():
            reference = self._reference(pack) if self._reference else None
        with self._scorer.recomputing() if len(pack.tokens) > self._activation_tokens else contextlib.nullcontext():
            logprobs = self._scorer(pack)

        ratios, cap = importance_ratios(logprobs, sampled), self._settings.importance_cap
        weights = torch.ones_like(ratios) if self._imitates else CORRECTIONS[self._settings.importance](ratios, cap)
        kl = torch.zeros_like(logprobs) if reference is None else kl_to_reference(logprobs, reference)
        losses = policy_gradient(logprobs, advantage, weights) + self._settings.kl_coef * kl
        if losses.requires_grad:
            (losses * is_real).sum().backward()
        distance = (logprobs - sampled).abs()
        terms = [torch.ones_like(kl), is_fresh, distance * is_fresh, distance * (1 - is_fresh), kl, ratios > cap]
        return (torch.stack([*terms, -logprobs]).detach() * is_real).sum(1)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """The trainable ones, by name; with several ranks, each holds a shard."""
        return self._trainable

    def save(self, checkpoint: Path) -> None:
        self._optimiser.save(checkpoint)

    def restore(self, checkpoint: Path | None) -> None:
        if checkpoint:
            self._optimiser.restore(checkpoint)

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        return {name: partial(self._export, save) for name, save in self._exports.items()}

    def _export(self, save: Callable[..., None], folder: Path) -> None:
        if model := self._whole_model():
            save(model, self._tokenizer, folder, self._export_dtype)
