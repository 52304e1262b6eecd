"""Writes a model's usage into its folder: for Treadle, and in the files that transformers reads."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE, GENERATION_CONFIG_NAME

from treadle.lm.chat.template_defaults import with_defaults
from treadle.lm.chat.templates.template import Template
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.usage import Usage

# These describe the vocabulary. The rest of a base model's generation config was not in force when it was scored.
TOKEN_KEYS = ("bos_token_id", "pad_token_id")


def save_usage(folder: Path, usage: Usage, files: ModelFiles) -> None:
    """Add to a folder that holds the weights and the tokenizer of the model that `files` describes."""
    usage.write(folder)
    _save_template(folder, usage, files)
    _save_generation_config(folder, usage, files.end_tokens, files.tokenizer)


def _save_template(folder: Path, usage: Usage, files: ModelFiles) -> None:
    tokenizer = files.tokenizer
    variables = dict(usage.chat_template_kwargs)
    template = tokenizer.chat_template
    if (
        "chat_template" in variables
    ):  # transformers takes this one as a template to use in place of the model's
        template = tokenizer.get_chat_template(variables.pop("chat_template"))

    is_plain = usage.plain_text or not template
    template = with_defaults(
        template,
        system=usage.system,
        variables=variables,
        plain_start=_start_of_plain_text(tokenizer) if is_plain else None,
        in_parts=Template(tokenizer, sees=files.processor is not None).takes_parts,
    )
    by_name = template if isinstance(template, dict) else {"default": template}
    for name, text in by_name.items():
        path = (
            folder / CHAT_TEMPLATE_FILE
            if name == "default"
            else folder / CHAT_TEMPLATE_DIR / f"{Path(name).name}.jinja"
        )
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(text), encoding="utf-8")


def _start_of_plain_text(tokenizer: Any) -> str:
    """Return what a template has to write for the tokens that the tokenizer itself puts before plain text."""
    tokens = tokenizer.encode("a")
    start = tokenizer.bos_token if tokens[0] == tokenizer.bos_token_id else ""
    # SentencePiece adds a space before the first word, but may not do so after a special token.
    needs_space = tokenizer.encode(f"{start} a", add_special_tokens=False) == tokens
    is_alike = tokenizer.encode(f"{start}a", add_special_tokens=False) == tokens
    return f"{start} " if needs_space and not is_alike else start


def _save_generation_config(
    folder: Path, usage: Usage, end_tokens: Collection[int], tokenizer: Any
) -> None:
    path = folder / GENERATION_CONFIG_NAME
    before = json.loads(path.read_bytes()) if path.exists() else {}
    config = {key: before.get(key, getattr(tokenizer, key)) for key in TOKEN_KEYS}
    config["eos_token_id"] = sorted(end_tokens) or None
    config["max_new_tokens"] = usage.max_tokens
    config["do_sample"] = usage.temperature > 0
    if config["do_sample"]:
        # A top_k of 0 has to be spelt out, since transformers would take 50.
        config |= {"temperature": usage.temperature, "top_p": usage.top_p, "top_k": usage.top_k}
    # Stop strings stay out: with them here, every call of `generate` that is not given the tokenizer fails.
    config = {key: value for key, value in config.items() if value is not None}
    path.write_text(json.dumps(config, indent=2) + "\n")
