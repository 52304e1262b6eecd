"""A reward to start from. It gets what its parameters name: `completion`, `answer`, or any column of the row."""


def one_word(completion: str) -> float:
    return float(len(completion.split()) == 1)
