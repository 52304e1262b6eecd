"""Runs a model forward and backward over model calls, and steps its optimiser.

The backend owns packing, ranks, precision and the optimiser. It knows nothing of rewards, groups
or advantages: what is learned is up to the loss function that it is given.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from treadle.errors import RunFailed
from treadle.lm.learner.coarse_weights import CoarseWeights
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.packing import ByToken, Pack, by_call, pack_for_ranks
from treadle.lm.learner.precision import WorkingCopy
from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.learner.scoring import score_pack
from treadle.lm.model.loading import Model, trainable
from treadle.lm.trajectory import Call
from treadle.runtime.storage.shards import (
    load_shards,
    local_shard,
    read_shard_metadata,
    save_shards,
)

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
SECOND_BETA = 0.999


class ForwardOutput(NamedTuple):
    """The forward pass over one pack. It has a row for each sampled token of each call, in turn."""

    # They may include a filler: a dummy call that gives every rank equally many packs. It must get
    # no loss.
    calls: list[Call]
    # float32 [tokens, columns], with a gradient. The columns are those of `LogprobModel`.
    scores: torch.Tensor
    # The same from the reference model, if there is one, without a gradient.
    reference_scores: torch.Tensor | None = None
    # The loss's inputs about tokens that were not sampled, by name. See `scoring`.
    other_tokens: Mapping[str, torch.Tensor] = MappingProxyType({})


class LossOutput(NamedTuple):
    """What a loss function makes of one pack."""

    # A scalar. Packs' gradients are added up, so it is a sum over the tokens, and not a mean.
    loss: torch.Tensor
    # Returns float32 [tokens, any columns] for the caller. It runs after the backward pass.
    token_stats: Callable[[], torch.Tensor]


LossFn = Callable[[ForwardOutput], LossOutput]


@dataclass(frozen=True)
class BackendOptions:
    """How a backend packs calls, and how it steps."""

    pack_tokens: int  # the budget of one forward pass
    activation_tokens: int  # a larger pack recomputes its activations in the backward pass
    branching: bool  # every model that sees a pack can take it as a tree
    dtype: torch.dtype  # of the computation; trained weights and their gradients are float32
    weight_decay: float
    max_grad_norm: float
    momentum: float = 0.9  # AdamW's first beta
    coarse_weights: bool = False  # see `coarse_weights`


class TrainingBackend:
    """Trains one model with AdamW. Every rank calls each method, with the same arguments."""

    def __init__(
        self,
        model: Model,
        wrap: Callable[[Model], LogprobModel],
        ranks: ShardingRanks,
        options: BackendOptions,
        reference: LogprobModel | None = None,
    ) -> None:
        """`wrap` makes the module that scores packs. A frozen `reference` sees the same packs."""
        self._ranks = ranks
        self._options = options
        self._reference = reference
        self.has_reference = reference is not None
        # With several ranks FSDP2 rounds the weights, so the working copy has nothing to do.
        working_dtype = options.dtype if ranks.size == 1 else None
        self._working_copy = WorkingCopy(model, working_dtype)
        self._module = ranks.shard(wrap(self._working_copy.model))

        # By name. With several ranks, each holds a shard of every parameter.
        self.parameters = trainable(model) | self._module.added_parameters()
        self._coarse = CoarseWeights(self.parameters) if options.coarse_weights else None
        # These are what the optimiser steps, and what a checkpoint holds.
        self._stepped = self._coarse.exact if self._coarse else self.parameters
        matrices = [parameter for parameter in self._stepped.values() if parameter.ndim > 1]
        vectors = [parameter for parameter in self._stepped.values() if parameter.ndim <= 1]
        parameter_groups = [
            {"params": matrices, "weight_decay": options.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        betas = (options.momentum, SECOND_BETA)
        self._optimiser = torch.optim.AdamW(parameter_groups, betas=betas, fused=True)
        self.has_gradient = False
        self._packed_tokens = 0

    def forward(self, calls: Collection[Call], *, entropies: bool = False) -> ByToken:
        """Return each call's scores [its tokens, columns], without a gradient."""

        @torch.no_grad()
        def run_pack(pack: Pack) -> torch.Tensor:
            return self._module(pack, entropies=entropies)

        return self._run_in_packs(calls, run_pack)

    def forward_backward(
        self,
        calls: Collection[Call],
        loss_fn: LossFn,
        *,
        entropies: bool = False,
        loss_inputs: Collection[str] = (),
    ) -> ByToken:
        """Add the loss's gradient to the one so far, and return each call's token statistics.

        `loss_fn` is called once for each of this rank's packs. No call is split between packs.
        """

        @torch.enable_grad()
        def run_pack(pack: Pack) -> torch.Tensor:
            scores = score_pack(
                pack, self._module, self._reference, entropies=entropies, loss_inputs=loss_inputs
            )
            output = loss_fn(ForwardOutput(pack.calls, *scores))
            output.loss.backward()
            self.has_gradient = True
            return output.token_stats()

        return self._run_in_packs(calls, run_pack)

    def optim_step(self, lr: float, *, scale: float = 1.0) -> float:
        """Clip `scale` times the gradient, apply it and clear it. Return its norm before clipping.

        A gradient that is not finite is cleared without being applied.
        """
        if self._coarse:
            self._coarse.take_gradients()
        gradients = []
        for parameter in self._stepped.values():
            if parameter.grad is None:
                # No pack used it. Another packing would have given it zeros, and must step alike.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(local_shard(parameter.grad).values)
        local_norm = nn.utils.get_total_norm(gradients).double()
        norm = scale * math.sqrt(self._ranks.all_reduce_sum(local_norm.square()))

        if math.isfinite(norm):
            clip_factor = min(1, self._options.max_grad_norm / (norm + 1e-6))
            for gradient in gradients:
                gradient.mul_(scale * clip_factor)
            for group in self._optimiser.param_groups:
                group["lr"] = lr
            self._optimiser.step()
            self._after_weights_change()
        self._optimiser.zero_grad()
        self.has_gradient = False
        return norm

    @torch.no_grad()
    def redo_step(self, taken_lr: float, lr: float) -> None:
        """Make the weights what they would be if the last step had had `lr` and not `taken_lr`.

        AdamW's direction follows from its moments, which it still has. So no copy of the old
        weights is needed.
        """
        for group in self._optimiser.param_groups:
            first_beta, second_beta = group["betas"]
            decay = (1 - lr * group["weight_decay"]) / (1 - taken_lr * group["weight_decay"])
            for parameter in group["params"]:
                state = self._optimiser.state[parameter]
                steps = int(state["step"])
                mean, mean_square = (local_shard(state[name]).values for name in ADAM_MOMENTS)
                denominator = (mean_square / (1 - second_beta**steps)).sqrt_().add_(group["eps"])
                taken_back = (decay * taken_lr - lr) / (1 - first_beta**steps)
                weights = local_shard(parameter).values
                weights.mul_(decay).addcdiv_(mean, denominator, value=taken_back)
        self._after_weights_change()

    def _after_weights_change(self) -> None:
        if self._coarse:
            self._coarse.follow()

    def take_packed_tokens(self) -> int:
        """Return the number of tokens that all ranks have run since this was last called."""
        count = self._packed_tokens
        self._packed_tokens = 0
        return count

    def save(self, folder: Path, extra_state: Mapping[str, Any]) -> None:
        """Write this rank's weights and AdamW's state, along with the caller's JSON values."""
        adam_steps = max(
            (int(state["step"]) for state in self._optimiser.state.values()), default=0
        )
        metadata = {**extra_state, "adam_steps": adam_steps}
        save_shards(folder, self._ranks.rank, self._saved_tensors(), metadata)

    def restore(self, folder: Path) -> dict[str, Any]:
        """Load what any number of ranks saved, and return their `extra_state`."""
        metadata = read_shard_metadata(folder)
        adam_steps = metadata.pop("adam_steps")
        self._optimiser.state.clear()
        if adam_steps:
            # AdamW makes its state in its first step, so there is nothing yet to load into.
            for parameter in self._stepped.values():
                state = {moment: torch.zeros_like(parameter) for moment in ADAM_MOMENTS}
                state["step"] = torch.tensor(float(adam_steps), device=parameter.device)
                self._optimiser.state[parameter] = state
        load_shards(folder, self._saved_tensors())
        self._after_weights_change()
        return metadata

    def _saved_tensors(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for name, parameter in self._stepped.items():
            tensors[f"weight/{name}"] = parameter
        for name, parameter in self._stepped.items():
            state = self._optimiser.state.get(parameter)
            if state:
                tensors |= {f"{moment}/{name}": state[moment] for moment in ADAM_MOMENTS}
        return tensors

    def _run_in_packs(
        self, calls: Collection[Call], run_pack: Callable[[Pack], torch.Tensor]
    ) -> ByToken:
        """Pack the calls, run this rank's packs, and return all ranks' results, by call."""
        if not calls:
            return {}
        self._working_copy.refresh()
        packs = pack_for_ranks(
            calls, self._options.pack_tokens, self._ranks.size, branching=self._options.branching
        )
        self._packed_tokens += sum(len(pack.tokens) for pack in packs)

        local_results = {}
        for index in range(self._ranks.rank, len(packs), self._ranks.size):
            with self._within_memory(packs[index]):
                local_results[index] = run_pack(packs[index]).detach()

        results = self._gather(packs, local_results)
        return {call: results[call] for call in calls}

    @contextmanager
    def _within_memory(self, pack: Pack) -> Iterator[None]:
        """Recompute a large pack's activations, and say what to do if memory runs out anyway."""
        size = len(pack.tokens)
        with ExitStack() as stack:
            if size > self._options.activation_tokens:
                stack.enter_context(self._module.recomputing())
            try:
                yield
            except torch.OutOfMemoryError:
                raise RunFailed(
                    f"Out of memory while learning from {size} tokens at once. "
                    "Lower pack_tokens or max_tokens, or train an adapter with --lora-rank."
                ) from None

    def _gather(self, packs: list[Pack], local_results: Mapping[int, torch.Tensor]) -> ByToken:
        """Give every rank all packs' results, with one exchange and one wait for the device."""
        # Each rank has zeros for the others' packs, so a sum over the ranks fills in every row.
        example = next(iter(local_results.values()))
        parts = []
        for index, pack in enumerate(packs):
            if index in local_results:
                parts.append(local_results[index])
            else:
                parts.append(example.new_zeros(len(pack.rows), example.shape[1]))
        rows = self._ranks.all_reduce_sum(torch.cat(parts)).tolist()
        packed_calls = [call for pack in packs for call in pack.calls]
        return by_call(np.array(rows, np.float32), packed_calls)
