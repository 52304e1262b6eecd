"""Decides whether a model's base is quantised, and refuses what that rules out."""

from dataclasses import replace

from treadle.config.compatibility import NOT_SHARDED
from treadle.domains.base import Warn
from treadle.domains.language.usage import usage_of
from treadle.errors import UserError
from treadle.lm.model import pretrained
from treadle.lm.model.loading import BITS, ModelFiles
from treadle.lm.model.quantised.layers import quantisable
from treadle.lm.settings import EngineSettings, LearnerSettings, ModelSettings
from treadle.runtime.system.machine import ProcessRole


def with_chosen_bits(
    files: ModelFiles, settings: ModelSettings, learner: LearnerSettings | None, warn: Warn
) -> ModelFiles:
    """Return the files with the number of bits that the base is to be loaded in."""
    trains_all_weights = learner is not None and not (learner.lora_rank or files.adapter)
    if settings.quantize is None:
        return replace(files, bits=None) if trains_all_weights else files

    bits = BITS[settings.quantize]
    if bits and trains_all_weights:
        raise UserError(
            "Quantised weights cannot be trained, so quantize needs an adapter. Add --lora-rank 16."
        )
    if bits and not quantisable(files.skeleton()):
        raise UserError(f"quantize: {files.base} has no layers that Treadle can quantise.")
    if bits and files.adapter and not pretrained.is_plain_lora(files.adapter):
        raise UserError(f"quantize: {files.adapter} is no plain LoRA, and needs its base as it is.")
    if bits != files.bits:
        _warn_of_lost_learning(files, warn, is_trained=learner is not None)
    return replace(files, bits=bits)


def _warn_of_lost_learning(files: ModelFiles, warn: Warn, *, is_trained: bool) -> None:
    """Speak of a trained model that is about to get other bits than it was trained with."""
    name = files.adapter or files.base
    usage = usage_of(name)
    if usage is None:
        return
    if files.adapter:
        base = f"a {files.bits}-bit" if files.bits else "an unquantised"
        warn(f"{name} was trained on {base} base, and may score lower on another. Remove quantize.")
    elif usage.quantize:
        # Its weights are so near the base's levels that they would get the base's codes again.
        message = (
            f"Quantising {name} rounds away what its adapter has learned. "
            "Give its run's folder adapter/ as the model, without quantize and lora_rank."
        )
        if is_trained:
            raise UserError(message)
        warn(message)


def refuse_what_cannot_be_quantised(
    files: ModelFiles, teacher: ModelFiles | None, role: ProcessRole, engine: EngineSettings
) -> None:
    """Refuse a process that would need a quantised model in another form."""
    if engine.has_server and (files.bits or files.stored_format.method):
        raise UserError(
            f"{engine.engine} would compute with other weights than a quantised model's here. "
            "Use --engine builtin."
        )
    if role.ranks > 1 and (files.bits or (teacher and teacher.bits)):
        raise UserError(NOT_SHARDED)
