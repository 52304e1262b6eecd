"""`answers` imitates a row's own answer where the model's replies fall short of it."""

import math
from dataclasses import dataclass
from statistics import fmean

from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.base import AnswerUse, Assignment, GroupOutcome, Strategy
from treadle.lm.strategies.written import imitate_alone, samples_of, written_of
from treadle.lm.trajectory import Trajectory
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.examples import Example
from treadle.tasks.picking.answers import shows_working

# The column with a worked solution.
SOLUTION = "solution"
# A reply or a solution holds working only if it has so many tokens.
LEAST_WORKING_TOKENS = 24
# A worked solution must also have this share of the length of the model's own replies.
LEAST_WORKING_SHARE = 0.5
# A right reply shows that the model reasons if its text is this many times as long as the answer.
REASONED_LENGTH = 4
# A group whose row may be imitated has this note. It is False if that takes a worked solution.
IS_BARE = "bare_answer"
# A group has this note if a sample has scored more than its answer, which lacked full marks.
IS_BEATEN = "answer_is_beaten"
# The memory has this key for the tasks whose best replies hold more than the bare answer.
NEEDS_MORE = "needs_more"


@dataclass
class Answers(Strategy):
    """Adds the row's answer to a group that has failed, if the reward gives it full marks.

    So a run learns from its first step, also if no reply would ever have scored. But imitating a
    bare answer would teach a model that reasons to skip its reasoning. Where replies may hold
    working, only a worked solution is imitated, and only after the whole group has failed.
    """

    writes_replies = True

    # Whether a bare answer may be imitated. By default the run finds that out.
    bare: bool | None = None

    def plan(self, assignments: list[Assignment]) -> None:
        """Note for each group whether its row's bare answer or its worked solution may be used."""
        for assignment in assignments:
            task = self._example(assignment).task
            use = self.run_context.answer_uses.get(task)
            if use not in (AnswerUse.BARE, AnswerUse.WORKED) or assignment.spec.chain:
                continue
            is_bare = use == AnswerUse.BARE and task not in self.memory.get(NEEDS_MORE, [])
            assignment.notes[IS_BARE] = is_bare if self.bare is None else self.bare

    def next_round(self, assignment: Assignment, episodes: list[Trajectory]) -> GroupSpec | None:
        """Have the answer scored, once sampling has had its chance."""
        if not _may_imitate(assignment) or not episodes or written_of(episodes):
            return None
        if assignment.notes[IS_BARE]:
            text = self._bare_answer(assignment, episodes)
        else:
            text = self._worked_solution(assignment, episodes)
        if not text:
            return None
        return GroupSpec([], written=[text])

    def _bare_answer(self, assignment: Assignment, episodes: list[Trajectory]) -> str:
        example = self._example(assignment)
        if example.answer is None or all(map(assignment.has_full_marks, episodes)):
            return ""
        if self.bare is None and self._has_reasoned(assignment, episodes):
            return ""
        return example.reference_text()

    def _worked_solution(self, assignment: Assignment, episodes: list[Trajectory]) -> str:
        has_branches = any(episode.is_branch for episode in episodes)
        is_whole = has_branches or len(episodes) >= len(assignment.spec.episodes)
        has_succeeded = any(map(assignment.has_full_marks, episodes))
        if not is_whole or has_succeeded or not samples_of(episodes):
            return ""
        example = self._example(assignment)
        answer = "" if example.answer is None else example.reference_text()
        solution = example.row.lookup(SOLUTION)
        if solution is not None and answer_text(solution) != answer:
            return answer_text(solution)
        # A token has at least one byte, so a shorter text is not worth scoring.
        if len(answer.encode(errors="replace")) >= LEAST_WORKING_TOKENS and shows_working(answer):
            return answer
        return ""

    def review_round(self, assignment: Assignment, episodes: list[Trajectory]) -> None:
        """Leave out an answer that has been scored, unless it is worth imitating."""
        if not _may_imitate(assignment):
            return
        samples = samples_of(episodes)
        for answer in written_of(episodes):
            answer.left_out = not self._is_worth_imitating(assignment, answer, samples)
            if answer.reward is not None and not assignment.has_full_marks(answer):
                assignment.notes[IS_BEATEN] = answer.reward < _best_reward(samples)

    def _is_worth_imitating(
        self, assignment: Assignment, answer: Trajectory, samples: list[Trajectory]
    ) -> bool:
        if answer.reward is None or answer.tokens > self.run_context.max_tokens:
            return False
        if not assignment.notes[IS_BARE]:
            usual_tokens = fmean(episode.tokens for episode in samples)
            least_tokens = max(LEAST_WORKING_TOKENS, LEAST_WORKING_SHARE * usual_tokens)
            return assignment.has_full_marks(answer) and answer.tokens >= least_tokens

        if assignment.has_full_marks(answer):
            return True
        # The best reward may differ by row, as it does with class weights.
        # But a sample that does as well may have what the answer lacks, such as a format.
        return bool(samples) and answer.reward > _best_reward(samples)

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Train on the answer alone, if it has stayed."""
        if _may_imitate(assignment):
            imitate_alone(episodes)
        return []

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Give up bare answers for a task on which working or another reply has done better."""
        for assignment, episodes in outcomes:
            if not assignment.notes.get(IS_BARE):
                continue
            if assignment.notes.get(IS_BEATEN) or self._has_reasoned(assignment, episodes):
                task = self._example(assignment).task
                self.memory[NEEDS_MORE] = sorted({task, *self.memory.get(NEEDS_MORE, [])})

    def _has_reasoned(self, assignment: Assignment, samples: list[Trajectory]) -> bool:
        """Say whether a reply that is far longer than the answer has full marks."""
        example = self._example(assignment)
        if example.answer is None:
            return False
        least_length = REASONED_LENGTH * len(example.reference_text())
        for episode in filter(assignment.has_full_marks, samples):
            text = episode.messages[-1]["content"].strip()
            if episode.tokens >= LEAST_WORKING_TOKENS and len(text) >= least_length:
                return True
        return False

    def _example(self, assignment: Assignment) -> Example:
        return self.run_context.examples[assignment.row]


def _best_reward(samples: list[Trajectory]) -> float:
    return max((episode.reward or 0 for episode in samples), default=-math.inf)


def _may_imitate(assignment: Assignment) -> bool:
    return IS_BARE in assignment.notes
