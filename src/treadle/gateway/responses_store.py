"""Keeps the conversations of recent responses in memory, for `previous_response_id`."""

import json
from collections import OrderedDict

from treadle.gateway.api import ApiError, Json

MAX_STORED_BYTES = 2**26


class ResponseStore:
    """One endpoint's responses. When it is full, it forgets the one that was used longest ago."""

    def __init__(self) -> None:
        # By a response's id: the items of its whole input and of its output, as JSON in ASCII.
        self._conversations: OrderedDict[str, str] = OrderedDict()
        self._bytes = 0

    def add(self, response_id: str, items: list[Json]) -> None:
        """Keep the conversation that a response ends."""
        conversation = json.dumps(items)
        self._conversations[response_id] = conversation
        self._bytes += len(conversation)
        while self._bytes > MAX_STORED_BYTES:
            _, oldest = self._conversations.popitem(last=False)
            self._bytes -= len(oldest)

    def items_of(self, response_id: str) -> list[Json]:
        """Return the conversation that a response ends."""
        if response_id not in self._conversations:
            raise ApiError(
                400,
                f"previous_response_id: no response has the id {response_id!r:.80} at this "
                "address, or it is no longer kept. Send the whole conversation as input.",
                "previous_response_not_found",
            )
        self._conversations.move_to_end(response_id)
        return json.loads(self._conversations[response_id])
