"""`spec_rl`: a row's last replies serve as drafts of its next ones. `drafts.py` has the engine."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import PositiveInt

from treadle.lm.engine.requests import Request
from treadle.lm.rollout.extras import CallExtra, SpecExtra
from treadle.lm.rollout.specs import EpisodeSetup
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.strategies.reuse import remember
from treadle.lm.trajectory import Trajectory
from treadle.runtime.groups import Metrics


@dataclass
class SpecRl(Strategy):
    """Repeats a row's random draws on every second visit, so its last replies are good drafts."""

    needs_rewards = False

    rows: PositiveInt = 4096

    def plan(self, assignments: list[Assignment]) -> None:
        """Give each row that has stored replies their seeds again, and the replies as drafts."""
        for assignment in assignments:
            last_visit = self.memory.pop(str(assignment.row), None)
            if last_visit is None:
                continue
            epoch, drafts = last_visit
            assignment.spec.extras["seed_epoch"] = epoch
            for episode, draft in zip(assignment.spec.episodes, drafts, strict=False):
                episode.extras["draft"] = draft

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Store the first replies of each group that had new draws."""
        for assignment, episodes in outcomes:
            if "seed_epoch" in assignment.spec.extras:
                continue
            drafts = [episode.calls[0].tokens for episode in episodes]
            remember(self.memory, assignment.row, [assignment.epoch, drafts], max_rows=self.rows)


def _repeat_draws(setup: EpisodeSetup, epoch: int) -> None:
    setup.epoch = epoch


def _offer_draft(setup: EpisodeSetup, draft: list[int]) -> None:
    def add_to_first_request(request: Request, number: int) -> None:
        if number == 1:
            request.extras["draft"] = draft

    setup.request_hooks.append(add_to_first_request)


def _drafted_tokens(episode: Trajectory) -> int:
    """Count the tokens that came without a forward pass of their own."""
    return sum(call.extras.get("drafted", 0) for call in episode.calls)


def _find_fault(episode: Trajectory) -> str | None:
    if 0 <= _drafted_tokens(episode) <= episode.tokens:
        return None
    return "more drafted tokens than tokens"


def _metrics(rollouts: Sequence[Trajectory]) -> Metrics:
    drafted = sum(_drafted_tokens(episode) for episode in rollouts)
    tokens = sum(episode.tokens for episode in rollouts)
    return {"drafted_tokens": drafted / max(1, tokens)}


SEED_EPOCH = SpecExtra(int, _repeat_draws)
DRAFT = SpecExtra(list[int], _offer_draft)
DRAFTED = CallExtra(int, _find_fault, _metrics)
