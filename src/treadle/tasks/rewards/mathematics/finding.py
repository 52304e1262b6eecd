"""Finds the formulas in a text, and the part of a text that is marked as its final answer."""

import re
from typing import NamedTuple

from treadle.tasks.rewards.mathematics.units import UNITS, unit_at_start

BOX = re.compile(r"\\(?:boxed|fbox)\s*")
BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[(),; ]|\\q?quad|\\text\{|\}|and|or|[a-z](?:_\d)? ?=)*")
# Of what follows a box, only a scale or a unit belongs to the answer, as in "[2] million".
AFTER_BOX = re.compile(r"(?:[ $]|\\[),; ]|\\text\{)*(\\?%|[^\W\d]{2,}(?: [a-z]+){0,2})")
HASHES = re.compile(r"####[ \t]*([^\n]*\S)")
HEADING = re.compile(
    r"\**(?:\d+[.):]\**[ \t]+\S|[^\W\d]{2})"
)  # Markdown's, as in "#### 1. Add" and "#### Day 2"
SENTENCE_END = re.compile(r"(?<=[.!?])(?<!^\d\.) +(?=[A-Z])|\n")
EXPLANATION = re.compile(r"^[ *#]*Explanation\b[ *]*[:\n]", re.MULTILINE)
OPENING_WORDS = (
    r"(?:\w+ly|about|around|just|then|therefore|thus)\b"  # which may stand right before an answer
)
MOST_ANNOUNCEMENTS = 5  # that are tried; a reply that is stuck in a loop may have thousands
ANSWER_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
ANNOUNCEMENT = re.compile(
    r"""
    (?: \banswer\b (?: [^\n.:\d]{0,50}? \b(?:is|be)\b | ["* ]* (?:[:=]|\ -\ ) )
      | final\ answer\b (?: [^\n.,:]{0,100}? \bis\b | (?=[\s*]*[-\d$\\]) | [ *]*\n )
      | 答案[是为:\uff1a]? )
    [\s:\uff1a*]* (?:(?<=\n)-\ )?  # a bullet is no minus sign
    """,
    re.IGNORECASE | re.VERBOSE,
)

# A dollar sign opens a formula only as Markdown has it: "$5 and $6" is money.
DELIMITED = r"\$\$(?P<a>[^$]+)\$\$|\\\[(?P<b>.+?)\\\]|\\\((?P<c>.+?)\\\)|(?<![\\\d])\$(?P<d>(?:\\\$|[^$\n])+?)\$(?!\d)"
PIECE = re.compile(
    r"""
    (?P<environment> \\begin\{(?P<name>\w+)\}.*?\\end\{(?P=name)\} )
    | (?P<currency> \\?\$ | [€£¥₹] )
    | (?P<number> \d+(?:\.\d+|\.(?=\\(?:overline|bar|dot)))? (?:_\{?\d+\}?)? )
    | (?P<opening> [(\[{] | \\\{ ) | (?P<closing> [)\]}] | \\\} )
    | (?P<operator> [-+*/^_=<>≈|&] | :(?=[\dA-Z\\]) | \\(?:times|cdot|div|pm|mp|[lgn]eq?|cup|cap|in|p?mod)(?![a-zA-Z]) )
    | (?P<command> \\[a-zA-Z]+ )
    | (?P<suffix> % | !(?=\ ?[-+*/=)}]) )
    | (?P<word> [^\W\d_]+(?:'[a-z]+)? )
    | (?P<separator> [,;] )
    | (?P<other> \n | \S )
    """,
    re.VERBOSE | re.DOTALL,
)
USUAL_PRODUCTS = (
    "ab",
    "ac",
    "abc",
    "xy",
    "xz",
    "yz",
    "xyz",
    "pq",
    "uv",
)  # of variables; they are no words
AFTER_VARIABLE = re.compile(r"(?<![a-zA-Z])(?<!\d )[a-z](?:\^\{?\d\}?|\}| ?[-+] ?\d+) ?$")
VALUES = ("environment", "number", "command", "variable")


class Formula(NamedTuple):
    text: str
    before: str  # the prose since the previous formula
    after: str  # the prose up to the next one


def marked_answer(text: str) -> str | None:
    """Return the last answer in a box or after ####, with what follows it on its line."""
    boxes = _boxes(text)
    if boxes:
        content, end = boxes[-1]
        following = AFTER_BOX.match(text, end)
        return f"\\({content}\\) {following[1] if following else ''}"
    hashed = [match for match in HASHES.finditer(text) if _is_result(match)]
    if hashed:
        return hashed[-1][1]
    tagged = ANSWER_TAGS.findall(text)
    return tagged[-1] if tagged else None


