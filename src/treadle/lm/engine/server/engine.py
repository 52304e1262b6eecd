"""The engine contract over an inference server.

Every generation is streamed, and its tokens are kept here. So whatever interrupts it, new weights or the server's
death, it is asked for again from where it stands, and the version of each token is known exactly.
"""

import shutil
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from treadle.errors import RunFailed, UserError
from treadle.lm.engine.requests import Generation, Request, StopChecker, is_saturating
from treadle.lm.engine.server.backends import DIALECTS, Ask, ServerLaunch
from treadle.lm.engine.server.process import Refused, ServerFault, ServerProcess, find_program
from treadle.lm.engine.server.streams import Stream, Streams
from treadle.lm.engine.versioned import VersionedModel
from treadle.lm.model.loading import Model, has_adapter
from treadle.lm.model.saving import save_adapter, save_merged, untied
from treadle.lm.settings import EngineSettings
from treadle.runtime.weights import Version

MAX_STREAMS = 512  # each is an open file
MAX_RESTARTS = 2  # in a row, with no generation finished in between
POLL_SECONDS = 0.05


class ServerEngine:
    takes_constraints = False

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        settings: EngineSettings,
        launch: ServerLaunch,
        stop_checker: StopChecker,
    ) -> None:
        """Waits until the server is ready."""
        self._dialect, self._dtype = DIALECTS[settings.engine](), getattr(torch, launch.dtype)
        self._weights, self._tokenizer, self._stop_checker = (
            VersionedModel(model, self._dtype),
            tokenizer,
            stop_checker,
        )
        self._start = partial(
            ServerProcess, find_program(settings), self._dialect, launch, settings.server
        )
        self._timeout, self._heard, self._restarts = settings.server.timeout, time.monotonic(), 0
        self._unties_head = launch.unties_head
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, Stream] = {}
        self._names, self._salt = count(), ""
        self._served: Version | None = None
        self._files: Path | None = (
            None  # of what is served, unless that is the model as it was launched
        )
        self.version: Version | None = None
        self._server, self._streams = self._start(), Streams()
        try:
            self._wait_until_up()
        except BaseException:
            self.close()
            raise

    def _wait_until_up(self) -> None:
        try:
            while not self._server.is_up():
                time.sleep(POLL_SECONDS)
        except ServerFault as fault:
            raise UserError(
                f"{self._dialect.name} did not start: {fault}.{self._server.last_words()}"
            ) from None

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def saturated(self) -> bool:
        return bool(self._waiting) or is_saturating(self._running)

    def generate(self, request: Request) -> Generation:
        self._waiting.append(generation := Generation(request))
        return generation

    def abort(self, generation: Generation) -> None:
        if stream := self._running.pop(generation, None):
            stream.reader.cancel()
        elif generation in self._waiting:
            self._waiting.remove(generation)

    def load(self, version: Version) -> None:
        """It reaches the server at the next step."""
        self._weights.load(version)
        self.version = version

    def flush(self) -> None:
        self._salt = str(next(self._names))

    def sleep(self) -> None:
        """The server keeps its fixed share of the memory."""

    def close(self) -> None:
        self._streams.close()
        self._server.close()

    def step(self) -> list[Generation]:
        finished = []
        try:
            if not (self.busy and self._server.is_up()):
                time.sleep(POLL_SECONDS * self.busy)
                return []
            if self._running:  # first, so that what was sampled under the old weights is not wasted
                for (
                    generation
                ) in self._receive():  # a fault must not lose those that finished before it
                    finished.append(generation)
            if self._served is not self.version:
                self._interrupt()
                self._send_weights()
            while self._waiting and len(self._running) < MAX_STREAMS:
                self._ask(self._waiting.popleft())
        except ServerFault as fault:
            self._restart(fault)
        return finished

    def _send_weights(self) -> None:
        assert self.version
        model, folder, old = (
            self._weights.model,
            self._server.folder / f"version-{next(self._names)}",
            self._files,
        )
        if has_adapter(model):
            save_adapter(model, self._tokenizer, folder, self._dtype)
            self._dialect.load_adapter(self._server.post, folder, old.name if old else None)
        elif self.version.tensors:
            save_merged(
                untied(model) if self._unties_head else model, self._tokenizer, folder, self._dtype
            )
            self._dialect.load_weights(self._server.post, folder)
        if old:
            shutil.rmtree(old)
        self._served, self._files = self.version, folder if folder.exists() else None
        self.flush()

    def _ask(self, generation: Generation) -> None:
        request, seed = generation.request, generation.random.getrandbits(31)
        adapter = self._files.name if self._files and has_adapter(self._weights.model) else None
        context = request.context + generation.tokens
        ask = Ask(
            context,
            generation.tokens_left,
            seed,
            request.sampling,
            self._stop_checker.end_tokens,
            adapter,
            self._salt,
        )
        if not self._running:
            self._heard = time.monotonic()
        stream = self._streams.open(
            generation, self._server, self._dialect.route, self._dialect.body(ask)
        )
        self._running[generation] = stream

    def _receive(self) -> Iterator[Generation]:
        assert self._served
        for stream, event in self._streams.events(POLL_SECONDS):
            if self._running.get(generation := stream.generation) is not stream:
                continue
            if isinstance(event, ServerFault):
                raise event
            if event is None:  # the server saw an end where there is none
                if len(generation.tokens) == stream.start:
                    raise ServerFault("it ended a reply without a token")
                self.abort(generation)
                self._waiting.appendleft(generation)
                continue
            self._heard = time.monotonic()
            for token, logprob in self._tokens(event):
                self._stop_checker.append(generation, token, logprob, self._served.step)
                if generation.end_reason:
                    self.abort(generation)
                    self._restarts = 0
                    yield generation
                    break
        if self._running and time.monotonic() - self._heard > self._timeout:
            raise ServerFault(f"it sent no token within server.timeout, {self._timeout:g} s")

    def _tokens(self, event: dict[str, Any]) -> list[tuple[int, float]]:
        try:
            return [(int(token), float(logprob)) for token, logprob in self._dialect.tokens(event)]
        except (KeyError, TypeError, ValueError):
            raise ServerFault(f"it sent {str(event)[:500]} in place of tokens") from None

    def _interrupt(self) -> None:
        for generation in reversed(list(self._running)):
            self.abort(generation)
            self._waiting.appendleft(generation)

    def _restart(self, fault: ServerFault) -> None:
        report = f"{self._dialect.name} failed: {fault}."
        if isinstance(fault, Refused) or self._restarts == MAX_RESTARTS:
            raise RunFailed(f"{report}{self._server.last_words()}")
        self._interrupt()
        if self._waiting:
            self._waiting[0].notices.append(f"{report} It was restarted, and no sample was lost.")
        self._server.close()
        self._server, self._served, self._files, self._restarts = (
            self._start(),
            None,
            None,
            self._restarts + 1,
        )
