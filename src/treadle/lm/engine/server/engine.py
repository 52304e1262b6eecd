"""The engine contract over an inference server.

Every generation is streamed, and its tokens are kept here. Whatever interrupts it, be that new
weights or the server's death, it is requested again from where it stands. So the version of each
token is known exactly.
"""

import math
import shutil
import time
from collections import deque
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from treadle.errors import RunFailed, UserError
from treadle.lm.candidates import Candidates, is_distribution, record_candidates
from treadle.lm.engine.requests import Generation, Request, StopChecker, is_saturating
from treadle.lm.engine.server.backends import BACKENDS, Json, ServerLaunch, ServerRequest
from treadle.lm.engine.server.process import (
    ServerFault,
    ServerProcess,
    ServerRefusal,
    find_program,
)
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
    """The `Engine` that samples in vLLM or SGLang. It starts the server, and restarts it."""

    takes_constraints = False

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        settings: EngineSettings,
        launch: ServerLaunch,
        stop_checker: StopChecker,
    ) -> None:
        """Start the server, and wait until it is ready."""
        self._backend = BACKENDS[settings.engine]()
        self._program = find_program(settings)
        self._server_settings = settings.server
        self._launch = launch
        self._tokenizer = tokenizer
        self._stop_checker = stop_checker
        self._dtype = getattr(torch, launch.dtype)
        self._weights = VersionedModel(model, self._dtype)

        self.version: Version | None = None
        self._served_version: Version | None = None
        # The files of the adapter that is served, which the server may read again.
        self._served_folder: Path | None = None
        self._serial_numbers = count()
        self._cache_salt = ""

        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, Stream] = {}
        self.timeout = settings.server.timeout  # the most seconds without a token
        self._last_token_at = time.monotonic()
        self._restarts = 0
        self._is_asleep = False

        self._server = self._start_server()
        self._streams = Streams()
        try:
            self._wait_until_up()
        except BaseException:
            self.close()
            raise

    @property
    def busy(self) -> bool:
        """Return whether any generation is unfinished."""
        return bool(self._waiting or self._running)

    @property
    def saturated(self) -> bool:
        """Return whether there is more to do than a few long stragglers."""
        return bool(self._waiting) or is_saturating(self._running)

    def generate(self, request: Request) -> Generation:
        """Queue a request. Its result fills as the engine steps."""
        generation = Generation(request)
        self._waiting.append(generation)
        return generation

    def step(self) -> list[Generation]:
        """Receive tokens, send any new weights, then send requests. Return what has finished."""
        if not self.busy:
            return []
        finished = []
        try:
            if not self._server.is_up():
                time.sleep(POLL_SECONDS)
                return []
            self._wake()
            # Tokens come first, so that what was sampled under the old weights is not wasted.
            # They are collected one by one, so that a fault loses none that finished before it.
            for generation in self._receive():
                finished.append(generation)
            if self._served_version is not self.version:
                self._interrupt_all()
                self._send_weights()
            while self._waiting and len(self._running) < MAX_STREAMS:
                self._send_request(self._waiting.popleft())
        except ServerFault as fault:
            self._restart(fault)
        return finished

    def abort(self, generation: Generation) -> None:
        """Stop working on a generation."""
        if generation in self._running:
            self._running.pop(generation).reader.cancel()
        elif generation in self._waiting:
            self._waiting.remove(generation)

    def load(self, version: Version) -> None:
        """Switch to new weights. They reach the server in the next step."""
        self._weights.load(version)
        self.version = version

    def flush(self) -> None:
        """Make the server's cached prefixes unreachable, by a new salt."""
        self._cache_salt = str(next(self._serial_numbers))

    def sleep(self) -> None:
        """Have a server that shares a GPU give its memory back. Its replies go on afterwards."""
        if self._is_asleep or not self._launch.sleeps:
            return
        self._interrupt_all()
        try:
            self._backend.sleep(self._server.post)
        except ServerRefusal as refusal:
            raise RunFailed(f"{self._backend.name} failed: {refusal}.") from None
        except ServerFault:
            # An ended server holds no memory either, and the next step starts a new one.
            self._server.close()
        self._is_asleep = True

    def close(self) -> None:
        """End the server."""
        self._streams.close()
        self._server.close()

    def _wake(self) -> None:
        if self._is_asleep:
            # The learner's freed memory is still reserved for this process.
            torch.cuda.empty_cache()
            self._backend.wake(self._server.post)
            self._is_asleep = False

    def _start_server(self) -> ServerProcess:
        return ServerProcess(self._program, self._backend, self._launch, self._server_settings)

    def _wait_until_up(self) -> None:
        try:
            while not self._server.is_up():
                time.sleep(POLL_SECONDS)
        except ServerFault as fault:
            raise UserError(
                f"{self._backend.name} did not start: {fault}.{self._server.log_excerpt()}"
            ) from None

    def _send_weights(self) -> None:
        """Write the version to a folder, and have the server load it from there."""
        assert self.version
        model = self._weights.model
        size = sum(tensor.nbytes for tensor in self.version.tensors.values())
        folder = self._server.folder_for_weights(size) / f"version-{next(self._serial_numbers)}"
        if has_adapter(model):
            save_adapter(model, self._tokenizer, folder, self._dtype)
            if self._launch.has_several_parts:
                _name_as_in_whole_model(folder)
            self._backend.load_adapter(self._server.post, folder, self._served_adapter())
        elif self.version.tensors:
            if self._launch.unties_head:
                model = untied(model)
            save_merged(model, self._tokenizer, folder, self._dtype)
            self._backend.load_weights(self._server.post, folder)
            shutil.rmtree(folder)

        if self._served_folder:
            shutil.rmtree(self._served_folder)
        self._served_version = self.version
        self._served_folder = folder if folder.exists() else None
        self.flush()

    def _served_adapter(self) -> str | None:
        """Return the name under which the server has the current adapter, if it has one."""
        if self._served_folder:
            return self._served_folder.name
        return None

    def _send_request(self, generation: Generation) -> None:
        """Request the rest of a generation."""
        request = ServerRequest(
            context=generation.request.context + generation.tokens,
            max_tokens=generation.tokens_left,
            seed=generation.random.getrandbits(31),
            sampling=generation.request.sampling,
            end_tokens=self._stop_checker.end_tokens,
            adapter=self._served_adapter(),
            salt=self._cache_salt,
        )
        if not self._running:
            self._last_token_at = time.monotonic()
        self._running[generation] = self._streams.open(
            generation, self._server, self._backend.route, self._backend.body(request)
        )

    def _receive(self) -> Iterator[Generation]:
        """Append the tokens that have arrived, and yield the generations that they finish."""
        if not self._running:
            return
        for stream, event in self._streams.events(POLL_SECONDS):
            generation = stream.generation
            was_aborted = self._running.get(generation) is not stream
            if was_aborted:
                continue
            if isinstance(event, ServerFault):
                raise event
            if event is None:
                # The server saw an end where there is none, so the rest is requested again.
                if len(generation.tokens) == stream.start:
                    raise ServerFault("it ended a reply without a token")
                self._interrupt(generation)
                continue
            self._append_tokens(generation, event)
            if generation.end_reason:
                self.abort(generation)
                self._restarts = 0
                yield generation
        if self._running and time.monotonic() - self._last_token_at > self.timeout:
            raise ServerFault(f"it sent no token within server.timeout, {self.timeout:g} s")

    def _append_tokens(self, generation: Generation, event: Json) -> None:
        assert self._served_version
        self._last_token_at = time.monotonic()
        try:
            pairs = [(int(token), float(logprob)) for token, logprob in self._backend.tokens(event)]
        except (KeyError, TypeError, ValueError):
            raise ServerFault(f"it sent {str(event)[:500]} in place of tokens") from None
        if any(math.isnan(logprob) for _, logprob in pairs):
            raise ServerFault("it sent a log-probability that is not a number")
        wanted = generation.request.sampling.candidates
        candidates = []
        if wanted:
            candidates = self._candidates_in(event, wanted, tokens=len(pairs))
        for index, (token, logprob) in enumerate(pairs):
            self._stop_checker.append(generation, token, logprob, self._served_version.step)
            if wanted:
                record_candidates(generation.extras, candidates[index], renormalised=False)
            if generation.end_reason:
                return

    def _candidates_in(self, event: Json, wanted: int, tokens: int) -> list[Candidates]:
        """Return the `wanted` likeliest candidates for each of an event's `tokens` new tokens."""
        fault = ServerFault(f"it sent {str(event)[:500]} in place of the likeliest tokens")
        try:
            tables = list(self._backend.candidates(event))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise fault from None
        if len(tables) != tokens:
            raise fault
        all_candidates = []
        for logprobs in tables:
            # vLLM adds the sampled token, however unlikely. Candidates must not depend on the draw.
            likeliest = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:wanted]
            candidates = Candidates(likeliest, [logprobs[token] for token in likeliest])
            if not is_distribution(candidates, is_whole=False):
                raise fault
            all_candidates.append(candidates)
        return all_candidates

    def _interrupt(self, generation: Generation) -> None:
        """Hang up on a generation, and put it first in line to be requested again."""
        self.abort(generation)
        self._waiting.appendleft(generation)

    def _interrupt_all(self) -> None:
        for generation in reversed(list(self._running)):
            self._interrupt(generation)

    def _restart(self, fault: ServerFault) -> None:
        report = f"{self._backend.name} failed: {fault}."
        if isinstance(fault, ServerRefusal) or self._restarts == MAX_RESTARTS:
            raise RunFailed(f"{report}{self._server.log_excerpt()}")
        self._interrupt_all()
        if self._waiting:
            self._waiting[0].notices.append(f"{report} It was restarted, and no sample was lost.")
        self._server.close()
        torch.cuda.empty_cache()
        self._server = self._start_server()
        self._is_asleep = False
        self._served_version = None
        self._served_folder = None
        self._restarts += 1


def _name_as_in_whole_model(adapter: Path) -> None:
    """Rename the tensors of an adapter that was made on a language model alone.

    transformers leaves some checkpoints' vision towers out, and a server loads them whole.
    """
    path = adapter / "adapter_model.safetensors"
    tensors = {
        name.replace(".model.layers.", ".model.language_model.layers."): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(tensors, path, {"format": "pt"})
