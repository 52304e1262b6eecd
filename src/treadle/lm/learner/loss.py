"""The loss of a language model: `Objective.compute_loss` adds up its terms.

Its terms are chosen by the settings `loss`, `correction` and `kl_estimator`, from the tables in
`treadle.algorithms.losses` and `treadle.algorithms.corrections`. That is where to add one. By
default they are `losses.clip` and `corrections.truncate`, with no KL term.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.algorithms.corrections import CORRECTIONS
from treadle.algorithms.losses import KL_ESTIMATORS, LOSSES, ratio
from treadle.lm.learner.backend import ForwardOutput, LossOutput
from treadle.lm.learner.logprob_model import ENTROPY, LOGPROB
from treadle.lm.learner.scoring import ANCHOR_INPUTS, CANDIDATE_INPUTS
from treadle.lm.methods import Method
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call
from treadle.runtime.system.machine import to_device

# What a correction can ask for, what a loss can, and what a KL estimator can.
INPUTS = ("logprobs", "old_logprobs", "sampler_logprobs", "advantages", "sequences")
LOSS_INPUTS = (*INPUTS, "sampler_ratios", *CANDIDATE_INPUTS, *ANCHOR_INPUTS)
KL_INPUTS = (*INPUTS, "reference_logprobs")

# A token counts as capped where the learner finds it over twice as likely as the sampler did.
# This is only for a metric, and does not follow the correction's own `cap`.
CAPPED_LOG_RATIO = math.log(2)


class LossInputs(NamedTuple):
    """The loss's inputs for one model call."""

    advantages: np.ndarray  # [its tokens]
    weight: float  # of each of its tokens in the batch's sum
    is_supervised: bool = False
    # [its tokens]. None if the weights have not changed since the batch began.
    old_logprobs: np.ndarray | None = None


class TokenStats(NamedTuple):
    """What the loss reports of each token. Each field is a column of the backend's result."""

    logprob: np.ndarray
    kl: np.ndarray
    is_capped: np.ndarray
    is_clipped: np.ndarray
    # The first term that was not finite: 1 for the correction, 2 for the loss and 3 for the KL
    # estimator. It is 0 if all were finite, or if the model's own log-probability was not.
    fault: np.ndarray


class _Tokens(NamedTuple):
    """The tokens of one pack that have a loss. Every field is [tokens]."""

    rows: torch.Tensor  # in the pack's scores
    logprobs: torch.Tensor  # without a gradient
    old_logprobs: torch.Tensor
    sampler_logprobs: torch.Tensor
    advantages: torch.Tensor
    sequences: torch.Tensor
    weights: torch.Tensor
    is_supervised: torch.Tensor


class _Columns(NamedTuple):
    """The rows of the table that takes the loss's inputs to the device in one copy."""

    advantages: Any
    weights: Any
    is_supervised: Any
    has_old: Any
    old_logprobs: Any
    has_sampler: Any
    sampler_logprobs: Any


class _Term(NamedTuple):
    """One term of the loss. Its values and its `logprobs` are [tokens]."""

    values: torch.Tensor
    # The term's own copy. After the backward pass, its `grad` is the term's part of the gradient.
    logprobs: torch.Tensor
    # The same for any other tokens' log-probabilities. Each is [tokens, width].
    other_logprobs: list[torch.Tensor]

    def gradient(self) -> torch.Tensor:
        """Return the whole loss's gradient at the log-probabilities, through this term alone."""
        return _gradient_at(self.logprobs)

    def is_finite(self) -> torch.Tensor:
        """Return for each token whether both its value and its gradient are finite."""
        total = self.values.detach().float() + self.gradient()
        for logprobs in self.other_logprobs:
            total = total + _gradient_at(logprobs).sum(1)
        return total.isfinite()


