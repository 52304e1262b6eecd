"""The rules for a model that is about to be sampled or trained: its dtypes, and what is frozen.

    the weights                     in a process that learns    in one that only samples
    trained, without an adapter     float32                     the dtype of sampling
    frozen, or under an adapter     the dtype of sampling       the dtype of sampling

Small updates would be rounded away in bfloat16, which is why a learner's own copy is float32.
Ranks make theirs a layer at a time as they shard it, so that none holds the whole model in float32.
"""

import torch
from torch import nn

from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import Model, ModelFiles, trainable, vision_modules
from treadle.lm.model.rounding import StochasticRounding, dither
from treadle.lm.settings import LearnerSettings
from treadle.runtime.system.machine import ProcessRole


def load_weights(
    files: ModelFiles,
    hardware: Hardware,
    learner: LearnerSettings | None,
    process_role: ProcessRole,
    shared_bases: dict[str, Model] | None = None,
) -> Model:
    """Load a model for one process. Without `learner` settings it is frozen whole.

    Frozen weights are shared with the other models that are given the same `shared_bases`.
    """
    device = hardware.device
    # Only a rank's own shard goes to its GPU.
    if process_role.ranks > 1:
        device = torch.device("cpu")

    if learner is None:
        model = files.load(device, hardware.dtype, shared_bases)
        # peft loads an adapter as float32, but its run scored it in the dtype of sampling.
        if files.adapter:
            for parameter in trainable(model).values():
                parameter.data = parameter.data.to(hardware.dtype)
        model.requires_grad_(False)
        return model

    is_sharded = process_role.ranks > 1
    if learner.lora_rank or files.adapter:
        return files.load(device, hardware.dtype, shared_bases, may_map=is_sharded)
    if is_sharded and files.stored_dtype == hardware.dtype:
        return files.load(device, hardware.dtype, may_map=True)
    if process_role.learns:
        return files.load(device, torch.float32)
    return files.load(device, hardware.dtype)


def make_master_weights(parameters: list[nn.Parameter], *, dithers: bool) -> None:
    """Make the trained ones of some parameters fit to be stepped, in place."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    if dithers:
        dither(trained)


def freeze_vision(model: Model, hardware: Hardware, process_role: ProcessRole) -> None:
    """Freeze the modules that turn images into vectors, and keep them in the dtype of sampling."""
    for module in vision_modules(model).values():
        module.requires_grad_(False)
        # FSDP2 rounds them itself, as it gathers them.
        if process_role.ranks == 1:
            module.to(hardware.dtype)


def round_frozen_weights(model: Model, dtype: torch.dtype) -> None:
    """Give the frozen weights the values that they would have in a coarser dtype."""
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.requires_grad:
            weight.data = weight.data.to(dtype).to(weight.dtype)


def load_teacher(
    files: ModelFiles, device: torch.device, dtype: torch.dtype, *, rounds_at_random: bool
) -> Model:
    """Load a frozen teacher.

    Rounding a model that was trained in float32 to nearest would undo its small updates, and so a
    part of what it has to teach. With `rounds_at_random` it is rounded as an export is.
    """
    teacher = files.load(device, dtype).requires_grad_(False)
    if rounds_at_random:
        exact = files.load(torch.device("cpu"), torch.float32)
        rounding = StochasticRounding()
        for name, parameter in teacher.named_parameters():
            parameter.copy_(rounding(exact.get_parameter(name).detach(), parameter.dtype))
    return teacher
