"""Finds the part of a text that is marked or announced as its final answer."""

import re
from typing import NamedTuple

BOX_COMMAND = re.compile(r"\\(?:boxed|fbox)\s*")
# Two boxes with only this between them are one answer, as in "x = \boxed{2} or x = \boxed{3}".
BETWEEN_BOXES = re.compile(
    r"""
    (?: [\s$,;] | \\[(),; ] | \\q?quad | \\text\{ | \}  # spacing, punctuation and delimiters
      | and | or
      | [a-z](?:_\d)? [ ]? =                            # x_1 =
    )*
    """,
    re.VERBOSE,
)
# Of what follows a box, only a scale or a unit belongs to the answer, as in "\boxed{2} million".
AFTER_BOX = re.compile(
    r"""
    (?: [ $] | \\[),; ] | \\text\{ )*                   # spacing and delimiters
    (?P<unit> \\?% | [^\W\d]{2,} (?:[ ][a-z]+){0,2} )   # a percent sign, or up to three words
    """,
    re.VERBOSE,
)
UNESCAPED_BRACE = re.compile(r"(?<!\\)[{}]")

# GSM8K ends a solution with a line such as "#### 72".
HASH_LINE = re.compile(r"####[ \t]*(?P<answer>[^\n]*\S)")
# Markdown's headings look the same. This matches their text, as in "#### 1. Add" or "#### Day 2".
HEADING_TEXT = re.compile(r"\**(?:\d+[.):]\**[ \t]+\S|[^\W\d]{2})")
ANSWER_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)

ANNOUNCEMENT = re.compile(
    r"""
    (?: \banswer\b
        (?: [^\n.:\d]{0,50}? \b(?:is|be)\b              # the answer must be
          | ["* ]* (?: [:=] | [ ]-[ ] )                 # **Answer**:
        )
      | final[ ]answer\b
        (?: [^\n.,:]{0,100}? \bis\b                     # the final answer to part 2 is
          | (?=[\s*]*[-\d$\\])                          # Final answer 42
          | [ *]*\n                                     # a heading
        )
      | 答案[是为:\uff1a]?                              # Chinese
    )
    [\s:\uff1a*]*
    (?:(?<=\n)-[ ])?                                    # a bullet is no minus sign
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Only the last few are tried. A reply that is stuck in a loop may have thousands.
MAX_ANNOUNCEMENTS = 5

# The full stop of a step's number, as in "1. Add them", ends no sentence.
SENTENCE_END = re.compile(r"(?<=[.!?])(?<!^\d\.) +(?=[A-Z])|\n")
EXPLANATION_HEADING = re.compile(r"^[ *#]*Explanation\b[ *]*[:\n]", re.MULTILINE)
# These words may stand right before an answer, as in "clearly 42" and "about 42".
LEAD_IN_WORD = r"(?:\w+ly|about|around|just|then|therefore|thus)\b"
SOLUTION_STEP = re.compile(
    rf"""
      (?!{LEAD_IN_WORD}) [a-zA-Z]{{2,}} [ ]             # She has ...
    | \d+[.)] [ ]+ \S                                   # 1. Add ...
    | .{{0,200}} \d [ ]* [-+*/] [ ]* \d .{{0,200}} =    # ... 10 - 3 = ...
    """,
    re.VERBOSE,
)


class _BoxedAnswer(NamedTuple):
    """One box, or several that stand side by side."""

    contents: list[str]
    end: int  # the position after the last box

    @property
    def text(self) -> str:
        """Return the contents as a list, without repeats."""
        return ", ".join(dict.fromkeys(self.contents))


def marked_answer(text: str) -> str | None:
    """Return the last answer in a box, or else after "####", or else between answer tags."""
    boxed = _find_boxes(text)
    if boxed:
        last = boxed[-1]
        following = AFTER_BOX.match(text, last.end)
        unit = following["unit"] if following else ""
        return f"\\({last.text}\\) {unit}"

    hash_lines = [line for line in HASH_LINE.finditer(text) if _is_result(line)]
    if hash_lines:
        return hash_lines[-1]["answer"]

    tagged = ANSWER_TAGS.findall(text)
    if tagged:
        return tagged[-1]
    return None


def announced_answers(text: str) -> list[str]:
    """Return what follows each "the answer is", the last one first."""
    announcements = [
        match for match in ANNOUNCEMENT.finditer(text) if not _heads_worked_solution(match)
    ]
    latest = announcements[-MAX_ANNOUNCEMENTS:]
    return [text[match.end() :] for match in reversed(latest)]


def boxed_answers(text: str) -> list[str]:
    """Return what each box holds, without spaces."""
    return ["".join(boxed.text.split()) for boxed in _find_boxes(text)]


def is_worked_solution(text: str) -> bool:
    """Say whether a text begins with a step of a solution, and has more numbers after it."""
    parts = SENTENCE_END.split(text.strip(), maxsplit=1)
    if len(parts) == 1:
        return False
    first_sentence, rest = parts
    if not SOLUTION_STEP.match(first_sentence):
        return False
    before_explanation = EXPLANATION_HEADING.split(rest)[0]
    return re.search(r"\d", before_explanation) is not None


def _is_result(hash_line: re.Match[str]) -> bool:
    """Say whether a line with "####" gives a result, and is no heading."""
    is_last_line = hash_line.end() == len(hash_line.string)
    if is_last_line:
        return True
    has_mathematics = re.search(r"[\d\\]", hash_line["answer"]) is not None
    return has_mathematics and not HEADING_TEXT.match(hash_line["answer"])


def _heads_worked_solution(announcement: re.Match[str]) -> bool:
    """Say whether this is a bare "Answer:" before all the steps, whose result is at their end."""
    if not re.fullmatch(r"answer\W*", announcement[0], re.IGNORECASE):
        return False
    return is_worked_solution(announcement.string[announcement.end() :])


def _find_boxes(text: str) -> list[_BoxedAnswer]:
    answers: list[_BoxedAnswer] = []
    previous_end = 0
    for command in BOX_COMMAND.finditer(text):
        is_nested = command.start() < previous_end
        # An empty box only repeats the prompt's instruction.
        is_empty = text.startswith("{}", command.end())
        if is_nested or is_empty:
            continue

        contents = []
        if answers and BETWEEN_BOXES.fullmatch(text, previous_end, command.start()):
            contents = answers.pop().contents
        end = _end_of_argument(text, command.end())
        contents.append(_box_content(text[command.end() : end]))
        answers.append(_BoxedAnswer(contents, end))
        previous_end = end
    return answers


def _end_of_argument(text: str, start: int) -> int:
    """Return the end of a LaTeX command's argument, which is a group in braces or else a word."""
    if not text.startswith("{", start):
        word = re.split(r"[\s$]", text[start:], maxsplit=1)[0]
        return start + len(word)
    depth = 0
    for brace in UNESCAPED_BRACE.finditer(text[start:]):
        if brace[0] == "{":
            depth += 1
        else:
            depth -= 1
        if depth == 0:
            return start + brace.end()
    return len(text)


def _box_content(argument: str) -> str:
    if argument.startswith("{"):
        # A box that is cut off holds no answer.
        if not argument.endswith("}"):
            return ""
        argument = argument[1:-1]
    return BOX_COMMAND.sub("", argument).strip()