class Objective:
    """The loss that the settings describe."""

    def __init__(self, settings: LearnerSettings) -> None:
        choose = partial(Method.choose, options=settings.method_options)
        self.loss = choose("loss", settings.loss, LOSSES, LOSS_INPUTS)
        # A correction on top of such a loss would count the sampler's lag twice.
        self.loss_corrects_lag = "sampler_ratios" in self.loss.inputs
        correction = "none" if self.loss_corrects_lag else settings.correction
        self.correction = choose("correction", correction, CORRECTIONS, INPUTS)
        self.kl = choose("kl_estimator", settings.kl_estimator, KL_ESTIMATORS, KL_INPUTS)
        self.needs_candidates = not self.loss.inputs.isdisjoint(CANDIDATE_INPUTS)
        needs_anchors = not self.loss.inputs.isdisjoint(ANCHOR_INPUTS)
        self.needs_reference = settings.kl_coef > 0 or needs_anchors
        self._kl_coef = settings.kl_coef
        self._entropy_coef = settings.entropy_coef
        self.needs_entropies = settings.entropy_coef > 0
        # A built-in loss has no gradient without an advantage, so such a call can skip the model.
        has_other_terms = settings.kl_coef > 0 or self.needs_entropies
        self.needs_every_call = has_other_terms or not self.loss.is_built_in

    def compute_loss(self, inputs: Mapping[Call, LossInputs], output: ForwardOutput) -> LossOutput:
        """Return the weighted sum of a pack's token losses. The learner divides it later."""
        tokens = _trained_tokens(inputs, output)
        if tokens is None:
            return _no_loss(output.scores)
        scores = output.scores.index_select(0, tokens.rows)
        logprobs = scores[:, LOGPROB]
        offered = {name: getattr(tokens, name) for name in INPUTS}
        if self.loss_corrects_lag:
            offered["sampler_ratios"] = ratio(tokens.logprobs - tokens.sampler_logprobs)
        for name, table in output.other_tokens.items():
            offered[name] = table.index_select(0, tokens.rows)

        # The importance weight makes up for a sampler whose probabilities are not the learner's.
        importance_weights = _call_by_token(self.correction, offered).detach()
        policy_loss = _evaluate(self.loss, logprobs, offered)
        token_losses = importance_weights * policy_loss.values

        kl = None
        if output.reference_scores is not None:
            reference_scores = output.reference_scores.index_select(0, tokens.rows)
            offered["reference_logprobs"] = reference_scores[:, LOGPROB]
            kl = _evaluate(self.kl, logprobs, offered)
            token_losses = token_losses + self._kl_coef * kl.values

        if self.needs_entropies:
            token_losses = token_losses - self._entropy_coef * scores[:, ENTROPY]

        # A demonstration is imitated instead: its loss is the cross-entropy, times its advantage.
        token_losses = torch.where(
            tokens.is_supervised, -tokens.advantages * logprobs, token_losses
        )
        loss = (tokens.weights * token_losses).sum()

        token_stats = partial(_token_stats, output, tokens, importance_weights, policy_loss, kl)
        return LossOutput(loss, token_stats)

    def check(self, stats: TokenStats) -> None:
        """Raise RunFailed, naming the function, if a term was not finite for some token.

        Where the model's own numbers are not finite, the optimiser skips the step instead.
        """
        for fault, method in enumerate((self.correction, self.loss, self.kl), start=1):
            count = np.count_nonzero(stats.fault == fault)
            if count:
                raise method.fault(
                    "gave a value or a gradient that is not finite, "
                    f"for {count} of {len(stats.fault)} tokens. "
                    "Look for a division, a logarithm or an exponential in it."
                )


def one_for_each(method: Method, result: Any, count: int, unit: str) -> torch.Tensor:
    """Return a function's `result` if it is a tensor [count], and otherwise raise RunFailed."""
    if not isinstance(result, torch.Tensor):
        returned = f"a {type(result).__name__}"
    elif result.shape != (count,):
        returned = f"the shape {list(result.shape)}"
    else:
        return result
    raise method.fault(
        f"must return a tensor with one value for each {unit}, here [{count}], "
        f"and returned {returned}."
    )


def _call_by_token(method: Method, offered: dict[str, torch.Tensor]) -> torch.Tensor:
    return one_for_each(method, method(offered), len(offered["logprobs"]), "token")


def _evaluate(method: Method, logprobs: torch.Tensor, offered: dict[str, torch.Tensor]) -> _Term:
    """Call a term's function on a copy of `logprobs`, which will keep the term's gradient."""
    logprobs = logprobs.clone()
    logprobs.retain_grad()
    other_logprobs = [offered[name] for name in method.inputs if offered[name].requires_grad]
    for table in other_logprobs:
        table.retain_grad()
    values = _call_by_token(method, offered | {"logprobs": logprobs})
    if not values.requires_grad:
        raise method.fault("has no gradient. It must depend on logprobs, without detach().")
    return _Term(values, logprobs, other_logprobs)


