"""Speculative decoding from a given draft. Each token is drawn as it would be anyway, so nothing is biased."""

from treadle.lm.engine.requests import Generation

MOST_AHEAD = 8  # tokens in one pass


def guesses(running: list[Generation], rows: int) -> dict[Generation, Generation]:
    """For each generation that has kept to its draft, copies that are one, two and more tokens further along it.

    They map to the generation. The cache shares all but their last token, and there are at most `rows` of them.
    """
    drafted = [own for own in running if own.request.draft and not own.request.constraint]
    keeping = [own for own in drafted if list(own.request.draft[: len(own.tokens)]) == own.tokens]
    ahead, copies = min(MOST_AHEAD, rows // max(1, len(keeping))), {}
    for generation in keeping:
        request, said = generation.request, len(generation.tokens)
        for length in range(
            said + 1, min(said + ahead + 1, len(request.draft), request.max_tokens)
        ):
            copies[Generation(request, list(request.draft[:length]))] = generation
    return copies
