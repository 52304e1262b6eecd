"""One usage for a merge of models that may each have been scored in another way."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.lm.model.usage import SAMPLING_KEYS, Usage


def merged_usage(usages: Mapping[str, Usage], warn: Callable[[str], None]) -> Usage:
    """Join the usages, given by their models' names. The first model that has a setting decides it."""

    def choose(setting: str, values: Mapping[str, Any], unset: Any) -> Any:
        chosen = next(
            (name for name, value in values.items() if value != unset), next(iter(values))
        )
        if any(value != values[chosen] for value in values.values()):
            each = "; ".join(f"{name} has {_shown(value)}" for name, value in values.items())
            warn(f"The models differ in {setting}: {each}. The merge has that of {chosen}.")
        return values[chosen]

    fields: dict[str, Any] = {}
    fields["system"] = choose(
        "system", {name: usage.system or None for name, usage in usages.items()}, None
    )
    fields["stop"] = choose("stop", {name: usage.stop for name, usage in usages.items()}, [])
    fields["plain_text"] = choose(
        "plain_text", {name: usage.plain_text for name, usage in usages.items()}, None
    )

    fields["chat_template_kwargs"] = {}
    for key in dict.fromkeys(
        key for usage in usages.values() for key in usage.chat_template_kwargs
    ):
        values = {name: usage.chat_template_kwargs.get(key) for name, usage in usages.items()}
        fields["chat_template_kwargs"][key] = choose(f"chat_template_kwargs.{key}", values, None)

    # A mix of one model's temperature and another's top_p was never scored, so these stay together.
    samplings = {
        name: usage.model_dump(include=set(SAMPLING_KEYS)) for name, usage in usages.items()
    }
    fields |= choose("their sampling", samplings, None)
    return Usage(**fields, max_tokens=max(usage.max_tokens for usage in usages.values()))


def _shown(value: Any) -> str:
    if value is None or value == []:
        return "none"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
