"""The settings as the help and the reference present them: the common ones, then all by topic."""

import inspect
from typing import Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from treadle.config.recipe import Recipe, sections
from treadle.runtime.settings import Settings

# Most runs need no others.
COMMON_SETTINGS = (
    # What is trained, and on what.
    "model",
    "data",
    "prompt_column",
    "prompt_template",
    "answer_column",
    "eval_data",
    "holdout",
    "reward",
    "task",
    "system",
    "max_tokens",
    "env",
    # How it learns.
    "algorithm",
    "lr",
    "lora_rank",
    "kl_coef",
    "prompts_per_step",
    "group_size",
    # How long it runs, and where the results go.
    "steps",
    "epochs",
    "env_steps",
    "eval_every",
    "seed",
    "out",
    # How it is spread over processes.
    "staleness",
    "workers",
    "learners",
)


class Topic(NamedTuple):
    """One settings class of a recipe. The fields of a section are named `section.field`."""

    title: str
    fields: dict[str, FieldInfo]


def topics(*recipe_classes: type[Settings]) -> list[Topic]:
    """Return each recipe's topics, then those that they share, then experimental ones."""
    bases: list[type[Settings]] = []
    for recipe_class in recipe_classes:
        for base in recipe_class.__bases__:
            if base is Recipe:
                # It only joins the topics that all runs share.
                bases.extend(Recipe.__bases__)
            elif issubclass(base, Settings):
                bases.append(base)
    distinct_bases = dict.fromkeys(bases)
    all_topics = [_topic(base) for base in sorted(distinct_bases, key=bases.count)]
    return sorted(all_topics, key=lambda topic: topic.title.startswith("Experimental"))


def description(field: FieldInfo) -> str:
    """Return a field's docstring as one line."""
    return " ".join(str(field.description).split())


def choices(field: FieldInfo) -> tuple[str, ...]:
    """Return the values that a field is limited to, or nothing if it takes any."""
    for annotation in [field.annotation, *get_args(field.annotation)]:
        if get_origin(annotation) is Literal:
            return get_args(annotation)
    return ()


def _topic(settings_class: type[Settings]) -> Topic:
    section_classes = dict(sections(settings_class))
    fields = {}
    for name, field in settings_class.model_fields.items():
        if name not in section_classes:
            fields[name] = field
    for section, section_class in section_classes.items():
        # A section that extends another lists only the fields that it adds.
        declared = inspect.get_annotations(section_class)
        for name, field in section_class.model_fields.items():
            if name in declared:
                fields[f"{section}.{name}"] = field
    title = str(settings_class.__doc__).splitlines()[0]
    return Topic(title, fields)