def _gradient_at(values: torch.Tensor) -> torch.Tensor:
    """Return the gradient that a tensor has kept, or zeros if the loss does not depend on it."""
    if values.grad is None:
        return torch.zeros_like(values)
    return values.grad


def _no_loss(scores: torch.Tensor) -> LossOutput:
    """Return a loss of zero that still has a backward pass, because the other ranks wait for it."""
    token_stats = partial(scores.new_zeros, len(scores), len(TokenStats._fields))
    return LossOutput((0 * scores).sum(), token_stats)


def _trained_tokens(inputs: Mapping[Call, LossInputs], output: ForwardOutput) -> _Tokens | None:
    """Lay the inputs out by token, on the device. Forced tokens and fillers are left out."""
    rows: list[np.ndarray] = []
    columns: list[np.ndarray] = []
    first_row = 0
    for call in output.calls:
        chosen = np.flatnonzero(call.chosen)
        if call in inputs and len(chosen):
            rows.append(first_row + chosen)
            columns.append(_columns_of(call, inputs[call])[:, chosen])
        first_row += len(call.tokens)
    if not rows:
        return None

    # Arrays are stacked, so that a pack takes two copies to the device.
    device = output.scores.device
    sequence_numbers = np.repeat(range(len(rows)), [len(call_rows) for call_rows in rows])
    trained_rows, sequences = to_device(np.stack([np.concatenate(rows), sequence_numbers]), device)
    table = to_device(np.concatenate(columns, axis=1, dtype=np.float32), device)
    column = _Columns(*table)

    logprobs = output.scores.detach().index_select(0, trained_rows)[:, LOGPROB]
    # Until the optimiser has stepped, the old policy is the present one.
    old_logprobs = torch.where(column.has_old.bool(), column.old_logprobs, logprobs)
    # A call without a sampler's log-probabilities counts as the learner's own.
    sampler_logprobs = torch.where(column.has_sampler.bool(), column.sampler_logprobs, old_logprobs)
    return _Tokens(
        rows=trained_rows,
        logprobs=logprobs,
        old_logprobs=old_logprobs,
        sampler_logprobs=sampler_logprobs,
        advantages=column.advantages,
        sequences=sequences,
        weights=column.weights,
        is_supervised=column.is_supervised.bool(),
    )


def _columns_of(call: Call, inputs: LossInputs) -> np.ndarray:
    """Return a call's part of the table: [columns, its tokens]."""
    has_old = inputs.old_logprobs is not None
    has_sampler = bool(call.logprobs) and not inputs.is_supervised
    columns = _Columns(
        advantages=inputs.advantages,
        weights=inputs.weight,
        is_supervised=inputs.is_supervised,
        has_old=has_old,
        old_logprobs=inputs.old_logprobs if has_old else 0.0,
        has_sampler=has_sampler,
        sampler_logprobs=call.logprobs if has_sampler else 0.0,
    )
    return np.stack(np.broadcast_arrays(*columns))


@torch.no_grad()
def _token_stats(
    output: ForwardOutput,
    tokens: _Tokens,
    importance_weights: torch.Tensor,
    policy_loss: _Term,
    kl: _Term | None,
) -> torch.Tensor:
    """Return `TokenStats` as [the pack's tokens, columns], with zeros where there was no loss."""
    is_far = tokens.old_logprobs - tokens.sampler_logprobs > CAPPED_LOG_RATIO
    is_capped = (importance_weights == 0) | is_far
    # Whatever the loss, a token was clipped if it had something to learn and got no gradient.
    has_signal = tokens.advantages * importance_weights != 0
    is_clipped = has_signal & (policy_loss.gradient() == 0)

    are_finite = [
        tokens.logprobs.isfinite(),
        importance_weights.isfinite(),
        policy_loss.is_finite(),
    ]
    kl_values = torch.zeros_like(tokens.logprobs)
    if kl is not None:
        kl_values = kl.values
        are_finite.append(kl.is_finite())
    # Of equal values argmax gives the first, which is 0 where all are finite.
    fault = (~torch.stack(are_finite)).int().argmax(0)

    columns = [tokens.logprobs, kl_values, is_capped, is_clipped, fault]
    stats = torch.stack([column.float() for column in columns], 1)
    return stats.new_zeros(len(output.scores), len(columns)).index_copy_(0, tokens.rows, stats)
