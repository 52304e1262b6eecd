"""Reads a row's answer. All of it must be understood, or else it is refused.

An answer that is misread rewards wrong replies for a whole run, so nothing is guessed here.
"""

import re

from treadle.tasks.rewards.mathematics import markers
from treadle.tasks.rewards.mathematics.formulas import Formula, without_delimiters
from treadle.tasks.rewards.mathematics.qualifiers import may_be_altered
from treadle.tasks.rewards.mathematics.quantities import Quantity, QuantityInText, read_quantities
from treadle.tasks.rewards.mathematics.reading import (
    COMMA_BETWEEN_DIGITS,
    candidate_formulas,
    join_as_list,
    normalize,
    normalize_words,
    read_approximation,
    read_letter_as_scale,
    split_choice_letter,
)

# This is for an answer without a number, such as "no real solutions".
MAX_PHRASE_WORDS = 3
AMOUNT = r"\\?[$€£¥₹]?[\d.]+"
# It matches "10-15", "$5 - $10", "5%-10%" and "1.5-2k".
RANGE = re.compile(rf"{AMOUNT}%? ?- ?{AMOUNT}[%kKMB]?")
# What cannot be calculated with is compared as text if it is LaTeX, a time or a date, or has an
# index.
COMPARABLE_AS_TEXT = re.compile(r"\\[a-z]|\d[-:/._]\d|\w_")


def read_row_answer(text: str) -> list[Quantity]:
    """Return each reading that is right.

    Raise ValueError with a reason that completes the sentence "The answer ...".
    """
    answer = _final_answer(text)
    choice_readings, normalized = split_choice_letter(normalize(answer))
    formulas = candidate_formulas(normalized, is_answer=True)
    if not formulas or _is_phrase(normalized):
        return [_read_phrase(normalized)]

    quantity, formula = _only_quantity(formulas)
    is_latex = without_delimiters(answer) != answer
    if not is_latex:
        _refuse_ambiguous_notation(formula)
    if may_be_altered(formula):
        raise ValueError("has words or signs beside its number that may change it")
    if "≈" in formula.text:
        return read_approximation(formula)
    if not COMPARABLE_AS_TEXT.search(formula.text) and quantity.value is None:
        raise ValueError("is not a well-formed formula")
    return [quantity, *choice_readings, *read_letter_as_scale(formula)]


def _final_answer(text: str) -> str:
    """Return the result of a worked solution, or all of any other text."""
    if len(set(markers.boxed_answers(text))) > 1:
        raise ValueError("has several boxes that differ")
    marked = markers.marked_answer(text.strip())
    if marked:
        return marked
    announced = markers.announced_answers(text)
    if announced:
        return announced[0]
    return text


def _is_phrase(text: str) -> bool:
    has_mathematics = re.search(r"[\d\\+*/^=<>]", text) is not None
    has_word = re.search(r"[^\W\d]{3}", text) is not None
    return has_word and not has_mathematics


def _read_phrase(text: str) -> Quantity:
    phrase = normalize_words(text)
    if not 0 < len(phrase.split()) <= MAX_PHRASE_WORDS:
        raise ValueError("has no number or formula in it")
    return Quantity(phrase)


def _only_quantity(formulas: list[Formula]) -> QuantityInText:
    quantities = read_quantities(formulas)
    if len(quantities) == 1:
        return quantities[0]
    joined = join_as_list(formulas)
    if joined is None:
        raise ValueError("has several numbers, and none is marked as the final one")
    return read_quantities([joined])[0]


def _refuse_ambiguous_notation(formula: Formula) -> None:
    if COMMA_BETWEEN_DIGITS.fullmatch(formula.text):
        decimal = formula.text.replace(",", ".")
        pair = formula.text.replace(",", ", ")
        raise ValueError(f"may be the number {decimal} or the two numbers {pair}")
    if RANGE.fullmatch(formula.text):
        raise ValueError("may be a range or a difference")
    if re.fullmatch(r"[\d.]+[mgshlL]", formula.text):
        number = formula.text[:-1]
        letter = formula.text[-1]
        raise ValueError(f"may have a unit, {number} {letter}, or be the product {number}*{letter}")