def _is_result(hashed: re.Match[str]) -> bool:
    is_last_line = hashed.end() == len(hashed.string)
    return is_last_line or bool(re.search(r"[\d\\]", hashed[1]) and not HEADING.match(hashed[1]))


def announced_answers(text: str) -> list[str]:
    """Return what follows each "the answer is", the last one first."""
    matches = [match for match in ANNOUNCEMENT.finditer(text) if not _heads_the_working(match)]
    return [text[match.end() :] for match in reversed(matches[-MOST_ANNOUNCEMENTS:])]


def _heads_the_working(announcement: re.Match[str]) -> bool:
    """A plain "Answer:" may stand before all the steps, and then the result is at their end."""
    is_plain = re.fullmatch(r"answer\W*", announcement[0], re.IGNORECASE)
    return bool(is_plain) and is_working(announcement.string[announcement.end() :])


def is_working(text: str) -> bool:
    """Say whether a text begins with a step of a solution, and has more numbers after it."""
    first, *others = SENTENCE_END.split(text.strip(), maxsplit=1)
    is_step = re.match(
        rf"(?!{OPENING_WORDS})[a-zA-Z]{{2,}} |\d+[.)] +\S|.{{0,200}}\d *[-+*/] *\d.{{0,200}}=",
        first,
    )
    return bool(is_step and others and re.search(r"\d", EXPLANATION.split(others[0])[0]))


def boxed_answers(text: str) -> list[str]:
    """Return what each box holds, without spaces."""
    return ["".join(content.split()) for content, _ in _boxes(text)]


def _boxes(text: str) -> list[tuple[str, int]]:
    """Return each box's content and end. Boxes that stand side by side are one answer, as in "x = [2] or x = [3]"."""
    groups: list[tuple[list[str], int]] = []
    end = 0
    for box in BOX.finditer(text):
        if box.start() < end or text.startswith(
            "{}", box.end()
        ):  # an empty box only repeats the prompt
            continue
        contents: list[str] = []
        if groups and BETWEEN_BOXES.fullmatch(text, end, box.start()):
            contents, _ = groups.pop()
        end = _end_of_argument(text, box.end())
        content = text[box.end() : end]
        if content.startswith("{"):
            content = (
                content[1:-1] if content.endswith("}") else ""
            )  # a box that is cut off holds no answer
        contents.append(BOX.sub("", content).strip())
        groups.append((contents, end))
    return [(", ".join(dict.fromkeys(contents)), end) for contents, end in groups]


def _end_of_argument(text: str, start: int) -> int:
    if not text.startswith("{", start):
        return start + len(re.split(r"[\s$]", text[start:], maxsplit=1)[0])
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return start + brace.end()
    return len(text)


def without_delimiters(text: str) -> str:
    """Remove the signs that stand around formulas."""

    def inside(match: re.Match[str]) -> str:
        formula = match["a"] or match["b"] or match["c"] or match["d"]
        goes_on_in_prose = re.match(r"[\d.,]+ +[a-zA-Z]{2}", formula) and "\\" not in formula
        if (
            match["d"] and goes_on_in_prose and formula.endswith((" ", "*", "("))
        ):  # the second sign begins a sum
            return match[0]
        return formula.replace("\n", " ").strip()

    return re.sub(DELIMITED, inside, text, flags=re.DOTALL)


def formulas(text: str, *, is_answer: bool) -> list[Formula]:
    """Split a text into formulas and prose.

    In a text that `is_answer`, commas join a list, and 5! is a factorial. In prose they are punctuation.
    """
    pieces = list(PIECE.finditer(text))
    kinds = [_kind(pieces, index, is_answer) for index in range(len(pieces))]
    spans = []
    start = 0
    while start < len(pieces):
        end = _end_of_formula(pieces, kinds, start, is_answer)
        if end > start:
            spans.append((pieces[start].start(), pieces[end - 1].end()))
        start = max(end, start + 1)

    found = []
    for index, (start, end) in enumerate(spans):
        previous_end = spans[index - 1][1] if index else 0
        next_start = spans[index + 1][0] if index + 1 < len(spans) else len(text)
        found.append(Formula(text[start:end], text[previous_end:start], text[end:next_start]))
    return found


