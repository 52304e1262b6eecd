"""`ruscarl` and `g2rpo_a`: some of a group's episodes get help from a column of the row.

Their tokens are trained in the context that had the help. Rewards see the row's own prompt.
"""

import math
import random
import re
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from treadle.lm.rollout.extras import SpecExtra
from treadle.lm.rollout.specs import EpisodeSetup
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.strategies.guidance import HELPS_THE_MODEL, list_items
from treadle.runtime.settings import Share
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.rows import Row
from treadle.tasks.messages import followed_by

# The bounds on the share of a solution's words that a reply is begun with.
LEAST_LEAD = 0.01
MOST_LEAD = 0.9


def _add_hint(setup: EpisodeSetup, hint: str) -> None:
    """Put a hint after the prompt. A task writes its own prompt, and finds it in row["hint"]."""
    setup.chat = replace(setup.chat, prompt=followed_by(setup.chat.prompt, hint))
    setup.example = replace(setup.example, row=Row(setup.example.row | {"hint": hint}))
    setup.hinted = True


def _begin_reply(setup: EpisodeSetup, lead: str) -> None:
    setup.chat = replace(setup.chat, lead=lead)
    setup.hinted = True


HINT = SpecExtra(str, _add_hint)
LEAD = SpecExtra(str, _begin_reply)


@dataclass
class Ruscarl(Strategy):
    """Shows a group's first episode the row's whole rubric, and its last one none of it.

    In the course of the run, the rubric fades for all.
    """

    exclusive_job = HELPS_THE_MODEL
    needs_rewards = False

    column: str = "rubric"
    until: Share = 0.2  # of the run, when it is half gone
    steepness: PositiveFloat = 125.0
    heading: str = "A good answer meets these criteria:"

    def prepare(self) -> None:
        """Read each row's rubric."""
        self._rubrics = self.read_column(self.column, "a list of criteria", needs_prompt=False)

    def plan(self, assignments: list[Assignment]) -> None:
        """Give each episode its share of the criteria, as a hint."""
        progress = self.run_context.history.step / self.run_context.total_steps
        strength = 0.5 - 0.5 * math.tanh(self.steepness * (progress - self.until) / 2)
        rng = self.run_context.random(self.name)
        for assignment in assignments:
            criteria = [_criterion(item) for item in list_items(self._rubrics[assignment.row])]
            episodes = assignment.spec.episodes
            for index, episode in enumerate(episodes):
                share_in_group = 1 - index / max(1, len(episodes) - 1)
                count = round(len(criteria) * strength * share_in_group)
                if count:
                    episode.extras["hint"] = self._hint(criteria, count, rng)

    def _hint(self, criteria: list[Any], count: int, rng: random.Random) -> str:
        indices = sorted(rng.sample(range(len(criteria)), count))
        shown = [answer_text(criteria[index]) for index in indices]
        return "\n- ".join([self.heading, *shown])


def _criterion(item: Any) -> Any:
    if isinstance(item, dict):
        return item.get("criterion", item)
    return item


@dataclass
class G2rpoA(Strategy):
    """Lets some episodes go on from the beginning of a solution, which shrinks with success."""

    exclusive_job = HELPS_THE_MODEL

    column: str = "solution"
    share: Share = 0.25  # of a group's episodes
    length: Share = 0.5  # of the solution's words, at first
    window: PositiveInt = 2  # steps that the latest is compared with

    def prepare(self) -> None:
        """Read each row's solution."""
        self._solutions = self.read_column(self.column, "a worked solution")

    def plan(self, assignments: list[Assignment]) -> None:
        """Begin the replies of each group's first episodes."""
        for assignment in assignments:
            lead = self._beginning_of(self._solutions[assignment.row])
            if not lead:
                continue
            episodes = assignment.spec.episodes
            for episode in episodes[: math.ceil(self.share * len(episodes))]:
                episode.extras["lead"] = lead

    def _beginning_of(self, solution: Any) -> str:
        if solution is None:
            return ""
        words = re.findall(r"\s*\S+", answer_text(solution))
        count = int(self.memory.get("length", self.length) * len(words))
        return "".join(words[:count])

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Scale the length by how the pass rate has changed, by a factor of 2 at most."""
        rate = fmean(passed for outcome in outcomes for passed in outcome.passes())
        earlier_rates = self.memory.get("rates", [])
        if rate == 0:
            factor = 2.0
        elif not earlier_rates:
            factor = 1.0
        else:
            factor = min(max(0.5, fmean(earlier_rates) / rate), 2)
        length = self.memory.get("length", self.length) * factor
        self.memory["length"] = min(max(LEAST_LEAD, length), MOST_LEAD)
        self.memory["rates"] = [*earlier_rates, rate][-self.window :]
