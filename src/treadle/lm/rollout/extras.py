"""How optional methods add to specs and calls, without a field of their own in either.

A spec's `extras` go from a strategy to the worker, and a call's come back with the episode. Both
hold JSON, since they cross the network and are stored in checkpoints. Each name has an entry in one
of the tables below, which says what its value means.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import FiniteFloat

from treadle.lm.candidates import CANDIDATE_LOGPROBS, CANDIDATE_TOKENS, RENORMALISED
from treadle.lm.rollout.specs import EpisodeSetup
from treadle.lm.trajectory import Trajectory
from treadle.runtime.extensions import extensions, with_extensions
from treadle.runtime.groups import Metrics

# For each token of a checkable call, the values that a verifier compares with its own.
CHECK_LOGPROBS = "check_logprobs"


class SpecExtra(NamedTuple):
    """The meaning of one name in a spec's extras."""

    # The value's type, which a remote worker checks.
    annotation: Any
    # Changes an episode's prompt, seed or sampling, as the value asks.
    apply: Callable[[EpisodeSetup, Any], None]


class CallExtra(NamedTuple):
    """The meaning of one name in a call's extras."""

    # The value's type, which the run checks in a remote worker's answer.
    annotation: Any
    # Says what else is wrong with the values in such an episode, to continue "its answer has ...".
    find_fault: Callable[[Trajectory], str | None] | None = None
    # Returns the metrics that the values in a step's rollouts make.
    metrics: Callable[[Sequence[Trajectory]], Metrics] | None = None


SPEC_EXTRAS: Mapping[str, SpecExtra] = extensions("spec_extra")
CALL_EXTRAS: Mapping[str, CallExtra] = with_extensions(
    "call_extra",
    {
        CHECK_LOGPROBS: CallExtra(list[list[FiniteFloat]]),
        CANDIDATE_TOKENS: CallExtra(list[list[int]]),
        CANDIDATE_LOGPROBS: CallExtra(list[list[FiniteFloat]]),
        RENORMALISED: CallExtra(bool),
    },
)
