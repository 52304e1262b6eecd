"""A search space: the range or the choices of each setting, read from what a user wrote."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.errors import UserError
from treadle.runtime.settings import toml_or_text

FORMS = "Write LOW:HIGH, LOW:HIGH:log, or choices such as 4,8,16."


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. With `log`, each factor of ten is as likely as another."""

    low: float
    high: float
    log: bool = False
    is_whole: bool = False

    def __contains__(self, value: object) -> bool:
        return is_number(value) and self.low <= value <= self.high  # type: ignore[operator]

    def __str__(self) -> str:
        return f"{self.low:g}:{self.high:g}{':log' if self.log else ''}"


@dataclass(frozen=True)
class Choices:
    """Some values, in no order."""

    values: tuple[Any, ...]

    def __contains__(self, value: object) -> bool:
        return value in self.values

    def __str__(self) -> str:
        return ",".join(map(str, self.values))


Dimension = Range | Choices
# A setting within a section or a table has a name with dots, such as `lora.alpha`.
Space = dict[str, Dimension]


def is_number(value: object) -> bool:
    """Say whether a value is a finite number. True and false are none."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def read_space(search: Mapping[str, Any], prefix: str = "") -> Space:
    """Return the space that the setting `search` spells."""
    space: Space = {}
    for key, written in search.items():
        name = prefix + key
        if isinstance(written, Mapping) and written.keys() == {"choices"}:
            space[name] = _choices(name, written["choices"])
        elif isinstance(written, Mapping):
            space |= read_space(written, f"{name}.")
        else:
            space[name] = _read_dimension(name, written)
    return space


def _read_dimension(name: str, written: Any) -> Dimension:
    if isinstance(written, str):
        text = written.strip()
        if ":" in text and _as_number(text.partition(":")[0]) is not None:
            return _read_range(name, text)
        if not text.startswith("["):
            parts = [part.strip() for part in text.split(",")]
            return _choices(name, [_read_choice(part) for part in parts if part])
        written = toml_or_text(text)
    # As in `env_ranges`, a list of two numbers is a range.
    if isinstance(written, list | tuple) and len(written) == 2 and all(map(is_number, written)):
        return _read_range(name, f"{written[0]}:{written[1]}")
    return _choices(name, written)


def _choices(name: str, values: Any) -> Choices:
    if not isinstance(values, list | tuple):
        values = [values]
    if not values:
        raise UserError(f"search: {name} has nothing to try. {FORMS}")
    return Choices(tuple(values))


def _read_choice(text: str) -> Any:
    value = toml_or_text(text)
    # TOML does not take a number such as .5.
    if isinstance(value, str) and _as_number(text) is not None:
        return _as_number(text)
    return value


def _read_range(name: str, text: str) -> Range:
    low_text, high_text, *scale = (part.strip() for part in text.split(":"))
    low = _as_number(low_text)
    high = _as_number(high_text)
    if low is None or high is None or scale not in ([], ["log"]):
        raise UserError(f"search: {name} cannot be '{text}'. {FORMS}")
    if low >= high:
        raise UserError(f"search: {name} is '{text}'. The first end must be the lower one.")
    if scale and low <= 0:
        raise UserError(f"search: {name} is '{text}', but a log range has to start above 0.")
    return Range(low, high, log=bool(scale))


def _as_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(number) if text.strip().lstrip("+-").isdigit() else number


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings whose names may have dots as the tables that a recipe has."""
    tables: dict[str, Any] = {}
    for name, value in settings.items():
        *sections, key = name.split(".")
        table = tables
        for section in sections:
            table = table.setdefault(section, {})
        table[key] = value
    return tables


def value_at(settings: Any, name: str) -> Any:
    """Return a recipe's value for a name that may have dots, or None if it has none."""
    value = settings
    for part in name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else getattr(value, part, None)
    return value


def rounded(number: float) -> float:
    """Return a number with four significant digits, so that what is shown is what was tried."""
    return float(f"{number:.4g}")
