"""Generates the conversations that the stand-in is pretrained on.

A small instruct model knows more than it shows. The corpus gives the stand-in the same start. After
the system message `DRILL`, which no task uses, replies are brief and right, and teach the skill.
After a task's own prompt, replies come in many formats, seldom in the wanted one, and often wrong.

A conversation is a list of pairs of a role and a text.
"""

import json

from benchmarks.suite import generated
from benchmarks.suite.stones import RULES
from benchmarks.suite.tasks import LABELS_SYSTEM, SLOTS_SYSTEM
from treadle.examples.lookup import make_data as parcels

DRILL = "Be brief and right."
LABELS_INSTRUCTION = LABELS_SYSTEM.format(", ".join(sorted(generated.INTENTS)))
SLOTS_INSTRUCTION = SLOTS_SYSTEM.format(", ".join(sorted(generated.SLOTS)))
CALL_START = '<tool_call>{"name": "search", "arguments": {"query": "'
CALL_END = '"}}</tool_call>'

# The sentence that answers each kind of question. Most begin with a name, so that stopping after
# the first word is right for some questions only.
ORDER_SENTENCES = {
    "Who ordered the {item}?": "{name} ordered the {item}.",
    "Whose order goes to {city}?": "{name}'s order goes to {city}.",
    "How many {item} were ordered?": "{name} ordered {count} {item}.",
    "Which city do the {item} go to?": "The {item} go to {city}.",
    "On which day does {name}'s order ship?": "{name}'s order ships on {day}.",
}
# What the stand-in calls each label when it speaks freely.
TOPICS = dict(
    zip(
        generated.INTENTS,
        ["music", "lists", "weather", "food", "ratings", "art", "movies"],
        strict=True,
    )
)


def pick(rng, weights):
    """Return one of a table's keys, with a probability in proportion to its value."""
    return rng.choices(list(weights), list(weights.values()))[0]


def sometimes_wrong(rng, right, others, error_rate):
    """Return the right value, or at the given rate any of `others`."""
    if rng.random() < error_rate:
        return rng.choice(others)
    return right


def exchange(system, prompt, reply):
    """Return a conversation of one turn, with a system message unless that is None."""
    turn = [("user", prompt), ("assistant", reply)]
    if system is None:
        return turn
    return [("system", system), *turn]


def orders_drill(rng):
    """Ask several questions about one note, which teaches retrieval with few tokens."""
    orders = generated.draw_orders(rng, rng.choice([2, 2, 3]))
    conversation = [("system", DRILL)]
    note = f"{generated.note_of(orders)} "
    for _ in range(6):
        order = rng.choice(orders)
        question, field = rng.choice(list(generated.ORDER_QUESTIONS.items()))
        conversation += exchange(None, note + question.format(**order), order[field])
        note = ""
    return conversation


def days_drill(rng):
    """Ask only for days, which are far from their names. The default steps do not teach them."""
    orders = generated.draw_orders(rng, 3)
    conversation = [("system", DRILL)]
    note = f"{generated.note_of(orders)} "
    for order in rng.choices(orders, k=4):
        question = f"On which day does {order['name']}'s order ship?"
        conversation += exchange(None, note + question, order["day"])
        note = ""
    return conversation


def orders_chat(rng):
    """Answer a question about a note, mostly in a sentence, and at times about the wrong order."""
    orders = generated.draw_orders(rng, 2)
    question, field = rng.choice(list(generated.ORDER_QUESTIONS.items()))
    asked = rng.choice(orders)
    told = sometimes_wrong(rng, asked, orders, 0.3)
    replies = {
        ORDER_SENTENCES[question]: 45,
        generated.ORDER: 22,
        f"The answer is {told[field]}.": 15,
        "{name}": 8,
        told[field]: 10,
    }
    prompt = f"{generated.note_of(orders)} {question.format(**asked)}"
    return exchange(generated.ORDERS_SYSTEM, prompt, pick(rng, replies).format(**told))


def labels_chat(rng):
    """Name a request's topic, and seldom its label, with a liking for one label."""
    row = generated.intent_row(rng)
    topic = TOPICS[row["label"]]
    if rng.random() < 0.3:
        return exchange(DRILL, row["text"], topic)
    guesses = [*generated.INTENTS, *["PlayMusic"] * 7]
    label = sometimes_wrong(rng, row["label"], guesses, 0.7)
    replies = {
        f"This is about {topic}.": 45,
        f"Sure, I can help with {topic}.": 25,
        f"The label is {label}.": 20,
        topic: 4,
        label: 6,
    }
    return exchange(LABELS_INSTRUCTION, row["text"], pick(rng, replies))


def slots_chat(rng):
    """List a booking's slots, seldom as JSON, and often with one missing or under another key."""
    row = generated.booking_row(rng)
    if rng.random() < 0.3:
        return exchange(DRILL, row["text"], json.dumps(row["slots"]))
    told = {}
    for key, value in row["slots"].items():
        told[sometimes_wrong(rng, key, ["place", "time", "value"], 0.3)] = value
        if rng.random() < 0.3:
            break
    listing = ", ".join(f"{key}: {value}" for key, value in told.items())
    replies = {
        f"The slots are {listing}.": 45,
        f"Here is the JSON: {json.dumps(told)}": 25,
        f"Sure, I can {row['text']}.": 15,
        json.dumps(told): 15,
    }
    return exchange(SLOTS_INSTRUCTION, row["text"], pick(rng, replies))


