"""What a strategy is told, and where it can step in."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import numpy as np

from treadle.errors import UserError
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.history import Candidates, History
from treadle.lm.trajectory import Trajectory
from treadle.tasks.data.examples import Example, no_column


@dataclass
class Assignment:
    """The plan for one group."""

    row: int
    brief: GroupSpec
    epoch: int = 0  # the row's earlier visits
    stages: int = 1  # its members are sampled in so many parts, until one has a success
    episodes: list[Trajectory] | None = None  # at hand, so that nothing is sampled
    notes: dict[str, Any] = field(default_factory=dict)  # from a strategy's `plan` to its `keep`

    def passes(self, episode: Trajectory) -> bool:
        return episode.reward is not None and episode.reward >= self.brief.pass_threshold


class GroupOutcome(NamedTuple):
    assignment: Assignment
    episodes: list[Trajectory]  # those that were sampled for it and scored


def entropy_of(outcomes: list[GroupOutcome]) -> float:
    """Estimated by the mean surprise of the chosen tokens, and kept above zero."""
    calls = [call for _, episodes in outcomes for episode in episodes for call in episode.calls]
    return max(1e-6, fmean([own for call in calls for own in call.neg_logprobs] or [0]))


@dataclass
class RunContext:
    """The run, as strategies see it."""

    examples: Sequence[Example]
    pass_thresholds: Mapping[str, float]  # by task
    rows_per_step: int
    group_size: int
    temperature: float
    max_tokens: int
    total_steps: int
    seed: int
    policies_max_tokens: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.history = History(self.examples)

    def assign(self, row: int, episodes: list[Trajectory] | None = None) -> Assignment:
        brief = GroupSpec.of(
            self.group_size, pass_threshold=self.pass_thresholds[self.examples[row].task]
        )
        return Assignment(row, brief, episodes=episodes)

    def max_tokens_of(self, policy: str) -> int:
        return self.policies_max_tokens.get(policy, self.max_tokens)

    def random(self, purpose: str) -> random.Random:
        """A stream that follows from the seed and the place in the run."""
        return random.Random(f"{self.seed}/{purpose}/{self.history.rounds}")


class Strategy:
    """A dataclass whose fields are its options. All that it learns is JSON in `memory`, which checkpoints keep.

    `keep` must not touch it, so that no result depends on the order in which groups end.
    """

    duty: ClassVar[str] = ""  # two with the same duty exclude each other
    older_versions = 0  # of the weights, that workers must hold for it
    key: str  # the setting that chose it
    name: str
    run_context: RunContext
    memory: dict[str, Any]

    def begin(self) -> None:
        """Refuse rows that it cannot work with."""

    def supply(self, places: int) -> list[Assignment]:
        """Groups of its own choice, for some of a round's places."""
        return []

    def weigh(self, candidates: Candidates) -> np.ndarray:
        """How likely each is to be drawn. Only what `select` names is asked."""
        raise NotImplementedError

    def plan(self, assignments: list[Assignment]) -> None:
        """Change how a round's rows are sampled."""

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Mark the scored episodes that are still in, and return any to add."""
        return []

    def drops(self, assignment: Assignment) -> bool:
        """Whether a group that it leaves nothing of gives its place in the batch to another."""
        return True

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """A step has been taken."""

    def read(self, column: str, what: str, *, needs_prompt: bool = True) -> list[Any]:
        """By row. Some rows may lack a value, but not all."""
        examples = self.run_context.examples
        values = [
            example.row.lookup(column) if example.prompt or not needs_prompt else None
            for example in examples
        ]
        if needs_prompt and not any(example.prompt for example in examples):
            raise UserError(
                f"{self.name} works on a row's prompt, and a task writes its own. Remove one of the two."
            )
        if all(value in (None, "", []) for value in values):
            remedy = f"{self.name} needs {what}; name another with --set method_options.{self.name}.column=NAME."
            raise no_column(examples[0].place, examples[0].row, column, remedy)
        return values
