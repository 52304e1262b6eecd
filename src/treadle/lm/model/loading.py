"""Finds, loads and copies models, with or without an adapter."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from treadle.errors import UserError
from treadle.lm.model import pretrained
from treadle.lm.model.embeddings import resize, saved_vocabulary_size
from treadle.lm.model.pins import refuse_changed_folder, revision_of
from treadle.lm.model.quantised.loading import (
    BITSANDBYTES,
    StoredFormat,
    quantising_on_arrival,
    replace_bitsandbytes_layers,
)
from treadle.lm.model.usage import USAGE_FILE
from treadle.lm.templates.defaults import without_defaults
from treadle.lm.templates.template import ChatTemplate
from treadle.lm.templates.thoughts import ThoughtSyntax
from treadle.lm.templates.turns import TurnFormat

# A transformers language or vision-language model, or peft's wrapper around one.
Model = Any

# By the value of the setting `quantize`.
BITS = {"none": None, "4bit": 4, "8bit": 8}


@dataclass(frozen=True)
class ModelFiles:
    """All of a model but its weights, which is enough to check the input before the slow part."""

    base: str
    adapter: str | None
    adapter_rank: int
    config: Any
    tokenizer: Any
    # Those that its files declare, and those with which its chat template ends a reply.
    end_tokens: frozenset[int]
    processor: Any = None  # of a vision-language model
    revision: str | None = None  # the base's commit, if it is on the Hub
    # Those at which transformers stops the base, with any adapter on it.
    base_end_tokens: frozenset[int] = frozenset()
    bits: int | None = None  # that the base's large matrices are quantised to when it is loaded

    @classmethod
    def find(
        cls, name: str, moved_base: str | None = None, processor_kwargs: Mapping[str, Any] = {}
    ) -> "ModelFiles":
        """Read and check the files of a model or an adapter, from a folder or from the Hub.

        `moved_base` is where an adapter's base is, if it is not where the adapter says.
        """
        with pretrained.explaining_errors(name):
            files = cls._read(name, moved_base, processor_kwargs)
        files._remove_template_defaults(name)
        files._refuse_unsupported(name)
        files = replace(files, bits=files.stored_format.bits)
        if files.adapter:
            files._take_adapters_vocabulary(files.adapter)
            quantize = pretrained.quantisation_of_base(files.adapter)
            files = replace(files, bits=BITS[quantize] if quantize else files.bits)
        return files._with_end_tokens()

    @classmethod
    def _read(
        cls, name: str, moved_base: str | None, processor_kwargs: Mapping[str, Any]
    ) -> "ModelFiles":
        adapter_config = pretrained.load_adapter_config(name)
        if adapter_config is None:
            base = name
            adapter = None
            revision = revision_of(name)
        else:
            base = moved_base or adapter_config.base_model_name_or_path
            adapter = name
            revision = revision_of(base, adapter_config.revision)
        refuse_changed_folder(name)
        refuse_changed_folder(base)

        config = transformers.AutoConfig.from_pretrained(
            base, revision=revision, trust_remote_code=False
        )
        tokenizer = pretrained.load_tokenizer(base, adapter, config, revision)
        processor = None
        takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if takes_images and not _is_causal_lm(config):
            processor = pretrained.load_processor(base, adapter, config, processor_kwargs)
            tokenizer = processor.tokenizer
        elif processor_kwargs:
            raise UserError(
                f"processor_kwargs applies to models that see, and {name} is used for text only."
            )
        return cls(
            base=base,
            adapter=adapter,
            adapter_rank=getattr(adapter_config, "r", 0),
            config=config,
            tokenizer=tokenizer,
            end_tokens=frozenset(),
            processor=processor,
            revision=revision,
        )

    def _remove_template_defaults(self, name: str) -> None:
        """Take a run's settings out of a trained model's template, if a usage file has them too."""
        template = without_defaults(self.tokenizer.chat_template)
        if template == self.tokenizer.chat_template or not pretrained.has_file(name, USAGE_FILE):
            return
        self.tokenizer.chat_template = template
        if self.processor:
            self.processor.chat_template = without_defaults(self.processor.chat_template)

    def _refuse_unsupported(self, name: str) -> None:
        writes_text = _is_causal_lm(self.config) or hasattr(self.processor, "image_token")
        if not writes_text or self.config.is_encoder_decoder:
            kind = self.config.model_type
            raise UserError(f"model: {name} is a {kind} model. Choose a causal language model.")
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise UserError(
                f"model: {name} has no tokenizer files. Save the tokenizer into its folder."
            )

    def _take_adapters_vocabulary(self, adapter: str) -> None:
        """Follow an adapter that was trained with added tokens, and so has larger embeddings."""
        with pretrained.explaining_errors(adapter):
            tensors = pretrained.load_adapter_tensors(adapter)
            size = saved_vocabulary_size(self.skeleton(), tensors)
        if size:
            self.config.get_text_config().vocab_size = size

    def _with_end_tokens(self) -> "ModelFiles":
        config = self.config.get_text_config()
        config_ends = pretrained.as_token_ids(getattr(config, "eos_token_id", None))
        generation_ends = pretrained.generation_end_tokens(self.base)
        tokenizer_ends = pretrained.as_token_ids(self.tokenizer.eos_token_id)
        # A base model's files do not declare the tokens with which its chat template ends a reply.
        template = ChatTemplate(self.tokenizer, has_vision=bool(self.processor))
        turns = TurnFormat.find(template, ThoughtSyntax.find(template))
        template_ends = {template.marker_ids[end] for end in turns.ends}

        all_ends = config_ends | generation_ends | tokenizer_ends | template_ends
        vocabulary = getattr(config, "vocab_size", len(self.tokenizer))
        end_tokens = frozenset(token for token in all_ends if token < vocabulary)
        base_ends = generation_ends or config_ends
        return replace(self, end_tokens=end_tokens, base_end_tokens=base_ends & end_tokens)

    @property
    def processor_or_tokenizer(self) -> Any:
        """Return the processor or else the tokenizer, which is saved beside the weights."""
        return self.processor or self.tokenizer

    @property
    def stored_format(self) -> StoredFormat:
        """Return how the base's checkpoint is quantised, or refuse a format that is not read."""
        return StoredFormat.of(self.config, self.base)

    @property
    def stored_dtype(self) -> torch.dtype:
        """Return the dtype that holds the base's weights exactly."""
        if self.stored_format.method:
            return torch.float32
        return self.config.dtype or torch.float32

    @property
    def context(self) -> int | None:
        """Return the most tokens that the model can read, if its config says."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None)
        if rope and rope.get("rope_type") == "longrope":
            # Past this length it encodes every position anew, so that a token's logits would
            # depend on what follows it.
            return rope["original_max_position_embeddings"]
        return getattr(config, "max_position_embeddings", None)

    @property
    def has_plane_positions(self) -> bool:
        """Say whether an image's tokens have rows and columns for positions."""
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        return "mrope_section" in rope or hasattr(self.config, "vision_start_token_id")

    @property
    def _auto_class(self) -> Any:
        if self.processor:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def skeleton(self) -> Model:
        """Return a model whose tensors have shapes and no memory."""
        with torch.device("meta"):
            return self._auto_class.from_config(copy.deepcopy(self.config))

    def load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        bases: dict[str, Model] | None = None,
        *,
        may_map: bool = False,
    ) -> Model:
        """Load the model in evaluation mode, since dropout would make sampler and learner disagree.

        With `bases`, the base is frozen, and all models that are given the same dict share it.
        With `may_map`, tensors on the CPU may stay in their files, for a caller that copies them.
        """
        if bases is None or (self.adapter and pretrained.rewrites_its_base(self.adapter)):
            model = self._load_base(device, dtype, may_map)
        else:
            key = f"{self.base} in {self.bits} bits" if self.bits else self.base
            if key not in bases:
                bases[key] = self._load_base(device, dtype, may_map)
            model = clone(bases[key])

        if self.adapter:
            remedy = f"The adapter must fit {self.base}, loaded as {type(model).__name__}."
            with pretrained.explaining_errors(self.adapter, remedy):
                model = pretrained.with_saved_adapter(model, self.adapter)
            # The base may have moved since the adapter was saved.
            model.active_peft_config.base_model_name_or_path = self.base
            model.active_peft_config.revision = self.revision
        return model.to(device).eval()

    def _load_base(self, device: torch.device, dtype: torch.dtype, may_map: bool) -> Model:
        refuse_changed_folder(self.base)
        stored = self.stored_format
        options = stored.loading_options()
        is_bitsandbytes = stored.method == BITSANDBYTES
        quantising: AbstractContextManager[None] = nullcontext()
        if self.bits and not is_bitsandbytes:
            quantising = quantising_on_arrival(self.bits, device)
        elif device.type != "cpu" or is_bitsandbytes:
            # Each tensor goes straight to the device, so main memory need not hold the model.
            options["device_map"] = {"": device}

        with pretrained.explaining_errors(self.base):
            with quantising:
                model, report = self._auto_class.from_pretrained(
                    self.base,
                    revision=self.revision,
                    dtype=dtype,
                    trust_remote_code=False,
                    output_loading_info=True,
                    **options,
                )
            if is_bitsandbytes:
                replace_bitsandbytes_layers(model, self.bits, dtype)
            missing = sorted(report["missing_keys"])
            if missing:
                raise UserError(
                    f"model: {self.base} lacks {len(missing)} tensors, such as {missing[0]}."
                )
            # An adapter may have brought a vocabulary of another size.
            vocabulary = self.config.get_text_config().vocab_size
            if vocabulary != model.config.get_text_config().vocab_size:
                resize(model, vocabulary)

        if device.type == "cpu" and Path(self.base).is_dir() and not may_map:
            # The tensors may still map their file, and would change if it were overwritten.
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()
        return model.to(device)


