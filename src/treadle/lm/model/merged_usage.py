"""Finds one usage for a merge of models that may each have been scored in another way."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.lm.model.usage import SAMPLING_KEYS, Usage

MAX_SHOWN_CHARACTERS = 80

Warn = Callable[[str], None]


def merged_usage(usages: Mapping[str, Usage], warn: Warn) -> Usage:
    """Join usages, given by their models' names. The first model that has a setting decides it."""
    systems = {name: usage.system or None for name, usage in usages.items()}
    system = _choose("system", systems, warn)
    stops = {name: usage.stop for name, usage in usages.items()}
    stop = _choose("stop", stops, warn, unset=[])
    plain_texts = {name: usage.plain_text for name, usage in usages.items()}
    plain_text = _choose("plain_text", plain_texts, warn)
    template_kwargs = _merged_template_kwargs(usages, warn)

    # A mix of one model's temperature and another's top_p was never scored, so these stay together.
    samplings = {
        name: usage.model_dump(include=set(SAMPLING_KEYS)) for name, usage in usages.items()
    }
    sampling = _choose("their sampling", samplings, warn)
    templates = {name: usage.prompt_template for name, usage in usages.items()}
    prompt_template = _choose("prompt_template", templates, warn)
    return Usage(
        prompt_template=prompt_template,
        system=system,
        stop=stop,
        plain_text=plain_text,
        chat_template_kwargs=template_kwargs,
        max_tokens=max(usage.max_tokens for usage in usages.values()),
        **sampling,
    )


def _merged_template_kwargs(usages: Mapping[str, Usage], warn: Warn) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for usage in usages.values():
        merged |= usage.chat_template_kwargs
    for key in merged:
        values = {name: usage.chat_template_kwargs.get(key) for name, usage in usages.items()}
        merged[key] = _choose(f"chat_template_kwargs.{key}", values, warn)
    return merged


def _choose(setting: str, values: Mapping[str, Any], warn: Warn, unset: Any = None) -> Any:
    """Return the first of the models' values that is set, and warn if they differ."""
    models_that_set_it = [name for name, value in values.items() if value != unset]
    if not models_that_set_it:
        return unset
    chosen = models_that_set_it[0]
    if any(value != values[chosen] for value in values.values()):
        listing = "; ".join(f"{name} has {_shown(value)}" for name, value in values.items())
        warn(f"The models differ in {setting}: {listing}. The merge has that of {chosen}.")
    return values[chosen]


def _shown(value: Any) -> str:
    if value is None or value == []:
        return "none"
    text = repr(value)
    if len(text) <= MAX_SHOWN_CHARACTERS:
        return text
    return f"{text[: MAX_SHOWN_CHARACTERS - 3]}..."
