"""Finds out, before a run, whether its rows' answers are replies that may be imitated."""

import itertools
from collections.abc import Sequence

from treadle.config.recipe import LanguageRecipe
from treadle.config.tasks import tasks_of
from treadle.domains.language.length_limit import renderer_for, thinks_first
from treadle.domains.language.trials import CodeTrial
from treadle.lm.strategies.answers import solution_of
from treadle.lm.strategies.base import AnswerUse
from treadle.tasks.data.examples import Example
from treadle.tasks.picking.answers import (
    ASKS_FOR_WORKING,
    BARE_ANSWER_REWARDS,
    asks_for_working,
    has_only,
)
from treadle.tasks.rewards.scores import Score
from treadle.tasks.scoring import UserCode

# So many of each task's rows are looked at.
TRIAL_ROWS = 50
# A reward that gives this, followed by the answer, nearly the answer's own score allows working.
SOME_WORKING = (
    "Let me work through it. I first note what is given, and then what is asked. "
    "Taking each part in turn, and checking the result, leads to the following.\n\n"
)
NEARLY = 0.8


def answer_uses(
    recipe: LanguageRecipe, examples: Sequence[Example], code: UserCode
) -> dict[str, AnswerUse]:
    """Return for each task what the strategies `answers` and `trim` may imitate."""
    # With several policies, a transcript would not say whose reply it is.
    if recipe.policies:
        return {}
    uses = {}
    for task, reward_spec in code.reward_specs.items():
        # A task of the user's writes its own prompts, to which the answer need not be a reply.
        if reward_spec.task is not None:
            continue
        of_task = (example for example in examples if example.task == task)
        rows = list(itertools.islice(of_task, TRIAL_ROWS))
        if rows:
            uses[task] = _use_of(rows, recipe, code)
    return uses


def _use_of(rows: list[Example], recipe: LanguageRecipe, code: UserCode) -> AnswerUse:
    renderer = renderer_for(recipe)
    assert renderer is not None, "the run has one model"
    # Nothing in a row is written in the form of the model's own thoughts.
    if any(thinks_first(renderer, example.template_kwargs) for example in rows):
        return AnswerUse.NONE
    if not any(solution_of(example, is_worked=True) for example in rows):
        return AnswerUse.MISSING

    is_asked = ASKS_FOR_WORKING.search(recipe.system or "") or any(map(asks_for_working, rows))
    if is_asked or _reward_allows_working(rows, recipe, code):
        return AnswerUse.WORKED
    return AnswerUse.BARE


def _reward_allows_working(rows: list[Example], recipe: LanguageRecipe, code: UserCode) -> bool:
    """Say whether an answer keeps its score after some working. In doubt, it does."""
    if has_only(tasks_of(recipe)[rows[0].task], BARE_ANSWER_REWARDS):
        return False
    answered = [example for example in rows if example.answer is not None]
    if not answered:
        return True
    example = answered[0]
    trial = CodeTrial(code, recipe.max_calls)

    def reward_of(text: str) -> float | None:
        result = trial.score(example, example.reference_message() | {"content": text})
        return result.value if isinstance(result, Score) else None

    answer = example.reference_message()["content"]
    alone = reward_of(answer)
    only_working = reward_of(SOME_WORKING)
    both = reward_of(SOME_WORKING + answer)
    if alone is None or only_working is None or both is None:
        return True
    return both - only_working >= NEARLY * (alone - only_working)
