"""Spells out a reply's tokens with their log-probabilities, for a client that asks for them."""

import re
from functools import cache

from treadle.lm.chat.detokenize import REPLACEMENT_CHARACTER
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.requests import Generation
from treadle.tasks.chat import TokenLogprob

# This is how SentencePiece names a token that is one byte.
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def token_logprobs(renderer: Renderer, generation: Generation) -> list[TokenLogprob]:
    """Return an entry for each sampled token, apart from the one that ends the reply."""
    tokens = generation.tokens
    if tokens[-1] in renderer.end_tokens:
        tokens = tokens[:-1]
    letter = renderer.tokenizer.encode("a", add_special_tokens=False)[-1]
    spell = cache(lambda token: _token_bytes(renderer, token, letter))

    entries = []
    for position, token in enumerate(tokens):
        if not generation.rankings:
            # A server engine tells only the log-probability of the token that it drew.
            entries.append(TokenLogprob(spell(token), generation.logprobs[position]))
            continue
        ranking = generation.rankings[position]
        likeliest = [TokenLogprob(spell(other), logprob) for other, logprob in ranking.likeliest]
        entries.append(TokenLogprob(spell(token), ranking.logprob, tuple(likeliest)))
    return entries


def _token_bytes(renderer: Renderer, token: int, letter: int) -> bytes:
    """Return a token's UTF-8, which may be only a part of a character."""
    # Decoded alone, a token can lose its leading space.
    text = renderer.decode([letter, token]).removeprefix(renderer.decode([letter]))
    if REPLACEMENT_CHARACTER not in text:
        return text.encode()

    name = renderer.tokenizer.convert_ids_to_tokens(token)
    byte_token = BYTE_TOKEN.fullmatch(name)
    if byte_token:
        return bytes.fromhex(byte_token[1])
    alphabet = _byte_level_alphabet()
    if all(character in alphabet for character in name):
        return bytes(alphabet[character] for character in name)
    return text.encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """Return the byte for each character in which byte-level tokenizers name their tokens."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
