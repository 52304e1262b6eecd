"""Writes this folder's data.

The warm-up shows how to call the tool and how to be brief, but none of the real questions.
"""

import json
import random
from pathlib import Path

# Each parcel has one fact of each of these kinds.
QUESTIONS = {
    "city": "Which city is parcel {} going to?",
    "carrier": "Who is the carrier of parcel {}?",
    "contents": "What are the contents of parcel {}?",
    "day": "On which day was parcel {} sent?",
}
ANSWERS = {
    "city": "Paris Rome Tokyo Berlin Madrid Boston Dublin Cairo Vienna Sydney",
    "carrier": "Falcon Comet Arrow Swift Atlas Eagle Rocket Star Delta Orbit",
    "contents": "books shoes tea toys coffee paper candles soap seeds coins",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
}
KINDS = list(QUESTIONS)
QUERY = {"properties": {"query": {"type": "string"}}, "required": ["query"], "type": "object"}
TOOLS = [{"name": "search", "description": "Search the documents.", "parameters": QUERY}]


def make_parcels():
    """Return the facts about each parcel, by its number."""
    rng = random.Random(0)
    parcels = {}
    for number in rng.sample(range(100, 1000), 500):
        parcels[number] = {kind: rng.choice(ANSWERS[kind].split()) for kind in KINDS}
    return parcels


def document(number, facts):
    """Return the paragraph that a search for a parcel finds."""
    phrases = [f"{kind}: {value}" for kind, value in facts.items()]
    random.Random(number).shuffle(phrases)
    return f"Parcel {number}. {', '.join(phrases)}"


def transcript(number, facts):
    """Return a worked example, in which the assistant searches and then answers in one word."""
    call = {"function": {"name": "search", "arguments": {"query": str(number)}}}
    kind = KINDS[number % len(KINDS)]
    messages = [
        {"role": "user", "content": f"Name any fact about parcel {number}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": document(number, facts)},
        {"role": "assistant", "content": facts[kind]},
    ]
    return {"messages": messages, "tools": TOOLS}


def write_rows(name, rows):
    """Write a JSONL file beside this one."""
    lines = [json.dumps(row) + "\n" for row in rows]
    Path(__file__).with_name(name).write_text("".join(lines))


def main():
    """Write the documents, and share the parcels out among warm-up, training and test."""
    parcels = make_parcels()
    documents = [document(number, parcels[number]) for number in sorted(parcels)]
    Path(__file__).with_name("parcels.txt").write_text("\n\n".join(documents) + "\n")

    transcripts = []
    questions = []
    for index, (number, facts) in enumerate(parcels.items()):
        transcripts.append(transcript(number, facts))
        kind = KINDS[index % len(KINDS)]
        questions.append({"question": QUESTIONS[kind].format(number), "answer": facts[kind]})
    write_rows("warm-up.jsonl", transcripts[:40])
    write_rows("train.jsonl", questions[40:400])
    write_rows("test.jsonl", questions[400:])


if __name__ == "__main__":
    main()
