"""Finds, loads and copies models, with or without an adapter."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from treadle.errors import UserError, did_you_mean
from treadle.lm.chat.template_defaults import without_defaults
from treadle.lm.chat.templates.template import Template
from treadle.lm.chat.templates.thoughts import ThoughtFormat
from treadle.lm.chat.templates.turns import TurnFormat
from treadle.lm.model.embeddings import resize, saved_vocabulary_size
from treadle.lm.model.pins import refuse_changed_folder, revision_of
from treadle.lm.model.usage import USAGE_FILE
from treadle.lm.settings import LearnerSettings

Model = Any  # a transformers language model, which may see, or peft's wrapper around one

# Where mistral-common is installed, Mistral's models would get its tokenizer, which has no chat template.
TOKENIZER_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}


@dataclass(frozen=True)
class ModelFiles:
    """All of a model but its weights: enough to check the input before the slow part."""

    base: str
    adapter: str | None
    adapter_rank: int
    config: Any
    tokenizer: Any
    end_tokens: frozenset[
        int
    ]  # those that its files declare, and those with which its chat template ends a reply
    processor: Any = None  # of a model that sees
    revision: str | None = None  # the base's commit, if it is on the Hub
    base_end_tokens: frozenset[int] = (
        frozenset()
    )  # those at which transformers stops the base, with any adapter on it

    @classmethod
    def find(
        cls, name: str, moved_base: str | None = None, processor_kwargs: Mapping[str, Any] = {}
    ) -> "ModelFiles":
        """`moved_base` is where an adapter's base is, if not where the adapter says."""
        with _explained(name):
            base, adapter, rank = name, None, 0
            revision = revision_of(name)
            if transformers.utils.find_adapter_config_file(name, revision=revision):
                import peft

                adapter_config = peft.PeftConfig.from_pretrained(name, revision=revision)
                base, adapter, rank = (
                    adapter_config.base_model_name_or_path,
                    name,
                    getattr(adapter_config, "r", 0),
                )
                base = moved_base or base
                revision = revision_of(base, adapter_config.revision)
            for folder in (name, base):
                refuse_changed_folder(folder)
            config = transformers.AutoConfig.from_pretrained(
                base, revision=revision, trust_remote_code=False
            )
            home = _home(base, adapter, "tokenizer_config.json")
            # Without the config it would look for one in the adapter, which fails offline.
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                home,
                config=config,
                revision=revision_of(home, revision if home == base else None),
                **TOKENIZER_OPTIONS,
            )
            is_causal, processor = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING, None
            if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                home = _home(base, adapter, "processor_config.json", "preprocessor_config.json")
                processor = _processor(home, processor_kwargs)
                tokenizer = processor.tokenizer
            elif processor_kwargs:
                raise UserError(
                    f"processor_kwargs applies to models that see, and {name} is used for text only."
                )
        # A trained model's template has its run's settings built in. With the usage file, the settings supply them.
        if without_defaults(tokenizer.chat_template) != tokenizer.chat_template and _has_file(
            name, USAGE_FILE
        ):
            tokenizer.chat_template = without_defaults(tokenizer.chat_template)
            if processor:
                processor.chat_template = without_defaults(processor.chat_template)
        if not (is_causal or hasattr(processor, "image_token")) or config.is_encoder_decoder:
            raise UserError(
                f"model: {name} is a {config.model_type} model. Choose a causal language model."
            )
        if getattr(config, "quantization_config", None):
            raise UserError(
                f"model: {name} is quantised, which Treadle does not support. Use the original weights."
            )
        if not tokenizer.encode("a", add_special_tokens=False):
            raise UserError(
                f"model: {name} has no tokenizer files. Save the tokenizer into its folder."
            )
        files = cls(base, adapter, rank, config, tokenizer, frozenset(), processor, revision)
        if adapter:
            files._take_adapters_vocabulary(adapter)
        return files._with_end_tokens()

    def _take_adapters_vocabulary(self, adapter: str) -> None:
        """An adapter that was trained with added tokens holds embeddings of another size than its base's."""
        import peft

        with _explained(adapter):
            tensors = peft.utils.load_peft_weights(adapter, "cpu", revision=revision_of(adapter))
            size = saved_vocabulary_size(self.skeleton(), tensors)
        if size:
            self.config.get_text_config().vocab_size = size

    def _with_end_tokens(self) -> "ModelFiles":
        """A base model's files do not declare the tokens with which its chat template ends a reply."""
        config = self.config.get_text_config()
        configured = _as_ids(getattr(config, "eos_token_id", None))
        generation_ends = _generation_end_tokens(self.base)
        template = Template(self.tokenizer, sees=bool(self.processor))
        turns = TurnFormat.find(template, ThoughtFormat.find(template))
        end_tokens = configured | generation_ends | _as_ids(self.tokenizer.eos_token_id)
        end_tokens |= {template.marker_ids[end] for end in turns.ends}
        embedded = getattr(config, "vocab_size", len(self.tokenizer))
        end_tokens = frozenset(token for token in end_tokens if token < embedded)
        return replace(
            self,
            end_tokens=end_tokens,
            base_end_tokens=(generation_ends or configured) & end_tokens,
        )

    @property
    def companion(self) -> Any:
        """What is saved beside the weights."""
        return self.processor or self.tokenizer

    @property
    def _kind(self) -> Any:
        return (
            transformers.AutoModelForImageTextToText
            if self.processor
            else transformers.AutoModelForCausalLM
        )

    @property
    def context(self) -> int | None:
        config = self.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length it encodes every position anew, so that a token's logits depend on what follows it.
            return rope["original_max_position_embeddings"]
        return getattr(config, "max_position_embeddings", None)

    def skeleton(self) -> Model:
        """The model's shapes, without memory."""
        with torch.device("meta"):
            return self._kind.from_config(copy.deepcopy(self.config))

    def load(
        self, device: torch.device, dtype: torch.dtype, bases: dict[str, Model] | None = None
    ) -> Model:
        """In evaluation mode, where it stays: dropout would make sampler and learner disagree.

        With `bases`, its base is frozen, and stands once in memory for all models that are loaded through them.
        """
        if bases is None or (self.adapter and _rewrites_its_base(self.adapter)):
            model = self._load_base(device, dtype)
        else:
            if self.base not in bases:
                bases[self.base] = self._load_base(device, dtype)
            model = clone(bases[self.base])
        if self.adapter:
            with _explained(
                self.adapter, f"The adapter must fit {self.base}, loaded as {type(model).__name__}."
            ):
                model = _with_saved_adapter(model, self.adapter)
            model.active_peft_config.base_model_name_or_path = self.base  # which may have moved
            model.active_peft_config.revision = self.revision
        return model.to(device).eval()

    def _load_base(self, device: torch.device, dtype: torch.dtype) -> Model:
        refuse_changed_folder(self.base)
        with _explained(self.base):
            model, report = self._kind.from_pretrained(
                self.base,
                revision=self.revision,
                dtype=dtype,
                trust_remote_code=False,
                output_loading_info=True,
            )
            if missing := sorted(report["missing_keys"]):
                raise UserError(
                    f"model: {self.base} lacks {len(missing)} tensors, such as {missing[0]}."
                )
            vocabulary_size = self.config.get_text_config().vocab_size
            if vocabulary_size != model.config.get_text_config().vocab_size:  # it is the adapter's
                resize(model, vocabulary_size)
        if device.type == "cpu" and Path(self.base).is_dir():
            # The tensors may still map their file, and would change if it were overwritten under the run.
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()
        return model.to(device)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """transformers' own; the Hub's download bars stay."""
    set_hook = transformers.utils.logging.set_tqdm_hook
    previous = set_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_hook(previous)


