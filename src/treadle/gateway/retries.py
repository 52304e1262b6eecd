"""Gives a client that has hung up and asks again the reply that its first request started.

In an episode, a call is sampled and trained whether or not its client waits. A client with a
deadline would otherwise start anew each time, and might never get a reply that takes longer.
"""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from treadle.tasks.chat import Ask, ChatRequest, Reply


@dataclass(eq=False)
class _Call:
    """A model call, which outlives the HTTP request that started it."""

    # It has no id, so that a retry is equal to it.
    request: ChatRequest
    # This is given the prompt's length when the prompt is accepted.
    accepted: Future[int] = field(default_factory=Future)
    reply: Future[Reply] = field(init=False)

    def accept(self, prompt_tokens: int) -> None:
        """Note that the prompt is accepted. A task's hook may have the model asked twice."""
        with suppress(InvalidStateError):
            self.accepted.set_result(prompt_tokens)


class Retries:
    """Starts the calls of one address, and keeps those whose client has left."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._abandoned: list[_Call] = []
        self._lock = threading.Lock()

    def ask(self, request: ChatRequest, _on_progress: object) -> Future[Reply]:
        """Return the future of a reply. Partial replies never reach a task's process."""
        without_id = replace(request, id="")
        call = self._take_abandoned(without_id)
        if call is None:
            call = _Call(without_id)
            call.reply = self._ask(replace(request, on_accepted=call.accept))

        answer: Future[Reply] = Future()
        answer.add_done_callback(partial(self._keep_if_abandoned, call))
        on_accepted = request.on_accepted
        if on_accepted is not None:
            call.accepted.add_done_callback(lambda accepted: on_accepted(accepted.result()))
        call.reply.add_done_callback(partial(_hand_over, answer, request.id))
        return answer

    def _take_abandoned(self, request: ChatRequest) -> _Call | None:
        with self._lock:
            for call in self._abandoned:
                if call.request == request:
                    self._abandoned.remove(call)
                    return call
        return None

    def _keep_if_abandoned(self, call: _Call, answer: Future[Reply]) -> None:
        if answer.cancelled():
            with self._lock:
                self._abandoned.append(call)


def _hand_over(answer: Future[Reply], response_id: str, ended: Future[Reply]) -> None:
    if not answer.set_running_or_notify_cancel():
        return
    error = ended.exception()
    if error is not None:
        answer.set_exception(error)
        return
    reply = ended.result()
    # A task finds a reply by the id of the response that its client got.
    reply.id = response_id
    answer.set_result(reply)
