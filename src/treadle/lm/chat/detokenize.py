"""Gives each sampled token its text, so that a run folder can be read without a tokenizer."""

from collections.abc import Callable, Sequence

# A part of a character decodes to this.
REPLACEMENT_CHARACTER = "\ufffd"
# After this many tokens that make no whole character, their text stands as it is.
MOST_PENDING_TOKENS = 8


class Detokenizer:
    """Splits a reply's text into one piece for each token."""

    def __init__(self, decode: Callable[[list[int]], str], letter: int) -> None:
        """`letter` is the token of any letter.

        Tokens are decoded after it, since alone they can lose their leading space.
        """
        self._decode = decode
        self._letter = letter
        self._letter_length = len(decode([letter]))
        self._text_by_token: dict[int, str] = {}

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return each token's text. Of several that make up a character, only the last has any."""
        pieces = []
        pending: list[int] = []
        for count, token in enumerate(tokens, 1):
            pending.append(token)
            text = self._text(pending)
            can_wait = len(pending) < MOST_PENDING_TOKENS and count < len(tokens)
            if text.endswith(REPLACEMENT_CHARACTER) and can_wait:
                pieces.append("")
            else:
                pieces.append(text)
                pending = []
        return pieces

    def _text(self, tokens: list[int]) -> str:
        if len(tokens) > 1:
            return self._decode_after_letter(tokens)
        token = tokens[0]
        if token not in self._text_by_token:
            self._text_by_token[token] = self._decode_after_letter(tokens)
        return self._text_by_token[token]

    def _decode_after_letter(self, tokens: list[int]) -> str:
        return self._decode([self._letter, *tokens])[self._letter_length :]
