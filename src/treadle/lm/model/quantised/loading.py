"""Quantises a model while it is read, and reads checkpoints that come quantised."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from treadle.errors import UserError
from treadle.lm.model.kernels.quantised import bitsandbytes
from treadle.lm.model.quantised.layers import quantisable, quantised_parameter

BITSANDBYTES = "bitsandbytes"
# transformers turns these formats into ordinary numbers as it reads them, given such a config.
DEQUANTISING_CONFIGS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


class StoredFormat(NamedTuple):
    """How a checkpoint's weights are quantised."""

    method: str | None = None  # as transformers names it
    # These two are of bitsandbytes' checkpoints, whose weights can stay as small as they came.
    bits: int | None = None
    skipped: Collection[str] = ()  # the modules that are not quantised

    @classmethod
    def of(cls, config: Any, name: str) -> "StoredFormat":
        """Read a model's config, and refuse a format that cannot be trained on."""
        stored = getattr(config, "quantization_config", None)
        if not stored:
            return cls()
        method = stored.get("quant_method", BITSANDBYTES)
        if method in DEQUANTISING_CONFIGS:
            return cls(method)
        if method != BITSANDBYTES:
            raise UserError(
                f"model: {name} is quantised with {method}, and Treadle reads only bitsandbytes, "
                "FP8 and MXFP4. Use the original weights, with --quantize 4bit --lora-rank 16."
            )
        bits = 4 if stored.get("load_in_4bit") else 8
        return cls(method, bits, stored.get("llm_int8_skip_modules") or ())

    def loading_options(self) -> dict[str, Any]:
        """Return what `from_pretrained` has to be told."""
        if self.method in DEQUANTISING_CONFIGS:
            config_class = getattr(transformers, DEQUANTISING_CONFIGS[self.method])
            return {"quantization_config": config_class(dequantize=True)}
        if self.method == BITSANDBYTES:
            bitsandbytes()
        return {}


@contextmanager
def quantising_on_arrival(bits: int, device: torch.device) -> Iterator[None]:
    """Within this, `from_pretrained` quantises each matrix on the device as soon as it has read it.

    So the model is never in memory unquantised. transformers' own way leaves out experts.
    """
    thread = threading.current_thread()
    models: list[nn.Module] = []
    places: set[tuple[nn.Module, str]] = set()

    def note_model(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        # The whole model is the last to be given a part.
        is_model = isinstance(parent, transformers.PreTrainedModel)
        if is_model and threading.current_thread() is thread:
            models.append(parent)

    def quantise(module: nn.Module, name: str, weights: nn.Parameter) -> nn.Parameter | None:
        # The model is built without memory, and then its tensors are put in.
        if weights.is_meta or threading.current_thread() is not thread or not models:
            return None
        if not places:
            places.update(quantisable(models[-1]))
        if (module, name) not in places or not weights.is_floating_point():
            return None
        # The weights arrive in the run's dtype, and have to give the same codes in any.
        rounded = weights.to(device, torch.bfloat16)
        parameter: Any = quantised_parameter(module, name, rounded, bits)
        parameter._is_hf_initialized = True
        return parameter

    with (
        register_module_module_registration_hook(note_model),
        register_module_parameter_registration_hook(quantise),  # type: ignore[arg-type]
        # Or else its threads would read faster than the weights are quantised.
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield
    if not places or any(getattr(module, name).is_floating_point() for module, name in places):
        raise UserError("quantize: this version of transformers loaded the model unquantised.")


def replace_bitsandbytes_layers(model: Any, bits: int | None, dtype: torch.dtype) -> None:
    """Replace that library's own layers by quantised ones, or without `bits` by plain ones.

    Its 8-bit layers round their inputs by batch, and on a CPU its 4-bit ones repack their weights
    for sampling, so neither can serve both a sampler and a learner.
    """
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    library = bitsandbytes()
    kept_small = {module for module, _ in quantisable(model)} if bits else set()
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, library.nn.Linear4bit | library.nn.Linear8bitLt)
    ]
    for name in names:
        stored = model.get_submodule(name)
        weights = dequantize_bnb_weight(stored.weight, getattr(stored, "state", None))
        layer = nn.Linear(stored.in_features, stored.out_features, bias=False, device="meta")
        layer.bias = stored.bias
        if bits and stored in kept_small:
            kept_small.remove(stored)
            layer.weight = quantised_parameter(layer, "weight", weights, bits)
        else:
            layer.weight = nn.Parameter(weights.to(dtype))
        model.set_submodule(name, layer)

    model.hf_quantizer.remove_quantization_config(model)
    for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(flag, None)
