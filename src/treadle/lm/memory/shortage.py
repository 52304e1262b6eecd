"""Says whether a plan fits its machine, and if not, names the least change that makes it fit."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from treadle.errors import UserError
from treadle.lm.memory.needs import Needs
from treadle.lm.memory.plan import MIN_PACK_TOKENS, MemoryPlan
from treadle.lm.model.hardware import small_dtype
from treadle.runtime.system.machine import ProcessRole, main_memory

SUGGESTED_RANK = 16


def check_memory(plan: MemoryPlan) -> str | None:
    """Refuse a run that cannot fit. Return a warning if it fits only when others give way.

    It is also only a warning if all but long episodes fit, since replies may well be shorter.
    """
    needs = plan.needs
    if plan.least <= plan.free:
        return _check_host(plan)

    facts = (
        f"this needs at least {gigabytes(plan.least)}; "
        f"{plan.free / 1e9:.1f} of {gigabytes(plan.total)} are free"
    )
    remedy = "Choose smaller models, or let policies share a base with --lora-rank 16."
    if plan.caches == 1:
        remedy = _remedy(needs, plan.server_bytes)
    with_short_episodes = replace(plan, needs=replace(needs, longest=MIN_PACK_TOKENS))
    if min(plan.least, with_short_episodes.least) > plan.total:
        raise UserError(f"Not enough memory: {facts}. {remedy}")
    if plan.least > plan.total - needs.hardware.context_bytes:
        return f"Episodes of {needs.longest:,} tokens will not fit the memory: {facts}. {remedy}"
    return f"Memory is short: {facts}. Close other programs. Or: {remedy}"


def oversized_settings(plan: MemoryPlan, cache_tokens: int | None) -> Iterator[str]:
    """Yield a warning for each size that the user has chosen, and that the GPU has no room for."""
    needs = plan.needs
    if needs.hardware.device.type == "cpu":
        return
    chosen = {}
    if needs.role.samples and not needs.has_server:
        chosen["cache_tokens"] = (cache_tokens, plan.cache_tokens)
    if needs.learner and needs.learns:
        chosen["pack_tokens"] = (needs.learner.pack_tokens, plan.most_pack_tokens)
    for name, (given, fitting) in chosen.items():
        if given and given > fitting:
            yield f"{name} is {given:,}, and the GPU has room for {fitting:,}. Remove or lower it."


def gigabytes(size: int) -> str:
    """Return a number of bytes as text."""
    return f"{size / 1e9:.1f} GB"


def _check_host(plan: MemoryPlan) -> str | None:
    hardware = plan.needs.hardware
    if hardware.device.type == "cpu" or hardware.is_imagined:
        return None
    free, total = main_memory()
    if plan.host_bytes <= free:
        return None
    message = f"this needs {gigabytes(plan.host_bytes)} of it, and {gigabytes(free)} are free."
    if plan.moments_on_host:
        message += (
            " Most is for the optimiser's state, which the GPU has no room for. "
            f"Train an adapter with --lora-rank {SUGGESTED_RANK}."
        )
    if plan.host_bytes > total:
        raise UserError(f"Not enough main memory: {message}")
    return f"Main memory is short: {message}"


def _remedy(needs: Needs, server_bytes: int) -> str:
    """Name the first of ever larger changes that fits."""
    smallest = ""
    for flags, changed in _changes(needs):
        plan = MemoryPlan.of(changed, server_bytes)
        if plan.least <= plan.free:
            return f"It fits with {' '.join(flags)}, which needs {gigabytes(plan.least)}."
        smallest = f"Even with {' '.join(flags)} it needs {gigabytes(plan.least)}. "
    return f"{smallest}Choose a smaller model, shorter episodes or a larger device."


def _changes(needs: Needs) -> Iterator[tuple[list[str], Needs]]:
    """Yield flags, with the needs that follow from them. Each keeps the changes before it."""
    flags: list[str] = []
    learner = needs.learner
    if learner and learner.optimiser_state == "device":
        learner = learner.model_copy(update={"optimiser_state": "host"})
        yield ["--optimiser-state host"], replace(needs, learner=learner)

    dtype = small_dtype(needs.hardware, needs.files.config)
    # A card that is only imagined may well lack that dtype.
    if needs.hardware.dtype == torch.float32 and dtype and not needs.hardware.is_imagined:
        flags = [f"--dtype {str(dtype).removeprefix('torch.')}"]
        needs = replace(needs, hardware=replace(needs.hardware, dtype=dtype))
        yield flags, needs

    if needs.learner and not needs.has_adapter:
        flags = [*flags, f"--lora-rank {SUGGESTED_RANK}"]
        learner = needs.learner.model_copy(update={"lora_rank": SUGGESTED_RANK})
        needs = replace(needs, learner=learner)
        yield flags, needs

    ranks = needs.role.ranks
    if ranks > 1:
        more = replace(needs.role, ranks=2 * ranks)
        yield [*flags, f"--learners {2 * ranks}"], replace(needs, role=more)
        flags = [*flags, "--learners 0 --tensor-parallel 1"]
        needs = replace(needs, role=ProcessRole(shares_weights=True))

    for bits in (8, 4):
        if bits < (needs.files.bits or 16) and not needs.has_server:
            files = replace(needs.files, bits=bits)
            yield [*flags, f"--quantize {bits}bit"], replace(needs, files=files)
