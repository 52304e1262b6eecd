"""Finds out what a run's rewards are like, by trying them on a few rows' own answers."""

import itertools
import math
from collections.abc import Mapping, Sequence
from statistics import median

from treadle.config.recipe import LanguageRecipe, imitates
from treadle.config.tasks import tasks_of
from treadle.domains.language.inputs import Examples
from treadle.domains.language.trials import GARBAGE, CodeTrial
from treadle.lm.strategies.base import FullMarks, MarksFrom
from treadle.runtime.groups import TRAIN
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import Message
from treadle.tasks.picking.answers import weighted_rewards
from treadle.tasks.rewards.scores import Score
from treadle.tasks.scoring import UserCode

# So many of each task's rows are looked at, and so many of their answers are scored.
TRIAL_ROWS = 50
SCORED_ANSWERS = 3
GARBAGE_MESSAGE = {"role": "assistant", "content": GARBAGE}
SHORTEST_MESSAGE = {"role": "assistant", "content": "?"}


class RewardTrial:
    """Tries one task's rewards on its first rows."""

    def __init__(
        self, recipe: LanguageRecipe, examples: Sequence[Example], code: UserCode, task: str
    ) -> None:
        of_task = (example for example in examples if example.task == task)
        self.rows = list(itertools.islice(of_task, TRIAL_ROWS))
        self.answered = [example for example in self.rows if example.answer is not None]
        self.settings = tasks_of(recipe)[task]
        self.spec = code.reward_specs[task]
        self._signatures = code.pool.signatures
        self._trial = CodeTrial(code, recipe.max_calls)

    def reward(
        self, example: Example, message: Message, others: Sequence[Message] | None = None
    ) -> float | None:
        """Return a reply's reward, or None if it gets none. A batch also holds the `others`."""
        result = self._trial.score(example, message, others=others)
        return result.value if isinstance(result, Score) else None

    def beats_a_short_reply(self, example: Example, reward: float) -> bool:
        """Say whether a reward on that row is for more than being brief, under a length penalty."""
        of_shortest = self.reward(example, SHORTEST_MESSAGE)
        return of_shortest is None or of_shortest < reward

    def full_marks(self) -> FullMarks:
        """Return the reward of a perfect reply. Without evidence, each reward's best is 1."""
        guess = FullMarks(self.spec.pass_threshold(None), MarksFrom.GUESS)
        if self.spec.task is not None:
            return guess
        if all(_is_built_in(reward) for reward in weighted_rewards(self.settings)):
            return FullMarks(guess.reward, MarksFrom.BUILT_IN)

        rows = self.answered[:SCORED_ANSWERS]
        rewards = [self.reward(example, example.reference_message()) for example in rows]
        numbers = [reward for reward in rewards if reward is not None]
        if not numbers:
            return guess
        of_answers = median(numbers)
        of_garbage = self.reward(rows[0], GARBAGE_MESSAGE)
        if of_garbage is None or of_garbage >= of_answers:
            return guess
        if not self.beats_a_short_reply(rows[0], of_answers):
            return guess
        # An answer that scores less may lack a format. But a reward of penalties is at most 0.
        if of_answers >= guess.reward or of_answers <= 0:
            return FullMarks(of_answers, MarksFrom.ANSWERS)
        return guess

    def may_compare_replies(self) -> bool:
        """Say whether a reply's reward may depend on the others in its batch. In doubt, it may."""
        if not any(self._signatures[reward].takes_batch for reward in self.spec.rewards):
            return False
        if not self.answered:
            return True
        example = self.answered[0]
        right = example.reference_message()
        for message, other in itertools.permutations([right, GARBAGE_MESSAGE]):
            alone = self.reward(example, message, others=[])
            together = self.reward(example, message, others=[other])
            if alone is None or together is None or not math.isclose(alone, together):
                return True
        return False


def _is_built_in(reward: object) -> bool:
    """Say whether a reward is one of Treadle's, which all lie between 0 and 1."""
    return isinstance(reward, str) and ":" not in reward


def find_full_marks(
    recipe: LanguageRecipe, examples: Examples, code: UserCode
) -> dict[str, FullMarks]:
    """Return the reward of a perfect episode, by task."""
    if recipe.pass_threshold is not None:
        given = FullMarks(recipe.pass_threshold, MarksFrom.USER)
        return dict.fromkeys(code.reward_specs, given)
    rows = examples.get(TRAIN, ())
    if imitates(recipe):
        # Transcripts are not scored, so they may lack what the reward needs.
        rows = [row for name in examples if name != TRAIN for row in examples[name][:TRIAL_ROWS]]
    return {task: RewardTrial(recipe, rows, code, task).full_marks() for task in code.reward_specs}


def lowest(full_marks: Mapping[str, FullMarks]) -> float:
    """Return one reward that counts as full marks for a whole mix of tasks."""
    return min((marks.reward for marks in full_marks.values()), default=1.0)
