"""The checks on the candidates in a remote worker's answer. See `treadle.lm.candidates`."""

from treadle.lm.candidates import (
    CANDIDATE_EXTRAS,
    CANDIDATE_LOGPROBS,
    CANDIDATE_TOKENS,
    RENORMALISED,
    TOLERANCE,
    Candidates,
    is_distribution,
    recorded_candidates,
)
from treadle.lm.engine.requests import Sampling
from treadle.lm.model.head import LEAST_LOGPROB
from treadle.lm.trajectory import Call


def check_candidates(call: Call, sampling: Sampling, vocabulary: int) -> None:
    """Raise ValueError unless a call has the candidates that `sampling` asks for, and no others.

    The error's text continues "its answer ...".
    """
    if not sampling.candidates:
        if call.extras.keys() & set(CANDIDATE_EXTRAS):
            raise ValueError("has candidates that the run did not ask for")
        return

    lengths = {len(call.extras.get(name, [])) for name in (CANDIDATE_TOKENS, CANDIDATE_LOGPROBS)}
    is_renormalised = call.extras.get(RENORMALISED, False)
    if lengths != {len(call.tokens)} or is_renormalised != sampling.draws_from_candidates:
        raise ValueError("lacks the candidates that the run asked for")

    positions = zip(
        recorded_candidates(call.extras), call.tokens, call.logprobs, call.chosen, strict=True
    )
    for candidates, token, logprob, is_chosen in positions:
        if not 0 < len(candidates.tokens) <= sampling.candidates:
            raise ValueError("has too few or too many candidates")
        if min(candidates.tokens) < 0 or max(candidates.tokens) >= vocabulary:
            raise ValueError("has candidates that the model does not have")
        is_sound = is_distribution(candidates, is_whole=is_renormalised)
        if not is_sound or min(candidates.logprobs) < LEAST_LOGPROB:
            raise ValueError("has candidates that are no distribution")
        if is_chosen and not _fits(candidates, token, logprob, is_whole=is_renormalised):
            raise ValueError("has candidates that do not fit its tokens")


def _fits(candidates: Candidates, token: int, logprob: float, *, is_whole: bool) -> bool:
    """Say whether a token with that log-probability can have been drawn beside its candidates."""
    if token in candidates.tokens:
        recorded = candidates.logprobs[candidates.tokens.index(token)]
        return abs(recorded - logprob) <= TOLERANCE
    return not is_whole and logprob <= min(candidates.logprobs) + TOLERANCE
