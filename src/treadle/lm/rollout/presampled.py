"""Replies whose tokens were sampled elsewhere, as by a remote worker, and are only scored here."""

from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.requests import Generation, Request, StopChecker
from treadle.lm.rollout.specs import PresampledReply


def presampled_generation(
    reply: PresampledReply, request: Request, renderer: Renderer
) -> Generation:
    """Return a reply's tokens as an engine would have, up to where the reply would end here.

    The result has no end reason if the reply is only a beginning, for an engine to go on from.
    """
    generation = Generation(request)
    stop_checker = StopChecker(renderer.end_tokens, renderer.decode)
    for token in reply.tokens:
        stop_checker.append(generation, token, logprob=0.0, version=0)
        if generation.end_reason:
            break
    generation.logprobs = reply.logprobs[: len(generation.tokens)]
    generation.versions = reply.versions
    generation.extras = dict(reply.extras)
    if not generation.end_reason:
        generation.end_reason = reply.early_end_reason
    return generation
