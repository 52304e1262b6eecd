"""Splits a text into formulas and the prose between them.

The text is cut into tokens, each token is classified by its neighbours, and a formula is the
longest run of tokens that is well-formed. Several rules depend on `is_answer`, which says that the
text is known to be an answer. There commas join a list, 5! is a factorial, and 5m may be five times
m. In prose these are punctuation and a unit.
"""

import re
from typing import NamedTuple

from treadle.tasks.rewards.mathematics.units import UNITS, split_unit

DELIMITED_FORMULA = re.compile(
    r"""
      \$\$ (?P<double_dollars>[^$]+) \$\$
    | \\\[ (?P<brackets>.+?) \\\]
    | \\\( (?P<parentheses>.+?) \\\)
    # A single sign counts only as Markdown has it: "$5 and $6" is money.
    | (?<![\\\d]) \$ (?P<dollars>(?:\\\$|[^$\n])+?) \$ (?!\d)
    """,
    re.VERBOSE | re.DOTALL,
)
# The name of the group that matches is the token's kind.
TOKEN = re.compile(
    r"""
      (?P<environment> \\begin\{(?P<name>\w+)\} .*? \\end\{(?P=name)\} )
    | (?P<currency> \\?\$ | [€£¥₹] )
    | (?P<number>
        \d+ (?: \.\d+ | \.(?=\\(?:overline|bar|dot)) )?    # 2.5, or the start of 0.\overline{3}
        (?:_\{?\d+\}?)?                                    # a base, as in 101_2
      )
    | (?P<opening> [(\[{] | \\\{ )
    | (?P<closing> [)\]}] | \\\} )
    | (?P<operator>
        [-+*/^_=<>≈|&]
        | :(?=[\dA-Z\\])                                   # a ratio or a time, as in 3:4
        | \\(?:times|cdot|div|pm|mp|[lgn]eq?|cup|cap|in|p?mod)(?![a-zA-Z])
      )
    | (?P<command> \\[a-zA-Z]+ )
    | (?P<suffix> % | !(?=[ ]?[-+*/=)}]) )                 # 5%, or the factorial in 5! / 2
    | (?P<word> [^\W\d_]+(?:'[a-z]+)? )
    | (?P<separator> [,;] )
    | (?P<other> \n | \S )
    """,
    re.VERBOSE | re.DOTALL,
)
# A token is classified by this many characters on each side.
CONTEXT_CHARACTERS = 30

OPERAND_KINDS = ("environment", "number", "command", "variable")
FIRST_KINDS = (*OPERAND_KINDS, "opening", "currency")
LAST_KINDS = (*OPERAND_KINDS, "closing", "suffix")
PREFIX_OPERATORS = ("-", "+", "|", r"\pm")

MAX_VARIABLES_IN_PRODUCT = 4
COMMON_PRODUCTS = ("ab", "ac", "abc", "xy", "xz", "yz", "xyz", "pq", "uv")
ONE_LETTER_WORDS = ("a", "A", "I")

# Each of these matches the end of the text before a token.
LINE_START = re.compile(r"(?:^|\n) *$")
# It matches "r^2 ", "\sqrt{x}" and "x + 2 ".
ENDS_IN_ALGEBRA = re.compile(r"(?<![a-zA-Z])(?<!\d )[a-z](?:\^\{?\d\}?|\}| ?[-+] ?\d+) ?$")
# It matches "km/" and "5 m/".
ENDS_IN_UNIT_AND_SLASH = re.compile(r"[a-zA-Z]{2} ?/ ?$|[\d}] [a-zA-Z] ?/$")
# It matches "5", "5 " and "5/".
ENDS_IN_NUMBER = re.compile(r"[\d}] ?/?$")
# It matches "5 cm^" and "m/s^{".
ENDS_IN_WORD_AND_CARET = re.compile(r"(?:[\d}] ?|[a-z]/)(?P<word>[a-zA-Z]+)\^\{?$")
# It matches "twenty-f" and "Jars - ", which end one character after the dash.
WORD_AND_DASH = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}(?: - |-.?)$")


