"""Each sampled token's own text, so that a run folder can be read without a tokenizer."""

from collections.abc import Callable, Sequence
from functools import cache

BROKEN = "\ufffd"  # what part of a character decodes to
LONGEST_RUN = 8  # of such parts, after which they stand as they are


class Detokenizer:
    def __init__(self, decode: Callable[[list[int]], str], letter: int) -> None:
        """Tokens are decoded after a `letter`, since alone they can lose their leading space."""
        start = len(decode([letter]))
        self._text = lambda *tokens: decode([letter, *tokens])[start:]
        self._single = cache(self._text)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Where several make up a character, the last has it and the others are empty."""
        pieces, pending = [], list[int]()
        for place, token in enumerate(tokens, 1):
            pending.append(token)
            text = self._text(*pending) if len(pending) > 1 else self._single(token)
            is_whole = (
                not text.endswith(BROKEN) or len(pending) == LONGEST_RUN or place == len(tokens)
            )
            pieces.append(text if is_whole else "")
            pending = [] if is_whole else pending
        return pieces