def _is_causal_lm(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def vision_modules(model: Model, *, with_unused: bool = True) -> dict[str, nn.Module]:
    """Return the modules that turn an image into vectors, by name. A text model has none.

    A model that is used for text alone may come with such modules, which are then unused.
    """
    model = unwrapped(model)
    if not hasattr(model, "get_image_features"):
        return {}
    if _is_causal_lm(model.config) and not with_unused:
        return {}
    language_modules = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if language_modules.isdisjoint(module.modules())
    }


def has_adapter(model: Model) -> bool:
    """Return whether a model is peft's wrapper, without importing peft."""
    return hasattr(model, "get_base_model")


def unwrapped(model: Model) -> Model:
    """Return the transformers model, whose layers hold the adapter if there is one."""
    if has_adapter(model):
        return model.get_base_model()
    return model


def trainable(model: Model) -> dict[str, nn.Parameter]:
    """Return the parameters that are trained, by name. A tied tensor is listed once."""
    return {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }


def clone(
    model: Model, convert: Callable[[nn.Parameter], torch.Tensor] = lambda parameter: parameter
) -> Model:
    """Return a frozen copy with new modules around `convert(parameter)`, and with ties kept.

    By default the copy shares the model's memory.
    """
    # `deepcopy` takes what is in its memo as copied already.
    memo = {
        id(parameter): nn.Parameter(convert(parameter).detach(), requires_grad=False)
        for parameter in model.parameters()
    }
    return copy.deepcopy(model, memo)


def round_tables(model: Model, dtype: torch.dtype) -> None:
    """Round fixed position tables, as loading in that dtype would.

    Vectors, such as rotary frequencies, stay exact.
    """
    for table in model.buffers():
        if table.is_floating_point() and table.ndim > 1:
            table.data = table.data.to(dtype)
