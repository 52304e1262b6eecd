"""Decides whether a model's base is quantised, and refuses what that rules out."""

from dataclasses import replace
from pathlib import Path

from treadle.domains.base import Warn
from treadle.domains.language.usage import usage_of
from treadle.errors import UserError
from treadle.lm.model import pretrained
from treadle.lm.model.loading import BITS, ModelFiles
from treadle.lm.model.quantised.layers import quantisable
from treadle.lm.settings import EngineSettings, LearnerSettings, ModelSettings
from treadle.runtime.storage.folder import run_of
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
    if bits != files.bits and usage_of(files.adapter or files.base):
        _warn_of_lost_learning(files, warn, is_trained=learner is not None)
    return replace(files, bits=bits)


def _warn_of_lost_learning(files: ModelFiles, warn: Warn, *, is_trained: bool) -> None:
    """What an adapter has learned is far smaller than the steps between quantised weights."""
    name = files.adapter or files.base
    origin = run_of(Path(name))
    if is_trained and not files.adapter and origin and origin[0].adapter.is_dir():
        raise UserError(
            f"Quantising {name} would round away what its adapter has learned. "
            f"To go on from that, pass --model {origin[0].adapter} without --lora-rank."
        )
    warn(
        f"{name} was trained with other weights than quantize gives it, and may lose some or all "
        "of what it has learned."
    )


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
        raise UserError("A quantised base is not sharded. Use one learner, or --quantize none.")
