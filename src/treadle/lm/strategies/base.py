"""What a strategy is told about the run, and where it can step in."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import numpy as np

from treadle.errors import UserError
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.strategies.history import Candidates, History
from treadle.lm.trajectory import Trajectory
from treadle.tasks.data.examples import Example, missing_column_error

SAMPLES_IN_ROUNDS = "samples a group in rounds"
# A reward counts as full marks if it is within this share of the highest, or of the range of
# rewards if that is less. That leaves room for a small penalty, such as one on length.
FULL_MARKS_TOLERANCE = 0.05


class MarksFrom(Enum):
    """How a run knows the reward of a perfect episode."""

    # It is only a guess, which higher rewards may prove wrong.
    GUESS = auto()
    # The rows' own answers get it, but a reply might still get more.
    ANSWERS = auto()
    # The rewards are built in, so that none can be higher.
    BUILT_IN = auto()
    # The user has said what a success is, with `pass_threshold`.
    USER = auto()


class FullMarks(NamedTuple):
    """The reward of a perfect episode, as far as can be told before a run."""

    reward: float
    source: MarksFrom = MarksFrom.GUESS

    @property
    def is_certain(self) -> bool:
        """Say whether there is nothing to gain above that reward."""
        return self.source in (MarksFrom.BUILT_IN, MarksFrom.USER)


class AnswerUse(Enum):
    """What may be imitated of a task's rows."""

    # No reply that was written for it, as for a task or for a model that thinks first.
    NONE = auto()
    # A written reply would do, but the rows have no answers.
    MISSING = auto()
    # A reply should be the answer and nothing else.
    BARE = auto()
    # A reply may need working, so only a solution that shows some is imitated.
    WORKED = auto()


@dataclass
class Assignment:
    """The plan for one group."""

    row: int
    spec: GroupSpec
    # How often the row has come up before.
    epoch: int = 0
    # Episodes that exist already, so that nothing is sampled.
    episodes: list[Trajectory] | None = None
    # JSON that one of a strategy's hooks leaves for the later ones. It stays in the driver.
    notes: dict[str, Any] = field(default_factory=dict)
    # The least reward that leaves nothing to gain, as far as the run knew when this was planned.
    full_marks: float = 1.0

    def passes(self, episode: Trajectory) -> bool:
        """Say whether an episode of this group is a success."""
        return episode.reward is not None and episode.reward >= self.spec.pass_threshold

    def has_full_marks(self, episode: Trajectory) -> bool:
        """Say whether an episode of this group is as good as any can be expected to be."""
        return episode.reward is not None and episode.reward >= self.full_marks


class GroupOutcome(NamedTuple):
    """How a plan went."""

    assignment: Assignment
    episodes: list[Trajectory]  # those that were sampled for it and scored

    def passes(self) -> list[bool]:
        """Say for each episode whether it is a success."""
        return [self.assignment.passes(episode) for episode in self.episodes]

    def pass_rate(self) -> float:
        """Return the share of successes."""
        return fmean(self.passes())

    def unhinted(self) -> "GroupOutcome":
        """Return the outcome without the episodes that had help."""
        episodes = [episode for episode in self.episodes if not episode.hinted]
        return GroupOutcome(self.assignment, episodes)

    def successes(self) -> list[Trajectory]:
        """Return the episodes that passed."""
        return [episode for episode in self.episodes if self.assignment.passes(episode)]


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
    full_marks: dict[str, FullMarks] = field(default_factory=dict)  # by task
    # The tasks whose rewards may compare a group's replies, which must then be scored together.
    comparing_tasks: set[str] = field(default_factory=set)
    # True if a reply may be begun with tokens that were chosen, and not drawn.
    may_branch: bool = False
    answer_uses: dict[str, AnswerUse] = field(default_factory=dict)  # by task

    def __post_init__(self) -> None:
        self.history = History(self.examples)

    def assign(self, row: int, episodes: list[Trajectory] | None = None) -> Assignment:
        """Return the usual plan for a row, or one that reuses these episodes."""
        task = self.examples[row].task
        spec = GroupSpec.of(self.group_size, pass_threshold=self.pass_thresholds[task])
        return Assignment(row, spec, episodes=episodes, full_marks=self._full_marks(task))

    def _full_marks(self, task: str) -> float:
        """Return the least reward that counts as full marks, from all that the run knows so far."""
        expected = self.full_marks.get(task, FullMarks(self.pass_thresholds[task]))
        if expected.source is MarksFrom.USER:
            return expected.reward
        lowest, highest = self.history.reward_ranges.get(task, (-math.inf, expected.reward))
        highest = max(highest, expected.reward)
        # If every reply has had the same reward, that may only be what a reply gets for its form.
        if lowest == highest and expected.source is MarksFrom.GUESS:
            return math.nextafter(highest, math.inf)
        return highest - FULL_MARKS_TOLERANCE * min(abs(highest), highest - lowest)

    def max_tokens_of(self, policy: str) -> int:
        """Return the most tokens that one call of that policy may sample."""
        return self.policies_max_tokens.get(policy, self.max_tokens)

    def random(self, purpose: str) -> random.Random:
        """Return a generator that follows from the seed and the place in the run."""
        return random.Random(f"{self.seed}/{purpose}/{self.history.rounds}")


