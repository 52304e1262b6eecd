"""The units that an answer may have. Other words after a number, such as "apples", only say what was counted."""

import re
from fractions import Fraction
from typing import NamedTuple

INCH = Fraction("0.0254")
# By what they measure: each unit's size, and its names. A name of more than three letters may take a plural s.
# A name in lower case counts in either case, and a capital letter only as it is.
SIZES: dict[str, list[tuple[Fraction | int, str]]] = {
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
    "pound": [
        (1, "lb lbs pound £ gbp"),
        (Fraction(1, 16), "oz ounce"),
        (Fraction(1, 100), "pence"),
    ],  # either kind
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
ABBREVIATIONS = {
    r"\bmph\b": "mi/h",
    r"\b(?:kph|kmh|kmph)\b": "km/h",
    r"\b([ap])\.m\b\.?": r"\1m",
    r"(?:°|degrees?) ?(c|f)(?:elsius|ahrenheit)?\b": r"°\1",
}
POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}


class Unit(NamedTuple):
    kind: str  # what it measures
    size: Fraction
    power: int = 1
    per: "Unit | None" = None


UNITS = {
    spelling: Unit(kind, Fraction(size))
    for kind, sizes in SIZES.items()
    for size, names in sizes
    for name in names.split()
    for spelling in ([name, f"{name}s"] if len(name) > 3 else [name])
}
LONGEST_FIRST = sorted(UNITS, key=len, reverse=True)
NAME = "|".join(f"(?-i:{name})" if name.isupper() else re.escape(name) for name in LONGEST_FIRST)
UNIT = re.compile(
    rf"[ -]*(?:(square|sq|cubic|cu)\.? )?({NAME})(?![a-z'])(?:\^\{{?([23])\}}?| (squared|cubed)\b)?",
    re.IGNORECASE,
)
PER = re.compile(r" ?/| (?:per|an?|each|every)(?= )")


def unit_at_start(text: str) -> tuple[Unit | None, str]:
    """Return the unit with which a text begins, and the rest of the text."""
    for abbreviation, meaning in ABBREVIATIONS.items():
        text = re.sub(abbreviation, meaning, text, flags=re.IGNORECASE)
    match = UNIT.match(text)
    if not match:
        return None, text
    before, name, exponent, after = match.groups(default="")
    power = int(exponent) if exponent else POWERS.get((before or after).lower(), 1)
    unit = UNITS.get(name) or UNITS[name.lower()]
    unit = Unit(unit.kind, unit.size**power, power)
    rest = text[match.end() :]
    per = PER.match(rest)
    if per:
        divisor, remainder = unit_at_start(rest[per.end() :])
        if divisor:
            return unit._replace(per=divisor), remainder
    return unit, rest


def conversion(given: Unit | None, wanted: Unit | None) -> Fraction | None:
    """Return the factor from one unit to the other, or None if they measure different things.

    A unit that is left out is taken to be the other side's, since the question usually names it.
    """
    if given is None or wanted is None:
        return Fraction(1)
    kinds = {given.kind, wanted.kind}
    if kinds in ({"degree", "celsius"}, {"degree", "fahrenheit"}):
        return Fraction(1)
    divisor = conversion(given.per, wanted.per)
    if len(kinds) > 1 or given.power != wanted.power or divisor is None:
        return None
    return given.size / wanted.size / divisor
