"""Writes this folder's data. The warm-up shows how to call the tool and to be brief, but none of the real questions."""

import json
import random
from pathlib import Path

FACTS = {
    "city": (
        "Which city is parcel {} going to?",
        "Paris Rome Tokyo Berlin Madrid Boston Dublin Cairo Vienna Sydney",
    ),
    "carrier": (
        "Who is the carrier of parcel {}?",
        "Falcon Comet Arrow Swift Atlas Eagle Rocket Star Delta Orbit",
    ),
    "contents": (
        "What are the contents of parcel {}?",
        "books shoes tea toys coffee paper candles soap seeds coins",
    ),
    "day": (
        "On which day was parcel {} sent?",
        "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    ),
}
QUERY = {"properties": {"query": {"type": "string"}}, "required": ["query"], "type": "object"}
TOOLS = [{"name": "search", "description": "Search the documents.", "parameters": QUERY}]

chance = random.Random(0)
parcels = {
    number: {kind: chance.choice(values.split()) for kind, (_, values) in FACTS.items()}
    for number in chance.sample(range(100, 1000), 500)
}


def document(number):
    facts = [f"{kind}: {value}" for kind, value in parcels[number].items()]
    random.Random(number).shuffle(facts)
    return f"Parcel {number}. {', '.join(facts)}"


def question(number, kind):
    return {"question": FACTS[kind][0].format(number), "answer": parcels[number][kind]}


def transcript(number):
    call = {"function": {"name": "search", "arguments": {"query": str(number)}}}
    messages = [
        {"role": "user", "content": f"Name any fact about parcel {number}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": document(number)},
        {"role": "assistant", "content": parcels[number][kinds[number % len(kinds)]]},
    ]
    return {"messages": messages, "tools": TOOLS}


def write(name, lines):
    Path(__file__).with_name(name).write_text("".join(f"{line}\n" for line in lines))


numbers, kinds = list(parcels), list(FACTS)
questions = [
    json.dumps(question(number, kinds[place % len(kinds)])) for place, number in enumerate(numbers)
]
write("parcels.txt", ["\n\n".join(map(document, sorted(numbers)))])
write("warm-up.jsonl", [json.dumps(transcript(number)) for number in numbers[:40]])
write("train.jsonl", questions[40:400])
write("test.jsonl", questions[400:])
