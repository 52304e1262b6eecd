"""Brings the ways in which people write mathematics to one, which is LaTeX with plain words around it."""

import re
from decimal import Decimal

from treadle.tasks.rewards.characters import plain_characters
from treadle.tasks.rewards.mathematics.number_words import with_scales_applied

SYMBOLS = {
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "·": r"\cdot ",
    "⋅": r"\cdot ",
    "÷": "/",
    "π": r"\pi ",
    "∞": r"\infty ",
    "±": r"\pm ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "\N{UNION}": r"\cup ",
    "√": " sqrt ",
    "∛": " cbrt ",
    "‰": "/1000",
}
GREEK_NAMES = "alpha beta gamma delta epsilon theta lambda rho sigma tau phi psi omega"
SYMBOLS |= dict(zip("αβγδεθλρστφψω", (f"\\{name} " for name in GREEK_NAMES.split()), strict=True))
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ", "0123456789-+n")
SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec(?=\\()|csc|ln|log|exp"
BRACKETED = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"  # to a depth of three
OPERAND = rf"{BRACKETED}|\d+(?:\.\d+)?|\\pi\b|[a-z]\b"

# Each is a pattern and its replacement, applied in this order.
DECORATION = [
    (r"<<[^<>\n]*>>", ""),  # GSM8K's notes for a calculator
    (
        r"<\|[^<>\s]+\|>|</[\w:]+>|<(?:[a-zA-Z_:]{2,}|[biup](?=>[^<]*</))>",
        " ",
    ),  # tags, special tokens included
    (r"(?<=[\w)])\*\*(?=[-\d(])|(?<=[\d)]) \*\* (?=[-\d(])", "^"),
    (r"\*\*|__|`", ""),
    (r"\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![a-zA-Z])|\\! *", ""),
    (r"(?<=\d)\^?\{?\\(?:text|mathrm)\{ ?(st|nd|rd|th)\}\}?", r"\1"),
    (r"(?<=\d)\\[,; ](?=\d{3}(?!\d))|\{,\}(?=\d{3}(?!\d))", ","),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<!\\)\\(?:[,;: ]|q?quad\b)", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\^ ?\{? ?\\circ ?\}?|\\degree\b", "°"),
    (
        r"\\pi(?= *\\(?:text|mathrm)| +(?:[cmk]m|ft|in|units)\b)",
        r"{\\pi}",
    ),  # a unit may follow a brace
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}", r" \1 "),
    (r"(?<=\d) *(?:\\Omega\b|Ω)", " ohm"),
    (r"(?<=[a-z]) +\^", "^"),
    (r"\bin(?=\^)", "inch"),
    (r"\\varnothing\b", r"\\emptyset"),
    (r"\\?%| ?\b(?:per ?cent|pct)\b", "%"),
    (r"\\approx\b", "≈"),
    (r"(?<=\d) : (?=\d)", ":"),
    (r"~", " "),
    (r"[^\S\n]+", " "),
]
NUMBERS = [
    (
        r"(?<![\d.,])(\d{1,3}(?:\.\d{3})+),(\d+)",
        lambda match: f"{match[1].replace('.', '')}.{match[2]}",
    ),  # 1.234,5
    (r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3}){2,}(?![\d.]\d)", lambda match: match[0].replace(".", "")),
    (
        r"(?<![\d.,/^_])[1-9]\d{0,2}(?:[ ']\d{3})+(?![\d/])",
        lambda match: re.sub("[ ']", "", match[0]),
    ),
    (r"(?<![\w.)}])\.(?=\d)", "0."),
    (r"(?<![\d.,(\[{])0,(?=\d+(?![\d,]))", "0."),
    (
        r"(?<![\d,])(\d+),(\d\d?)(?= ?[%€°]| (?!and\b|or\b)[^\W\d]{2})",
        r"\1.\2",
    ),  # a unit shows that this is no list
    (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    (
        r"(?<![\w.])(\d+(?:\.\d+)?[eE][-+]?\d{1,3})(?![\w.]\d|\w)",
        lambda match: f"{Decimal(match[1]):f}",
    ),
]
GROUPED = re.compile(
    r"(?<![\d.])(?<!\d,)(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?!,?\d)"
)
WORDS = [
    (r"\b(?:the )?square root of\b", "sqrt"),
    (r"\b(?:the )?cube root of\b", "cbrt"),
    (r"(?<=\d) root (?=\d)|\broot (?=\d+\W*$)", " sqrt "),
    (r"(?<![\\a-z])pi\b", r"\\pi "),
    (rf"(?:(?<=[\d(*/+-])|(?<=\d ))({GREEK_NAMES.replace(' ', '|')})\b(?! [a-z]{{2}})", r"\\\1 "),
    (r"(?<![\\a-z])inf(?:inity)?\b", r"\\infty "),
    (r"(?<=[\d)]) plus (?=\d)", " + "),
    (r"(?<=[\d)]) minus (?=\d)", " - "),
    (r"\b(?:negative|minus) (?=[\d\\$])", "-"),
    (
        r"(?<=[\d)]) ?(?:times|multiplied by|x) ?(?=10\^)|(?<=[\d)]) (?:times|multiplied by|x) (?=[\d\\])",
        " * ",
    ),
    (r"(?<=[\d)]) (?:times|multiplied by) +(?=sqrt|cbrt|[b-hj-z]\b)", " * "),
    (r"(?<=[\d)]) (?:divided by|over|out of) (?=\d)", "/"),
    (r"(?<=[\d)]) to the power(?: of)? (?=-?\d)", "^"),
    (r"(?<=[\d)]) squared\b", "^2"),
    (r"(?<=[\d)]) cubed\b", "^3"),
    (r"(?<=\d) factorial\b", "!"),
    (r"(\d+(?:\.\d+)?)( ?(?:°|degrees?)(?: ?[a-z]+)??) below zero", r"-\1\2"),
]
FORMULAS = [
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (rf"(?<![\\a-z])({FUNCTIONS})(?= ?[(\d_\\^]| [a-z]\b)", r"\\\1"),
    (r"\^ ?(-\d+(?:\.\d+)?|\d+\.\d+)", r"^{\1}"),
    (r"(?<![\d./^_])(\d+) (\d+)/(\d+)(?![\d.]\d)", r"\1\\frac{\2}{\3}"),  # a mixed number
    (r"(?<=\d) (?=\\frac)", ""),
    (r"-(\\?[$€£¥₹]) ?(?=\d)", r"\1-"),
]


