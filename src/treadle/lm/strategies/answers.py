"""`answers` imitates a row's own answer where the model's replies fall short of it."""

from dataclasses import dataclass
from statistics import fmean

from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.base import AnswerUse, Assignment, Strategy
from treadle.lm.trajectory import Origin, Trajectory
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.examples import Example

# The column with a worked solution.
SOLUTION = "solution"
# A solution counts as showing its working if it has so many tokens, and at least this share of the
# length of the model's own replies.
LEAST_WORKING_TOKENS = 24
LEAST_WORKING_SHARE = 0.5


@dataclass
class Answers(Strategy):
    """Adds the row's answer to a group that has failed, if the reward gives it full marks.

    So a run learns from its first step, also if no reply would ever have scored. But imitating a
    bare answer would teach a model that reasons to skip its reasoning. Where replies may hold
    working, only a worked solution is imitated, and only after the whole group has failed.
    """

    # Whether a bare answer may be imitated. By default the run finds that out before it starts.
    bare: bool | None = None

    def next_round(self, assignment: Assignment, episodes: list[Trajectory]) -> GroupSpec | None:
        """Return the plan for the answer's episode, once sampling has had its chance."""
        example = self.run_context.examples[assignment.row]
        samples = [episode for episode in episodes if episode.is_scored]
        if not samples or _answer_among(episodes) or assignment.spec.chain:
            return None
        have_full_marks = [assignment.has_full_marks(episode) for episode in samples]

        use = self._use_for(example)
        if use == AnswerUse.BARE and not all(have_full_marks):
            solution = solution_of(example, is_worked=False)
        elif use == AnswerUse.WORKED and not any(have_full_marks):
            solution = solution_of(example, is_worked=True)
            is_whole = len(samples) >= len(assignment.spec.episodes)
            # A token has at least one byte, so a shorter text is not worth scoring.
            if not is_whole or len(solution.encode(errors="replace")) < LEAST_WORKING_TOKENS:
                return None
        else:
            return None
        if not solution:
            return None
        return GroupSpec([], written=[solution])

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Train on the answer alone if it is worth imitating, and otherwise on the samples."""
        answer = _answer_among(episodes)
        use = self._use_for(self.run_context.examples[assignment.row])
        if answer is None or use == AnswerUse.MISSING:
            return []
        samples = [episode for episode in episodes if episode is not answer]
        if not self._is_worth_imitating(assignment, answer, samples):
            answer.left_out = True
            return []
        # Imitation takes probability from every other reply, so the samples have nothing to add.
        for episode in samples:
            episode.masked = True
        return []

    def _use_for(self, example: Example) -> AnswerUse:
        use = self.run_context.answer_uses.get(example.task, AnswerUse.NONE)
        if self.bare is None or use in (AnswerUse.NONE, AnswerUse.MISSING):
            return use
        return AnswerUse.BARE if self.bare else AnswerUse.WORKED

    def _is_worth_imitating(
        self, assignment: Assignment, answer: Trajectory, samples: list[Trajectory]
    ) -> bool:
        if not assignment.has_full_marks(answer) or answer.tokens > self.run_context.max_tokens:
            return False
        if self._use_for(self.run_context.examples[assignment.row]) == AnswerUse.BARE:
            return True
        usual_tokens = fmean(episode.tokens for episode in samples)
        return answer.tokens >= max(LEAST_WORKING_TOKENS, LEAST_WORKING_SHARE * usual_tokens)


def solution_of(example: Example, *, is_worked: bool) -> str:
    """Return the reply that a row offers for imitation, or "" if it has none."""
    worked = example.row.lookup(SOLUTION)
    if is_worked and worked is not None:
        return answer_text(worked)
    if example.answer is None:
        return ""
    return example.reference_text()


def _answer_among(episodes: list[Trajectory]) -> Trajectory | None:
    answers = [episode for episode in episodes if episode.origin == Origin.SUPERVISED]
    return answers[0] if answers else None
