"""The table of domains, and the ways to find the one that something belongs to."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.config.files import StrPath
from treadle.config.recipe import Recipe
from treadle.domains.domain_type import DomainType
from treadle.tasks.settings import Function

# Each domain's `DomainType`, as "module:class". They are asked from the last to the first, since
# the first takes whatever no other recognises.
DOMAINS = {
    "language": "treadle.domains.language.entry:LanguageType",
    "control": "treadle.domains.control.entry:ControlType",
}


def domain_of_settings(tables: Sequence[Mapping[str, Any]]) -> DomainType[Any]:
    """Return the domain of a recipe that is not validated yet, given its top and its stages."""
    for domain_type in _domain_types():
        if any(domain_type.recognises(values) for values in tables):
            return domain_type
    raise LookupError("no domain recognises these settings")


def domain_of_recipe(recipe: Recipe) -> DomainType[Any]:
    """Return the domain that has made a recipe."""
    return next(domain for domain in _domain_types() if domain.recipe_class is type(recipe))


def domain_of_model(*models: StrPath | Function) -> DomainType[Any]:
    """Return the domain of a run, of a trained model, or of a function that stands in for one.

    Of several models it is the first that knows any, which can then say what the others lack.
    """
    return next(domain for domain in _domain_types() if any(map(domain.recognises_model, models)))


def _domain_types() -> Iterator[DomainType[Any]]:
    for path in reversed(DOMAINS.values()):
        yield pkgutil.resolve_name(path)()
