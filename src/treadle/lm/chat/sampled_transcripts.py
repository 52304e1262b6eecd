"""Lets supervised learning train on the very tokens that `treadle rollout` sampled."""

import hashlib
import json
from weakref import WeakKeyDictionary

from treadle.lm.chat.rendering import Renderer
from treadle.lm.trajectory import DEMONSTRATED, Call
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import SampledTranscript

TOKENIZED_AGAIN = (
    "Episodes are tokenized again from their messages where their own tokens do not apply: with "
    "another tokenizer or chat template, with images, or after an edit."
)
ID_BYTES = 8

_ids: WeakKeyDictionary[Renderer, str] = WeakKeyDictionary()


def tokenizer_id(renderer: Renderer) -> str:
    """Return a fingerprint that two models share if each token id means the same to both."""
    if renderer not in _ids:
        text = json.dumps(renderer.tokenizer.get_vocab(), sort_keys=True)
        _ids[renderer] = hashlib.blake2b(text.encode(), digest_size=ID_BYTES).hexdigest()
    return _ids[renderer]


def sampled_calls(
    renderer: Renderer, sampled: SampledTranscript, first_chat: ChatRequest, version: int
) -> list[Call]:
    """Return a call for each learned reply, or none if this model cannot use the tokens.

    `first_chat` is the request that the first of those replies answered.
    """
    tokens = sampled.tokens
    if not tokens or sampled.tokenizer_id != tokenizer_id(renderer):
        return []
    # A negative id stands for a part of an image.
    if min(tokens) < 0 or len(tokens) > renderer.context:
        return []
    # With one vocabulary, two models may still differ in how they are prompted.
    prompt_now = renderer.decode(renderer.render(first_chat).tokens)
    prompt_then = renderer.decode(tokens[: sampled.replies[0].start])
    if not prompt_then.startswith(prompt_now):
        return []

    calls = []
    for _, start, end in sampled.replies:
        forced = [position - start for position in range(start, end) if not sampled.mask[position]]
        call = Call(
            context=tokens[:start],
            tokens=tokens[start:end],
            logprobs=[0.0] * (end - start),
            versions=[(0, version)],
            end_reason=DEMONSTRATED,
            forced=forced,
        )
        calls.append(call)
    return calls
