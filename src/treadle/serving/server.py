"""Answers clients' calls from a thread of its own, so that learning never holds them up."""

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from treadle.errors import BadRequest, LimitReached
from treadle.lm.engine.requests import Generation, Sampling
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import EngineSampler
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Trajectory
from treadle.serving.templates import with_template
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.messages import Message, as_messages, images_in
from treadle.tasks.processes.protocol import Outcome

IDLE_SECONDS = 0.1
# A temperature or a top_p below this asks for greedy sampling.
GREEDY_BELOW = 1e-3


class _ClientCall(NamedTuple):
    """A call whose client waits for the reply."""

    chat: ChatRequest
    # For a client that streams, this is given the reply so far after each token.
    progress: Callable[[Reply], None] | None
    future: Future[Reply]


class Defaults(NamedTuple):
    """What holds for a request that does not say otherwise."""

    prompts: PromptSettings = PromptSettings()
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # a client may ask for more, up to the limit in `prompts`
    prompt_template: str | None = None


class Server:
    """Runs a sampler for clients. Any thread may ask, and only the server's touches the engine."""

    def __init__(
        self,
        sampler: EngineSampler,
        warn: Callable[[str], None],
        *,
        defaults: Defaults | None = None,
        sampling: Sampling | None = None,
        keep: Callable[[str, Trajectory], None] | None = None,
    ) -> None:
        """`sampling` overrides the clients'. `keep` gets each reply, by id, before its client."""
        self._sampler = sampler
        self._warn = warn
        self._defaults = defaults or Defaults()
        self._fixed_sampling = sampling
        self._keep = keep
        self._inbox: queue.SimpleQueue[_ClientCall] = queue.SimpleQueue()
        self._open: dict[Recorder, _ClientCall] = {}
        self._notices_shown: set[str] = set()
        self._is_closing = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="server", daemon=True)

    def start(self) -> None:
        """Start to answer, once there are weights. Calls that come earlier wait."""
        self._thread.start()

    def ask(self, chat: ChatRequest, progress: Callable[[Reply], None] | None) -> Future[Reply]:
        """Queue a call, and return the future of its reply. Cancelling that stops the call."""
        call = _ClientCall(chat, progress, Future())
        self._inbox.put(call)
        return call.future

    def check(self) -> None:
        """Raise the exception that has ended the server's thread, if one has."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """End the server's thread, and wait for that."""
        self._is_closing = True
        if self._thread.is_alive():
            self._thread.join()

    def _serve(self) -> None:
        try:
            while not self._is_closing:
                self._admit_new_calls()
                self._stop_cancelled_calls()
                self._sampler.refresh_weights()
                self._sampler.step()
                self._report_progress()
        except BaseException as error:
            self._failure = error

    def _admit_new_calls(self) -> None:
        """Start all calls in the inbox. With nothing else to do, wait a moment for one."""
        while True:
            try:
                call = self._inbox.get(timeout=0 if self._open else IDLE_SECONDS)
            except queue.Empty:
                return
            self._admit(call)

    def _admit(self, call: _ClientCall) -> None:
        recorder = Recorder(self._sampling_for(call.chat), seed=uuid.uuid4().hex)
        self._open[recorder] = call
        on_reply = partial(self._answer, recorder)
        try:
            self._sampler.ask(recorder, self._with_defaults(call.chat), on_reply)
        except (BadRequest, LimitReached) as refusal:
            on_reply(refusal)
        for notice in set(recorder.trajectory.notices) - self._notices_shown:
            self._notices_shown.add(notice)
            self._warn(notice)

    def _sampling_for(self, chat: ChatRequest) -> Sampling:
        if self._fixed_sampling is not None:
            return self._fixed_sampling
        wishes = {"temperature": chat.temperature, "top_p": chat.top_p, "top_k": chat.top_k}
        given: dict[str, Any] = {name: wish for name, wish in wishes.items() if wish is not None}
        sampling = replace(self._defaults.sampling, **given)
        if min(sampling.temperature, sampling.top_p) < GREEDY_BELOW:
            return Sampling(temperature=0)
        # vLLM's clients send -1 for all tokens.
        return replace(sampling, top_k=max(sampling.top_k, 0))

    def _with_defaults(self, chat: ChatRequest) -> ChatRequest:
        """Add the defaults that a request lacks, and use plain text if the model learned that."""
        if self._defaults.prompt_template:
            chat = with_template(chat, self._defaults.prompt_template)
        settings = self._defaults.prompts
        messages = settings.with_system(as_messages(chat.prompt))
        chat = replace(chat, prompt=messages, stop=chat.stop or tuple(settings.stop))
        if chat.max_tokens is None:
            chat = replace(chat, max_tokens=self._defaults.max_tokens)

        # The APIs have only messages, so a lone question stands for a text prompt.
        wants_plain = settings.plain_text or not self._sampler.renderer.tokenizer.chat_template
        if wants_plain and _is_lone_question(messages) and not chat.tools:
            texts = [message["content"] for message in messages if message["content"]]
            return replace(chat, prompt="\n\n".join(texts))
        return chat

    def _answer(self, recorder: Recorder, outcome: Outcome) -> None:
        call = self._open.pop(recorder)
        if self._keep is not None and recorder.trajectory.calls:
            self._keep(call.chat.id, recorder.trajectory)
        # The client may have left, which cancels the future.
        with contextlib.suppress(InvalidStateError):
            if isinstance(outcome, Reply):
                call.future.set_result(outcome)
            else:
                call.future.set_exception(outcome)

    def _stop_cancelled_calls(self) -> None:
        for recorder, call in list(self._open.items()):
            if call.future.cancelled():
                self._sampler.stop(recorder)
                del self._open[recorder]

    def _report_progress(self) -> None:
        for recorder, generation in self._sampler.unfinished():
            call = self._open[recorder]
            # With tools, only the end of a reply shows which part of it is text.
            if call.progress and generation.tokens and not call.chat.tools:
                call.progress(self._reply_so_far(generation))

    def _reply_so_far(self, generation: Generation) -> Reply:
        request = generation.request
        text = self._sampler.renderer.text_so_far(request.context, generation.tokens, request.stop)
        return Reply(text, [], "", prompt_tokens=len(request.context))


def _is_lone_question(messages: list[Message]) -> bool:
    """Say whether there is only a user's text, perhaps after a system message."""
    roles = [message["role"] for message in messages]
    return roles in (["user"], ["system", "user"]) and not images_in(messages)