def _kind(pieces: list[re.Match[str]], index: int, is_answer: bool) -> str:
    piece = pieces[index]
    text = piece.string
    before = text[max(0, piece.start() - 30) : piece.start()]
    after = text[piece.end() : piece.end() + 30]
    if piece[0] == "!" and is_answer:
        return "suffix"
    if (
        piece[0] == "-"
        and re.search(r"(?:^|\n) *$", before)
        and after.startswith(" ")
        and not is_answer
    ):
        return "other"  # a bullet
    if piece[0] == "-" and re.search(
        r"(?<![\\a-zA-Z])[a-zA-Z]{3,}(?: - |-.?)$", f"{before}-{after[:1]}"
    ):
        return "operator" if is_answer else "other"  # a hyphen or a dash
    if piece.lastgroup == "number" and _is_power_of_unit(before, is_answer):
        return "other"
    if piece.lastgroup != "word":
        return str(piece.lastgroup)
    if piece[0] in ("and", "or"):
        return "conjunction"
    return "variable" if _is_variable(piece[0], before, after, is_answer) else "word"


def _is_power_of_unit(before: str, is_answer: bool) -> bool:
    match = re.search(r"(?:[\d}] ?|[a-z]/)([a-zA-Z]+)\^\{?$", before)
    if not match or match[1].lower() not in (*UNITS, "unit", "units"):
        return False
    is_attached_letter = len(match[1]) == 1 and match[0][1] not in " /"
    return not (is_attached_letter and is_answer)  # 5m^2 may be five times the square of m


def _is_variable(word: str, before: str, after: str, is_answer: bool) -> bool:
    """Say whether a word is one variable, or a product of a few."""
    if not word.isascii() or len(word) > 4 or "'" in word:
        return False
    if re.search(r"[a-zA-Z]{2} ?/ ?$|[\d}] [a-zA-Z] ?/$", before) and word.lower() in UNITS:
        return False
    unit, rest = unit_at_start(word + after)
    if len(word) == 1 and word not in "aAI" and AFTER_VARIABLE.search(before):
        return True  # the h of r^2 h or x + 2 h is no hour
    if len(word) == 2 and not unit and before.endswith("\\pi ") and not re.match(r" ?\w", after):
        return True  # as in 2 pi rh
    if unit and re.search(r"[\d}] ?/?$", before) and not re.match(r" ?[-+=*] ?[\w\\(]", rest):
        is_attached_letter = len(word) == 1 and not before.endswith(" ")
        return is_attached_letter and is_answer  # 5m may be five times m
    if len(word) == 1:
        is_english = word in "aAI" and re.match(r" (?:[a-zA-Z]{2}|[\d$])", after)
        is_time_of_day = after.startswith(".m") or before.endswith(("a.", "p."))
        return not (is_english or is_time_of_day)
    if word in USUAL_PRODUCTS:
        return True
    touches_formula = re.search(r"[\d^_{}+*=|]$|[-+=] $", before) or re.match(
        r"[\^_}+*=|]| [-+=] ", after
    )
    is_prose = re.match(r" [a-zA-Z]{2}", after) or re.search(r"[a-zA-Z]{2} $|\d $", before)
    return bool(is_answer and touches_formula and not (is_prose and len(word) > 2))


def _end_of_formula(
    pieces: list[re.Match[str]], kinds: list[str], start: int, is_answer: bool
) -> int:
    """Return where the longest well-formed formula from `start` ends, which is `start` itself if there is none."""
    if kinds[start] not in (*VALUES, "opening", "currency") and pieces[start][0] not in (
        "-",
        "+",
        "|",
        r"\pm",
    ):
        return start
    end = start
    depth = 0
    for index in range(start, len(pieces)):
        kind = kinds[index]
        previous = kinds[index - 1] if index > start else ""
        is_spaced = index > start and pieces[index].start() > pieces[index - 1].end()
        if kind in ("word", "other") or (kind == "closing" and depth == 0):
            break
        if depth == 0 and previous in ("number", "closing", "suffix") and is_spaced:
            is_argument = (
                index > 1 and "_" in pieces[index - 2][0] + pieces[index - 1][0]
            )  # as in log_2 8
            is_remark = pieces[index][0] == "(" and previous != "closing"
            if (kind in ("number", "currency") or is_remark) and not is_argument:
                break
        is_before_space = pieces[index].string.startswith(" ", pieces[index].end())
        if kind == "separator" and depth == 0 and is_before_space and not is_answer:
            break
        depth += {"opening": 1, "closing": -1}.get(kind, 0)
        if depth == 0 and (kind in (*VALUES, "closing", "suffix") or pieces[index][0] == "|"):
            end = index + 1
    return end
