"""Tells what kind of answers some rows have, and which reward suits them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from statistics import fmean, median
from typing import Any

from treadle.algorithms.classification import LONGEST_LABEL, label_key
from treadle.errors import UserError, require
from treadle.tasks.data.examples import Example
from treadle.tasks.data.plain_tables import cell_text
from treadle.tasks.data.rows import column_key
from treadle.tasks.messages import as_messages
from treadle.tasks.picking import names
from treadle.tasks.picking.columns import FEW_CLASSES, NUMBER, holds_for_nearly_all
from treadle.tasks.rewards import builtin
from treadle.tasks.rewards.json_values import parse_container
from treadle.tasks.rewards.mathematics import markers
from treadle.tasks.rewards.references import as_text
from treadle.tasks.settings import ScoringSettings

# These rewards want the answer and nothing else. `math` also allows working before it.
BARE_ANSWER_REWARDS = ("exact", "f1", "json")
ANSWER_REWARDS = (*BARE_ANSWER_REWARDS, "math")

# The `math` reward is tried on so many answers. It is slow, and the run checks all of them anyway.
MATH_TRIALS = 20
# Answers that count up from -1, 0 or 1, with no more values than this, are classes or choices.
MOST_NUMBERED_CLASSES = 5
# These may stand between the items in a cell such as `late, broken`.
SEPARATOR = re.compile(r"\s*[,;|\uff0c\u3001]\s*")
# Where a label usually has so many rows, one that has a single row may be a slip.
COMMON_LABEL_ROWS = 20
QUESTION_COLUMNS = ("question", "problem", "prompt")
ASKS_FOR_A_RESULT = re.compile(
    r"[?\uff1f]|\d ?[+*^=]|\d [-/x] \d|\b(how m(any|uch)|calculate|compute|solve|find|simplify)\b",
    re.IGNORECASE,
)
# A task asks for working if this share of its rows do. A single ticket may use the words by chance.
ASKING_SHARE = 0.25
ASKS_FOR_WORKING = re.compile(
    r"step[- ]by[- ]step|show (your|the) (work|steps|reasoning)|\bthink (first|aloud)"
    r"|\b(think|reason|work) (it|this) (through|out)\b|explain your reasoning"
    r"|\\boxed|<think>|<thinking>|<reasoning>|<scratchpad>",
    re.IGNORECASE,
)
# It matches 3, and 3.0 as pandas writes it.
WHOLE_NUMBER = re.compile(r"[-+]?\d{1,9}(\.0+)?")
# It matches 0.73 and 4.5.
FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*")
# It matches 3/4, x^2 and LaTeX's commands.
FORMULA = re.compile(r"^-?\d+/\d+$|\w\^|\\(d?frac|sqrt|pi|left|infty|begin)")
# It matches a step such as 16 - 3 = 13.
CALCULATION = re.compile(r"\d ?[-+*/x] ?\$?[\d.,]+ ?=")


class Kind(Enum):
    """A kind of answers."""

    # One of a fixed set.
    LABELS = auto()
    # Several labels in one cell, in any order.
    TAGS = auto()
    JSON = auto()
    # A list of texts, which may mean any of them or all of them.
    LISTS = auto()
    # The result of some working, with or without that working.
    WORKED = auto()
    # Numbers on a continuous scale, such as a similarity of 0.73.
    MEASURES = auto()
    TEXT = auto()


def weighted_rewards(settings: ScoringSettings) -> list[Any]:
    """Return the rewards that count, without those that are only logged."""
    if len(settings.reward_weights) != len(settings.reward):
        return list(settings.reward)
    pairs = zip(settings.reward, settings.reward_weights, strict=True)
    return [reward for reward, weight in pairs if weight]


def has_only(settings: ScoringSettings, rewards: Sequence[str]) -> bool:
    """Return whether replies are scored by some of these built-in rewards, and by nothing else."""
    if settings.task or settings.command or not settings.reward:
        return False
    return all(reward in rewards for reward in weighted_rewards(settings))


def question_of(example: Example) -> str:
    """Return the text of the last message in an example's prompt."""
    return as_messages(example.prompt)[-1]["content"]


def asks_for_working(example: Example) -> bool:
    """Return whether the prompt tells the model to reason before it answers."""
    texts = [example.system, *(message["content"] for message in as_messages(example.prompt))]
    return any(map(ASKS_FOR_WORKING.search, texts))


def task_asks_for_working(examples: Iterable[Example], system: str | None) -> bool:
    """Return whether the system message asks for working, or enough of a task's prompts do."""
    if ASKS_FOR_WORKING.search(system or ""):
        return True
    return fmean(map(asks_for_working, examples)) >= ASKING_SHARE


def kind_of(examples: Sequence[Example], prompt_columns: Sequence[str], answer_column: str) -> Kind:
    """Return the kind of the examples' answers. Each of the examples has one."""
    answers = [as_text(example.reference).strip() for example in examples]
    containers = [parse_container(answer) for answer in answers]
    if None not in containers:
        return _kind_of_json(containers, answer_column)
    if _holds_for_most(map(shows_working, answers)):
        return Kind.WORKED
    if _holds_for_most(map(asks_for_working, examples)):
        return Kind.WORKED
    if _are_tags(answers, answer_column):
        return Kind.TAGS
    return _kind_of_single_answers(examples, answers, prompt_columns, answer_column)


