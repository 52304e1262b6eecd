"""Reads a reply's final answer: the marked one, else the announced one, else the last number.

The functions return readings. One answer has several only where its notation does: "2k" may be
2000, or twice k. A reply that offers several answers has none, or listing guesses would pay.
"""

import re
from itertools import pairwise

from treadle.tasks.rewards.mathematics import markers
from treadle.tasks.rewards.mathematics.equality import is_equal
from treadle.tasks.rewards.mathematics.formulas import Formula
from treadle.tasks.rewards.mathematics.qualifiers import is_altered
from treadle.tasks.rewards.mathematics.quantities import (
    Quantity,
    adds_smaller_unit,
    read_quantities,
    read_quantity,
)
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

# This much text is searched for an answer that is not in a box.
MAX_ANSWER_CHARACTERS = 2000
# This reading equals nothing. An empty list would let the search go on.
NO_ANSWER = [Quantity("")]

# These three tell a sentence's result from its other numbers, by the prose before each number.
ONLY_LEAD_IN_WORDS = re.compile(rf"\W*(?:{markers.LEAD_IN_WORD}\W*)*")
REASON = re.compile(r"[(;]|\b(?:because|since|which|not|but)\b")
CIRCUMSTANCE = re.compile(
    r"""
      \b(?:as|if|when|while|than)\b
    # A preposition must be among the last two words, as in "from the 2 stalls".
    | \b(?:after|at|by|during|each|every|for|from|in|on|over|per|with) (?:[ ]\w+)? [ ]*$
    """,
    re.VERBOSE,
)

# It matches the mark in "It is 4! I hope that helps".
EXCLAMATION_AFTER_NUMBER = re.compile(r"(?<=\d)!+(?= +[A-Z]|\s*$)")
# It matches what follows the 2 in "3.14 to 2 decimal places".
PRECISION = re.compile(r" (?:decimal|sig|d\.?p|s\.?f|places)")
ENDS_IN_OR = re.compile(r"\bor\b(?: maybe| perhaps| possibly)? *$")
# It matches the end of "He has 18 left (after selling 2)."
CLOSING_REMARK = re.compile(r" \((?P<remark>[^()]*)\)[ .]*$")
# It matches "5m" and "5m^2".
NUMBER_AND_UNIT_LETTER = re.compile(r"(?P<number>[\d.]+)(?P<unit>[mgshlL](?:\^\{?[23]\}?)?)")


def read_reply(reply: str, *, expects_words: bool) -> list[Quantity]:
    """Return the readings of the reply's final answer.

    `expects_words` says that the right answer is a phrase, such as "no solution".
    """
    marked = markers.marked_answer(reply.strip())
    announced = [answer[:MAX_ANSWER_CHARACTERS] for answer in markers.announced_answers(reply)]
    if expects_words:
        return [_read_phrase(reply, marked, announced)]

    if marked is not None:
        is_boxed = markers.BOX_COMMAND.search(reply) is not None
        # Answer tags may hold a whole solution.
        if not is_boxed and markers.is_worked_solution(marked):
            return read_reply(marked, expects_words=False)
        return _read_first_sentence(marked, is_boxed=is_boxed)

    # The last announcement may have no answer after it, as in "so the answer is correct".
    for answer in announced:
        readings = _read_first_sentence(answer, is_boxed=False)
        if readings:
            return readings

    # A reply may also give its answer in one line, and then explain it.
    before_explanation = markers.EXPLANATION_HEADING.split(reply)[0].strip()
    if "\n" not in before_explanation and re.search(r"\d", before_explanation):
        return _read_last_formula(_around_last_digit(before_explanation))
    return _read_last_formula(_around_last_digit(reply))


def _read_phrase(reply: str, marked: str | None, announced: list[str]) -> Quantity:
    if marked:
        answer = marked
    elif announced:
        answer = announced[0]
    else:
        answer = reply
    answer = answer.strip()[:MAX_ANSWER_CHARACTERS]
    box_or_first_sentence = re.split(r"(?<=\\\))|[.\n]", answer)[0]
    return Quantity(normalize_words(normalize(box_or_first_sentence)))


# An answer that is marked or announced


def _read_first_sentence(answer: str, *, is_boxed: bool) -> list[Quantity]:
    choice_readings, text = split_choice_letter(normalize(answer))
    # Outside a formula, 5! is an exclamation.
    if not answer.startswith("\\("):
        text = EXCLAMATION_AFTER_NUMBER.sub(".", text)
    sentence = markers.SENTENCE_END.split(text)[0]
    formulas = candidate_formulas(sentence, is_answer=True)
    if not formulas:
        return []
    return choice_readings + _read_single_answer(formulas, is_boxed=is_boxed)


