"""Another provider's model in the engine's place. Its tokens are unknown, so it cannot be trained."""

import json
import re
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from treadle.errors import BadRequest, ContextFull, ProviderFailed
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.replies import assistant_message
from treadle.lm.rollout.sampler import OnReply
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Call
from treadle.tasks.chat import ChatRequest, Reply, ToolCall
from treadle.tasks.images import WEB, inlined
from treadle.tasks.messages import Message, as_messages, wire_message
from treadle.tasks.provider import Provider

CALLS_AT_ONCE, POLL_SECONDS, UNKNOWN_TOKEN = 16, 0.001, -1
TOO_LONG = re.compile("context.(length|window|size)|prompt is too long")  # as providers word it


class RemoteSampler:
    saturated = False

    def __init__(self, provider: Provider, model: str, settings: PromptSettings) -> None:
        self._provider, self._model, self._settings = provider, model, settings
        self._threads = ThreadPoolExecutor(CALLS_AT_ONCE)
        self._running: dict[Future[dict[str, Any]], tuple[Recorder, ChatRequest, OnReply]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def ask(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> None:
        if chat.max_tokens == 0:
            raise BadRequest("another provider's tokens cannot be counted")
        recorder.admit()
        self._running[self._threads.submit(self._provider.complete, self._body(recorder, chat))] = (
            recorder,
            chat,
            on_reply,
        )

    def _body(self, recorder: Recorder, chat: ChatRequest) -> dict[str, Any]:
        settings = self._settings
        messages = settings.with_system(chat.with_system(as_messages(chat.prompt)))
        named = (
            {"type": "function", "function": {"name": chat.must_call[0]}}
            if len(chat.must_call) == 1
            else None
        )
        schema = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": chat.json_schema},
        }
        body = {
            "model": self._model,
            "messages": [wire_message(_with_files_read(message)) for message in messages],
            "max_completion_tokens": min(
                settings.max_tokens, chat.max_tokens or settings.max_tokens
            ),
            "temperature": recorder.sampling_for(chat).temperature,
            "top_p": recorder.sampling.top_p if recorder.sampling.top_p < 1 else None,
            "stop": [*settings.stop, *chat.stop] or None,
            "tools": chat.tools or None,
            "tool_choice": named or ("required" if chat.must_call else None),
            "parallel_tool_calls": False if chat.one_call and chat.tools else None,
            "response_format": None if chat.json_schema is None else schema,
        }
        return {key: value for key, value in body.items() if value is not None}

    def step(self) -> None:
        for future in wait(self._running, POLL_SECONDS, FIRST_COMPLETED).done:
            recorder, chat, on_reply = self._running.pop(future)
            try:
                reply = _reply(chat, future.result())
            except ProviderFailed as error:
                on_reply(ContextFull(str(error)) if TOO_LONG.search(str(error)) else error)
            except (LookupError, TypeError, AttributeError) as error:
                on_reply(
                    ProviderFailed(f"the provider's answer is not a chat completion ({error!r})")
                )
            else:
                call = Call([], [UNKNOWN_TOKEN] * reply.completion_tokens, [], [], reply.end_reason)
                on_reply(recorder.record(chat, call, reply))

    def stop(self, recorder: Recorder) -> int:
        for future in [
            future for future, (owner, *_) in self._running.items() if owner is recorder
        ]:
            future.cancel()
            del self._running[future]
        return 0

    def refresh_weights(self) -> None:
        """Do nothing, because the provider's model is not trained."""

    def sleep(self) -> None:
        """It holds no memory."""

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _with_files_read(message: Message) -> Message:
    try:
        images = [
            own if own.lower().startswith(WEB) else inlined(own)
            for own in message.get("images", ())
        ]
    except ValueError as error:
        raise BadRequest(f"the prompt has an image that {error}") from None
    return message | {"images": images} if images else message


def _answer(content: Any) -> str:
    """A provider gives thoughts in a field of their own, or as parts of the content. Neither is the answer."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content or ""


def _reply(chat: ChatRequest, completion: dict[str, Any]) -> Reply:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    text = _answer(choice["message"].get("content"))
    end_reason = "truncated" if choice["finish_reason"] == "length" else ""
    try:
        calls = [
            ToolCall(
                call["id"],
                call["function"]["name"],
                dict(json.loads(call["function"]["arguments"] or "{}")),
            )
            for call in choice["message"].get("tool_calls") or ()
        ]
    except (ValueError, TypeError):
        calls, end_reason = [], end_reason or "bad_tool_call"
    counts: dict[str, Any] = {
        key: usage.get(key) or 0 for key in ("prompt_tokens", "completion_tokens")
    }
    messages = [*as_messages(chat.prompt), assistant_message(text, calls)]
    return Reply(text, messages, end_reason or "finished", calls, id=chat.id, **counts)
