"""Writes a model's usage into its folder, both for Treadle and for transformers."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    CHAT_TEMPLATE_DIR,
    CHAT_TEMPLATE_FILE,
    GENERATION_CONFIG_NAME,
)

from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.usage import Usage
from treadle.lm.templates.defaults import with_defaults
from treadle.lm.templates.template import ChatTemplate

# These describe the vocabulary. The rest of a base model's generation config was not in force when
# it was scored.
TOKEN_KEYS = ("bos_token_id", "pad_token_id")


def save_usage(folder: Path, usage: Usage, files: ModelFiles) -> None:
    """Add a usage to a folder that holds the weights and the tokenizer of the model in `files`."""
    quantize: str | None = usage.quantize
    if files.bits:
        quantize = f"{files.bits}bit"
    elif files.stored_format.bits and (folder / ADAPTER_CONFIG_NAME).exists():
        quantize = "none"
    usage.model_copy(update={"quantize": quantize}).write(folder)
    _save_template(folder, usage, files)
    _save_generation_config(folder, usage, files.end_tokens, files.tokenizer)


def _save_template(folder: Path, usage: Usage, files: ModelFiles) -> None:
    for name, text in templates_with_usage(usage, files).items():
        if name == "default":
            path = folder / CHAT_TEMPLATE_FILE
        else:
            path = folder / CHAT_TEMPLATE_DIR / f"{Path(name).name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")


def templates_with_usage(usage: Usage, files: ModelFiles) -> dict[str, str]:
    """Return the model's chat templates by name, with the usage's settings as their defaults."""
    tokenizer = files.tokenizer
    variables = dict(usage.chat_template_kwargs)
    template = tokenizer.chat_template
    if "chat_template" in variables:
        # transformers takes this variable as a template to use in place of the model's.
        template = tokenizer.get_chat_template(variables.pop("chat_template"))

    plain_start = None
    if usage.plain_text or not template:
        plain_start = _start_of_plain_text(tokenizer)
    template = with_defaults(
        template,
        system=usage.system,
        variables=variables,
        prompt_template=usage.prompt_template,
        plain_start=plain_start,
        in_parts=ChatTemplate(tokenizer, has_vision=files.processor is not None).takes_parts,
    )
    if isinstance(template, dict):
        return template
    return {"default": str(template)}


def _start_of_plain_text(tokenizer: Any) -> str:
    """Return what a template must write for the tokens that a tokenizer puts before plain text."""
    tokens = tokenizer.encode("a")
    start = ""
    if tokens[0] == tokenizer.bos_token_id:
        start = tokenizer.bos_token
    # SentencePiece adds a space before the first word, but may not do so after a special token.
    fits_with_space = tokenizer.encode(f"{start} a", add_special_tokens=False) == tokens
    fits_without_space = tokenizer.encode(f"{start}a", add_special_tokens=False) == tokens
    if fits_with_space and not fits_without_space:
        return f"{start} "
    return start


def _save_generation_config(
    folder: Path, usage: Usage, end_tokens: Collection[int], tokenizer: Any
) -> None:
    """Write the sampling settings for transformers' `generate`.

    Stop strings stay out: with them, every call that is not given the tokenizer would fail.
    """
    path = folder / GENERATION_CONFIG_NAME
    old_config = {}
    if path.exists():
        old_config = json.loads(path.read_bytes())
    config = {key: old_config.get(key, getattr(tokenizer, key)) for key in TOKEN_KEYS}
    if end_tokens:
        config["eos_token_id"] = sorted(end_tokens)
    config["max_new_tokens"] = usage.max_tokens
    config["do_sample"] = usage.temperature > 0
    if config["do_sample"]:
        # A top_k of 0 has to be spelt out, since transformers would take 50.
        config |= {"temperature": usage.temperature, "top_p": usage.top_p, "top_k": usage.top_k}
    config = {key: value for key, value in config.items() if value is not None}
    path.write_text(json.dumps(config, indent=2) + "\n")
