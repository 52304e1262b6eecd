"""The rewards of the tasks whose rows have no answer, or whose replies may hold working."""

import re

from treadle.tasks.rewards.builtin import exact, f1

ORDER = re.compile(
    r"(?P<name>\w+) ordered (?P<count>\d+) (?P<item>\w+), "
    r"to be shipped to (?P<city>\w+) on (?P<day>\w+)\."
)
# Each kind of question, with the field that it asks for. Its group is the field that it gives.
QUESTIONS = {
    r"Who ordered the (?P<item>\w+)\?": "name",
    r"Whose order goes to (?P<city>\w+)\?": "name",
    r"How many (?P<item>\w+) were ordered\?": "count",
    r"Which city do the (?P<item>\w+) go to\?": "city",
    r"On which day does (?P<name>\w+)'s order ship\?": "day",
}
# The length that the task `constraint` asks for, in words.
MIN_WORDS = 5
MAX_WORDS = 7


def answer_from_note(text):
    """Return the answer to the question that ends a shipping note."""
    orders = [match.groupdict() for match in ORDER.finditer(text)]
    for pattern, wanted_field in QUESTIONS.items():
        question = re.search(pattern, text)
        if question is None:
            continue
        for order in orders:
            if question.groupdict().items() <= order.items():
                return order[wanted_field]
    raise ValueError(f"This note does not answer its question: {text}")


def hidden_order(completion, prompt):
    """Return the word overlap with the answer that the note gives, and log the exact match."""
    answer = answer_from_note(prompt[-1]["content"])
    return {"score": f1(completion, answer), "exact": exact(completion, answer)}


def next_word(completion, prompt):
    """Return 1 if the reply is only the word that the question asks for, and otherwise 0."""
    parts = re.search(r"Words: (.+)\. Which word comes after (\w+)\?", prompt)
    words = parts[1].split(", ")
    answer = words[words.index(parts[2]) + 1]
    return exact(completion, answer)


def short_sentence(completion, adjective, noun):
    """Give partial credit for a sentence with both words, of the right length, and log success.

    Repeated words cost credit, so that padding a reply with one word does not pay.
    """
    words = re.findall(r"[\w']+", completion.lower())
    if not words:
        return {"score": 0.0, "satisfied": 0.0}
    used_share = len({adjective, noun} & set(words)) / 2
    words_off = max(0, MIN_WORDS - len(words), len(words) - MAX_WORDS)
    distinct_share = len(set(words)) / len(words)
    score = used_share * distinct_share / (1 + words_off)
    return {"score": score, "satisfied": float(score == 1)}


def last_number(completion, answer):
    """Return 1 if the reply's last number is the answer, whatever working stands before it."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", completion)
    if not numbers:
        return 0.0
    return float(float(numbers[-1]) == float(answer))
