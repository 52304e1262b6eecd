"""Answers clients' calls from a thread of its own, so that learning and evaluating never hold them up."""

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

from treadle.errors import BadRequest, LimitReached
from treadle.lm.engine.requests import Generation, Sampling
from treadle.lm.episodes import Trajectory
from treadle.lm.recorder import Recorder
from treadle.lm.samplers import EngineSampler
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.processes.protocol import Outcome

IDLE_SECONDS = 0.1
GREEDY_BELOW = 1e-3  # of temperature or top_p


class _Call(NamedTuple):
    chat: ChatRequest
    progress: Callable[[Reply], None] | None
    future: Future[Reply]


class Server:
    def __init__(
        self,
        sampler: EngineSampler,
        warn: Callable[[str], None],
        *,
        sampling: Sampling | None = None,
        keep: Callable[[str, Trajectory], None] = lambda *_: None,
    ) -> None:
        """`sampling` overrides the clients'. `keep` gets each reply before its client does."""
        self._sampler, self._warn, self._sampling, self._keep = sampler, warn, sampling, keep
        self._inbox: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._open: dict[Recorder, _Call] = {}
        self._said: set[str] = set()
        self._closing = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="server", daemon=True)

    def start(self) -> None:
        """Once there are weights. Calls that come earlier wait."""
        self._thread.start()

    def ask(self, chat: ChatRequest, progress: Callable[[Reply], None] | None) -> Future[Reply]:
        self._inbox.put(call := _Call(chat, progress, Future()))
        return call.future

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closing = True
        if self._thread.is_alive():
            self._thread.join()

    def _serve(self) -> None:
        try:
            while not self._closing:
                self._turn()
        except BaseException as error:
            self._failure = error

    def _turn(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._admit(self._inbox.get(timeout=0 if self._open else IDLE_SECONDS))
        for recorder in [recorder for recorder, call in self._open.items() if call.future.cancelled()]:
            self._sampler.stop(recorder)
            del self._open[recorder]
        self._sampler.pace({})
        self._sampler.step()
        for recorder, generation in self._sampler.unfinished():
            if (call := self._open[recorder]).progress and generation.tokens and not call.chat.tools:
                call.progress(self._so_far(generation))  # with tools, only the end shows what is text

    def _admit(self, call: _Call) -> None:
        temperature, top_p = (1.0 if wish is None else wish for wish in (call.chat.temperature, call.chat.top_p))
        wished = Sampling(temperature, top_p) if min(temperature, top_p) >= GREEDY_BELOW else Sampling(0)
        self._open[recorder := Recorder(self._sampling or wished, uuid.uuid4().hex)] = call
        try:
            self._sampler.ask(recorder, call.chat, lambda outcome: self._answer(recorder, outcome))
        except (BadRequest, LimitReached) as refusal:
            self._answer(recorder, refusal)
        for notice in set(recorder.trajectory.notices) - self._said:
            self._said.add(notice)
            self._warn(notice)

    def _answer(self, recorder: Recorder, outcome: Outcome) -> None:
        chat, _, future = self._open.pop(recorder)
        if recorder.trajectory.calls:
            self._keep(chat.id, recorder.trajectory)
        with contextlib.suppress(InvalidStateError):  # its client has left
            future.set_result(outcome) if isinstance(outcome, Reply) else future.set_exception(outcome)

    def _so_far(self, generation: Generation) -> Reply:
        """Without what may yet turn out to be a stop string, or half of a character."""
        request = generation.request
        text = self._sampler.renderer.reply_text(request.context, generation.tokens, request.stop).rstrip("\ufffd")
        unsure = max(map(len, request.stop), default=1) - 1
        return Reply(text[: max(0, len(text) - unsure)], [], "", prompt_tokens=len(request.context))
