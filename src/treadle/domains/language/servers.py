"""Decides how an inference server is started, and what that leaves to the process beside it."""

from dataclasses import replace

import torch

from treadle.domains.base import Warn
from treadle.errors import UserError
from treadle.lm.engine.server.backends import ServerLaunch
from treadle.lm.engine.server.process import find_program
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import ModelFiles
from treadle.lm.settings import EngineSettings, LearnerSettings, ServerSettings
from treadle.runtime.system.machine import ProcessRole

# The share of the memory that a server takes alone on its GPUs, and beside a learner or on a CPU.
SHARE_ALONE = 0.85
SHARE_BESIDE_OTHERS = 0.3


def warn_of_unused_settings(settings: EngineSettings, warn: Warn) -> None:
    """Warn of settings that belong to another engine than the chosen one."""
    if settings.has_server and settings.cache_tokens:
        warn(f"cache_tokens has no effect on {settings.engine}. Size its cache with server.args.")
    if not settings.has_server and settings.server != ServerSettings():
        warn("[server] has no effect without --engine vllm or --engine sglang.")


def plan_server(
    settings: EngineSettings,
    files: ModelFiles,
    hardware: Hardware,
    learner: LearnerSettings | None,
    process_role: ProcessRole,
    context: int | None,
) -> ServerLaunch:
    """Return how to start the server, or refuse a model that it would sample wrongly."""
    # This refuses a server that is not installed.
    find_program(settings)
    lora_rank = files.adapter_rank
    if learner and not lora_rank:
        lora_rank = learner.lora_rank
    if lora_rank and files.config.get_text_config() is not files.config:
        raise UserError(
            f"{settings.engine} would ignore this adapter, because {files.base} has more parts "
            "than its language model, and names its layers otherwise. "
            "Train all weights, or use --engine builtin."
        )

    on_cpu = hardware.device.type == "cpu"
    is_alone = not on_cpu and (settings.server.has_own_gpus or not process_role.learns)
    memory_share = SHARE_ALONE if is_alone else SHARE_BESIDE_OTHERS

    # On a CPU, vLLM computes with a packed copy of a tied head. Reloading the embedding would leave
    # that copy as it was.
    is_tied = getattr(files.config, "tie_word_embeddings", False)
    trains_embedding = learner is not None and not lora_rank
    unties_head = is_tied and trains_embedding and settings.engine == "vllm" and on_cpu
    return ServerLaunch(
        model=files.base,
        on_cpu=on_cpu,
        dtype=str(hardware.dtype).removeprefix("torch."),
        context=context,
        lora_rank=lora_rank,
        tensor_parallel=settings.server.tensor_parallel,
        memory_share=round(memory_share / process_role.neighbours, 3),
        unties_head=unties_head,
    )


def beside_server(
    server: ServerLaunch, settings: EngineSettings, hardware: Hardware, process_role: ProcessRole
) -> tuple[Hardware, float]:
    """Return where this process keeps its model, and the server's share of that device."""
    # A process that does not learn has the model only to pass it on.
    if hardware.device.type == "cuda" and not process_role.learns:
        return replace(hardware, device=torch.device("cpu")), 0.0
    if settings.server.has_own_gpus:
        return hardware, 0.0
    return hardware, server.memory_share