def _kind_of_single_answers(
    examples: Sequence[Example],
    answers: Sequence[str],
    prompt_columns: Sequence[str],
    answer_column: str,
) -> Kind:
    """Return the kind of answers that are one value or text each. The surest signs come first."""
    prompt_counts = _prompts_by_answer(examples)
    are_quoted = holds_for_nearly_all(map(_is_quoted, answers, examples))
    are_numbers = _holds_for_most(map(_is_number_or_formula, answers))
    are_results = are_numbers and not are_quoted and _holds_for_most(map(_is_problem, examples))
    are_questions = any(column_key(column) in QUESTION_COLUMNS for column in prompt_columns)
    come_again = _may_be_labels(prompt_counts) and _repeat_often(prompt_counts)
    are_few = len(prompt_counts) <= FEW_CLASSES

    # The values alone tell.
    if come_again and _count_classes(prompt_counts):
        return Kind.LABELS
    are_fractions = _holds_for_most(map(FRACTION.fullmatch, answers))
    if are_fractions and not (are_few or are_quoted or are_results or are_questions):
        return Kind.MEASURES

    # The column's name tells.
    if names.names_labels(answer_column) and _may_be_labels(prompt_counts):
        # Some data sets of word problems call their results `label`.
        is_plain_name = column_key(answer_column) == "label"
        if are_results and is_plain_name and (are_questions or not are_few):
            return Kind.WORKED
        return Kind.LABELS

    # The answers' relation to their prompts tells.
    if are_results:
        return Kind.WORKED
    # Many numbers, or many words out of the prompts, can come again without being classes.
    if come_again and (are_few or not (are_numbers or are_quoted)):
        return Kind.LABELS
    if _have_working_column(examples, answer_column):
        return Kind.WORKED
    if are_quoted:
        return Kind.TEXT
    if are_numbers and are_questions:
        return Kind.WORKED

    # What is left are numbers that no question asks for, and free text.
    if come_again:
        return Kind.LABELS
    if holds_for_nearly_all(map(NUMBER.fullmatch, answers)):
        return Kind.WORKED
    return Kind.TEXT


def _holds_for_most(results: Iterable[object]) -> bool:
    return fmean(map(bool, results)) > 0.5


def _kind_of_json(containers: Sequence[Any], answer_column: str) -> Kind:
    if names.names_collections(answer_column):
        return Kind.JSON
    for container in containers:
        is_flat_list = isinstance(container, list) and len(container) > 0
        if not is_flat_list or any(isinstance(item, dict | list) for item in container):
            return Kind.JSON
    return Kind.LISTS


def _are_tags(answers: Sequence[str], answer_column: str) -> bool:
    """Return whether cells hold several labels, by their column's name or by how they combine."""
    items = set(map(label_key, items_of(answers)))
    if not separator_in(answers) or any(len(item) > LONGEST_LABEL for item in items):
        return False
    # A comma within a label, as in `Food, drink`, makes more items than there are labels.
    are_combined = len(items) < len(set(map(label_key, answers)))
    are_numbers = holds_for_nearly_all(map(NUMBER.fullmatch, answers))
    if names.names_labels(answer_column) and are_combined and not are_numbers:
        return True
    return names.names_collections(answer_column)


def items_of(answers: Iterable[str]) -> list[str]:
    """Return the single items of cells such as `late, broken`."""
    return [item for answer in answers for item in SEPARATOR.split(answer) if item]


def separator_in(answers: Iterable[str]) -> str:
    """Return what most often stands between the cells' items, or "" if each has only one."""
    counts = Counter(mark for answer in answers for mark in SEPARATOR.findall(answer))
    return max(counts, key=counts.__getitem__, default="")


def order_counts(answers: Iterable[str]) -> bool:
    """Return whether `f1` minds the order of some cell's items. It reads `3,7` as one number."""
    for answer in set(answers):
        turned = separator_in([answer]).join(reversed(items_of([answer])))
        if turned and builtin.f1(turned, answer) < 1:
            return True
    return False


def _count_classes(answers: Collection[str]) -> bool:
    """Return whether the answers are 0 and 1, -1 and 1, 1 to 5 or the like."""
    if not 1 < len(answers) <= MOST_NUMBERED_CLASSES:
        return False
    if not all(map(WHOLE_NUMBER.fullmatch, answers)):
        return False
    numbers = sorted(int(float(answer)) for answer in answers)
    first = numbers[0]
    counts_up = numbers == list(range(first, first + len(numbers)))
    return (counts_up and first in (-1, 0, 1)) or numbers == [-1, 1]


def _have_working_column(examples: Sequence[Example], answer_column: str) -> bool:
    """Return whether another column holds the steps that lead to the answers."""
    if names.names_labels(answer_column):
        return False
    for column in names.WORKING_WORDS:
        if column != column_key(answer_column) and column in examples[0].row:
            return _holds_for_most(cell_text(example.row, column) for example in examples)
    return False


