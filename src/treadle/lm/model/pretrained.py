"""Reads the parts of a pretrained model from a folder or from the Hub, at its pinned revision."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from treadle.errors import UserError, did_you_mean
from treadle.lm.model.kernels.quantised import bitsandbytes
from treadle.lm.model.pins import revision_of
from treadle.lm.model.usage import USAGE_FILE, Usage

# Where mistral-common is installed, Mistral's models would otherwise get its tokenizer, which has
# no chat template.
TOKENIZER_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}
VIDEO_PART = "video_processor"


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' own progress bars. The Hub's bars for downloads stay."""

    def disabled_bar(make_bar: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return make_bar(*args, **kwargs | {"disable": True})

    previous_hook = transformers.utils.logging.set_tqdm_hook(disabled_bar)
    try:
        yield
    finally:
        transformers.utils.logging.set_tqdm_hook(previous_hook)


@contextmanager
def explaining_errors(
    name: str, remedy: str = "Give a Hub id, or a folder with config.json and weights."
) -> Iterator[None]:
    """Turn any failure to load the model of that name into a `UserError` with a remedy."""
    try:
        with without_progress_bars():
            yield
    except (UserError, MemoryError):
        raise
    except torch.OutOfMemoryError:
        raise UserError(
            f"The GPU ran out of memory while {name} was loaded. Close other programs that use it, "
            "or run treadle check to see what fits."
        ) from None
    except Exception as error:  # the Hub's client, safetensors and transformers share no base class
        raise UserError(f"model: cannot load {name}. {remedy}\n{error}") from None


def import_peft() -> Any:
    """Import peft, which is slow. It would import any bitsandbytes, so that comes first."""
    if find_spec("bitsandbytes"):
        bitsandbytes()
    import peft

    return peft


def has_file(name: str, file: str) -> bool:
    """Return whether a folder or a model on the Hub has this file."""
    try:
        return bool(transformers.utils.cached_file(name, file, revision=revision_of(name)))
    except OSError:
        return False


def load_tokenizer(base: str, adapter: str | None, config: Any, base_revision: str | None) -> Any:
    """Load the adapter's tokenizer if it brings one along, or else the base's."""
    source = _source_of(["tokenizer_config.json"], base, adapter)
    wanted_revision = base_revision if source == base else None
    # Without the config, transformers would look for one in the adapter, which fails offline.
    return transformers.AutoTokenizer.from_pretrained(
        source, config=config, revision=revision_of(source, wanted_revision), **TOKENIZER_OPTIONS
    )


def load_processor(base: str, adapter: str | None, config: Any, options: Mapping[str, Any]) -> Any:
    """Load the adapter's processor of images and text if it has one, or else the base's."""
    source = _source_of(["processor_config.json", "preprocessor_config.json"], base, adapter)
    processor = processor_class(config).from_pretrained(
        source, revision=revision_of(source), **TOKENIZER_OPTIONS, **options
    )
    known_options = [*vars(processor), *dir(processor.image_processor)]
    for key in options:
        if key not in known_options:
            hint = did_you_mean(key, known_options)
            raise UserError(
                f"processor_kwargs: this model's processor has no option '{key}'.{hint}"
            )
    if processor.chat_template:
        processor.tokenizer.chat_template = processor.chat_template
    return processor


def processor_class(config: Any) -> Any:
    """Return what loads a model's processor.

    Its part for videos needs torchvision. Treadle takes no videos, so it can do without that part.
    """
    whole = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if find_spec("torchvision") or whole is None or VIDEO_PART not in whole.get_attributes():
        return transformers.AutoProcessor
    parts = [name for name in whole.get_attributes() if name != VIDEO_PART]
    members = {"get_attributes": staticmethod(lambda: parts), VIDEO_PART: None}
    return type(whole.__name__, (whole,), members)


def _source_of(files: list[str], base: str, adapter: str | None) -> str:
    if adapter and any(has_file(adapter, file) for file in files):
        return adapter
    return base


def generation_end_tokens(name: str) -> frozenset[int]:
    """Return the end tokens in a model's generation config, which is optional."""
    try:
        config = transformers.GenerationConfig.from_pretrained(name, revision=revision_of(name))
    except OSError:
        return frozenset()
    return as_token_ids(config.eos_token_id)


def as_token_ids(declared: int | list[int] | None) -> frozenset[int]:
    """Return the ids in a field of a config, which may hold none, one or several."""
    if declared is None:
        return frozenset()
    if isinstance(declared, list):
        return frozenset(declared)
    return frozenset([declared])


def load_adapter_config(name: str) -> Any:
    """Return peft's config if the name is that of an adapter, or else None."""
    revision = revision_of(name)
    if not transformers.utils.find_adapter_config_file(name, revision=revision):
        return None
    peft = import_peft()
    return peft.PeftConfig.from_pretrained(name, revision=revision)


def quantisation_of_base(adapter: str) -> str | None:
    """Return how an adapter's base was quantised in training, if Treadle has recorded that."""
    if not has_file(adapter, USAGE_FILE):
        return None
    path = transformers.utils.cached_file(adapter, USAGE_FILE, revision=revision_of(adapter))
    return Usage.read(Path(path)).quantize


def load_adapter_tensors(adapter: str) -> dict[str, Any]:
    """Return a saved adapter's tensors by name, on the CPU."""
    peft = import_peft()
    return peft.utils.load_peft_weights(adapter, "cpu", revision=revision_of(adapter))


def with_saved_adapter(model: Any, adapter: str) -> Any:
    """Wrap a model in a saved adapter, and refuse one whose tensors have other names.

    Such an adapter would stay blank, which peft only warns of. Its own strict check is too strict:
    peft saves resized embeddings twice, and then calls one copy unexpected.
    """
    peft = import_peft()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unexpected adapter keys")
        warnings.filterwarnings("error", ".*(missing adapter keys|unexpected adapter keys.*lora_)")
        return peft.PeftModel.from_pretrained(
            model, adapter, is_trainable=True, revision=revision_of(adapter)
        )


def is_plain_lora(adapter: str) -> bool:
    """Return whether an adapter only adds to its layers' outputs, and never reads their weights."""
    config = load_adapter_config(adapter)
    reads_weights = any(getattr(config, name, None) for name in ("use_dora", "target_parameters"))
    return config.peft_type == "LORA" and not reads_weights


def rewrites_its_base(adapter: str) -> bool:
    """Return whether loading an adapter may change the weights of its base.

    OLoRA does so as it starts, and so may any saved tensor that is not LoRA's own.
    """
    with explaining_errors(adapter):
        if getattr(load_adapter_config(adapter), "init_lora_weights", None) == "olora":
            return True
        return any("lora_" not in name for name in load_adapter_tensors(adapter))
