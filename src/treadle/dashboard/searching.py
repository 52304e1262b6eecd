"""Looks for a phrase in what the page shows of an episode. Case and spacing do not count."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from treadle.dashboard.conversations import Detail, threads

# A hit is shown with up to so many characters on either side.
CHARACTERS_BEFORE = 50
CHARACTERS_AFTER = 120


class Hit(NamedTuple):
    """Where a phrase was found, such as the role of its message, and the text around it."""

    place: str
    excerpt: str


class _Text(NamedTuple):
    """One text of an episode."""

    place: str
    text: str
    is_reply: bool = False


def like_pattern(phrase: str) -> str:
    """Return an SQL pattern that the stored JSON of any episode with this phrase matches.

    It rules most episodes out unparsed. It has only the phrase's runs of plain letters and digits,
    since JSON may spell all else in another way.
    """
    return "%".join(["", *re.findall("[A-Za-z0-9]+", phrase), ""])


def find(detail: Detail, phrase: str, within: str) -> Hit | None:
    """Return the first hit within "all" of an episode, its "replies" or its "prompts"."""
    pattern = re.compile(re.escape(_one_line(phrase)), re.IGNORECASE)
    for place, text, is_reply in _texts(detail):
        if within == "replies" and not is_reply:
            continue
        if within == "prompts" and place not in ("system", "user"):
            continue
        line = _one_line(text)
        match = pattern.search(line)
        if match:
            return Hit(place, _excerpt(line, match))
    return None


def _texts(detail: Detail) -> Iterator[_Text]:
    for thread in threads(detail):
        for message in thread["messages"]:
            is_reply = "call" in message
            yield _Text(message["role"], message["content"], is_reply)
            for tool_call in message.get("tool_calls", ()):
                function = tool_call["function"]
                arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
                yield _Text("tool call", f"{function['name']}({arguments})", is_reply)
    if not detail.get("calls"):
        # An episode that failed before its first reply has no conversation.
        for message in detail.get("messages", ()):
            yield _Text(message["role"], message["content"])
    yield _Text("error", detail.get("error") or "")


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _excerpt(line: str, match: re.Match[str]) -> str:
    start = max(0, match.start() - CHARACTERS_BEFORE)
    end = match.end() + CHARACTERS_AFTER
    opening = "…" if start > 0 else ""
    closing = "…" if end < len(line) else ""
    return opening + line[start:end] + closing