def usual_notation(text: str) -> str:
    text = plain_characters(text)
    text = re.sub(
        "[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ]+", lambda match: f"^{{{match[0].translate(SUPERSCRIPTS)}}}", text
    )
    text = re.sub("[₀-₉]+", lambda match: f"_{{{match[0].translate(SUBSCRIPTS)}}}", text)
    text = text.translate(str.maketrans(SYMBOLS))
    for pattern, replacement in DECORATION:
        text = re.sub(pattern, replacement, text)
    text = GROUPED.sub(_without_commas, text)
    for pattern, rewriting in NUMBERS:
        text = re.sub(pattern, rewriting, text)  # type: ignore[call-overload]
    text = with_scales_applied(text)
    for pattern, replacement in WORDS:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    for pattern, replacement in FORMULAS:
        text = re.sub(pattern, replacement, text)
    return _with_braces(text)


def _without_commas(match: re.Match[str]) -> str:
    """Between brackets, 100,200 is a pair."""
    before = match.string[max(0, match.start() - 2) : match.start()].removesuffix("-")
    after = match.string[match.end() : match.end() + 1]
    if before.endswith(("(", "[", "\\{")) and after in (")", "]", "\\"):
        return match[0]
    return match[0].replace(",", "")


def _with_braces(text: str) -> str:
    """Write sqrt(x) and 2^(x) as LaTeX does, from the outside in."""
    pattern = re.compile(rf"\\?(?<![a-zA-Z])(sqrt|cbrt) *({OPERAND})|(\^) ?({BRACKETED})")
    commands = {"sqrt": r"\sqrt", "cbrt": r"\sqrt[3]", "^": "^"}

    def braced(match: re.Match[str]) -> str:
        operand = match[2] or match[4]
        if operand.startswith("("):
            operand = operand[1:-1]
        return f"{commands[match[1] or match[3]]}{{{_with_braces(operand)}}}"

    return pattern.sub(braced, text)
