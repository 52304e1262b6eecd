"""An episode's record as conversations, with each model call on the reply that it made."""

import json
from collections.abc import Iterator
from typing import Any

# Not its context, which is long, and which the messages before it show.
OF_A_CALL = ("pieces", "logprobs", "versions", "forced", "trained", "is_frozen", "end_reason")

Detail = dict[str, Any]


def _conversations(detail: Detail) -> list[dict[str, Any]]:
    last = (
        [{"call": len(detail["calls"]) - 1, "messages": detail["messages"]}]
        if detail.get("calls")
        else []
    )
    return detail.get("conversations") or last


def texts(detail: Detail) -> Iterator[str]:
    """All that a search looks at."""
    yield detail.get("error") or ""
    for message in (message for own in _conversations(detail) for message in own["messages"]):
        yield message["content"]
        yield from (
            json.dumps(call["function"], ensure_ascii=False)
            for call in message.get("tool_calls", ())
        )
    yield from (call["text"] for call in detail.get("calls", ()))


def threads(detail: Detail) -> list[dict[str, Any]]:
    """In the order in which they began. A thread's `parent` is the place of the one that set it to work."""
    calls, found = detail.get("calls", []), []
    unplaced = set(range(len(calls)))
    for conversation in _conversations(detail):
        messages = [dict(message) for message in conversation["messages"]]
        if places := _attach(messages, conversation["call"], calls, unplaced):
            found.append((places, messages))
    for place in unplaced:  # its conversation was not kept, only what it sampled
        reply = {"role": "assistant", "content": calls[place]["text"], "call": place}
        found.append(([place], [reply]))
    found.sort(key=lambda own: min(own[0]))
    home = {place: number for number, (places, _) in enumerate(found) for place in places}
    rewards = {turn["call"]: turn["reward"] for turn in detail.get("turns", ())}

    def shown(message: dict[str, Any]) -> dict[str, Any]:
        if (place := message.get("call")) is None:
            return message
        return message | {
            "call": {key: calls[place][key] for key in OF_A_CALL} | {"reward": rewards.get(place)}
        }

    return [
        {
            "role": calls[places[0]]["role"],
            "policy": calls[places[0]]["policy"],
            "parent": parent
            if (parent := home.get(calls[min(places)]["caller"], number)) < number
            else None,
            "messages": list(map(shown, messages)),
        }
        for number, (places, messages) in enumerate(found)
    ]


def _attach(
    messages: list[dict[str, Any]], last: int, calls: list[dict[str, Any]], unplaced: set[int]
) -> list[int]:
    """Backwards from the call that ended it. A reply that no call made, such as an example's, gets none."""
    places: list[int] = []
    for message in reversed(messages):
        message.pop("call", None)
        if message["role"] == "assistant":
            earlier = (own for own in sorted(unplaced, reverse=True) if places and own < places[-1])
            fitting = (own for own in earlier if _made(calls[own], message, calls[last]["role"]))
            if (place := next(fitting, None) if places else last) is not None:
                message["call"] = place
                places.append(place)
                unplaced.discard(place)
    return places


def _made(call: dict[str, Any], message: dict[str, Any], role: str) -> bool:
    is_like = not call["pieces"] or message["content"].strip() in call["text"]
    return call["role"] == role and is_like
