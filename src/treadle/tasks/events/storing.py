"""Turns an episode's events into JSON of a bounded size, which is how they travel and are kept."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.runtime.security.redaction import redact
from treadle.tasks.events.kinds import KINDS, Event
from treadle.tasks.events.log import MOST_CONTRACTS
from treadle.tasks.rewards.scores import StoredEvent

# A long episode keeps this many events from its start and from its end, and the breaking ones.
FIRST_EVENTS = 300
LAST_EVENTS = 100
# A longer field loses its middle. The episode's messages hold the whole of what the model read.
FIELD_CHARACTERS = 1000
# A cut never falls within a run of these characters, since half a secret would not be masked.
PART_OF_A_WORD = re.compile(r"[!#-&(-+\--~]*")


def stored_events(events: Sequence[Event], broken: Mapping[str, Event]) -> list[StoredEvent]:
    """Return the events as JSON. One that broke contracts has their names under `broke`."""
    stored = []
    for event in events:
        broke = [name for name, breaking in broken.items() if breaking.step == event.step]
        is_in_the_middle = FIRST_EVENTS <= event.step < len(events) - LAST_EVENTS
        if is_in_the_middle and not broke:
            continue
        fields = {name: _bounded(value) for name, value in vars(event).items()}
        if broke:
            fields["broke"] = broke
        stored.append({"kind": event.kind, **fields})
    # Some secrets, such as an MCP server's headers, are known only to the task's own process.
    return redact(stored)


def are_stored_events(events: Sequence[StoredEvent], call_count: int) -> bool:
    """Say whether JSON from another machine has the form and the size of `stored_events`."""
    unbroken = [event for event in events if not event.get("broke")]
    if len(unbroken) > FIRST_EVENTS + LAST_EVENTS or len(events) - len(unbroken) > MOST_CONTRACTS:
        return False
    return all(_is_stored_event(event, call_count) for event in events)


def _is_stored_event(event: StoredEvent, call_count: int) -> bool:
    kind = KINDS.get(str(event.get("kind")))
    if kind is None:
        return False
    names = [field.name for field in dataclasses.fields(kind)]
    if event.keys() - {"kind", "broke"} != set(names):
        return False
    if not (isinstance(event["step"], int) and isinstance(event["role"], str)):
        return False
    if event["call"] not in (None, *range(call_count)):
        return False
    broke = event.get("broke", [])
    if not (isinstance(broke, list) and len(broke) <= MOST_CONTRACTS):
        return False
    if not all(isinstance(name, str) for name in broke):
        return False
    # A shortened text has a note in its middle, and Python writes some values longer than JSON.
    values = [*broke, *(event[name] for name in names)]
    return all(len(str(value)) <= 10 * FIELD_CHARACTERS for value in values)


def _bounded(value: Any) -> Any:
    """Return a field as JSON. Arguments that are too long become a shortened text."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return _shortened(value)
    text = json.dumps(value, ensure_ascii=False)
    shortened = _shortened(text)
    if shortened == text:
        return json.loads(text)
    return shortened


def _shortened(text: str) -> str:
    # Half of a Unicode character could not be written to a file.
    text = text.encode(errors="replace").decode()
    if len(text) > FIELD_CHARACTERS:
        # Some secrets are known only by what stands around them.
        text = redact(text)
    if len(text) <= FIELD_CHARACTERS:
        return text
    half = FIELD_CHARACTERS // 2
    reversed_head = text[:half][::-1]
    head = PART_OF_A_WORD.sub("", reversed_head, count=1)[::-1]
    tail = PART_OF_A_WORD.sub("", text[-half:], count=1)
    left_out = len(text) - len(head) - len(tail)
    return f"{head}\n[{left_out:,} characters left out]\n{tail}"
