"""A router may ask two models, one after the other, or stop. Each question to one has a price."""

import random
import re

import treadle

PRICES = {"small": 0.1, "large": 0.3}
# Asking nobody is worse than any answer. If it were free, the router would soon do nothing else.
UNANSWERED = -1
ROUNDS = 2
CHOICES = "Choose small, large or stop."
ROUTER = [
    {"role": "system", "content": "You do not answer questions. You choose whom to ask."},
    {"role": "user", "content": f"What is 1 + 1?\n{CHOICES}"},
    {"role": "assistant", "content": "small"},
    {"role": "user", "content": f"It said: I\n{CHOICES}"},
    {"role": "assistant", "content": "large"},
    {"role": "user", "content": f"It said: 2\n{CHOICES}"},
    {"role": "assistant", "content": "stop"},
]
EXPERT = [
    {"role": "system", "content": "Reply with the number only."},
    {"role": "user", "content": "What is 1 + 1?"},
    {"role": "assistant", "content": "2"},
]


def make_question(seed: int) -> tuple[str, int]:
    """Return a question and its answer. The router is not told how hard it is."""
    rng = random.Random(seed)
    digit, factor = rng.choices(range(2, 10), k=2)
    left, right = rng.sample(range(12, 50), 2)
    questions = [
        (f"Which is larger, {left} or {right}?", max(left, right)),
        (f"What is {digit} * {factor}?", digit * factor),
        (f"What is the remainder of {left}{right} divided by 97?", int(f"{left}{right}") % 97),
    ]
    return rng.choice(questions)


async def play(episode: treadle.Episode, row: dict) -> dict:
    """Route one question. The score is 1 if the last answer is right, less all that was paid."""
    question, answer = make_question(row["seed"])
    router = episode.role("router")
    messages = ROUTER
    news = question
    is_right = False
    cost = 0.0
    for _ in range(ROUNDS):
        choice = await router.chat([*messages, {"role": "user", "content": f"{news}\n{CHOICES}"}])
        name = choice.text.strip().lower()
        if name not in PRICES:
            break
        reply = await router.role(name).chat([*EXPERT, {"role": "user", "content": question}])
        cost += PRICES[name]
        is_right = re.findall(r"\d+", reply.text)[:1] == [str(answer)]
        messages = choice.messages
        news = f"It said: {reply.text}"
    if cost == 0:
        return {"score": UNANSWERED, "right": False, "cost": cost}
    return {"score": is_right - cost, "right": is_right, "cost": cost}