def _read_single_answer(formulas: list[Formula], *, is_boxed: bool) -> list[Quantity]:
    """Read the one answer that a sentence with these formulas gives."""
    if len(formulas) == 1:
        return _read_formula(formulas[0])
    joined = join_as_list(formulas)
    if joined is not None:
        return _read_formula(joined)
    first, second = formulas[:2]
    if adds_smaller_unit(first, second):
        return [read_quantities(formulas)[0].quantity]

    # A calculation in words, such as "3 boxes * 4 eggs = 12 eggs", ends in its result.
    results = [formula for formula in formulas if formula.before.rstrip().endswith("=")]
    calculation_only_explains = re.search(r"[(,]|\b(?:because|since|as)\b", first.after)
    if results and not calculation_only_explains:
        return _read_formula(results[-1])

    if not _offers_several_answers(formulas, is_boxed=is_boxed):
        return _read_formula(_result_of_sentence(formulas))
    # They may be two spellings of one answer.
    if is_equal(read_quantity(first), read_quantity(second)):
        return _read_formula(first)
    return NO_ANSWER


def _offers_several_answers(formulas: list[Formula], *, is_boxed: bool) -> bool:
    first, second = formulas[:2]
    second_is_remark = second.text.startswith("(") or "(" in first.after
    are_adjacent = not first.after.strip()
    if (is_boxed or are_adjacent) and not second_is_remark:
        return True
    return any(_are_alternatives(left, right) for left, right in pairwise(formulas))


def _are_alternatives(first: Formula, second: Formula) -> bool:
    """Say whether two formulas stand as in "3 or maybe 4", or in a range such as "6 to 8"."""
    if ENDS_IN_OR.search(second.before):
        return True
    if first.after.strip() != "to":
        return False
    return not PRECISION.match(second.after) and not first.before.endswith("from ")


def _result_of_sentence(formulas: list[Formula]) -> Formula:
    """Return the last formula of the main clause that tells no mere circumstance.

    In "after 3 days she has sold 9 eggs and made $18 from 2 stalls, since eggs cost $2" it is $18.
    """
    result = formulas[0]
    if ONLY_LEAD_IN_WORDS.fullmatch(result.before):
        return result
    for formula in formulas[1:]:
        if formula.text.startswith("(") or REASON.search(formula.before):
            break
        # A calculation gives way only to a later calculation.
        is_calculation = "=" in formula.text
        may_replace = "=" not in result.text and not CIRCUMSTANCE.search(formula.before)
        if is_calculation or may_replace:
            result = formula
    return result


# An answer that nothing marks


def _around_last_digit(reply: str) -> str:
    """Return a limited part of the reply around its last digit, which starts at a whole word."""
    last_digit = max(reply.rfind(digit) for digit in "0123456789")
    earliest = max(0, last_digit - MAX_ANSWER_CHARACTERS)
    start = reply.rfind(" ", 0, earliest) + 1
    return reply[start : start + 2 * MAX_ANSWER_CHARACTERS]


def _read_last_formula(reply: str) -> list[Quantity]:
    choice_readings, text = split_choice_letter(normalize(reply))
    formulas = candidate_formulas(text, is_answer=True)
    if len(formulas) == 1 and not formulas[0].before and not formulas[0].after.strip(" ."):
        return choice_readings + _read_bare_formula(formulas[0])

    in_prose = candidate_formulas(text, is_answer=False)
    formulas = _without_closing_remark(in_prose, text)
    if not formulas:
        return []
    last_two = formulas[-2:]
    if len(last_two) == 2 and adds_smaller_unit(*last_two):
        return [read_quantities(last_two)[0].quantity]
    return _read_formula(formulas[-1])


def _read_bare_formula(formula: Formula) -> list[Quantity]:
    """Read a formula that is the whole reply. A final "!" may be a factorial or an exclamation."""
    readings = _read_formula(formula)
    if not formula.text.endswith("!"):
        return readings
    return readings + _read_formula(formula.with_text(formula.text.rstrip("!")))


def _without_closing_remark(formulas: list[Formula], text: str) -> list[Formula]:
    """Leave out the formulas of a remark in brackets that ends the text."""
    closing = CLOSING_REMARK.search(text[-200:])
    if not closing:
        return formulas
    # The first formula stays in any case, or there might be none left.
    kept = formulas[:1]
    for formula in formulas[1:]:
        is_in_remark = formula in formulas[-4:] and formula.text.strip("()") in closing["remark"]
        is_tuple = formula.text.startswith("(") and "," in formula.text
        if is_tuple or not is_in_remark:
            kept.append(formula)
    return kept


def _read_formula(formula: Formula) -> list[Quantity]:
    """Return each reading of the formula that was chosen as the answer."""
    if is_altered(formula):
        return NO_ANSWER
    if "≈" in formula.text:
        return read_approximation(formula)

    readings = [read_quantity(formula), *read_letter_as_scale(formula)]
    # The comma of 2,5 may be a decimal comma.
    result = formula.text.rpartition("=")[2].strip()
    if COMMA_BETWEEN_DIGITS.fullmatch(result):
        readings.append(read_quantity(formula.with_text(formula.text.replace(",", "."))))
    # The letter of 5m may be a unit.
    with_unit = NUMBER_AND_UNIT_LETTER.fullmatch(formula.text)
    if with_unit:
        readings.append(read_quantity(Formula(with_unit["number"], after=with_unit["unit"])))
    return readings
