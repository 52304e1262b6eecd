"""Estimates a run's memory from the model's shapes, before any weight is loaded."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from treadle.errors import UserError
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.loss import Objective
from treadle.lm.model.compiled.library import why_unusable
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, ModelFiles
from treadle.lm.settings import LearnerSettings
from treadle.runtime.system.machine import ProcessRole

PACK_TOKENS = {"cpu": 5120, "cuda": 16384}  # beyond these, larger passes gain nothing
MIN_PACK_TOKENS = 256
MIN_CACHE_TOKENS = 4096
WORKSPACE_BYTES = 400 * 2**20  # chunks of logits and other short-lived tensors
FLOAT32_BYTES = 4
# A trained parameter has a weight, a gradient and AdamW's two moments, all in float32.
TRAINING_BYTES = 4 * FLOAT32_BYTES


@dataclass(frozen=True)
class MemoryPlan:
    """Divides a device's memory between weights, the KV cache and activations, in bytes."""

    free: int
    total: int
    spare: int  # for the cache or for activations
    fixed: int  # weights and their copies, gradients and the optimiser
    cache_per_token: int
    activations_per_token: int  # 0 without a learner
    remedy: str
    prepacks: bool  # the sampler may hold a second copy of the weights, which is faster
    coarse_weights: bool = False  # the learner keeps exact copies; see `learner.coarse_weights`
    base: int = 0  # the part of `fixed` that policies on the same frozen weights need only once

    @classmethod
    def estimate(
        cls,
        files: ModelFiles,
        hardware: Hardware,
        learner: LearnerSettings | None,
        process_role: ProcessRole,
        server: float | None = None,
        teacher: ModelFiles | None = None,
    ) -> "MemoryPlan":
        """Plan for one process. `server` is the share of the device that a server takes, if any."""
        weights = _WeightMemory(files, hardware, learner, teacher)
        # A frozen base that a learner shares stands only once. A deterministic run's rounding must
        # not depend on placement, so its samplers do without the copy wherever they are.
        keeps_one_base = weights.has_adapter and (process_role.learns or process_role.deterministic)
        is_compiled = why_unusable(hardware.device, hardware.dtype) is None
        gains_by_copy = hardware.device.type == "cpu" and server is None and not is_compiled
        prepacks = gains_by_copy and not keeps_one_base
        fixed = weights.bytes_for(process_role, prepacks) + WORKSPACE_BYTES

        free, total = hardware.memory()
        if process_role.deterministic:
            # Batch sizes follow from this and change the rounding, so only the machine may decide.
            spare = total // 2 - weights.bytes_for(ProcessRole(ranks=process_role.ranks), prepacks)
        else:
            spare = free // process_role.neighbours - fixed
            if server:
                spare -= int(total * server)

        config = files.config.get_text_config()
        itemsize = hardware.dtype.itemsize
        activations_per_token = 0
        if learner and process_role.learns:
            activations_per_token = _activation_bytes_per_token(config, itemsize)

        trains_all_weights = learner is not None and not weights.has_adapter
        remedy = "Choose a smaller model or --dtype bfloat16."
        if trains_all_weights:
            remedy = "Train an adapter with --lora-rank 16, or choose a smaller model."
        base = 0
        if process_role.ranks == 1 and not trains_all_weights:
            base = itemsize * weights.parameters

        return cls(
            free=free,
            total=total,
            spare=max(0, spare),
            fixed=fixed,
            cache_per_token=_cache_bytes_per_token(config, itemsize),
            activations_per_token=activations_per_token,
            remedy=remedy,
            prepacks=prepacks,
            coarse_weights=weights.are_coarse(process_role),
            base=base,
        )

    @staticmethod
    def together(plans: Sequence["MemoryPlan"], bases: Sequence[str]) -> list["MemoryPlan"]:
        """Revise the plans of one process's policies, given the names of their bases.

        A frozen base that several share counts once, and is not prepacked.
        """
        named_plans = list(zip(bases, plans, strict=True))
        frozen_bytes = {name: plan.base for name, plan in named_plans if plan.base}
        users = Counter(name for name, plan in named_plans if plan.base)

        fixed = WORKSPACE_BYTES + sum(frozen_bytes.values())
        still_prepacks = []
        for name, plan in named_plans:
            is_shared = plan.base > 0 and users[name] > 1
            fixed += plan.fixed - WORKSPACE_BYTES - plan.base
            if is_shared and plan.prepacks:
                fixed -= plan.base
            still_prepacks.append(plan.prepacks and not is_shared)

        return [
            replace(
                plan,
                fixed=fixed,
                spare=max(0, plan.spare + plan.fixed - fixed),
                cache_per_token=plan.cache_per_token * len(plans),
                prepacks=prepacks,
            )
            for plan, prepacks in zip(plans, still_prepacks, strict=True)
        ]

    @property
    def least(self) -> int:
        """Return the bytes without which the process cannot run."""
        return self.fixed + MIN_PACK_TOKENS * self.activations_per_token

    @property
    def cache_tokens(self) -> int:
        """Return the tokens that fit a third of the spare memory.

        Growing the cache and gathering from it briefly need more.
        """
        return max(MIN_CACHE_TOKENS, self.spare // 3 // self.cache_per_token)

    @property
    def activation_tokens(self) -> int:
        """Return the most tokens whose activations fit. A larger pack has to recompute them."""
        return self.spare * 2 // 3 // self.activations_per_token

    def pack_tokens(self, hardware: Hardware) -> int:
        """Return how many tokens the learner should put into one pass."""
        return max(MIN_PACK_TOKENS, min(PACK_TOKENS[hardware.device.type], self.activation_tokens))

    def __str__(self) -> str:
        return (
            f"at least {self.least / 1e9:.1f} GB; "
            f"{self.free / 1e9:.1f} of {self.total / 1e9:.1f} GB are free"
        )

    def shortage(self) -> str | None:
        """Refuse a run that cannot fit. Return a warning if it fits only when others give way."""
        if self.least > self.total:
            raise UserError(f"Not enough memory: this needs {self}. {self.remedy}")
        if self.least > self.free:
            return f"Memory is short: this needs {self}. Close other programs. Or: {self.remedy}"
        return None


class _WeightMemory:
    """Counts the bytes of a model's weights, their copies, and the optimiser's state."""

    def __init__(
        self,
        files: ModelFiles,
        hardware: Hardware,
        learner: LearnerSettings | None,
        teacher: ModelFiles | None,
    ) -> None:
        model = files.skeleton()
        self._learner = learner
        self._itemsize = hardware.dtype.itemsize
        self._is_cpu = hardware.device.type == "cpu"
        self.parameters = _count_parameters(model)
        self.has_adapter = False
        self._trained = 0
        if learner:
            rank = learner.lora_rank or files.adapter_rank
            self.has_adapter = rank > 0
            self._trained = _count_trained_parameters(model, rank)
        self._teacher_parameters = 0
        if teacher:
            self._teacher_parameters = _count_parameters(teacher.skeleton())

    def bytes_for(self, role: ProcessRole, prepacks: bool) -> int:
        """Return the bytes that a process in this role holds throughout a run."""
        if role.samples:
            older_versions = self._trained * (role.versions - 1)
            count = self.parameters + older_versions
            if prepacks:
                count += self.parameters
            total = self._itemsize * count
        else:
            count = self.parameters
            if self._is_cpu:
                # The versions that it serves are in main memory.
                count += self._trained * role.versions
            total = self._itemsize * count // role.ranks
        if self._learner and role.learns:
            total += self._learner_bytes(self._learner, role.ranks)
        if self.are_coarse(role):
            total += FLOAT32_BYTES * self._trained // role.ranks
        return total

    def are_coarse(self, role: ProcessRole) -> bool:
        """Return whether this is a learner that would send whole float32 models to its workers.

        A deterministic run must learn the same in one process, where nothing is sent.
        """
        sends_weights = role.learns and not role.samples and not role.deterministic
        return sends_weights and self._itemsize == FLOAT32_BYTES and not self.has_adapter

    def _learner_bytes(self, learner: LearnerSettings, ranks: int) -> int:
        trained = self._trained
        if AdvantageEstimator(learner, 1).needs_values:
            # A critic is trained like the policy.
            trained *= 2

        reference_bytes = 0
        if self._teacher_parameters:
            reference_bytes = self._itemsize * self._teacher_parameters
        elif Objective(learner).needs_reference:
            reference_bytes = FLOAT32_BYTES * self._trained
        total = (TRAINING_BYTES * trained + reference_bytes) // ranks

        if self._itemsize < FLOAT32_BYTES:
            working_copy_bytes = self._itemsize * trained
            total += working_copy_bytes
            if self.has_adapter and self._is_cpu:
                # An adapter's export is merged in float32, in main memory.
                total += (FLOAT32_BYTES - self._itemsize) * self.parameters
        return total


def _count_parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _count_trained_parameters(model: Model, lora_rank: int) -> int:
    if not lora_rank:
        return _count_parameters(model)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return lora_rank * sum(sum(layer.weight.shape) for layer in layers)


def _cache_bytes_per_token(config: Any, itemsize: int) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    # Each layer keeps a key and a value.
    return 2 * config.num_hidden_layers * key_heads * head_dim * itemsize


def _activation_bytes_per_token(config: Any, itemsize: int) -> int:
    width = config.hidden_size
    mlp_width = getattr(config, "intermediate_size", None)
    if not isinstance(mlp_width, int):
        mlp_width = 4 * width
    return config.num_hidden_layers * (10 * width * FLOAT32_BYTES + 4 * mlp_width * itemsize)