@contextmanager
def _explained(
    name: str, remedy: str = "Give a Hub id, or a folder with config.json and weights."
) -> Iterator[None]:
    try:
        with without_progress_bars():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the Hub's client, safetensors and transformers share no base class
        raise UserError(f"model: cannot load {name}. {remedy}\n{error}") from None


def _home(base: str, adapter: str | None, *files: str) -> str:
    """The adapter, if it brings one of these files along. It may be a Hub id."""
    if adapter and any(_has_file(adapter, file) for file in files):
        return adapter
    return base


def _has_file(name: str, file: str) -> bool:
    with suppress(OSError):
        return bool(transformers.utils.cached_file(name, file, revision=revision_of(name)))
    return False


def _with_saved_adapter(model: Model, adapter: str) -> Model:
    """Tensors under other names would leave the adapter blank, which peft only warns of.

    Its strict check is too strict: peft saves resized embeddings twice, and then calls one copy unexpected.
    """
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unexpected adapter keys")
        warnings.filterwarnings("error", ".*(missing adapter keys|unexpected adapter keys.*lora_)")
        return peft.PeftModel.from_pretrained(
            model, adapter, is_trainable=True, revision=revision_of(adapter)
        )


def _rewrites_its_base(adapter: str) -> bool:
    """OLoRA does as it starts, and so may any saved tensor that is not LoRA's own."""
    import peft

    with _explained(adapter):
        revision = revision_of(adapter)
        if (
            getattr(
                peft.PeftConfig.from_pretrained(adapter, revision=revision),
                "init_lora_weights",
                None,
            )
            == "olora"
        ):
            return True
        return not all(
            "lora_" in name
            for name in peft.utils.load_peft_weights(adapter, "cpu", revision=revision)
        )


