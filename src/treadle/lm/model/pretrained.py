"""Reads the parts of a pretrained model from a folder or from the Hub, at its pinned revision."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers

from treadle.errors import UserError, did_you_mean
from treadle.lm.model.pins import revision_of

# Where mistral-common is installed, Mistral's models would otherwise get its tokenizer, which has
# no chat template.
TOKENIZER_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}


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
    except Exception as error:  # the Hub's client, safetensors and transformers share no base class
        raise UserError(f"model: cannot load {name}. {remedy}\n{error}") from None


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


def load_processor(base: str, adapter: str | None, options: Mapping[str, Any]) -> Any:
    """Load the adapter's processor of images and text if it has one, or else the base's."""
    source = _source_of(["processor_config.json", "preprocessor_config.json"], base, adapter)
    processor = transformers.AutoProcessor.from_pretrained(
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
    import peft  # slow

    return peft.PeftConfig.from_pretrained(name, revision=revision)


def load_adapter_tensors(adapter: str) -> dict[str, Any]:
    """Return a saved adapter's tensors by name, on the CPU."""
    import peft  # slow

    return peft.utils.load_peft_weights(adapter, "cpu", revision=revision_of(adapter))


def with_saved_adapter(model: Any, adapter: str) -> Any:
    """Wrap a model in a saved adapter, and refuse one whose tensors have other names.

    Such an adapter would stay blank, which peft only warns of. Its own strict check is too strict:
    peft saves resized embeddings twice, and then calls one copy unexpected.
    """
    import peft  # slow

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unexpected adapter keys")
        warnings.filterwarnings("error", ".*(missing adapter keys|unexpected adapter keys.*lora_)")
        return peft.PeftModel.from_pretrained(
            model, adapter, is_trainable=True, revision=revision_of(adapter)
        )


def rewrites_its_base(adapter: str) -> bool:
    """Return whether loading an adapter may change the weights of its base.

    OLoRA does so as it starts, and so may any saved tensor that is not LoRA's own.
    """
    with explaining_errors(adapter):
        if getattr(load_adapter_config(adapter), "init_lora_weights", None) == "olora":
            return True
        return any("lora_" not in name for name in load_adapter_tensors(adapter))
