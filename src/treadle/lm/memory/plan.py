"""Divides a device's memory between weights, the KV cache and activations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle.lm.engine.build import EngineLimits
from treadle.lm.memory.needs import DRAWING_COPIES, GRAPH_COPIES, Needs
from treadle.lm.model.compiled.library import why_unusable
from treadle.runtime.system.machine import ProcessRole, device_kind

# Beyond these, a larger pass gains nothing.
PACK_TOKENS = {"cpu": 5120, "gpu": 16384}
PREFILL_TOKENS = {"cpu": 1024, "gpu": 16384}
MAX_RUNNING = {"cpu": 128, "gpu": 512}
MIN_PACK_TOKENS = 256
MIN_RUNNING = 16
MIN_CACHE_TOKENS = 4096
# A GPU is poorly used by smaller packs than this, so it rather recomputes larger ones.
EFFICIENT_PACK_TOKENS = 4096
# On a CPU this is for chunks of logits and other short-lived tensors.
CPU_WORKSPACE_BYTES = 400 * 2**20
# The share of a GPU that is left to gaps between tensors, and to libraries' own buffers.
GPU_SLACK = 0.05
# The share of a GPU that the sampler's prompts may take in one pass, and so may its logits.
PASS_SHARE = 0.05
# The optimiser's state leaves the device if otherwise fewer episodes would fit into the cache.
WANTED_EPISODES = 16


@dataclass(frozen=True)
class MemoryPlan:
    """How one process uses its device. All sizes are in bytes."""

    needs: Needs
    free: int
    total: int
    fixed: int  # weights and their copies, gradients, the optimiser's state, and the slack
    spare: int  # for the cache or for activations
    prepacks: bool  # the sampler may hold a second copy of the weights, which is faster
    moments_on_host: bool  # see `learner.optimiser`
    server_bytes: int  # the part of `fixed` that a server holds
    caches: int = 1  # so many policies' caches share the spare memory

    @classmethod
    def of(cls, needs: Needs, server_bytes: int = 0) -> "MemoryPlan":
        """Plan for one process. `server_bytes` is what a server never gives back of its device."""
        on_device = cls._with_moments(needs, server_bytes, on_host=False)
        can_move = needs.hardware.device.type == "cuda" and needs.role.ranks == 1
        if not (needs.learner and needs.learns and can_move):
            return on_device
        on_host = cls._with_moments(needs, server_bytes, on_host=True)
        if needs.learner.optimiser_state != "auto":
            return on_host if needs.learner.optimiser_state == "host" else on_device

        if on_device.least > on_device.fixed + on_device.spare:
            return on_host
        # Moving them slows each step, which pays only if it doubles a cache that is too small.
        is_small = on_device.cache_tokens < WANTED_EPISODES * needs.longest
        if on_device._samples_here and is_small and on_host.spare > 2 * on_device.spare:
            return on_host
        return on_device

    @classmethod
    def _with_moments(cls, needs: Needs, server_bytes: int, *, on_host: bool) -> "MemoryPlan":
        hardware = needs.hardware
        role = needs.role
        is_cpu = hardware.device.type == "cpu"
        # A frozen base that a learner shares stands only once. A deterministic run's rounding must
        # not depend on placement, so its samplers do without the copy wherever they are.
        keeps_one_base = needs.has_adapter and (role.learns or role.deterministic)
        is_compiled = why_unusable(hardware.device, hardware.dtype) is None
        prepacks = is_cpu and not (is_compiled or needs.has_server or keeps_one_base)

        def held_by(process: Needs) -> int:
            held = process.resident_bytes
            if prepacks and process.role.samples:
                held += process.model_bytes
            return held - process.moment_bytes if on_host else held

        free, total = hardware.memory()
        fixed = held_by(needs) + server_bytes + _slack(needs, total)
        plan = cls(needs, free, total, fixed, 0, prepacks, on_host, server_bytes)
        if not is_cpu and plan._samples_here:
            graphs = GRAPH_COPIES * plan.max_running * needs.logits_per_row
            plan = replace(plan, fixed=fixed + graphs)

        spare = free // role.neighbours - plan.fixed
        if role.deterministic:
            # Batch sizes follow from this and change the rounding, so only the machine may decide.
            whole_run = ProcessRole(shares_weights=True, ranks=role.ranks)
            held = held_by(replace(needs, role=whole_run))
            spare = total // 2 - held
            if not is_cpu:
                # A model that takes most of a GPU cannot have neighbours there.
                spare = max(spare, (total - held) // 3)
        return replace(plan, spare=max(0, spare))

    @staticmethod
    def together(plans: Sequence["MemoryPlan"]) -> list["MemoryPlan"]:
        """Revise the plans of one process's policies.

        A frozen base that several share counts once, and is not prepacked.
        """
        bases = [plan._shareable_base for plan in plans]
        users = Counter(filter(None, bases))
        slack = _slack(plans[0].needs, plans[0].total)

        fixed = slack + sum(size for _, size in users)
        still_prepacks = []
        for base, plan in zip(bases, plans, strict=True):
            size = base[1] if base else 0
            is_shared = base is not None and users[base] > 1
            fixed += plan.fixed - slack - size
            if is_shared and plan.prepacks:
                fixed -= size
            still_prepacks.append(plan.prepacks and not is_shared)

        return [
            replace(
                plan,
                fixed=fixed,
                spare=max(0, plan.spare + plan.fixed - fixed),
                caches=len(plans),
                prepacks=prepacks,
            )
            for plan, prepacks in zip(plans, still_prepacks, strict=True)
        ]

    @property
    def _shareable_base(self) -> tuple[str, int] | None:
        """Return the name and the size of the frozen weights that other policies may use too."""
        needs = self.needs
        trains_all_weights = needs.learner is not None and not needs.has_adapter
        if needs.role.ranks > 1 or trains_all_weights:
            return None
        return needs.files.base, needs.frozen_bytes

    @property
    def _kind(self) -> str:
        return device_kind(self.needs.hardware.device)

    @property
    def _samples_here(self) -> bool:
        return self.needs.role.samples and not self.needs.has_server

    @property
    def _takes_turns(self) -> bool:
        """Say whether the cache and the activations can use the same memory, one after the other.

        A CPU's heap does not give back all that is freed.
        """
        return self._kind == "gpu" and not self.needs.role.is_concurrent

    # The sampler's share.

    @property
    def max_running(self) -> int:
        """Return the most generations that run at once."""
        if self._kind == "cpu":
            return MAX_RUNNING["cpu"]
        per_row = (DRAWING_COPIES + GRAPH_COPIES) * self.needs.logits_per_row
        fitting = max(MIN_RUNNING, int(PASS_SHARE * self.total) // per_row)
        # Graphs are for powers of two.
        return min(MAX_RUNNING["gpu"], 1 << (fitting.bit_length() - 1))

    @property
    def prefill_tokens(self) -> int:
        """Return the most tokens of prompts in one pass."""
        if self._kind == "cpu":
            return PREFILL_TOKENS["cpu"]
        fitting = int(PASS_SHARE * self.total) // self.needs.layer_per_token
        return max(MIN_PACK_TOKENS, min(PREFILL_TOKENS["gpu"], fitting))

    @property
    def _sampling_workspace(self) -> int:
        if self._kind == "cpu":
            return 0
        needs = self.needs
        prompts = self.prefill_tokens * needs.prefill_per_token
        prompts += needs.attention_workspace(with_gradients=False)
        return max(prompts, DRAWING_COPIES * self.max_running * needs.logits_per_row)

    @property
    def cache_tokens(self) -> int:
        """Return the tokens that the cache holds. Unless it takes turns, it gets a third."""
        room = self.spare if self._takes_turns else self.spare // 3
        fitting = (room - self._sampling_workspace) // self.caches // self.needs.cache_per_token
        least = MIN_CACHE_TOKENS if self._kind == "cpu" else MIN_PACK_TOKENS
        return max(least, fitting)

    def engine_limits(self, cache_tokens: int | None) -> EngineLimits:
        """Return the built-in engine's limits, with any size that the user gave its cache."""
        return EngineLimits(
            cache_tokens or self.cache_tokens, self.max_running, self.prefill_tokens
        )

    # The learner's share.

    @property
    def _learning_workspace(self) -> int:
        return 0 if self._kind == "cpu" else self.needs.learning_workspace

    @property
    def _activation_room(self) -> int:
        room = self.spare if self._takes_turns else self.spare * 2 // 3
        return max(0, room - self._learning_workspace)

    @property
    def activation_tokens(self) -> int:
        """Return the most tokens whose activations fit. A larger pack has to recompute them."""
        return self._activation_room // self.needs.kept_per_token

    @property
    def most_pack_tokens(self) -> int:
        """Return the most tokens that fit if their activations are recomputed."""
        return self._activation_room // self.needs.recomputed_per_token

    @property
    def pack_tokens(self) -> int:
        """Return how many tokens the learner should put into one pass."""
        fitting = self.activation_tokens
        if self._kind == "gpu" and fitting < EFFICIENT_PACK_TOKENS:
            fitting = self.most_pack_tokens
        return max(MIN_PACK_TOKENS, min(PACK_TOKENS[self._kind], fitting))

    # The whole.

    @property
    def least(self) -> int:
        """Return the memory in which the longest episode can be sampled and learned from."""
        needs = self.needs
        sampling = 0
        if self._samples_here:
            sampling = self._sampling_workspace + self.caches * needs.least_cache_bytes
        learning = 0
        if needs.learns:
            learning = self._learning_workspace + needs.longest * needs.recomputed_per_token
        if self._takes_turns:
            return self.fixed + max(sampling, learning)
        return self.fixed + sampling + learning

    @property
    def peak(self) -> int:
        """Return the most that a GPU's tensors take at any time. The slack is not among them."""
        needs = self.needs
        sampling = 0
        if self._samples_here:
            cache = self.caches * self.cache_tokens * needs.cache_per_token
            sampling = self._sampling_workspace + max(cache, needs.least_cache_bytes)
        return self.fixed - _slack(needs, self.total) + max(sampling, self.learning_bytes)

    @property
    def learning_bytes(self) -> int:
        """Return the most that the learner's passes add to what the process always holds."""
        needs = self.needs
        if not needs.learns:
            return 0
        largest_pack = max(self.pack_tokens, needs.longest)
        kept = min(largest_pack, self.activation_tokens) * needs.kept_per_token
        return self._learning_workspace + max(kept, largest_pack * needs.recomputed_per_token)

    @property
    def host_bytes(self) -> int:
        """Return the main memory that a process with a GPU needs."""
        moments = self.needs.moment_bytes if self.moments_on_host else 0
        return self.needs.host_bytes + moments


def _slack(needs: Needs, total: int) -> int:
    if needs.hardware.device.type == "cpu":
        return CPU_WORKSPACE_BYTES
    return int(GPU_SLACK * total) // needs.role.neighbours
