"""Puts a token's loss together from its parts, and differentiates it as far as the log-probabilities."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.algorithms.corrections import CORRECTIONS
from treadle.algorithms.losses import KL_ESTIMATORS, LOSSES
from treadle.lm.methods import Method
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call
from treadle.runtime.machine import to_device

INPUTS = ("logprobs", "old_logprobs", "sampler_logprobs", "advantages", "sequences")
KL_INPUTS = (*INPUTS, "reference_logprobs")


class LossInputs(NamedTuple):
    """What one call is to teach."""

    advantages: np.ndarray  # [its tokens]
    weight: float  # in the batch's sum
    is_supervised: bool = False
    old_logprobs: np.ndarray | None = None  # only if the batch has several optimiser steps


class TokenStats(NamedTuple):
    """The columns that `Objective.backward` returns."""

    logprob: np.ndarray
    kl: np.ndarray
    is_capped: np.ndarray
    is_clipped: np.ndarray
    fault: np.ndarray  # 0, or the number of the first part that was not finite


def one_for_each(method: Method, result: Any, count: int, what: str) -> torch.Tensor:
    if not isinstance(result, torch.Tensor) or result.shape != (count,):
        got = (
            f"the shape {list(result.shape)}"
            if isinstance(result, torch.Tensor)
            else f"a {type(result).__name__}"
        )
        raise method.fault(
            f"must return a tensor with one value for each {what}, here [{count}], and returned {got}."
        )
    return result


class Objective:
    def __init__(self, settings: LearnerSettings) -> None:
        options = settings.method_options
        self.loss = Method.choose("loss", settings.loss, LOSSES, INPUTS, options)
        self.correction = Method.choose(
            "correction", settings.correction, CORRECTIONS, INPUTS, options
        )
        self.kl = Method.choose(
            "kl_estimator", settings.kl_estimator, KL_ESTIMATORS, KL_INPUTS, options
        )
        self._kl_coef, self._entropy_coef = settings.kl_coef, settings.entropy_coef
        self.needs_entropies = bool(settings.entropy_coef)
        # Otherwise a call without an advantage needs no forward pass.
        self.needs_every_call = (
            bool(settings.kl_coef or settings.entropy_coef) or not self.loss.is_built_in
        )

    def backward(
        self,
        calls: Sequence[Call],
        lessons: Mapping[Call, LossInputs],
        scores: torch.Tensor,
        reference: torch.Tensor | None,
    ) -> torch.Tensor:
        """`scores` is a scorer's result for the calls. Returns what was `TokenStats`, for each of their tokens."""
        observed = scores.new_zeros(len(scores), len(TokenStats._fields))
        is_trained = np.concatenate([np.array(call.chosen) & (call in lessons) for call in calls])
        if not is_trained.any():  # a filler, for which the other ranks wait
            scores.backward(torch.zeros_like(scores))
            return observed
        taught = [call for call in calls if call in lessons]
        table = np.concatenate([_table(call, lessons[call]) for call in taught], dtype=np.float32)
        sampled, advantages, weights, is_supervised, old = to_device(table, scores.device).T
        owners = np.repeat(range(len(calls)), [len(call.tokens) for call in calls])[is_trained]
        numbers = np.unique(owners, return_inverse=True)[1]
        places, sequences = to_device(
            np.stack([np.flatnonzero(is_trained), numbers]), scores.device
        )

        trained, is_sampled = scores.index_select(0, places), is_supervised == 0
        now = trained[:, 0].detach()
        old = torch.where(
            old.isnan(), now, old
        )  # in a batch's only optimiser step they are the same
        sampled = torch.where(is_sampled, torch.where(sampled.isnan(), old, sampled), now)
        inputs = dict(zip(INPUTS, (now, old, sampled, advantages, sequences), strict=True))
        corrections = one_for_each(
            self.correction, self.correction(inputs), len(now), "token"
        ).detach()
        losses, slopes = _differentiated(self.loss, inputs, corrections * weights * is_sampled)
        kl = pull = torch.zeros_like(now)
        if reference is not None:
            inputs["reference_logprobs"] = reference.index_select(0, places)[:, 0]
            kl, pull = _differentiated(self.kl, inputs, self._kl_coef * weights * is_sampled)
        # By the log-probability, and by the entropy if the scores have that column.
        gradients = [
            slopes + pull - is_supervised * weights,
            -self._entropy_coef * weights * is_sampled,
        ]
        trained.backward(torch.stack(gradients[: trained.shape[1]], 1))

        are_bad = ~torch.stack([now, corrections.float(), losses + slopes, kl + pull]).isfinite()
        is_capped = (corrections == 0) | (old - sampled > math.log(2))
        is_clipped = (slopes == 0) & (advantages * corrections != 0)
        seen = [now, kl, is_capped, is_clipped, are_bad.int().argmax(0)]
        return observed.index_copy_(0, places, torch.stack([column.float() for column in seen], 1))

    def check(self, observed: TokenStats) -> None:
        """Where the model's own numbers are not finite, the optimiser skips the step instead."""
        for number, method in enumerate((self.correction, self.loss, self.kl), 1):
            if count := np.count_nonzero(observed.fault == number):
                raise method.fault(
                    f"gave a value or a gradient that is not finite, for {count} of {len(observed.fault)} tokens. "
                    "Look for a division, a logarithm or an exponential in it."
                )


def _differentiated(
    method: Method, inputs: dict[str, torch.Tensor], weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's value, and the gradient of their weighted sum."""
    logprobs = inputs["logprobs"].clone().requires_grad_()
    values = one_for_each(method, method(inputs | {"logprobs": logprobs}), len(logprobs), "token")
    if not values.requires_grad:
        raise method.fault("has no gradient. It must depend on logprobs, without detach().")
    return values.detach().float(), torch.autograd.grad(values, logprobs, weights.to(values.dtype))[
        0
    ]


def _table(call: Call, lesson: LossInputs) -> np.ndarray:
    old = np.nan if lesson.old_logprobs is None else lesson.old_logprobs
    sampled = np.array(
        call.logprobs or np.nan
    )  # a foreign call without them counts as the learner's own
    columns = np.broadcast_arrays(
        sampled, lesson.advantages, lesson.weight, lesson.is_supervised, old
    )
    return np.stack(columns, 1)[call.chosen]
