"""Decides how an inference server is started, and what that leaves to the process beside it."""

from dataclasses import replace

import torch

from treadle.domains.base import Warn
from treadle.errors import UserError
from treadle.lm.engine.server.backends import ServerLaunch
from treadle.lm.engine.server.process import find_program
from treadle.lm.memory.needs import Needs
from treadle.lm.memory.plan import WANTED_EPISODES, MemoryPlan
from treadle.lm.memory.shortage import gigabytes
from treadle.lm.settings import EngineSettings, ServerSettings

# The share of the memory that a server takes alone on its GPUs, and on a CPU.
SHARE_ALONE = 0.85
SHARE_OF_MAIN_MEMORY = 0.3
# What a server keeps of a GPU while it sleeps, and what it needs there beside weights and cache.
SLEEPING_SERVER_BYTES = 1_500_000_000
SERVER_WORKSPACE_BYTES = 2_500_000_000


def warn_of_unused_settings(settings: EngineSettings, warn: Warn) -> None:
    """Warn of settings that belong to another engine than the chosen one."""
    if settings.has_server and settings.cache_tokens:
        warn(f"cache_tokens has no effect on {settings.engine}. Size its cache with server.args.")
    if not settings.has_server and settings.server != ServerSettings():
        warn("[server] has no effect without --engine vllm or --engine sglang.")


def plan_server(
    settings: EngineSettings, needs: Needs, context: int | None, warn: Warn
) -> tuple[ServerLaunch, MemoryPlan]:
    """Return how to start the server, and the plan of this process beside it."""
    # This refuses a server that is not installed.
    find_program(settings)
    files = needs.files
    hardware = needs.hardware
    lora_rank = files.adapter_rank
    if needs.learner and not lora_rank:
        lora_rank = needs.learner.lora_rank

    on_cpu = hardware.device.type == "cpu"
    sleeps = not on_cpu and needs.learns and not settings.server.has_own_gpus
    _, total = hardware.memory()
    if on_cpu:
        share = SHARE_OF_MAIN_MEMORY / needs.role.neighbours
        memory = MemoryPlan.of(needs, server_bytes=int(share * total))
    elif sleeps:
        # It takes turns with the learner, so it gets all but what that holds between its passes.
        memory = _plan_beside_sleeping_server(needs)
        share = (memory.spare + SLEEPING_SERVER_BYTES) / total
    else:
        share = SHARE_ALONE / needs.role.neighbours
        if not needs.learns:
            # A process that does not learn has the model only to pass it on.
            on_host = replace(hardware, device=torch.device("cpu"), memory_limit=None)
            needs = replace(needs, hardware=replace(on_host, is_imagined=False))
        memory = MemoryPlan.of(needs)
    if not (on_cpu or settings.server.has_own_gpus):
        room = int(share * total) * settings.server.tensor_parallel
        context = _fitting_context(needs, room, context, settings.engine, warn)

    # On a CPU, vLLM computes with a packed copy of a tied head. Reloading the embedding would leave
    # that copy as it was.
    is_tied = getattr(files.config, "tie_word_embeddings", False)
    trains_embedding = needs.learner is not None and not lora_rank
    unties_head = is_tied and trains_embedding and settings.engine == "vllm" and on_cpu
    launch = ServerLaunch(
        model=files.base,
        on_cpu=on_cpu,
        dtype=str(hardware.dtype).removeprefix("torch."),
        context=context,
        lora_rank=lora_rank,
        tensor_parallel=settings.server.tensor_parallel,
        memory_share=round(share * total / hardware.whole_memory(), 3),
        unties_head=unties_head,
        sleeps=sleeps,
        has_several_parts=files.config.get_text_config() is not files.config,
    )
    return launch, memory


def _plan_beside_sleeping_server(needs: Needs) -> MemoryPlan:
    """Move the optimiser's state to main memory if the server would otherwise be short of room."""
    memory = MemoryPlan.of(needs, SLEEPING_SERVER_BYTES)
    wanted = needs.model_bytes + SERVER_WORKSPACE_BYTES + WANTED_EPISODES * needs.least_cache_bytes
    assert needs.learner
    if memory.spare >= wanted or needs.has_adapter or needs.learner.optimiser_state != "auto":
        return memory
    learner = needs.learner.model_copy(update={"optimiser_state": "host"})
    return MemoryPlan.of(replace(needs, learner=learner), SLEEPING_SERVER_BYTES)


def _fitting_context(
    needs: Needs, room: int, context: int | None, engine: str, warn: Warn
) -> int | None:
    """Return the context to start a server with. It refuses to start unless one such fits."""
    least = needs.model_bytes + SERVER_WORKSPACE_BYTES + needs.least_cache_bytes
    if least > room:
        raise UserError(
            f"Not enough memory: {engine} needs {gigabytes(least)} for its own copy of the model, "
            f"and {gigabytes(room)} are left for it. Use --engine builtin, which needs no copy."
        )
    fitting = needs.longest + (room - least) // needs.cache_per_token
    if context is None or context <= fitting:
        return context
    warn(
        f"{engine} has room for a context of {fitting:,} tokens, so that is the limit in this run."
    )
    return fitting
