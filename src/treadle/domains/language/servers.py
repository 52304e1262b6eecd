"""Decides how an inference server is started, and what that leaves to the process beside it."""

from dataclasses import replace

import torch

from treadle.domains.base import Warn
from treadle.errors import UserError
from treadle.lm.engine.server.backends import ServerLaunch
from treadle.lm.engine.server.process import find_program
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import ModelFiles
from treadle.lm.settings import EngineSettings, ServerSettings

SERVER_SHARE = {
    True: 0.85,
    False: 0.3,
}  # of the memory: alone on its GPUs, or beside a learner or on a CPU


def plan_launch(
    engine: EngineSettings,
    files: ModelFiles,
    hardware: Hardware,
    warn: Warn,
    *,
    context: int | None,
    lora_rank: int,
    is_trained: bool,
    learns: bool,
    neighbours: int,
) -> ServerLaunch | None:
    """None for the built-in engine."""
    if not engine.has_server:
        if engine.server != ServerSettings():
            warn("[server] has no effect without --engine vllm or --engine sglang.")
        return None
    if engine.cache_tokens:
        warn(f"cache_tokens has no effect on {engine.engine}. Size its cache with server.args.")
    find_program(engine)
    if lora_rank and files.config.get_text_config() is not files.config:
        raise UserError(
            f"{engine.engine} would ignore this adapter, because {files.base} has more parts than its language "
            "model, and names its layers otherwise. Train all weights, or use --engine builtin."
        )
    if hardware.device.index and not engine.server.has_own_gpus:
        raise UserError(
            "The server does not follow --device. Name its GPUs in server.env.CUDA_VISIBLE_DEVICES."
        )
    is_alone = hardware.device.type == "cuda" and (engine.server.has_own_gpus or not learns)
    # On a CPU, vLLM computes with a packed copy of a tied head, which a reload of the embedding leaves as it was.
    is_tied = getattr(files.config, "tie_word_embeddings", False)
    unties_head = (
        is_tied
        and is_trained
        and not lora_rank
        and (engine.engine, hardware.device.type) == ("vllm", "cpu")
    )
    return ServerLaunch(
        model=files.base,
        on_cpu=hardware.device.type == "cpu",
        dtype=str(hardware.dtype).removeprefix("torch."),
        context=context,
        lora_rank=lora_rank,
        tensor_parallel=engine.server.tensor_parallel,
        memory_share=round(SERVER_SHARE[is_alone] / neighbours, 3),
        unties_head=unties_head,
    )


def beside(
    launch: ServerLaunch, server: ServerSettings, hardware: Hardware, *, learns: bool
) -> tuple[Hardware, float]:
    """Where this process keeps its model, and the share of that device that the server takes."""
    if hardware.device.type == "cuda" and not learns:  # the model is here only to be passed on
        return replace(hardware, device=torch.device("cpu")), 0.0
    return hardware, 0.0 if server.has_own_gpus else launch.memory_share