class Strategy:
    """The base of all strategies. Each is a dataclass whose fields are its options.

    All that it learns is JSON in `memory`, which checkpoints keep. `keep` must not touch that, so
    that no result depends on the order in which groups end.
    """

    # What it does, to continue "Each of A and B ...". Two with the same job exclude each other.
    exclusive_job: ClassVar[str] = ""
    # False if it makes sense in a run without rewards, such as a distillation.
    needs_rewards: ClassVar[bool] = True
    # True if it changes how many episodes a group has. The others then plan after it.
    resizes_groups: ClassVar[bool] = False
    # True if it writes replies to imitate. Such a reply can make further sampling needless, so it
    # is asked for a group's next round before the others.
    writes_replies: ClassVar[bool] = False
    # How many older versions of the weights the workers must hold for it.
    older_versions = 0

    key: str  # the setting that chose it
    name: str
    run_context: RunContext
    memory: dict[str, Any]

    def prepare(self) -> None:
        """Read what it needs of the rows, and refuse a run that it cannot work with."""

    def supply(self, places: int) -> list[Assignment]:
        """Return groups of its own choice, for some of a round's free places."""
        return []

    def weigh(self, candidates: Candidates) -> np.ndarray:
        """Return how likely each candidate is to be drawn. Only a `select` strategy is asked."""
        raise NotImplementedError

    def plan(self, assignments: list[Assignment]) -> None:
        """Change how a round's rows are sampled."""

    def review_round(self, assignment: Assignment, episodes: list[Trajectory]) -> None:
        """Mark the episodes so far that are left out, before any strategy plans a further round.

        Like `keep`, it must not use `memory`.
        """

    def next_round(self, assignment: Assignment, episodes: list[Trajectory]) -> GroupSpec | None:
        """Return what to roll out next for a group that has these episodes so far, if anything.

        With no episodes it is asked for the first round, which is otherwise the whole plan. Like
        `keep`, it must not use `memory`.
        """
        return None

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Mark the scored episodes that are still in, and return any to add."""
        return []

    def drops(self, assignment: Assignment) -> bool:
        """Say whether a group that it leaves nothing of gives its place in the batch to another."""
        return True

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Learn from the groups of a step that has been taken."""

    def read_column(self, column: str, what: str, *, needs_prompt: bool = True) -> list[Any]:
        """Return each row's value in a column. Some rows may lack one, but not all.

        `what` describes the values, for the error. With `needs_prompt`, a task's rows get None.
        """
        examples = self.run_context.examples
        values: list[Any] = []
        for example in examples:
            if needs_prompt and not example.prompt:
                values.append(None)
            else:
                values.append(example.row.lookup(column))
        if needs_prompt and not any(example.prompt for example in examples):
            raise UserError(
                f"{self.name} works on a row's prompt, and a task writes its own. Remove one of "
                "the two."
            )
        if all(value in (None, "", []) for value in values):
            setting = f"method_options.{self.name}.column"
            remedy = f"{self.name} needs {what}; name another with --set {setting}=NAME."
            raise missing_column_error(examples[0].place, examples[0].row, column, remedy)
        return values
