"""Answers clients' calls from a thread of its own, so that learning and evaluating never hold them up."""

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.errors import BadRequest, LimitReached
from treadle.lm.engine.requests import Generation, Sampling
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import EngineSampler
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Trajectory
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.messages import as_messages, images_in
from treadle.tasks.processes.protocol import Outcome

IDLE_SECONDS = 0.1
GREEDY_BELOW = 1e-3  # of temperature or top_p


class _Call(NamedTuple):
    chat: ChatRequest
    progress: Callable[[Reply], None] | None
    future: Future[Reply]


class Defaults(NamedTuple):
    """What holds for a request that does not say otherwise."""

    prompts: PromptSettings = PromptSettings()
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # a client may ask for more, up to the limit in `prompts`


class Server:
    def __init__(
        self,
        sampler: EngineSampler,
        warn: Callable[[str], None],
        *,
        defaults: Defaults | None = None,
        sampling: Sampling | None = None,
        keep: Callable[[str, Trajectory], None] = lambda *_: None,
    ) -> None:
        """`sampling` overrides the clients'. `keep` gets each reply before its client does."""
        self._sampler, self._warn, self._sampling, self._keep = sampler, warn, sampling, keep
        self._defaults = defaults or Defaults()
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
        for recorder in [
            recorder for recorder, call in self._open.items() if call.future.cancelled()
        ]:
            self._sampler.stop(recorder)
            del self._open[recorder]
        self._sampler.refresh_weights()
        self._sampler.step()
        for recorder, generation in self._sampler.unfinished():
            if (
                (call := self._open[recorder]).progress
                and generation.tokens
                and not call.chat.tools
            ):
                call.progress(
                    self._so_far(generation)
                )  # with tools, only the end shows what is text

    def _admit(self, call: _Call) -> None:
        recorder = Recorder(self._sampling or self._sampling_for(call.chat), uuid.uuid4().hex)
        self._open[recorder] = call
        try:
            self._sampler.ask(
                recorder,
                self._completed(call.chat),
                lambda outcome: self._answer(recorder, outcome),
            )
        except (BadRequest, LimitReached) as refusal:
            self._answer(recorder, refusal)
        for notice in set(recorder.trajectory.notices) - self._said:
            self._said.add(notice)
            self._warn(notice)

    def _sampling_for(self, chat: ChatRequest) -> Sampling:
        wishes = {"temperature": chat.temperature, "top_p": chat.top_p, "top_k": chat.top_k}
        given: dict[str, Any] = {name: wish for name, wish in wishes.items() if wish is not None}
        sampling = replace(self._defaults.sampling, **given)
        is_greedy = min(sampling.temperature, sampling.top_p) < GREEDY_BELOW
        if is_greedy:
            return Sampling(0)
        return replace(
            sampling, top_k=max(sampling.top_k, 0)
        )  # vLLM's clients send -1 for all tokens

    def _completed(self, chat: ChatRequest) -> ChatRequest:
        """Add the defaults that the request lacks, and make plain text for a model that was trained on that."""
        settings = self._defaults.prompts
        messages = settings.with_system(as_messages(chat.prompt))
        chat = replace(chat, prompt=messages, stop=chat.stop or tuple(settings.stop))
        if chat.max_tokens is None:
            chat = replace(chat, max_tokens=self._defaults.max_tokens)

        # The APIs have only messages, so a lone question stands for a text prompt.
        wants_plain = settings.plain_text or not self._sampler.renderer.tokenizer.chat_template
        is_lone_question = [message["role"] for message in messages] in (
            ["user"],
            ["system", "user"],
        )
        if wants_plain and is_lone_question and not (chat.tools or images_in(messages)):
            texts = [message["content"] for message in messages if message["content"]]
            return replace(chat, prompt="\n\n".join(texts))
        return chat

    def _answer(self, recorder: Recorder, outcome: Outcome) -> None:
        chat, _, future = self._open.pop(recorder)
        if recorder.trajectory.calls:
            self._keep(chat.id, recorder.trajectory)
        with contextlib.suppress(InvalidStateError):  # its client has left
            future.set_result(outcome) if isinstance(outcome, Reply) else future.set_exception(
                outcome
            )

    def _so_far(self, generation: Generation) -> Reply:
        """Without what may yet turn out to be a stop string, or half of a character."""
        request = generation.request
        text = self._sampler.renderer.reply_text(
            request.context, generation.tokens, request.stop
        ).rstrip("\ufffd")
        unsure = max(map(len, request.stop), default=1) - 1
        return Reply(text[: max(0, len(text) - unsure)], [], "", prompt_tokens=len(request.context))
