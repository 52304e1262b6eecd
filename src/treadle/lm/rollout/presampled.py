"""Replies whose tokens were sampled elsewhere, as by a remote worker, and are only scored here."""

from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.requests import Generation, Request, StopChecker
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.trajectory import Origin

# The end reason of a presampled reply that stops where the model would have gone on.
CUT_SHORT = "cut_short"


def presampled_generation(recorder: Recorder, request: Request, renderer: Renderer) -> Generation:
    """Return the episode's presampled tokens, up to where the reply would have ended here."""
    reply = recorder.given
    assert reply is not None
    recorder.trajectory.origin = reply.origin
    generation = Generation(request)
    stop_checker = StopChecker(renderer.end_tokens, renderer.decode)
    for token in reply.tokens:
        stop_checker.append(generation, token, 0.0, 0)
        if generation.end_reason:
            break
    generation.logprobs = reply.logprobs[: len(generation.tokens)]
    generation.versions = reply.versions
    if not generation.end_reason:
        generation.end_reason = "truncated" if reply.origin == Origin.FOREIGN else CUT_SHORT
    return generation
