"""The steps that reading a row's answer and reading a reply have in common."""

import re

import sympy

from treadle.tasks.rewards.mathematics import finding
from treadle.tasks.rewards.mathematics.equality import number_in
from treadle.tasks.rewards.mathematics.finding import Formula
from treadle.tasks.rewards.mathematics.notation import usual_notation
from treadle.tasks.rewards.mathematics.number_words import with_words_as_digits
from treadle.tasks.rewards.mathematics.quantities import Quantity, read_quantity
from treadle.tasks.rewards.mathematics.units import unit_at_start

LETTER_SCALES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
COMMA_BETWEEN_DIGITS = re.compile(r"-?\d+,\d+")
CHOICE = re.compile(r"\(?([A-E])\) *(?=[-\d\\$])")  # a letter before its value, as in "(B) 26"
LETTER = re.compile(r"[a-zA-Z]")


def prepared(text: str) -> str:
    text = finding.without_delimiters(text)
    # Words such as "one" are too common in prose to be read as numbers where there are digits.
    if not re.search(r"\d", text):
        text = with_words_as_digits(text)
    return usual_notation(text).strip()


def formulas_in(text: str, *, is_answer: bool) -> list[Formula]:
    """A lone letter counts only where there is nothing else, or where it stands right after another formula."""
    found = finding.formulas(text, is_answer=is_answer)
    kept = [formula for formula in found if not LETTER.fullmatch(formula.text)]
    if not kept or any(
        LETTER.fullmatch(formula.text) and formula.before == " " for formula in found[1:]
    ):
        return found
    return kept


def without_choice(text: str) -> tuple[list[Quantity], str]:
    """Return the letter of a multiple-choice answer, if it has one, and the rest of the text."""
    choice = CHOICE.match(text)
    if not choice:
        return [], text
    return [read_quantity(Formula(choice[1], "", ""))], text[choice.end() :]


def as_list(found: list[Formula]) -> Formula | None:
    """Join formulas such as "30°, 45° and 60°" or "2 cm, 3 cm", whose units stand between them."""
    units = {unit_at_start(formula.after)[0] for formula in found}
    gaps = [unit_at_start(formula.after)[1].strip() for formula in found[:-1]]
    if (
        not gaps
        or len(units) > 1
        or not all(re.fullmatch(r"[,;]|,? ?(?:and|or)", gap) for gap in gaps)
    ):
        return None
    return Formula(", ".join(formula.text for formula in found), found[0].before, found[-1].after)


def both_sides(formula: Formula) -> list[Quantity]:
    """In 10/3 ≈ 3.33 either side is the answer, provided that the second is the first one rounded."""
    exact_text, _, rounded_text = formula.text.rpartition("≈")
    exact = read_quantity(formula._replace(text=exact_text))
    rounded = read_quantity(formula._replace(text=rounded_text))
    number = number_in(exact.value)
    if number is None or rounded.places is None or not number.is_real:
        return [rounded]
    is_rounding = abs(number - rounded.value) < sympy.Rational(1, 10**rounded.places)
    return [exact, rounded] if is_rounding else [rounded]


def as_words(text: str) -> str:
    """Give one spelling to an answer such as "No solution"."""
    return " ".join(re.findall(r"[^\s.,;:!?()\"']+", text.casefold()))


def with_letter_as_scale(formula: Formula) -> list[Quantity]:
    """2k may be 2000 as well. Where it is twice a variable, the other side will not say 2000 by chance."""
    if not re.fullmatch(r"-?[\d.]+[kKMB]", formula.text):
        return []
    return [
        read_quantity(
            formula._replace(text=f"{formula.text[:-1]}*{LETTER_SCALES[formula.text[-1]]}")
        )
    ]
