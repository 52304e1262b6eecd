"""The steps that reading a row's answer and reading a reply have in common."""

import re

import sympy

from treadle.tasks.rewards.mathematics.equality import number_in
from treadle.tasks.rewards.mathematics.formulas import Formula, find_formulas, without_delimiters
from treadle.tasks.rewards.mathematics.notation import normalize_notation
from treadle.tasks.rewards.mathematics.number_words import words_to_digits
from treadle.tasks.rewards.mathematics.quantities import Quantity, read_quantity
from treadle.tasks.rewards.mathematics.units import split_unit

LETTER_SCALES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
NUMBER_AND_SCALE_LETTER = re.compile(r"(?P<number>-?[\d.]+)(?P<letter>[kKMB])")
COMMA_BETWEEN_DIGITS = re.compile(r"-?\d+,\d+")
# It matches the letter before a value, as in "(B) 26".
CHOICE_LETTER = re.compile(r"\(?(?P<letter>[A-E])\) *(?=[-\d\\$])")
LIST_SEPARATOR = re.compile(r"[,;]|,? ?(?:and|or)")


def normalize(text: str) -> str:
    """Rewrite a text in the one notation that `find_formulas` reads."""
    text = without_delimiters(text)
    # Words such as "one" are too common in prose to be read as numbers where there are digits.
    if not re.search(r"\d", text):
        text = words_to_digits(text)
    return normalize_notation(text).strip()


def normalize_words(text: str) -> str:
    """Give one spelling to an answer such as "No solution"."""
    words = re.findall(r"[^\s.,;:!?()\"']+", text.casefold())
    return " ".join(words)


def candidate_formulas(text: str, *, is_answer: bool) -> list[Formula]:
    """Return the formulas that may be the answer.

    Lone letters count only where there is nothing else, or where one directly follows a formula.
    """
    formulas = find_formulas(text, is_answer=is_answer)
    without_letters = [formula for formula in formulas if not _is_lone_letter(formula)]
    if not without_letters:
        return formulas
    if any(_is_lone_letter(formula) and formula.before == " " for formula in formulas[1:]):
        return formulas
    return without_letters


def _is_lone_letter(formula: Formula) -> bool:
    return re.fullmatch(r"[a-zA-Z]", formula.text) is not None


def split_choice_letter(text: str) -> tuple[list[Quantity], str]:
    """Return the reading of a multiple-choice letter at the start, if any, and the other text."""
    choice = CHOICE_LETTER.match(text)
    if not choice:
        return [], text
    return [read_quantity(Formula(choice["letter"]))], text[choice.end() :]


def join_as_list(formulas: list[Formula]) -> Formula | None:
    """Join formulas such as "30°, 45° and 60°", whose units stand between them.

    Return None unless there are several, with one unit, and separated as the items of a list are.
    """
    splits = [split_unit(formula.after) for formula in formulas]
    units = {split.unit for split in splits}
    if len(formulas) < 2 or len(units) > 1:
        return None
    if not all(LIST_SEPARATOR.fullmatch(split.rest.strip()) for split in splits[:-1]):
        return None
    text = ", ".join(formula.text for formula in formulas)
    return Formula(text, before=formulas[0].before, after=formulas[-1].after)


def read_approximation(formula: Formula) -> list[Quantity]:
    """Read 10/3 ≈ 3.33 as its right side, and also as its left if that does round to the right."""
    exact_text, _, rounded_text = formula.text.rpartition("≈")
    exact = read_quantity(formula.with_text(exact_text))
    rounded = read_quantity(formula.with_text(rounded_text))
    number = number_in(exact.value)
    if number is None or rounded.decimal_places is None or not number.is_real:
        return [rounded]
    last_place = sympy.Rational(1, 10**rounded.decimal_places)
    if abs(number - rounded.value) < last_place:
        return [exact, rounded]
    return [rounded]


def read_letter_as_scale(formula: Formula) -> list[Quantity]:
    """Return the reading of 2k as 2000, or no reading for a formula of another form.

    Where 2k is twice a variable, the other side will not say 2000 by chance.
    """
    match = NUMBER_AND_SCALE_LETTER.fullmatch(formula.text)
    if not match:
        return []
    product = f"{match['number']}*{LETTER_SCALES[match['letter']]}"
    return [read_quantity(formula.with_text(product))]
