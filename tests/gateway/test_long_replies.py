"""A client is kept waiting for a reply that takes long, and gets it after all if it asks again."""

import json
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from nodes import eventually
from scripted import play, sampler

from treadle.errors import BadRequest, ContextFull
from treadle.gateway import answering
from treadle.gateway.episodes import listen
from treadle.tasks.chat import Reply

HELLO = [{"role": "user", "content": "hi"}]


class SlowModel:
    """It accepts each prompt at once, and answers after the gateway has waited three times."""

    def __init__(self, monkeypatch):
        self.outcome = None
        self._waits = 0
        monkeypatch.setattr(answering, "PING_SECONDS", 0.001)
        real_wait = answering.PendingReplies.wait

        async def wait(pending, seconds):
            self._waits += 1
            if self._waits == 4:
                self._answer()
            return await real_wait(pending, seconds)

        monkeypatch.setattr(answering.PendingReplies, "wait", wait)

    def ask(self, chat):
        self._waits = 0
        self._future = Future()
        chat.on_accepted(7)
        return self._future

    def _answer(self):
        if isinstance(self.outcome, Exception):
            self._future.set_exception(self.outcome)
        else:
            self._future.set_result(self.outcome)


def reply(text):
    messages = [{"role": "assistant", "content": text}]
    return Reply(text, messages, "finished", prompt_tokens=7, completion_tokens=1)


def test_each_sdk_reads_past_pings_and_white_space_and_raises_a_late_error(monkeypatch):
    model = SlowModel(monkeypatch)
    with listen(model.ask) as (url, key), httpx.Client(headers={"x-api-key": key}) as plain:
        first = openai.OpenAI(base_url=url, api_key=key)
        second = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=key)
        chat = {"model": "any", "messages": HELLO}

        def chat_stream():
            with first.chat.completions.stream(**chat) as events:
                return events.get_final_completion().choices[0].message.content

        def responses_stream():
            with first.responses.stream(model="any", input="hi") as events:
                return events.get_final_response().output_text

        def messages_stream():
            with second.messages.stream(**chat, max_tokens=5) as events:
                assert next(iter(events)).message.usage.input_tokens == 7
                return events.get_final_text()

        model.outcome = reply("late")
        assert [chat_stream(), responses_stream(), messages_stream()] == ["late"] * 3
        assert first.chat.completions.create(**chat).choices[0].message.content == "late"
        assert first.responses.create(model="any", input="hi").output_text == "late"
        assert second.messages.create(**chat, max_tokens=5).content[0].text == "late"

        body = chat | {"input": "hi"}
        pings = {
            "chat/completions": '"delta": {"content": ""}',
            "responses": "event: response.in_progress",
            "messages": "event: ping",
        }
        for route, ping in pings.items():
            assert plain.post(f"{url}/{route}", json=body | {"stream": True}).text.count(ping) >= 3
            assert plain.post(f"{url}/{route}", json=body).text.startswith("\n\n\n")

        model.outcome = BadRequest("The episode has ended.")
        for stream in (chat_stream, responses_stream, messages_stream):
            with pytest.raises((openai.APIError, anthropic.APIError), match="episode has ended"):
                stream()
        assert (
            "episode has ended"
            in plain.post(f"{url}/responses", json=body).json()["error"]["message"]
        )


def test_no_status_is_sent_before_the_prompt_is_accepted_however_long_that_takes(monkeypatch):
    monkeypatch.setattr(answering, "PING_SECONDS", 0)
    future = Future()

    def ask(chat):
        threading.Timer(0.05, future.set_exception, [ContextFull("too long")]).start()
        return future

    with listen(ask) as (url, key):
        body = {"input": "hi", "stream": True}
        response = httpx.post(f"{url}/responses", json=body, headers={"x-api-key": key})
    assert response.status_code == 400


def test_a_client_that_hangs_up_and_asks_again_gets_the_reply_that_it_started(monkeypatch):
    asked = queue.Queue()
    ended_requests = []
    real_close = answering.PendingReplies.close

    def close(pending):
        real_close(pending)
        ended_requests.append(pending)

    def ask(chat):
        future = Future()
        chat.on_accepted(7)
        asked.put(future)
        return future

    monkeypatch.setattr(answering.PendingReplies, "close", close)
    with (
        listen(ask) as (url, key),
        httpx.Client(headers={"x-api-key": key}, timeout=60) as client,
        ThreadPoolExecutor() as pool,
    ):

        def post(text):
            return client.post(f"{url}/responses", json={"input": text}).json()

        with client.stream("POST", f"{url}/responses", json={"input": "hi", "stream": True}):
            started = asked.get(timeout=60)
        assert eventually(lambda: ended_requests, 60)
        started.set_result(reply("the first"))

        # Another request does not get that reply, and neither does a third that is the same.
        for text, is_retry in [("other", False), ("hi", True), ("hi", False)]:
            response = pool.submit(post, text)
            if is_retry:
                assert response.result()["id"] == started.result().id
            else:
                asked.get(timeout=60).set_result(reply("a new one"))
            assert ("the first" in json.dumps(response.result())) == is_retry
        assert asked.empty()


@pytest.mark.slow
def test_in_training_a_stream_opens_before_its_reply_and_each_choice_is_a_call(tmp_path):
    opened = tmp_path / "opened"

    def task(episode, row):
        body = {"messages": HELLO, "stream": True, "n": 3}
        headers = {"x-api-key": episode.api_key}
        url = f"{episode.base_url}/chat/completions"
        with httpx.stream("POST", url, json=body, headers=headers, timeout=60) as response:
            opened.touch()
            first_chunk, *_ = response.iter_lines()
        response_id = json.loads(first_chunk.removeprefix("data: "))["id"]
        (last,) = [reply for reply in episode.replies if reply.id == f"{response_id}-2"]
        last.reward = 0.5
        return 1

    model = sampler(["aaa", "bb", "c"])
    real_step = model.engine.step
    model.engine.step = lambda: real_step() if opened.exists() else []
    episode = play(model, task=task)
    assert episode.reward == 1, episode.failure
    assert len({tuple(call.context) for call in episode.calls}) == 1
    texts = [model.renderer.decode(call.tokens[:-1]) for call in episode.calls]
    assert {text: episode.turns[index].reward for index, text in enumerate(texts)} == {
        "aaa": None,
        "bb": None,
        "c": 0.5,
    }
