"""GRPO: one optimiser step for each batch of groups."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from treadle.algorithms.losses import importance_weights, kl_to_reference, policy_gradient
from treadle.errors import RunFailed
from treadle.lm import models
from treadle.lm.episodes import Call
from treadle.lm.hardware import Hardware
from treadle.lm.learner.credit import Credit, assign_credit
from treadle.lm.learner.optimiser import Optimiser
from treadle.lm.learner.packing import Pack, pack_calls
from treadle.lm.learner.ranks import Ranks
from treadle.lm.learner.scorer import Scorer
from treadle.lm.parity import Parity
from treadle.lm.settings import LearnerSettings
from treadle.runtime.groups import Group, Metrics


class LanguageLearner:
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
        self._model, self._tokenizer, self._settings, self._device = model, tokenizer, settings, hardware.device
        self._pack_tokens, self._activation_tokens = pack_tokens, activation_tokens
        self._ranks = Ranks()
        self._scorer = Scorer(model, parity, hardware, temperature)
        self._optimiser = Optimiser(models.trainable(model), settings, total_steps, self._ranks)
        self._reference = None
        if settings.kl_coef:  # the model as it is now, adapter included, before any checkpoint is restored
            start = models.clone(model, lambda p: p.detach().clone() if p.requires_grad else p)
            self._reference = Scorer(start, parity, hardware, temperature)

    def update(self, groups: list[Group], step: int) -> Metrics:
        credits, informative = assign_credit(groups)
        calls = [call for call, credit in credits.items() if credit.advantage or self._reference]
        has_signal = bool(calls)
        # Without a signal there is no gradient, but one call is still scored, to keep watch on the sampler.
        packs = pack_calls(calls or [next(iter(credits))], self._pack_tokens, branching=self._scorer.parity.tree)

        totals = torch.zeros(3, device=self._device)
        for pack in self._ranks.share(packs):
            try:
                with torch.set_grad_enabled(has_signal):
                    totals += self._accumulate(pack, credits)
            except torch.OutOfMemoryError:
                raise RunFailed(
                    f"Out of memory while learning from {len(pack.tokens)} tokens at once. "
                    "Lower pack_tokens or max_tokens, or train an adapter with --lora-rank."
                ) from None
        self._ranks.add_up([totals])
        gap, kl, capped = (totals / sum(len(pack.rows) for pack in packs)).tolist()
        return {
            "grad_norm": self._optimiser.step(step) if has_signal else 0.0,
            "informative_groups": informative,
            "logprob_gap": gap,
            "capped_tokens": capped,
            **({"kl": kl} if self._reference else {}),
            "lr": self._optimiser.lr(step),
            "packed_tokens": sum(len(pack.tokens) for pack in packs),
        }

    def _accumulate(self, pack: Pack, credits: Mapping[Call, Credit]) -> torch.Tensor:
        """Add a pack's gradient. Return its sums of the sampler's gap, the KL and the capped tokens."""
        sampled = torch.tensor([logprob for call in pack.calls for logprob in call.logprobs], device=self._device)
        advantage, share = torch.tensor([credits[c] for c in pack.calls for _ in c.tokens], device=self._device).T
        with torch.no_grad():
            reference = self._reference(pack) if self._reference else None
        with self._scorer.recomputing() if len(pack.tokens) > self._activation_tokens else contextlib.nullcontext():
            logprobs = self._scorer(pack)

        weights = importance_weights(logprobs, sampled, self._settings.importance_cap)
        kl = torch.zeros_like(logprobs) if reference is None else kl_to_reference(logprobs, reference)
        losses = policy_gradient(logprobs, advantage, weights) + self._settings.kl_coef * kl
        if losses.requires_grad:
            (losses * share).sum().backward()
        return torch.stack([(logprobs - sampled).abs(), kl, weights >= self._settings.importance_cap]).detach().sum(1)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return models.trainable(self._model)

    def save(self, checkpoint: Path) -> None:
        self._optimiser.save(checkpoint)

    def restore(self, checkpoint: Path) -> None:
        self._optimiser.restore(checkpoint)

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        # The adapter is first: merging needs a float32 copy of the whole model, and may fail for it.
        savers = {"adapter": models.save_adapter} if models.has_adapter(self._model) else {}
        savers["model"] = models.save_merged
        return {name: partial(save, self._model, self._tokenizer, dtype=torch.float32) for name, save in savers.items()}
