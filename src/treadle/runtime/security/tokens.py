"""The token that a server's clients must give, and whether it is too easy to guess."""

import os
import re

from treadle.errors import UserError
from treadle.runtime.settings import LOOPBACK, TOKEN_VARIABLE

HOW_TO_MAKE_ONE = f"Make a good one with: export {TOKEN_VARIABLE}=$(openssl rand -hex 24)"

# All of these count characters.
SHORTEST_TOKEN = 16
FEWEST_UNPREDICTABLE = 13  # that must be left without repetitions and well-known words
FEWEST_DIFFERENT = 6
SHORTEST_RUN = 4  # neighbours in a sequence, such as "abcd"; fewer often come by chance
RUN_WORTH = 3  # to guess a run is to guess its start, its length and its direction
RECOMMENDED_LENGTH = 48  # a token this long is not searched for runs
EXAMINED_CHARACTERS = 256  # the search for repetitions is slow on longer text

WELL_KNOWN_WORDS = re.compile(
    "correct|horse|battery|staple|passphrase|passw[o0]rd|p@ssw[o0]rd|secret|secure|token|treadle"
    "|change|replace|example|default|placeholder|letmein|welcome|admin|sesame|super|please|test"
    "|dummy|your|here|this|long|random"
)
FORWARD_SEQUENCES = (
    "abcdefghijklmnopqrstuvwxyz",
    "01234567890",
    "qwertyuiopasdfghjklzxcvbnm",
    "1q2w3e4r5t6y7u8i9o0p",
    "1qaz2wsx3edc4rfv5tgb6yhn",
)
SEQUENCES = (*FORWARD_SEQUENCES, *(sequence[::-1] for sequence in FORWARD_SEQUENCES))


def server_token(host: str) -> str | None:
    """Return the token of a server that listens on `host`. On loopback it need not have one."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if host in LOOPBACK:
        return token or None
    if not token:
        raise UserError(
            f"Other machines can reach {host}, so clients need {TOKEN_VARIABLE}. {HOW_TO_MAKE_ONE}"
        )
    weakness = weakness_of(token)
    if weakness:
        raise UserError(
            f"Other machines can reach {host}, and {TOKEN_VARIABLE} could be guessed: "
            f"{weakness}. {HOW_TO_MAKE_ONE}"
        )
    return token


def weakness_of(token: str) -> str | None:
    """Say why a token could be guessed, or return None.

    This catches the usual careless choices. It does not prove that another token is strong.
    """
    if len(token) < SHORTEST_TOKEN:
        return f"it is too short, with fewer than {SHORTEST_TOKEN} characters"

    text = _without_repetitions(token[:EXAMINED_CHARACTERS].lower())
    if len(text) < FEWEST_UNPREDICTABLE or len(set(text)) < FEWEST_DIFFERENT:
        return "it repeats a short pattern"

    text = WELL_KNOWN_WORDS.sub("", text)
    text = re.sub(r"[\s_.-]", "", text)
    unpredictable = len(text)
    if len(token) < RECOMMENDED_LENGTH:
        unpredictable = _length_without_runs(text)
    if unpredictable < FEWEST_UNPREDICTABLE:
        return "apart from well-known words and sequences it is too short"
    return None


def _without_repetitions(text: str) -> str:
    """Keep one copy of a piece that comes three times in a row, or twice if it is long."""
    text = re.sub(r"(.+?)\1{2,}", r"\1", text)
    # A piece of fewer than four characters often comes twice by chance.
    return re.sub(r"(.{4,}?)\1+", r"\1", text)


def _length_without_runs(text: str) -> int:
    """Count characters, but only a few for a run along the alphabet, the digits or the keyboard."""
    length = 0
    start = 0
    while start < len(text):
        end = start + 1
        while end < len(text) and _is_run(text[start : end + 1]):
            end += 1
        if end - start >= SHORTEST_RUN:
            length += RUN_WORTH
        else:
            length += end - start
        start = end
    return length


def _is_run(text: str) -> bool:
    return any(text in sequence for sequence in SEQUENCES)