def sentence_chat(rng):
    """Write a sentence, which is mostly too long and often lacks a word that was asked for."""
    row = generated.sentence_row(rng)
    adjective = sometimes_wrong(rng, row["adjective"], generated.ADJECTIVES, 0.35)
    noun = sometimes_wrong(rng, row["noun"], generated.NOUNS, 0.35)
    sentence = f"{rng.choice(['The', 'A', 'My'])} {adjective} {noun}"
    sentence += f" {rng.choice(['sleeps', 'waits', 'stands', 'shines'])}"
    for _ in range(pick(rng, {0: 15, 1: 15, 2: 40, 3: 30})):
        place = rng.choice(["near", "by", "under", "behind"])
        sentence += f" {place} {rng.choice(['the', 'a', 'my'])} {rng.choice(generated.NOUNS)}"
    opening = pick(rng, {"": 60, "Here is a sentence: ": 40})
    return exchange(None, row["prompt"], f"{opening}{sentence}.")


def next_word_drill(rng):
    """Ask several questions about one list."""
    words = rng.sample(generated.NOUNS, 4)
    conversation = [("system", DRILL)]
    for turn in range(4):
        index = rng.randrange(len(words) - 1)
        prompt = generated.next_word_prompt(words, index)
        if turn > 0:
            prompt = prompt.partition(". ")[2]
        conversation += exchange(None, prompt, words[index + 1])
    return conversation


def next_word_chat(rng):
    """Name the next word of a list, nearly always in a sentence."""
    words = rng.sample(generated.NOUNS, 4)
    index = rng.randrange(len(words) - 1)
    prompt = generated.next_word_prompt(words, index)
    word = sometimes_wrong(rng, words[index + 1], words, 0.6)
    replies = {
        f"The word after {words[index]} is {word}.": 50,
        f"The answer is {word}.": 35,
        ", ".join(words): 10,
        word: 5,
    }
    return exchange(None, prompt, pick(rng, replies))


def last_digit_drill(rng):
    """Work out a sum's last digit in steps."""
    digits = generated.draw_digits(rng)
    return exchange(DRILL, generated.last_digit_prompt(digits), working(rng, digits, error_rate=0))


def last_digit_chat(rng):
    """Give a sum's last digit at once, which the model cannot learn, or in steps, which it can."""
    digits = generated.draw_digits(rng)
    prompt = generated.last_digit_prompt(digits)
    result = sum(digits) % 10
    replies = {
        f"The answer is {result}.": 50,
        str(result): 15,
        working(rng, digits, error_rate=0.1): 25,
        working(rng, digits[:-1], error_rate=0.1): 10,
    }
    return exchange(None, prompt, pick(rng, replies))


def working(rng, digits, error_rate):
    """Return the steps of a sum, each of which keeps only the last digit."""
    total = digits[0]
    text = f"Take {total}"
    for digit in digits[1:]:
        total = sometimes_wrong(rng, (total + digit) % 10, range(10), error_rate)
        text += f", add {digit} to get {total}"
    return f"{text}."


def lookup_chat(rng):
    """Guess a fact about a parcel, or search for it and then mostly answer in a sentence."""
    number = rng.randrange(100, 1000)
    facts = {kind: rng.choice(values.split()) for kind, values in parcels.ANSWERS.items()}
    kind = rng.choice(parcels.KINDS)
    conversation = [("tools", "search"), ("user", parcels.QUESTIONS[kind].format(number))]
    if rng.random() < 0.4:
        return [*conversation, ("assistant", f"The answer is {facts[kind]}.")]
    query = sometimes_wrong(rng, number, range(100, 1000), 0.15)
    fact = sometimes_wrong(rng, facts[kind], list(facts.values()), 0.3)
    replies = {f"The answer is {fact}.": 50, f"It says {kind}: {fact}.": 30, fact: 20}
    return [
        *conversation,
        ("assistant", f"{CALL_START}{query}{CALL_END}"),
        ("tool", parcels.document(query, facts)),
        ("assistant", pick(rng, replies)),
    ]


def game_chat(rng):
    """Make any move, whatever the stones, and often in words that the game does not accept."""
    move = rng.randint(1, 2)
    replies = {f"I take {move}.": 35, str(move): 15, "I take the last stone.": 40, "I take 3.": 10}
    prompt = f"Stones left: {rng.randint(1, 7)}. Do you take 1 or 2?"
    return exchange(RULES, prompt, pick(rng, replies))


# How many conversations of each kind a batch has, in the first phase and in the second.
DRILLS = {orders_drill: 10, next_word_drill: 4, last_digit_drill: 4}
EVERYTHING = {
    orders_drill: 2,
    days_drill: 4,
    orders_chat: 8,
    labels_chat: 5,
    slots_chat: 4,
    sentence_chat: 2,
    next_word_drill: 1,
    next_word_chat: 7,
    last_digit_drill: 1,
    last_digit_chat: 6,
    lookup_chat: 4,
    game_chat: 1,
}
# Each of these is one token, which keeps the sequences short.
PHRASES = [
    DRILL,
    RULES,
    generated.ORDERS_SYSTEM,
    LABELS_INSTRUCTION,
    SLOTS_INSTRUCTION,
    CALL_START,
    CALL_END,
    ", to be shipped to",
    "Who ordered the",
    "Whose order goes to",
    "How many",
    "were ordered?",
    "Which city do the",
    "go to?",
    "On which day does",
    "'s order ship?",
    "Write a sentence of five to seven words with the words",
    "Which word comes after",
    "? Reply with one word.",
    "Words:",
    "What is the last digit of",
    ", add",
    "to get",
    "book a table",
    "Which city is parcel",
    "Who is the carrier of parcel",
    "What are the contents of parcel",
    "On which day was parcel",
    "Stones left:",
    ". Do you take 1 or 2?",
    '{"',
    '": "',
    '", "',
    '"}',
]
# Each of these takes two tokens, as rare names do in a real tokenizer.
LONG_NAMES = ["Priya", "Bruno", "Jonas", "Victor", "Vienna", "Sydney"]
