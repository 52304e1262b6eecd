"""`trim` finds the right reply inside one that goes on for too long.

A model often gives its answer and then keeps talking, which earns partial credit. It would hardly
ever stop there by chance, so sampling alone leaves it with that credit for a long time.
"""

import re
from dataclasses import dataclass

from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.base import AnswerUse, Assignment, Strategy
from treadle.lm.strategies.written import imitate_alone, written_of
from treadle.lm.trajectory import Trajectory
from treadle.tasks.messages import as_messages

# A reply is cut after its first word, its first sentence and its first line.
BEGINNINGS = (re.compile(r"\S+"), re.compile(r".*?[.!?](?=\s)"), re.compile(r".+"))
# This many of a group's best replies are cut.
TRIMMED_REPLIES = 2
# A reward counts as partial credit from this share of full marks.
PARTIAL_CREDIT = 0.1
# Each cut costs a call of the reward, and a model learns to stop within a few steps. So replies are
# cut only in a run's first rounds.
MOST_ROUNDS = 20


@dataclass
class Trim(Strategy):
    """Scores the beginnings of a failed reply, and imitates one that has full marks.

    Only the end of a reply is ever cut off, so no reasoning before an answer is lost. A reply with
    no credit at all is left alone, since any beginning of it would be right only by luck.
    """

    writes_replies = True

    def plan(self, assignments: list[Assignment]) -> None:
        """Mark the groups that may be cut. Rows whose answers can be imitated have no need."""
        context = self.run_context
        if context.history.rounds >= MOST_ROUNDS:
            return
        for assignment in assignments:
            example = context.examples[assignment.row]
            if context.answer_uses.get(example.task) != AnswerUse.MISSING or assignment.spec.chain:
                continue
            # A reply that its prompt has begun cannot be cut just anywhere.
            assignment.notes["trims"] = as_messages(example.prompt)[-1]["role"] != "assistant"

    def next_round(self, assignment: Assignment, episodes: list[Trajectory]) -> GroupSpec | None:
        """Have the best replies' beginnings scored, once any has partial credit."""
        if not assignment.notes.get("trims") or written_of(episodes):
            return None
        if any(map(assignment.has_full_marks, episodes)):
            return None
        # A reward that is made of penalties does not tell partial credit from none.
        if assignment.full_marks <= 0:
            return None

        least = PARTIAL_CREDIT * assignment.full_marks
        partial = [episode for episode in episodes if (episode.reward or 0) > least]
        partial.sort(key=lambda episode: -(episode.reward or 0))
        replies = [episode.messages[-1]["content"].strip() for episode in partial]
        texts: list[str] = []
        for reply in list(dict.fromkeys(replies))[:TRIMMED_REPLIES]:
            texts += beginnings_of(reply)
        if not texts:
            return None
        return GroupSpec([], written=list(dict.fromkeys(texts)))

    def review_round(self, assignment: Assignment, episodes: list[Trajectory]) -> None:
        """Leave out all beginnings but the shortest of the best, if that has full marks."""
        if not assignment.notes.get("trims"):
            return
        written = written_of(episodes)
        right = filter(assignment.has_full_marks, written)
        best = max(right, key=lambda episode: (episode.reward, -episode.tokens), default=None)
        for episode in written:
            episode.left_out = episode is not best

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Train on the beginning alone, if one has stayed."""
        if assignment.notes.get("trims"):
            imitate_alone(episodes)
        return []


def beginnings_of(reply: str) -> list[str]:
    """Return the places at which a reply could have ended sooner."""
    matches = [pattern.match(reply) for pattern in BEGINNINGS]
    return [match[0] for match in matches if match and match[0] != reply]
