"""Finds the likeliest ways in which a new episode can differ from those that have failed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treadle.lm.candidates import (
    CANDIDATE_EXTRAS,
    CANDIDATE_LOGPROBS,
    CANDIDATE_TOKENS,
    recorded_candidates,
)
from treadle.lm.rollout.specs import EpisodeSpec, PresampledReply, call_key
from treadle.lm.trajectory import Call, Trajectory
from treadle.runtime.settings import pick
from treadle.tasks.rewards.scores import Turn

# Each further alternative at one position counts as this much less likely, in nats. Otherwise all
# branches would leave at the one position where the model hesitates.
SAME_POSITION_PENALTY = 1.5


class _Branch(NamedTuple):
    """A place at which a new reply can leave a sampled one."""

    priority: float  # its log-probability from the reply's start, less any penalty
    call: Call
    position: int
    token: int
    logprob: float


def reply_branches(samples: Sequence[Trajectory], numbers: range) -> list[EpisodeSpec]:
    """Plan an episode for each number, where an episode is one reply to the row's prompt."""
    branches = _branches_among([episode.calls[0] for episode in samples])
    return [
        EpisodeSpec(number, presampled=_beginning(branch))
        for number, branch in zip(numbers, _best_first(branches), strict=False)
    ]


def task_branches(samples: Sequence[Trajectory], numbers: range) -> list[EpisodeSpec]:
    """Plan an episode for each number, which repeats a sample's calls until it leaves one of them.

    The task is played anew. Where it asks something else than before, the model is sampled.
    """
    calls_by_key: dict[str, list[Call]] = defaultdict(list)
    calls_before: dict[Call, list[Call]] = {}
    for episode in samples:
        for index, call in enumerate(episode.calls):
            if _may_be_at_fault(call, episode):
                calls_by_key[_key_of(call)].append(call)
                calls_before[call] = episode.calls[:index]

    branches = [branch for calls in calls_by_key.values() for branch in _branches_among(calls)]
    specs = []
    for number, branch in zip(numbers, _best_first(branches), strict=False):
        beginning = _beginning(branch)
        beginning.call_key = _key_of(branch.call)
        repeated = [_repetition(call) for call in calls_before[branch.call]]
        specs.append(EpisodeSpec(number, presampled=beginning, repeated=repeated))
    return specs


def can_be_repeated(episode: Trajectory) -> bool:
    """Say whether its replies can be given again, which loses what a grammar or a router chose."""
    return not any(call.forced or call.routes for call in episode.calls)


def is_improvement(branch: Trajectory, samples: Sequence[Trajectory]) -> bool:
    """Say whether a branch beats the samples: as a whole, or with the reply that it changed.

    A task may pay only its roles or its turns, as a game against itself often does.
    """
    best = max((sample.reward or 0 for sample in samples), default=math.inf)
    if (branch.reward or 0) > best:
        return True
    for index, call in enumerate(branch.calls):
        places = list(_places_of_same_prompt(call, samples))
        is_repeated = any(sample.calls[place].tokens == call.tokens for sample, place in places)
        if is_repeated:
            continue
        if not places:
            # The task has gone another way than planned.
            return False
        best_of_role = max(sample.reward_of(call.role) or 0 for sample, _ in places)
        best_of_turn = max(_turn_reward(sample, place) for sample, place in places)
        has_role_gained = (branch.reward_of(call.role) or 0) > best_of_role
        return has_role_gained or _turn_reward(branch, index) > best_of_turn
    return False


def _places_of_same_prompt(
    call: Call, samples: Sequence[Trajectory]
) -> Iterator[tuple[Trajectory, int]]:
    """Yield each sample in which the call's role got the same prompt, with that call's index."""
    for sample in samples:
        for index, other in enumerate(sample.calls):
            if other.role == call.role and other.context == call.context:
                yield sample, index


def _turn_reward(episode: Trajectory, index: int) -> float:
    return episode.turns.get(index, Turn()).reward or 0


def _may_be_at_fault(call: Call, episode: Trajectory) -> bool:
    """Say whether a call is worth changing. A role that did better than its team is not."""
    role_reward = episode.reward_of(call.role) or 0
    return not call.is_frozen and role_reward <= (episode.reward or 0)


def _key_of(call: Call) -> str:
    return call_key(call.role, call.context)


def _best_first(branches: list[_Branch]) -> list[_Branch]:
    return sorted(branches, key=lambda branch: -branch.priority)


def _branches_among(calls: Sequence[Call]) -> list[_Branch]:
    """Return the beginnings of a reply that differ from all these replies to one prompt."""
    branches = {}
    for call in calls:
        for branch in _branches_of(call, calls):
            # Calls that begin alike offer the same branches.
            branches[(*call.tokens[: branch.position], branch.token)] = branch
    return list(branches.values())


def _branches_of(call: Call, all_calls: Sequence[Call]) -> Iterator[_Branch]:
    logprob_so_far = 0.0
    # These calls have the same tokens as `call` before the position.
    alike = list(all_calls)
    for position, candidates in enumerate(recorded_candidates(call.extras)):
        tried = {other.tokens[position] for other in alike}
        penalty = 0.0
        for token, logprob in zip(*candidates, strict=True):
            if token not in tried:
                yield _Branch(logprob_so_far + logprob - penalty, call, position, token, logprob)
                penalty += SAME_POSITION_PENALTY

        logprob_so_far += call.logprobs[position]
        alike = [other for other in alike if _goes_on_alike(other, call, position)]


def _goes_on_alike(other: Call, call: Call, position: int) -> bool:
    has_more = len(other.tokens) > position + 1
    return has_more and other.tokens[position] == call.tokens[position]


def _beginning(branch: _Branch) -> PresampledReply:
    """Return a branch's tokens, with all that the sampler would have recorded of them."""
    call = branch.call
    length = branch.position + 1
    extras = pick(call.extras, CANDIDATE_EXTRAS)
    for name in (CANDIDATE_TOKENS, CANDIDATE_LOGPROBS):
        extras[name] = extras[name][:length]
    return PresampledReply(
        tokens=[*call.tokens[: branch.position], branch.token],
        logprobs=[*call.logprobs[: branch.position], branch.logprob],
        versions=[(first, version) for first, version in call.versions if first < length],
        early_end_reason=None,
        extras=extras,
    )


def _repetition(call: Call) -> PresampledReply:
    """Return a whole reply, to be given again."""
    return PresampledReply(
        tokens=call.tokens,
        logprobs=call.logprobs,
        versions=call.versions,
        extras=call.extras,
        call_key=_key_of(call),
    )
