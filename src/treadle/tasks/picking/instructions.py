"""Writes the instruction for rows that are bare inputs. It is the same for all of them."""

import re
from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix

from treadle.tasks.data.examples import Example
from treadle.tasks.data.identities import TURN_MARK
from treadle.tasks.data.rows import column_key
from treadle.tasks.picking import names
from treadle.tasks.picking.answers import Kind, separator_in
from treadle.tasks.prompt_templates import PromptTemplate
from treadle.tasks.rewards.json_values import parse_container
from treadle.tasks.rewards.references import as_text

# Every picked instruction begins so, which tells it from one that a user wrote.
OPENING = "Read the message and give its "
# A longer list of labels or keys is left out, and the model learns them from the answers.
MAX_LISTED = 40
MAX_LISTED_CHARACTERS = 600
# These columns hold whole prompts.
PROMPT_NAMES = ("prompt", "instruction", "messages", "conversations", "conversation")
# These do too, unless the questions are only to be sorted into classes.
QUESTION_NAMES = ("question", "problem", "query")
# Texts that all begin or end with so many of the same words have an instruction in them.
SHARED_WORDS = 4


def have_instruction(texts: Sequence[str]) -> bool:
    """Return whether texts are rendered chats, or share the words that say what to do."""
    if any(map(TURN_MARK.search, texts)):
        return True
    word_lists = [text.split() for text in set(texts)]
    if len(word_lists) < 2:
        return False
    opening = commonprefix(word_lists)  # noqa: RUF071 (they are not paths)
    ending = commonprefix([words[::-1] for words in word_lists])  # noqa: RUF071
    has_caption = len(opening) > 0 and opening[-1].endswith(":")
    return has_caption or max(len(opening), len(ending)) >= SHARED_WORDS


def are_bare_inputs(
    examples: Sequence[Example], template: PromptTemplate, answer_column: str
) -> bool:
    """Return whether nothing in the prompts tells the model what to do with them.

    A single column of prompts is given as a template that has nothing else.
    """
    for example in examples:
        if not isinstance(example.prompt, str) or example.system or example.tools:
            return False
    if not _has_only_captions(template):
        return False
    asks_for_classes = names.names_labels(answer_column) or names.names_collections(answer_column)
    for column in template.columns:
        if column_key(column) in PROMPT_NAMES:
            return False
        if column_key(column) in QUESTION_NAMES and not asks_for_classes:
            return False
        if have_instruction([str(example.row.lookup(column) or "") for example in examples]):
            return False
    return True


def _has_only_captions(template: PromptTemplate) -> bool:
    """Return whether a template's own text only names its parts, as "Subject:" does."""
    for text, column in zip(template.texts, [*template.columns, ""], strict=True):
        words = names.words_of(text)
        if len(words) > 1 and words != names.words_of(column):
            return False
    return True


def instruction_for(
    kind: Kind, examples: Sequence[Example], answer_column: str, labels: Sequence[str]
) -> str:
    """Return the instruction. Of the rows, it shows at most the labels, or the keys of JSON."""
    name = re.sub(r"[\s_]+", " ", answer_column).strip(" ?:.")
    if name.lower().startswith(("is ", "has ")):
        name = f'"{name}" label'
    request = f"{OPENING}{name}."

    if kind is Kind.WORKED:
        return f"{request} Work step by step, and end with the final answer."
    if kind is Kind.JSON:
        keys = _listing(_common_keys(examples))
        if keys:
            return f"{request} Reply with only JSON, with keys from these:{keys}"
        return f"{request} Reply with only JSON."
    choices = _listing(labels)
    if kind is Kind.LABELS and choices:
        return f"{request} Reply with only one of these:{choices}"
    if kind is Kind.TAGS:
        separator = separator_in(example.reference_text() for example in examples)
        form = f'{request} Reply with only those that apply, separated by "{separator}"'
        return f"{form}, from these:{choices}" if choices else f"{form}."
    return f"{request} Reply with nothing else."


def _common_keys(examples: Sequence[Example]) -> list[str]:
    """Return the objects' keys. One that only a single answer has may be a part of that answer."""
    counts = Counter[str]()
    for answer in {as_text(example.reference) for example in examples}:
        container = parse_container(answer)
        if isinstance(container, dict):
            counts.update(container.keys())
    return sorted(key for key, count in counts.items() if count > 1)


def _listing(items: Sequence[str]) -> str:
    """Return the items as they follow a colon, or "" if there are none or too many."""
    if not items or len(items) > MAX_LISTED or sum(map(len, items)) > MAX_LISTED_CHARACTERS:
        return ""
    if any("," in item for item in items):
        return "".join(f"\n{item}" for item in items)
    return " " + ", ".join(items)