class Formula(NamedTuple):
    """A formula, and the prose around it."""

    text: str
    before: str = ""  # since the previous formula
    after: str = ""  # up to the next one

    def with_text(self, text: str) -> "Formula":
        """Return another formula in the same prose."""
        return Formula(text, self.before, self.after)


class _FormulaToken(NamedTuple):
    """A piece of the text. Its kind is a group of `TOKEN`, "variable" or "conjunction"."""

    text: str
    kind: str
    start: int
    end: int


def without_delimiters(text: str) -> str:
    """Remove the signs that stand around formulas, such as the dollars in $x + 1$."""
    return DELIMITED_FORMULA.sub(_delimited_content, text)


def _delimited_content(match: re.Match[str]) -> str:
    assert match.lastgroup is not None
    content = match[match.lastgroup]
    if match.lastgroup == "dollars" and _is_prose_between_prices(content):
        return match[0]
    return content.replace("\n", " ").strip()


def _is_prose_between_prices(content: str) -> bool:
    """Say whether two dollar signs both begin prices, as in "$5 each, so $(5 * 2)"."""
    begins_as_prose = re.match(r"[\d.,]+ +[a-zA-Z]{2}", content) is not None
    return begins_as_prose and "\\" not in content and content.endswith((" ", "*", "("))


def find_formulas(text: str, *, is_answer: bool) -> list[Formula]:
    """Return the text's formulas, in order."""
    tokens = []
    for match in TOKEN.finditer(text):
        tokens.append(_FormulaToken(match[0], _classify(match, is_answer), *match.span()))

    # The positions in the text at which each formula starts and ends.
    starts = []
    ends = []
    first = 0
    while first < len(tokens):
        stop = _end_of_formula(text, tokens, first, is_answer)
        if stop == first:
            first += 1
            continue
        starts.append(tokens[first].start)
        ends.append(tokens[stop - 1].end)
        first = stop

    previous_ends = [0, *ends]
    next_starts = [*starts[1:], len(text)]
    formulas = []
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        before = text[previous_ends[index] : start]
        after = text[end : next_starts[index]]
        formulas.append(Formula(text[start:end], before, after))
    return formulas


# What kind each token is


def _classify(match: re.Match[str], is_answer: bool) -> str:
    token = match[0]
    before = match.string[max(0, match.start() - CONTEXT_CHARACTERS) : match.start()]
    after = match.string[match.end() : match.end() + CONTEXT_CHARACTERS]

    if token == "!" and is_answer:
        return "suffix"
    if token == "-" and not is_answer and _is_bullet_or_hyphen(before, after):
        return "other"
    if match.lastgroup == "number" and _is_exponent_of_unit(before, is_answer):
        return "other"
    if match.lastgroup != "word":
        return str(match.lastgroup)
    if token in ("and", "or"):
        return "conjunction"
    if _is_variable(token, before, after, is_answer):
        return "variable"
    return "word"


def _is_bullet_or_hyphen(before: str, after: str) -> bool:
    if LINE_START.search(before) and after.startswith(" "):
        return True
    return WORD_AND_DASH.search(f"{before}-{after[:1]}") is not None


def _is_exponent_of_unit(before: str, is_answer: bool) -> bool:
    """Say whether a number is the 2 of "5 cm^2"."""
    match = ENDS_IN_WORD_AND_CARET.search(before)
    if not match:
        return False
    word = match["word"].lower()
    if word not in UNITS and word not in ("unit", "units"):
        return False
    # In an answer, 5m^2 may be five times the square of m.
    is_attached_letter = len(word) == 1 and match[0][1] not in " /"
    return not (is_attached_letter and is_answer)


