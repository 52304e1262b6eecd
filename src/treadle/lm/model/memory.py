"""Estimates a run's memory from the model's shapes, before any weight is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from treadle.errors import UserError
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import ModelFiles
from treadle.lm.settings import LearnerSettings
from treadle.runtime.machine import ProcessRole

PACK_TOKENS = {"cpu": 5120, "cuda": 16384}  # beyond these, larger passes gain nothing
MIN_PACK_TOKENS = 256
WORKSPACE_BYTES = 400 * 2**20  # chunks of logits and other short-lived tensors


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes."""

    free: int
    total: int
    spare: int  # for the cache or for activations
    fixed: int  # weights and their copies, gradients and the optimiser
    cache_per_token: int
    activations_per_token: int  # 0 without a learner
    remedy: str
    prepacks: bool  # the sampler may hold a second copy of the weights, which is faster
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
        """`server` is the share of the device that an inference server takes, if one samples."""
        model, config, size = (
            files.skeleton(),
            files.config.get_text_config(),
            hardware.dtype.itemsize,
        )
        count, is_cpu = (
            sum(parameter.numel() for parameter in model.parameters()),
            hardware.device.type == "cpu",
        )
        rank = learner and (learner.lora_rank or files.adapter_rank)
        matrices = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
        trained = (
            rank * sum(sum(matrix.shape) for matrix in matrices)
            if rank
            else count
            if learner
            else 0
        )
        taught = (
            sum(parameter.numel() for parameter in teacher.skeleton().parameters())
            if teacher
            else 0
        )
        copies = 1 + bool(
            learner and AdvantageEstimator(learner, 1).needs_values
        )  # a critic is trained like the policy

        # A frozen base that a learner shares stands once. Placement must not decide a deterministic rounding.
        prepacks = (
            is_cpu
            and server is None
            and not (rank and (process_role.learns or process_role.deterministic))
        )

        def fixed_bytes(process_role: ProcessRole) -> int:
            if process_role.samples:  # the weights, their prepacked form, and older versions
                fixed = size * (count * (1 + prepacks) + trained * (process_role.versions - 1))
            else:  # the frozen weights, and the versions that it serves
                fixed = (
                    size * (count + trained * is_cpu * process_role.versions) // process_role.ranks
                )
            if learner and process_role.learns:
                # float32 weights, gradients and AdamW's two moments, and the KL term's reference.
                reference = size * taught or 4 * trained * bool(learner.kl_coef)
                fixed += (16 * trained * copies + reference) // process_role.ranks
                if (
                    size == 2
                ):  # the working copy; on the CPU, an adapter's merged export is in float32 too
                    fixed += trained * size * copies + (count * 2 if rank and is_cpu else 0)
            return fixed

        free, total = hardware.memory()
        spare = (
            free // process_role.neighbours
            - int(total * (server or 0))
            - fixed_bytes(process_role)
            - WORKSPACE_BYTES
        )
        if (
            process_role.deterministic
        ):  # batch sizes follow from it and change the rounding, so only the machine may decide it
            spare = total // 2 - fixed_bytes(ProcessRole(ranks=process_role.ranks))
        cache, activations = _bytes_per_token(config, size)
        remedy = "Choose a smaller model or --dtype bfloat16."
        if learner and not rank:
            remedy = "Train an adapter with --lora-rank 16, or choose a smaller model."
        activations *= bool(learner and process_role.learns)
        base = size * count if process_role.ranks == 1 and (rank or not learner) else 0
        fixed = fixed_bytes(process_role) + WORKSPACE_BYTES
        return cls(free, total, max(0, spare), fixed, cache, activations, remedy, prepacks, base)

    @staticmethod
    def together(plans: Sequence["MemoryPlan"], bases: Sequence[str]) -> list["MemoryPlan"]:
        """Of one process's policies, with the names of their weights. A base that is shared is not prepacked."""
        frozen = [name for name, plan in zip(bases, plans, strict=True) if plan.base]
        shares = [
            plan.base > 0 and frozen.count(name) > 1
            for name, plan in zip(bases, plans, strict=True)
        ]
        fixed = WORKSPACE_BYTES + sum(
            {name: p.base for name, p in zip(bases, plans, strict=True) if p.base}.values()
        )
        for plan, is_shared in zip(plans, shares, strict=True):
            fixed += plan.fixed - WORKSPACE_BYTES - plan.base * (1 + (is_shared and plan.prepacks))
        return [
            replace(
                plan,
                fixed=fixed,
                spare=max(0, plan.spare + plan.fixed - fixed),
                cache_per_token=plan.cache_per_token * len(plans),
                prepacks=plan.prepacks and not is_shared,
            )
            for plan, is_shared in zip(plans, shares, strict=True)
        ]

    @property
    def least(self) -> int:
        return self.fixed + MIN_PACK_TOKENS * self.activations_per_token

    @property
    def cache_tokens(self) -> int:
        """A third of what is spare: growing the cache and gathering from it briefly need more."""
        return max(4096, self.spare // 3 // self.cache_per_token)

    @property
    def activation_tokens(self) -> int:
        """The most tokens whose activations fit. A larger pack recomputes them in its backward pass."""
        return self.spare * 2 // 3 // self.activations_per_token

    def pack_tokens(self, hardware: Hardware) -> int:
        return max(MIN_PACK_TOKENS, min(PACK_TOKENS[hardware.device.type], self.activation_tokens))

    def __str__(self) -> str:
        return f"at least {self.least / 1e9:.1f} GB; {self.free / 1e9:.1f} of {self.total / 1e9:.1f} GB are free"

    def shortage(self) -> str | None:
        """Refuse a run that cannot fit. For one that fits only if other programs give way, return a warning."""
        if self.least > self.total:
            raise UserError(f"Not enough memory: this needs {self}. {self.remedy}")
        if self.least > self.free:
            return f"Memory is short: this needs {self}. Close other programs. Or: {self.remedy}"
        return None


def _bytes_per_token(config: Any, size: int) -> tuple[int, int]:
    """In the sampler's cache, and in the learner's activations."""
    layers, width, heads = (
        config.num_hidden_layers,
        config.hidden_size,
        getattr(config, "num_attention_heads", 1),
    )
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    key_width = key_heads * (getattr(config, "head_dim", None) or width // heads)
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    return 2 * layers * key_width * size, layers * (10 * width * 4 + 4 * inner * size)
