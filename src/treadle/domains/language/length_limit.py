"""Picks `max_tokens` from the rows' answers, where a reply is to be the answer and nothing else.

An untrained model tends to talk on. A limit that fits the answers saves sampling that text.
Where a reply has more than the answer, the default is only ever raised.
"""

import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from treadle.config.recipe import EvalRecipe, LanguageRecipe, imitates
from treadle.config.tasks import tasks_of
from treadle.domains.language.chat_format import renderer_for, thinks_first, token_count
from treadle.domains.language.inputs import Examples
from treadle.lm.templates.thoughts import FIELDS, THINK_CLOSING
from treadle.runtime.groups import TRAIN
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import Message, as_messages
from treadle.tasks.picking.answers import (
    ANSWER_REWARDS,
    BARE_ANSWER_REWARDS,
    has_only,
    task_asks_for_working,
)
from treadle.tasks.rewards.json_values import parse_container

# It imports torch, which is slow.
if TYPE_CHECKING:
    from treadle.lm.chat.rendering import Renderer

# The limit is the longest answer times this, for a new answer that is longer or spelt otherwise.
MARGIN = 1.5
# These are added for the end token, a full stop and the like.
EXTRA_TOKENS = 4
# Only so many of the answers with the most bytes are tokenised.
MEASURED_ANSWERS = 500


def length_limit(recipe: LanguageRecipe | EvalRecipe, examples: Examples) -> int | None:
    """Return room for the longest answer, or None if the limit is given or a reply needs more."""
    if "max_tokens" in recipe.model_fields_set:
        return None
    tasks = tasks_of(recipe)
    if not all(has_only(task, BARE_ANSWER_REWARDS) for task in tasks.values()):
        return None

    answers = set()
    task_names = set()
    # The template's variables of each row, by their text. Most data has only the empty ones.
    variables = {}
    for example, reply in _replies(recipe, examples):
        if reply is None or _has_more_than_an_answer(reply):
            return None
        answers.add(reply["content"])
        task_names.add(example.task)
        variables[str(example.template_kwargs)] = example.template_kwargs
    for name in task_names:
        rows = itertools.chain.from_iterable(examples.values())
        if task_asks_for_working((row for row in rows if row.task == name), recipe.system):
            return None
    # Unless the answer is JSON, the reward `json` takes any object, of any length.
    only_json = any(has_only(task, ["json"]) for task in tasks.values())
    if only_json and any(parse_container(answer) is None for answer in answers):
        return None

    renderer = renderer_for(recipe)
    if renderer is None or not answers:
        return None
    if any(thinks_first(renderer, row_variables) for row_variables in variables.values()):
        return None
    return _room_for(answers, renderer)


def raised_limit(recipe: LanguageRecipe | EvalRecipe, examples: Examples) -> int | None:
    """Return room for the longest answer, if the default is too short even for that alone."""
    if "max_tokens" in recipe.model_fields_set:
        return None
    if not all(has_only(task, ANSWER_REWARDS) for task in tasks_of(recipe).values()):
        return None
    answers = {reply["content"] for _, reply in _replies(recipe, examples) if reply}
    renderer = renderer_for(recipe)
    if renderer is None or not answers:
        return None
    room = _room_for(answers, renderer)
    return room if room > recipe.max_tokens else None


def _room_for(answers: Collection[str], renderer: "Renderer") -> int:
    longest = heapq.nlargest(MEASURED_ANSWERS, sorted(answers), key=_byte_count)
    tokens = max(token_count(renderer, answer) for answer in longest)
    return math.ceil(MARGIN * tokens) + EXTRA_TOKENS


def _byte_count(text: str) -> int:
    return len(text.encode(errors="replace"))


def _replies(
    recipe: LanguageRecipe | EvalRecipe, examples: Examples
) -> Iterator[tuple[Example, Message | None]]:
    """Yield each reply that is wanted, after its example. It is None where it is not known."""
    splits = dict(examples)
    transcripts: Sequence[Example] = ()
    if imitates(recipe):
        transcripts = splits.pop(TRAIN)
    for example in transcripts:
        if isinstance(example.prompt, str):
            yield example, None
        for index in example.learned_indices():
            yield example, as_messages(example.prompt)[index]
    for example in itertools.chain.from_iterable(splits.values()):
        if example.answer is None:
            yield example, None
        else:
            yield example, example.reference_message()


def _has_more_than_an_answer(reply: Message) -> bool:
    """Return whether a reply has thoughts or tool calls, which the chat template writes out."""
    has_field = any(reply.get(field) for field in (*FIELDS, "tool_calls"))
    return has_field or THINK_CLOSING in reply["content"]