def _is_variable(word: str, before: str, after: str, is_answer: bool) -> bool:
    """Say whether a word is one variable, or a product of a few."""
    if not word.isascii() or len(word) > MAX_VARIABLES_IN_PRODUCT or "'" in word:
        return False
    # The h of km/h is an hour.
    if ENDS_IN_UNIT_AND_SLASH.search(before) and word.lower() in UNITS:
        return False
    # The h of r^2 h or x + 2 h is not.
    if len(word) == 1 and word not in ONE_LETTER_WORDS and ENDS_IN_ALGEBRA.search(before):
        return True

    unit, after_unit = split_unit(word + after)
    # Two letters may end a formula such as 2 pi rh.
    ends_product_with_pi = before.endswith("\\pi ") and not re.match(r" ?\w", after)
    if len(word) == 2 and unit is None and ends_product_with_pi:
        return True
    calculation_goes_on = re.match(r" ?[-+=*] ?[\w\\(]", after_unit)
    if unit is not None and ENDS_IN_NUMBER.search(before) and not calculation_goes_on:
        # It is a number's unit, except that in an answer 5m may be five times m.
        is_attached_letter = len(word) == 1 and not before.endswith(" ")
        return is_attached_letter and is_answer

    if len(word) == 1:
        return not _is_letter_of_prose(word, before, after)
    if word in COMMON_PRODUCTS:
        return True
    return is_answer and _is_within_formula(word, before, after)


def _is_letter_of_prose(letter: str, before: str, after: str) -> bool:
    """Say whether a letter is an English word, as in "a week", or a part of "p.m."."""
    if letter in ONE_LETTER_WORDS and re.match(r" (?:[a-zA-Z]{2}|[\d$])", after):
        return True
    return after.startswith(".m") or before.endswith(("a.", "p."))


def _is_within_formula(word: str, before: str, after: str) -> bool:
    """Say whether a word touches a digit or an operator, as in "2yx" and "mn + 1"."""
    follows_formula = re.search(r"[\d^_{}+*=|]$|[-+=] $", before)
    precedes_formula = re.match(r"[\^_}+*=|]| [-+=] ", after)
    if not follows_formula and not precedes_formula:
        return False
    if len(word) == 2:
        return True
    # A longer word must also have no prose beside it, as "eggs" has in "3 eggs + 4".
    follows_prose = re.search(r"[a-zA-Z]{2} $|\d $", before)
    precedes_prose = re.match(r" [a-zA-Z]{2}", after)
    return not follows_prose and not precedes_prose


# Where each formula ends


def _end_of_formula(text: str, tokens: list[_FormulaToken], first: int, is_answer: bool) -> int:
    """Return the index after the longest formula from `first` on, or `first` if there is none."""
    if tokens[first].kind not in FIRST_KINDS and tokens[first].text not in PREFIX_OPERATORS:
        return first

    stop = first
    bracket_depth = 0
    for index in range(first, len(tokens)):
        token = tokens[index]
        if token.kind in ("word", "other"):
            break
        if bracket_depth == 0:
            is_comma_of_prose = token.kind == "separator" and text.startswith(" ", token.end)
            if token.kind == "closing" or (is_comma_of_prose and not is_answer):
                break
            if index > first and _begins_new_formula(tokens, index):
                break

        if token.kind == "opening":
            bracket_depth += 1
        elif token.kind == "closing":
            bracket_depth -= 1
        # A formula may end here, unless it is within brackets or after an operator.
        if bracket_depth == 0 and (token.kind in LAST_KINDS or token.text == "|"):
            stop = index + 1
    return stop


def _begins_new_formula(tokens: list[_FormulaToken], index: int) -> bool:
    """Say whether a token stands apart from the value before it, as in "6 7" or "4 (12 / 3)"."""
    token = tokens[index]
    previous = tokens[index - 1]
    follows_space = token.start > previous.end
    if not follows_space or previous.kind not in ("number", "closing", "suffix"):
        return False
    # After a subscript it is a function's argument, as in log_2 8.
    if index > 1 and "_" in tokens[index - 2].text + previous.text:
        return False
    opens_remark = token.text == "(" and previous.kind != "closing"
    return token.kind in ("number", "currency") or opens_remark
