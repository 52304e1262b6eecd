"""A reward to start from.

A reward gets what its parameters name: `completion`, `answer`, or any column of the row.
"""


def one_word(completion: str) -> float:
    """Return 1 for a reply of exactly one word, and 0 for any other."""
    return float(len(completion.split()) == 1)
