"""The units that an answer may have, and conversions between them.

Other words after a number, such as "apples", only say what was counted.
"""

import re
from fractions import Fraction
from typing import NamedTuple

from treadle.tasks.rewards.characters import word_pattern

INCH = Fraction("0.0254")  # metres
# For each dimension, each unit's size and names. Only units of one dimension can be converted.
# A name of more than three letters may take a plural s. A name in lower case counts in either case,
# and a capital letter only as it is.
UNITS_BY_DIMENSION: dict[str, list[tuple[Fraction | int, str]]] = {
    "length": [
        (Fraction(1, 10**9), "nm nanometer nanometre"),
        (Fraction(1, 1000), "mm millimeter millimetre"),
        (Fraction(1, 100), "cm centimeter centimetre"),
        (1, "m meter metre"),
        (1000, "km kms kilometer kilometre"),
        (INCH, "inch inches"),
        (12 * INCH, "ft foot feet"),
        (36 * INCH, "yd yds yard"),
        (63360 * INCH, "mi mile"),
    ],
    "mass": [
        (Fraction(1, 1000), "mg milligram"),
        (1, "g gram gramme"),
        (1000, "kg kgs kilo kilogram"),
        (10**6, "tonne"),
    ],
    # A pound is a weight or a sum of money, and only the question tells which.
    "pound": [
        (1, "lb lbs pound £ gbp"),
        (Fraction(1, 16), "oz ounce"),
        (Fraction(1, 100), "pence"),
    ],
    "ton": [(1, "ton tons")],
    "volume": [(Fraction(1, 1000), "ml milliliter millilitre"), (1, "l liter litre")],
    "gallon": [(1, "gal gallon"), (Fraction(1, 4), "quart"), (Fraction(1, 8), "pint")],
    "time": [
        (Fraction(1, 1000), "ms millisecond"),
        (1, "s sec secs second"),
        (60, "min mins minute"),
        (3600, "h hr hrs hour"),
        (86400, "day days"),
        (7 * 86400, "week"),
    ],
    "calendar": [(1, "month"), (12, "yr yrs year")],
    "dollar": [(1, "$ usd dollar"), (Fraction(1, 100), "¢ cent")],
    "euro": [(1, "€ eur euro")],
    "yen": [(1, "¥ yen yuan")],
    "rupee": [(1, "₹ inr rupee")],
    "degree": [(1, "° deg degree")],
    "celsius": [(1, "°c celsius")],
    "fahrenheit": [(1, "°f fahrenheit")],
    "radian": [(1, "rad radian")],
    "watt": [(1, "W watt"), (1000, "kw kilowatt")],
    "joule": [(1, "J joule"), (1000, "kj kilojoule")],
    "newton": [(1, "N newton")],
    "volt": [(1, "V volt")],
    "ampere": [(1, "A amp amps ampere")],
    "ohm": [(1, "ohm ohms")],
    "kelvin": [(1, "K kelvin")],
    "hertz": [(1, "hz hertz"), (1000, "khz")],
    "pascal": [(1, "pa pascal"), (1000, "kpa")],
    "mole": [(1, "mol mole")],
    "byte": [(1, "byte"), (10**3, "kb"), (10**6, "mb"), (10**9, "gb"), (10**12, "tb")],
    "morning": [(1, "am")],
    "afternoon": [(1, "pm")],
    "before": [(1, "bc bce")],
    "after": [(1, "ad ce")],
}
# These patterns are replaced before a unit is looked up.
ALTERNATIVE_SPELLINGS = {
    r"\bmph\b": "mi/h",
    r"\b(?:kph|kmh|kmph)\b": "km/h",
    # "p.m." becomes "pm".
    r"\b([ap])\.m\b\.?": r"\1m",
    # "degrees Celsius" becomes "°C".
    r"(?:°|degrees?) ?(c|f)(?:elsius|ahrenheit)?\b": r"°\1",
}
POWER_WORDS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}
# "20 degrees" may be a temperature on either scale.
COMPATIBLE_DIMENSIONS = ({"degree", "celsius"}, {"degree", "fahrenheit"})


class Unit(NamedTuple):
    """A unit such as kg, cm^2 or km/h."""

    dimension: str
    size: Fraction  # in the dimension's unit of size 1, raised to `power`
    power: int = 1
    per: "Unit | None" = None


class UnitSplit(NamedTuple):
    """The unit with which a text begins, if there is one, and the rest of the text."""

    unit: Unit | None
    rest: str


def _units_by_name() -> dict[str, Unit]:
    units = {}
    for dimension, entries in UNITS_BY_DIMENSION.items():
        for size, names in entries:
            unit = Unit(dimension, Fraction(size))
            for name in names.split():
                units[name] = unit
                if len(name) > 3:
                    units[f"{name}s"] = unit
    return units


def _name_pattern(name: str) -> str:
    if name.isupper():
        # This group is sensitive to case, although the whole pattern is not.
        return f"(?-i:{name})"
    return word_pattern(name)


UNITS = _units_by_name()
LONGEST_NAMES_FIRST = sorted(UNITS, key=len, reverse=True)
UNIT_NAME = "|".join(_name_pattern(name) for name in LONGEST_NAMES_FIRST)
UNIT = re.compile(
    rf"""
    [ -]*
    (?: (?P<word_before>square|sq|cubic|cu) \.? [ ] )?     # sq. ft
    (?P<name>{UNIT_NAME}) (?![a-z'])
    (?: \^\{{? (?P<exponent>[23]) \}}?                     # ft^2
      | [ ] (?P<word_after>squared|cubed)\b                # feet squared
    )?
    """,
    re.IGNORECASE | re.VERBOSE,
)
# It matches what stands between the units in "km/h" and "miles an hour".
PER = re.compile(r" ?/| (?:per|an?|each|every)(?= )")


def split_unit(text: str) -> UnitSplit:
    """Take the unit from the start of a text."""
    for pattern, replacement in ALTERNATIVE_SPELLINGS.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    match = UNIT.match(text)
    if not match:
        return UnitSplit(None, text)

    name = match["name"]
    if name not in UNITS:
        name = name.lower()
    dimension = UNITS[name].dimension
    power = _power_of(match)
    size = UNITS[name].size ** power
    rest = text[match.end() :]

    per = PER.match(rest)
    if per:
        divisor = split_unit(rest[per.end() :])
        if divisor.unit is not None:
            return UnitSplit(Unit(dimension, size, power, per=divisor.unit), divisor.rest)
    return UnitSplit(Unit(dimension, size, power), rest)


def _power_of(unit_match: re.Match[str]) -> int:
    if unit_match["exponent"]:
        return int(unit_match["exponent"])
    for word in unit_match.group("word_before", "word_after"):
        if word:
            return POWER_WORDS.get(word.lower(), 1)
    return 1


def conversion_factor(source: Unit | None, target: Unit | None) -> Fraction | None:
    """Return the factor from one unit to the other, or None if they measure different things.

    A unit that is left out is taken to be the other side's, since the question usually names it.
    """
    if source is None or target is None:
        return Fraction(1)
    if {source.dimension, target.dimension} in COMPATIBLE_DIMENSIONS:
        return Fraction(1)
    if source.dimension != target.dimension or source.power != target.power:
        return None
    divisor_factor = conversion_factor(source.per, target.per)
    if divisor_factor is None:
        return None
    return source.size / target.size / divisor_factor