def shows_working(answer: str) -> bool:
    """Return whether an answer holds a calculation, or marks a final answer within it."""
    is_marked = markers.marked_answer(answer) or markers.announced_answers(answer)
    return bool(is_marked or CALCULATION.search(answer))


def _is_quoted(answer: str, example: Example) -> bool:
    """Return whether the answer stands in the prompt, as whole words."""
    words = " ".join(re.findall(r"\w+", answer.casefold()))
    prompt_words = " ".join(re.findall(r"\w+", question_of(example).casefold()))
    return f" {words} " in f" {prompt_words} "


def _is_number_or_formula(answer: str) -> bool:
    return bool(NUMBER.fullmatch(answer) or FORMULA.search(answer))


def _is_problem(example: Example) -> bool:
    """Return whether the prompt has a number in it, and asks for something."""
    question = question_of(example)
    return bool(re.search(r"\d", question) and ASKS_FOR_A_RESULT.search(question))


def _prompts_by_answer(examples: Iterable[Example]) -> Counter[str]:
    """Count the different prompts that have each answer. Copies of a row make no label."""
    pairs = set()
    for example in examples:
        pairs.add((label_key(example.reference_text()), label_key(str(example.prompt))))
    return Counter(answer for answer, _ in pairs)


def _may_be_labels(prompt_counts: Counter[str]) -> bool:
    are_short = holds_for_nearly_all(
        len(text) <= LONGEST_LABEL for text in prompt_counts.elements()
    )
    return are_short and len(prompt_counts) <= 0.75 * prompt_counts.total()


def _repeat_often(prompt_counts: Counter[str]) -> bool:
    """Return whether a new row is unlikely to bring a new answer, by Good and Turing's estimate."""
    seen_once = sum(count == 1 for count in prompt_counts.values())
    return seen_once <= 0.1 * prompt_counts.total()


def usual_spellings(answers: Iterable[str]) -> list[str]:
    """Return each label once, in its commonest spelling. They are sorted, numbers by value."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for answer in answers:
        spellings[label_key(answer)][" ".join(answer.split())] += 1
    spellings.pop("", None)
    labels = [max(sorted(counts), key=counts.__getitem__) for counts in spellings.values()]
    if all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in labels):
        return sorted(labels, key=float)
    return sorted(labels, key=str.casefold)


def odd_labels(answers: Iterable[str]) -> list[str]:
    """Return the labels that may be slips: words among numbers, or lone ones among common ones."""
    counts = Counter(map(label_key, answers))
    counts.pop("", None)
    words = [label for label in counts if not NUMBER.fullmatch(label)]
    if 0 < len(words) < len(counts) / 2:
        return words
    # The usual label is that of the median row, so that slips themselves do not lower its count.
    if median(counts[label] for label in counts.elements()) < COMMON_LABEL_ROWS:
        return []
    return [label for label, count in counts.items() if count == 1]


def reward_for(kind: Kind, examples: Sequence[Example]) -> dict[str, Any]:
    """Return the settings of a reward that gives each example's own answer full marks."""
    if kind is Kind.LABELS:
        return {"reward": ["exact"]}
    if kind in (Kind.TEXT, Kind.TAGS):
        return {"reward": ["f1"]}
    if kind is Kind.JSON:
        # `json` is all or nothing, and `f1` gives credit for each field that is right.
        return {"reward": ["json", "f1"], "reward_weights": [0.5, 0.5]}
    if kind is Kind.LISTS:
        raise UserError(
            f"{examples[0].place}: it is not clear what a list means as an answer. "
            "Add one of these:\n"
            "  --reward f1  (any one of its items is right)\n"
            "  --reward json  (the model is to write the whole list)"
        )
    if kind is Kind.MEASURES:
        raise UserError(
            f"{examples[0].place}: the answers are numbers on a fine scale, and it is not clear "
            "how near a reply must be. Round them to a few classes, or add one of these:\n"
            "  --reward FILE.py:FUNCTION  (your own, which can pay for being near)\n"
            "  --reward exact  (only the very same number is right)"
        )
    _refuse_unless_math_reads(examples)
    return {"reward": ["math"]}


def _refuse_unless_math_reads(examples: Sequence[Example]) -> None:
    require("math-verify", "These rows need working, and the reward 'math' for them")
    unsure = [example for example in examples if not example.reference_text().isdecimal()]
    for example in unsure[:MATH_TRIALS]:
        if builtin.math(example.reference_text(), example.reference, skip_unreadable=True) != 1:
            raise UserError(
                "These rows seem to need working before the answer, but the reward math finds no "
                f"final answer in {example.place}. Add one of these:\n"
                "  --reward math --set reward_options.math.skip_unreadable=true  "
                "(such rows are not scored)\n"
                "  --reward f1  (the whole reply is compared with the answer, word by word)\n"
                "  --reward FILE.py:FUNCTION  (your own)"
            )
