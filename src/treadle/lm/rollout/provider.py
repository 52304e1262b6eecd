"""Another provider's model in the engine's place. It gives no token ids, so it is not trained."""

import json
import re
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from treadle.errors import BadRequest, ContextFull, ProviderFailed
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.replies import assistant_message
from treadle.lm.rollout.sampler import OnReply
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Call
from treadle.tasks.chat import ChatRequest, Reply, ToolCall
from treadle.tasks.images import WEB_PREFIXES, as_data_url
from treadle.tasks.messages import Message, as_messages, wire_message
from treadle.tasks.processes.protocol import Outcome
from treadle.tasks.provider import Provider

CALLS_AT_ONCE = 16
POLL_SECONDS = 0.001
UNKNOWN_TOKEN = -1
# The ways in which providers say that a prompt does not fit.
TOO_LONG = re.compile("context.(length|window|size)|prompt is too long")

Json = dict[str, Any]


class _ProviderCall(NamedTuple):
    """A call that waits for the provider's answer."""

    recorder: Recorder
    chat: ChatRequest
    on_reply: OnReply


class RemoteSampler:
    """Answers model calls through a Chat Completions endpoint, from a pool of threads."""

    saturated = False

    def __init__(self, provider: Provider, model: str, settings: PromptSettings) -> None:
        self._provider = provider
        self._model = model
        self._settings = settings
        self._threads = ThreadPoolExecutor(CALLS_AT_ONCE)
        self._running: dict[Future[Json], _ProviderCall] = {}

    @property
    def busy(self) -> bool:
        """Say whether any call waits for its answer."""
        return bool(self._running)

    def ask(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> None:
        """Send a call to the provider, without waiting for its answer."""
        if chat.max_tokens == 0:
            raise BadRequest("another provider's tokens cannot be counted")
        if chat.top_logprobs is not None:
            raise BadRequest("another provider's logprobs are not passed on")
        recorder.admit(chat)
        recorder.add_notices(chat.notices)
        future = self._threads.submit(self._provider.complete, self._body(recorder, chat))
        self._running[future] = _ProviderCall(recorder, chat, on_reply)

    def _body(self, recorder: Recorder, chat: ChatRequest) -> Json:
        settings = self._settings
        messages = settings.with_system(chat.with_system(as_messages(chat.prompt)))
        max_tokens = settings.max_tokens
        if chat.max_tokens:
            max_tokens = min(max_tokens, chat.max_tokens)
        body: Json = {
            "model": self._model,
            "messages": [wire_message(_with_image_files_read(message)) for message in messages],
            "max_completion_tokens": max_tokens,
            "temperature": recorder.sampling_for(chat).temperature,
        }
        if recorder.sampling.top_p < 1:
            body["top_p"] = recorder.sampling.top_p
        if settings.stop or chat.stop:
            body["stop"] = [*settings.stop, *chat.stop]
        return body | _format_fields(chat)

    def step(self) -> None:
        """Wait a moment for the provider, and answer the calls that have ended."""
        for future in wait(self._running, POLL_SECONDS, FIRST_COMPLETED).done:
            call = self._running.pop(future)
            call.on_reply(_record_outcome(call, future))

    def stop(self, recorder: Recorder) -> int:
        """End an episode's calls without an answer. Their tokens are unknown, and count as 0."""
        for future, call in list(self._running.items()):
            if call.recorder is recorder:
                future.cancel()
                del self._running[future]
        return 0

    def refresh_weights(self) -> None:
        """Do nothing, because the provider's model is not trained."""

    def sleep(self) -> None:
        """Do nothing, because it holds no memory to give back."""

    def close(self) -> None:
        """End the threads, without waiting for their calls."""
        self._threads.shutdown(wait=False, cancel_futures=True)


def _format_fields(chat: ChatRequest) -> Json:
    """Return the fields of a request that offer tools, or ask for JSON."""
    fields: Json = {}
    if chat.tools:
        fields["tools"] = chat.tools
    if len(chat.must_call) == 1:
        fields["tool_choice"] = {"type": "function", "function": {"name": chat.must_call[0]}}
    elif chat.must_call:
        fields["tool_choice"] = "required"
    if chat.tools and chat.one_call:
        fields["parallel_tool_calls"] = False
    if chat.json_schema is not None:
        schema = {"name": "reply", "schema": chat.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def _with_image_files_read(message: Message) -> Message:
    """Return the message with data URLs in place of files. The provider fetches web addresses."""
    if not message.get("images"):
        return message
    images = []
    for image in message["images"]:
        if image.lower().startswith(WEB_PREFIXES):
            images.append(image)
            continue
        try:
            images.append(as_data_url(image))
        except ValueError as error:
            raise BadRequest(f"the prompt has an image that {error}") from None
    return message | {"images": images}


def _record_outcome(call: _ProviderCall, future: Future[Json]) -> Outcome:
    """Record the provider's reply and return it, or return the error that says why it has none."""
    try:
        reply = _read_reply(call.chat, future.result())
    except ProviderFailed as error:
        if TOO_LONG.search(str(error)):
            return ContextFull(str(error))
        return error
    except (LookupError, TypeError, AttributeError) as error:
        return ProviderFailed(f"the provider's answer is not a chat completion ({error!r})")
    tokens = [UNKNOWN_TOKEN] * reply.completion_tokens
    recorded = Call([], tokens, logprobs=[], versions=[], end_reason=reply.end_reason)
    return call.recorder.record(call.chat, recorded, reply)


def _read_reply(chat: ChatRequest, completion: Json) -> Reply:
    choice = completion["choices"][0]
    text = _answer_text(choice["message"].get("content"))
    end_reason = "finished"
    try:
        tool_calls = [_read_tool_call(call) for call in choice["message"].get("tool_calls") or ()]
    except (ValueError, TypeError):
        tool_calls = []
        end_reason = "bad_tool_call"
    if choice["finish_reason"] == "length":
        end_reason = "truncated"

    usage = completion.get("usage") or {}
    return Reply(
        text,
        [*as_messages(chat.prompt), assistant_message(text, tool_calls)],
        end_reason,
        tool_calls,
        id=chat.id,
        prompt_tokens=usage.get("prompt_tokens") or 0,
        completion_tokens=usage.get("completion_tokens") or 0,
    )


def _answer_text(content: Any) -> str:
    """Return the answer alone. Thoughts come in their own field, or as parts of the content."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content or ""


def _read_tool_call(call: Json) -> ToolCall:
    function = call["function"]
    arguments = json.loads(function["arguments"] or "{}")
    return ToolCall(call["id"], function["name"], dict(arguments))