def _processor(name: str, options: Mapping[str, Any]) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(
        name, revision=revision_of(name), **TOKENIZER_OPTIONS, **options
    )
    known = [*vars(processor), *dir(processor.image_processor)]
    for key in options.keys() - set(known):
        raise UserError(
            f"processor_kwargs: this model's processor has no option '{key}'.{did_you_mean(key, known)}"
        )
    processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
    return processor


def _generation_end_tokens(name: str) -> frozenset[int]:
    with suppress(OSError):  # the file is optional
        return _as_ids(
            transformers.GenerationConfig.from_pretrained(
                name, revision=revision_of(name)
            ).eos_token_id
        )
    return frozenset()


def _as_ids(declared: int | list[int] | None) -> frozenset[int]:
    if declared is None:
        return frozenset()
    return frozenset(declared if isinstance(declared, list) else [declared])


def vision_modules(model: Model) -> dict[str, nn.Module]:
    """The modules that make an image into the language model's vectors, by name. None in a model that reads text."""
    model = unwrapped(model)
    if (
        not hasattr(model, "get_image_features")
        or type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return {}
    others = [model.get_decoder(), model.get_output_embeddings()]
    language = {module for root in others for module in root.modules()}
    return {name: own for name, own in model.named_modules() if language.isdisjoint(own.modules())}


def refuse_unknown_layers(model: Model, targets: list[str]) -> None:
    """peft passes over a misspelt name, as long as another fits."""
    layers = [f".{name}" for name, _ in model.named_modules()]
    for target in targets:
        if not any(name.endswith(f".{target}") for name in layers):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in layers})
            raise UserError(f"lora.target_modules: the model has no layer '{target}'.{hint}")


def with_new_adapter(
    model: Model,
    settings: LearnerSettings,
    seed: int,
    revision: str | None = None,
    *,
    adapts_head: bool = False,
) -> Model:
    """Wrap a model in a blank adapter, which records the `revision` of a base that is on the Hub."""
    import peft

    targets = settings.lora.target_modules
    if adapts_head:  # "all-linear" leaves the head out, and cannot be added to
        head = model.get_output_embeddings()
        kinds = () if targets else (nn.Linear, transformers.pytorch_utils.Conv1D)
        targets = [
            *targets,
            *(name for name, own in model.named_modules() if own is head or isinstance(own, kinds)),
        ]
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora.alpha or 2 * settings.lora_rank,
        target_modules=targets or "all-linear",
        exclude_modules=None if settings.train_vision else list(vision_modules(model)) or None,
        fan_in_fan_out=any(
            isinstance(m, transformers.pytorch_utils.Conv1D) for m in model.modules()
        ),
        task_type="CAUSAL_LM",
        revision=revision,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            return peft.get_peft_model(model, config).eval()
        except ValueError as error:
            raise UserError(f"lora.target_modules: {error}") from None


def has_adapter(model: Model) -> bool:
    return hasattr(model, "get_base_model")  # only peft's wrapper has it


def unwrapped(model: Model) -> Model:
    """The transformers model, whose layers hold the adapter if there is one."""
    return model.get_base_model() if has_adapter(model) else model


def trainable(model: Model) -> dict[str, nn.Parameter]:
    """Tied tensors stand once."""
    return {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }


def clone(
    model: Model, convert: Callable[[nn.Parameter], torch.Tensor] = lambda parameter: parameter
) -> Model:
    """New modules around `convert(parameter)`, frozen, with ties kept. By default they share the model's memory."""
    memo = {
        id(p): nn.Parameter(convert(p).detach(), requires_grad=False) for p in model.parameters()
    }
    return copy.deepcopy(model, memo)


def round_tables(model: Model, dtype: torch.dtype) -> None:
    """Fixed position tables, as loading in that dtype makes them. Vectors, such as rotary frequencies, stay exact."""
    for table in model.buffers():
        if table.is_floating_point() and table.ndim > 1:
            table.data = table.data.to(dtype)
