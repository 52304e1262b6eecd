"""Finds out, before a run, whether its rows' answers are replies that may be imitated."""

import re

from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.chat_format import renderer_for, thinks_first
from treadle.domains.language.reward_traits import RewardTrial
from treadle.lm.strategies.answers import SOLUTION
from treadle.lm.strategies.base import AnswerUse
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import as_messages
from treadle.tasks.picking.answers import BARE_ANSWER_REWARDS, has_only, task_asks_for_working

SOME_WORKING = (
    "Let me work through it. I first note what is given, and then what is asked. "
    "Taking each part in turn, and checking the result, leads to the following."
)
# A reward allows working if an answer after some keeps this share of its worth.
NEARLY = 0.8
# These may stand between the working and the answer, and so may a few that the prompt names.
USUAL_MARKERS = ("", "Answer: ", "#### ")
MARKER = re.compile(r"\b(?:final )?(?:answer|result|output|label|verdict|solution):", re.IGNORECASE)
TAG = re.compile(r"<(\w+)>")
PROMPTS_MARKERS = 2


def answer_use(recipe: LanguageRecipe, trial: RewardTrial) -> AnswerUse:
    """Return what the strategies `answers` and `trim` may imitate of one task."""
    # With several policies, a transcript would not say whose reply it is. A task of the user's
    # writes its own prompts, to which the answer need not be a reply.
    if recipe.policies or trial.spec.task is not None or not trial.rows:
        return AnswerUse.NONE
    renderer = renderer_for(recipe)
    assert renderer is not None, "the run has one model"
    # Nothing in a row is written in the form of the model's own thoughts.
    if any(thinks_first(renderer, example.template_kwargs) for example in trial.rows):
        return AnswerUse.NONE

    if task_asks_for_working(trial.rows, recipe.system):
        return AnswerUse.WORKED
    if not trial.answered:
        has_solutions = any(example.row.lookup(SOLUTION) for example in trial.rows)
        return AnswerUse.WORKED if has_solutions else AnswerUse.MISSING
    if _reward_allows_working(recipe, trial):
        return AnswerUse.WORKED
    return AnswerUse.BARE


def _reward_allows_working(recipe: LanguageRecipe, trial: RewardTrial) -> bool:
    """Say whether an answer keeps its score after some working. In doubt, it does."""
    if has_only(trial.settings, BARE_ANSWER_REWARDS):
        return False
    example = trial.answered[0]
    message = example.reference_message()
    alone = trial.reward(example, message)
    # The answer may be no reply at all, such as the number that an equation must come to.
    if alone is None or not trial.beats_a_short_reply(example, alone):
        return True
    only_working = trial.reward(example, {"role": "assistant", "content": SOME_WORKING})
    for text in _ways_to_work(example, recipe.system or "", message["content"]):
        both = trial.reward(example, message | {"content": text})
        # A reward that can judge the answer, and not this reply, does not allow it.
        if both is None:
            continue
        if only_working is None or both - only_working >= NEARLY * (alone - only_working):
            return True
    return False


def _ways_to_work(example: Example, system: str, answer: str) -> list[str]:
    """Return some replies that give the answer after working, also as the prompt suggests."""
    contents = [message["content"] for message in as_messages(example.prompt)]
    prompt = "\n".join([system, example.system, *contents])
    named = [f"{marker} " for marker in MARKER.findall(prompt)[:PROMPTS_MARKERS]]
    texts = [f"{SOME_WORKING}\n\n{marker}{answer}" for marker in (*USUAL_MARKERS, *named)]
    for tag in TAG.findall(prompt)[:PROMPTS_MARKERS]:
        texts.append(f"<{tag}>{SOME_WORKING}</{tag}>\n{answer}")
        texts.append(f"{SOME_WORKING}\n\n<{tag}>{answer}</{tag}>")
    return list(dict.fromkeys(texts))
