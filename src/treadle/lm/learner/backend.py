"""Runs a model forward and backward over model calls, and steps its optimiser.

The backend owns packing, ranks, precision and the optimiser. It knows nothing of rewards, groups
or advantages: what is learned is up to the loss function that it is given.
"""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from treadle.lm.learner.coarse_weights import CoarseWeights
from treadle.lm.learner.limits import LossScale, PackLimits
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.optimiser import Optimiser
from treadle.lm.learner.packing import ByToken, Pack, by_call, pack_for_ranks
from treadle.lm.learner.precision import WorkingCopy
from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.learner.scoring import score_pack
from treadle.lm.model.loading import Model, trainable
from treadle.lm.model.preparing import make_master_weights
from treadle.lm.trajectory import Call
from treadle.runtime.storage.shards import (
    load_shards,
    local_values,
    read_shard_metadata,
    save_shards,
)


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
# Returns a row for each of a pack's sampled tokens.
RunPack = Callable[[Pack], torch.Tensor]
Result = TypeVar("Result")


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
    moments_on_host: bool = False  # see `optimiser`
    dithers: bool = False  # see `model.rounding`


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
        prepare = partial(make_master_weights, dithers=options.dithers)
        if ranks.size == 1:
            prepare(list(model.parameters()))
            self._working_copy = WorkingCopy(model, options.dtype)
            self._module = wrap(self._working_copy.model)
        else:
            # FSDP2 rounds the weights, so the working copy has nothing to do.
            self._working_copy = WorkingCopy(model, None)
            self._module = ranks.shard(wrap(model), prepare)

        # By name. With several ranks, each holds a shard of every parameter.
        self.parameters = trainable(model) | self._module.added_parameters()
        self._coarse = CoarseWeights(self.parameters) if options.coarse_weights else None
        # These are what the optimiser steps, and what a checkpoint holds.
        self._stepped = self._coarse.exact if self._coarse else self.parameters
        self._optimiser = Optimiser(
            self._stepped,
            momentum=options.momentum,
            weight_decay=options.weight_decay,
            moments_on_host=options.moments_on_host,
        )
        # Ranks could not agree on new packs in the middle of a pass, and those round differently.
        may_shrink = ranks.size == 1 and not torch.are_deterministic_algorithms_enabled()
        self._limits = PackLimits(options.pack_tokens, options.activation_tokens, may_shrink)
        self._loss_scale = LossScale() if options.dtype == torch.float16 else None
        # The passes that the gradient so far came from, so that it can be computed again.
        self._passes: list[tuple[Collection[Call], RunPack]] = []
        self._packed_tokens = 0
        self._running_tokens = 0  # of the latest pack
        self.memory_retries = 0

    @property
    def has_gradient(self) -> bool:
        """Say whether any loss has been added since the last step."""
        return bool(self._passes)

    def sampling_weights(self) -> dict[str, torch.Tensor]:
        """Return the very tensors that passes compute with, by name. The next step changes them."""
        self._working_copy.refresh()
        model = self._working_copy.model
        return {name: weight.detach() for name, weight in trainable(model).items()}

    def forward(self, calls: Collection[Call], *, entropies: bool = False) -> ByToken:
        """Return each call's scores [its tokens, columns], without a gradient."""

        @torch.no_grad()
        def run_pack(pack: Pack) -> torch.Tensor:
            return self._module(pack, entropies=entropies)

        return self._within_memory(partial(self._run_in_packs, calls, run_pack))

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
            loss = output.loss
            if self._loss_scale:
                loss = loss * self._loss_scale.value
            loss.backward()
            return output.token_stats()

        stats = self._within_memory(partial(self._run_in_packs, calls, run_pack))
        if calls:
            self._passes.append((calls, run_pack))
        return stats

    def optim_step(self, lr: float, *, scale: float = 1.0) -> float:
        """Clip `scale` times the gradient, apply it and clear it. Return its norm before clipping.

        A gradient that is not finite is cleared without being applied.
        """
        norm = self._gradient_norm()
        if self._loss_scale:
            while not math.isfinite(norm) and self._loss_scale.back_off():
                self._within_memory(self._compute_gradient_again)
                norm = self._gradient_norm()
            scale /= self._loss_scale.value
            self._loss_scale.note_good_step()
        norm *= scale

        if math.isfinite(norm):
            clip_factor = min(1, self._options.max_grad_norm / (norm + 1e-6))
            for parameter in self._stepped.values():
                local_values(parameter.grad).mul_(scale * clip_factor)
            self._optimiser.step(lr)
            self._after_weights_change()
        self._clear_gradient()
        self._passes = []
        return norm

    def redo_step(self, taken_lr: float, lr: float) -> None:
        """Make the weights what they would be if the last step had had `lr` and not `taken_lr`."""
        self._optimiser.redo_step(taken_lr, lr)
        self._after_weights_change()

    def _gradient_norm(self) -> float:
        if self._coarse:
            self._coarse.take_gradients()
        for parameter in self._stepped.values():
            if parameter.grad is None:
                # No pack used it. Another packing would have given it zeros, and must step alike.
                parameter.grad = torch.zeros_like(parameter)
        return self._ranks.norm([parameter.grad for parameter in self._stepped.values()])

    def _clear_gradient(self) -> None:
        for parameter in (*self._stepped.values(), *self.parameters.values()):
            parameter.grad = None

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
        metadata = {**extra_state, "adam_steps": self._optimiser.steps}
        if self._loss_scale:
            metadata["loss_scale"] = asdict(self._loss_scale)
        save_shards(folder, self._ranks.rank, self._saved_tensors(), metadata)

    def restore(self, folder: Path) -> dict[str, Any]:
        """Load what any number of ranks saved, and return their `extra_state`."""
        metadata = read_shard_metadata(folder)
        self._optimiser.start_at(metadata.pop("adam_steps"))
        loss_scale = metadata.pop("loss_scale", {})
        if self._loss_scale:
            self._loss_scale = LossScale(**loss_scale)
        load_shards(folder, self._saved_tensors())
        self._after_weights_change()
        return metadata

    def _saved_tensors(self) -> dict[str, torch.Tensor]:
        weights = {f"weight/{name}": parameter for name, parameter in self._stepped.items()}
        return {**weights, **self._optimiser.moments()}

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        """Do some passes, and if the memory runs out, do them again in smaller packs.

        A backward pass that fails has added a part of its gradient, so all of that is made anew.
        """
        is_gradient_lost = False
        while True:
            try:
                if is_gradient_lost:
                    self._compute_gradient_again()
                return work()
            except torch.OutOfMemoryError:
                is_gradient_lost = True
            # This waits until the exception is gone, since that holds on to the pass's tensors.
            self._limits.shrink(self._running_tokens)
            self.memory_retries += 1

    def _compute_gradient_again(self) -> None:
        self._clear_gradient()
        for calls, run_pack in self._passes:
            self._run_in_packs(calls, run_pack)

    def _run_in_packs(self, calls: Collection[Call], run_pack: RunPack) -> ByToken:
        """Pack the calls, run this rank's packs, and return all ranks' results, by call."""
        if not calls:
            return {}
        self._working_copy.refresh()
        ranks = self._ranks
        packs = pack_for_ranks(
            calls, self._limits.pack_tokens, ranks.data_size, branching=self._options.branching
        )

        local_results = {}
        for index in range(ranks.data_rank, len(packs), ranks.data_size):
            self._running_tokens = len(packs[index].tokens)
            recomputes = self._running_tokens > self._limits.activation_tokens
            with self._module.recomputing() if recomputes else nullcontext():
                local_results[index] = run_pack(packs[index]).detach()
        self._packed_tokens += sum(len(pack.tokens) for pack in packs)

        results = self._gather(packs, local_results)
        return {call: results[call] for call in calls}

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
        rows = self._ranks.sum_over_packs(torch.cat(parts)).tolist()
        packed_calls = [call for pack in packs for call in pack.calls]
        return by_call(np.array(rows, np.float32), packed_calls)
