"""Reads the final answer of a reply: the one that is marked, else the one that is announced, else the last."""

import re

from treadle.tasks.rewards.mathematics import finding
from treadle.tasks.rewards.mathematics.equality import is_equal
from treadle.tasks.rewards.mathematics.finding import Formula
from treadle.tasks.rewards.mathematics.qualifiers import is_altered
from treadle.tasks.rewards.mathematics.quantities import (
    Quantity,
    continues,
    quantities,
    read_quantity,
)
from treadle.tasks.rewards.mathematics.reading import (
    COMMA_BETWEEN_DIGITS,
    as_list,
    as_words,
    both_sides,
    formulas_in,
    prepared,
    with_letter_as_scale,
    without_choice,
)

LONGEST_ANSWER = 2000  # characters that are searched for an answer that is not in a box
# These tell a sentence's result from its other numbers, by the prose that comes before each.
OPENS_WITH_THE_ANSWER = re.compile(rf"\W*(?:{finding.OPENING_WORDS}\W*)*")
REASON = re.compile(r"[(;]|\b(?:because|since|which|not|but)\b")
CIRCUMSTANCE = re.compile(
    r"\b(?:as|if|when|while|than)\b|\b(?:after|at|by|during|each|every|for|from|in|on|over|per|with)(?: \w+)? *$"
)
NO_ANSWER = [Quantity("")]  # which equals nothing. An empty list would let the search go on


def read_reply(reply: str, wanted: Quantity) -> list[Quantity]:
    """Return the reply's final answer. It has several readings only where its notation has."""
    marked = finding.marked_answer(reply.strip())
    announced = [answer[:LONGEST_ANSWER] for answer in finding.announced_answers(reply)]
    if wanted.is_words:
        answer = (marked or (announced[0] if announced else reply)).strip()[:LONGEST_ANSWER]
        first_part = re.split(r"(?<=\\\))|[.\n]", answer)[0]  # the box, or the first sentence
        return [Quantity(as_words(prepared(first_part)))]

    if marked is not None:
        is_boxed = bool(finding.BOX.search(reply))
        if not is_boxed and finding.is_working(marked):  # a whole solution between <answer> tags
            return read_reply(marked, wanted)
        return _first_answer(marked, is_boxed=is_boxed)
    for answer in announced:  # the last may hold none, as in "so the answer is correct"
        readings = _first_answer(answer, is_boxed=False)
        if readings:
            return readings
    # A reply may also give its answer in one line, and then explain it.
    opening = finding.EXPLANATION.split(reply)[0].strip()
    is_answer_first = "\n" not in opening and re.search(r"\d", opening)
    return _last_answer(_ending(opening if is_answer_first else reply))


def _ending(reply: str) -> str:
    """Return the part that leads up to the last digit, without cutting a number in two."""
    last_digit = max(reply.rfind(digit) for digit in "0123456789")
    start = reply.rfind(" ", 0, max(0, last_digit - LONGEST_ANSWER)) + 1
    return reply[start : start + 2 * LONGEST_ANSWER]


def _first_answer(answer: str, *, is_boxed: bool) -> list[Quantity]:
    letters, text = without_choice(prepared(answer))
    if not answer.startswith("\\("):  # outside a formula, 5! is an exclamation
        text = re.sub(r"(?<=\d)!+(?= +[A-Z]|\s*$)", ".", text)
    found = formulas_in(finding.SENTENCE_END.split(text)[0], is_answer=True)
    return letters + _only_answer(found, is_boxed=is_boxed) if found else []


def _only_answer(found: list[Formula], *, is_boxed: bool) -> list[Quantity]:
    """Read the sentence that gives the answer. One that offers several answers has none."""
    first = found[0]
    if len(found) == 1:
        return _read(first)
    listed = as_list(found)
    if listed:
        return _read(listed)
    if continues(first, found[1]):
        return [quantities(found)[0][0]]
    # The result of a calculation in words, such as "3 boxes * 4 eggs = 12 eggs", is after the equals sign.
    results = [formula for formula in found if formula.before.rstrip().endswith("=")]
    if results and not re.search(r"[(,]|\b(?:because|since|as)\b", first.after):
        return _read(results[-1])
    is_remark = found[1].text.startswith("(") or "(" in first.after
    offers_another = not is_remark and (is_boxed or not first.after.strip())
    is_hedged = offers_another or any(map(_are_alternatives, found, found[1:]))
    if is_hedged and not is_equal(read_quantity(first), read_quantity(found[1])):
        return NO_ANSWER
    return _read(first if is_hedged else _result_of_sentence(found))


def _are_alternatives(first: Formula, second: Formula) -> bool:
    is_precision = re.match(
        r" (?:decimal|sig|d\.?p|s\.?f|places)", second.after
    )  # 3.14 to 2 decimal places
    is_range = first.after.strip() == "to" and not (is_precision or first.before.endswith("from "))
    return (
        is_range or re.search(r"\bor\b(?: maybe| perhaps| possibly)? *$", second.before) is not None
    )


def _result_of_sentence(found: list[Formula]) -> Formula:
    """In "after 3 days she has sold 9 eggs and made $18 from 2 stalls, since eggs cost $2" it is $18."""
    if OPENS_WITH_THE_ANSWER.fullmatch(found[0].before):
        return found[0]
    result = found[0]
    for formula in found[1:]:
        if formula.text.startswith("(") or REASON.search(formula.before):
            break
        is_calculated = "=" in formula.text
        if is_calculated or not ("=" in result.text or CIRCUMSTANCE.search(formula.before)):
            result = formula
    return result


def _last_answer(reply: str) -> list[Quantity]:
    letters, text = without_choice(prepared(reply))
    found = formulas_in(text, is_answer=True)
    if len(found) == 1 and not found[0].before and not found[0].after.strip(" ."):
        return letters + _lone_formula(found[0])
    found = formulas_in(text, is_answer=False)
    # A number in a closing remark in brackets is not the answer.
    found = [formula for formula in found if not _is_in_remark(text, formula, found)]
    if not found:
        return []
    if len(found) > 1 and continues(*found[-2:]):
        return [quantities(found[-2:])[0][0]]
    return _read(found[-1])


def _lone_formula(formula: Formula) -> list[Quantity]:
    readings = _read(formula)
    if formula.text.endswith("!"):  # which may be an exclamation
        readings = readings + _read(formula._replace(text=formula.text.rstrip("!")))
    return readings


def _is_in_remark(text: str, formula: Formula, found: list[Formula]) -> bool:
    remark = re.search(r" \(([^()]*)\)[ .]*$", text[-200:])
    is_pair = formula.text.startswith("(") and "," in formula.text
    if not remark or is_pair or formula not in found[-4:]:
        return False
    return formula.text.strip("()") in remark[1] and formula is not found[0]


def _read(formula: Formula) -> list[Quantity]:
    if is_altered(formula):
        return NO_ANSWER
    if "≈" in formula.text:
        return both_sides(formula)
    readings = [read_quantity(formula), *with_letter_as_scale(formula)]
    if COMMA_BETWEEN_DIGITS.fullmatch(formula.text.rpartition("=")[2].strip()):
        readings.append(read_quantity(formula._replace(text=formula.text.replace(",", "."))))
    with_letter = re.fullmatch(r"([\d.]+)([mgshlL](?:\^\{?[23]\}?)?)", formula.text)
    if with_letter:  # which may be a unit
        readings.append(read_quantity(Formula(with_letter[1], "", with_letter[2])))
    return readings
