"""The official SDKs against the gateway, with a scripted model."""

import json
import queue
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import anthropic
import clients
import httpx
import jsonschema
import openai
import pytest
import scripted
import tiny
from nodes import eventually
from scripted import as_sampled, is_one_row, play, sampler, serving, trained

from treadle.errors import BadRequest
from treadle.gateway import server
from treadle.lm.engine.requests import Sampling

ODD_CALL = 'Let me see. <tool_call>{ "arguments":{"a":1,  "b":"é"},"name":"add"}</tool_call>'
HELLO = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent", [clients.chat_completions, clients.responses, clients.messages])
@pytest.mark.slow
def test_an_unchanged_agent_is_recorded_as_it_was_sampled(agent, stream):
    def task(episode, row):
        calls, text = agent(episode.base_url, episode.api_key, stream)
        episode.replies[0].reward = 0.5
        return calls == [{"a": 1, "b": "é"}] * 3 and text == " It is 日本."

    model = sampler([ODD_CALL, ODD_CALL + ODD_CALL[12:], " It is 日本."])
    episode = play(model, task=task)
    assert episode.reward == 1, episode.failure
    assert is_one_row(episode.calls)
    assert trained(episode.calls) == as_sampled(episode.calls)
    assert model.engine.contexts[-1].count("<tool_result>two</tool_result>") == 3
    assert episode.turns[0].reward == 0.5
    assert model.engine.contexts[0].startswith("<s>s:Be brief.")


@pytest.mark.slow
def test_rewritten_forked_and_repeated_calls_each_train_in_their_own_context():
    def task(episode, row):
        client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)

        def say(*texts):
            messages = [
                {"role": ("user", "assistant")[i % 2], "content": text}
                for i, text in enumerate(texts)
            ]
            completion = client.chat.completions.create(
                model="any", messages=messages, temperature=0
            )
            return completion.choices[0].message.content

        first, _ = say("plan"), say("plan")
        list(ThreadPoolExecutor().map(lambda part: say("plan", first, part), "ab"))
        return len(say("plan", "in short", "end"))

    model = sampler(lambda context: f"r{len(context)}")
    calls = play(model, task=task).calls
    assert len(calls) == 5
    assert trained(calls) == as_sampled(calls)
    assert is_one_row([calls[0], calls[2]])
    assert is_one_row([calls[0], calls[3]])
    assert model.engine.contexts[-1] == "<s>u:plan</s><s>a:in short</s><s>u:end</s><s>a:"


@pytest.mark.slow
def test_a_full_context_is_each_apis_error_and_the_policys_fault_only_after_a_reply():
    def task(episode, row):
        long = [{"role": "user", "content": "x" * 99}]
        first = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
        second = anthropic.Anthropic(
            base_url=episode.base_url.removesuffix("/v1"), api_key=episode.api_key
        )
        if row["speaks"]:
            first.responses.create(model="any", input="hi")
        try:
            first.chat.completions.create(model="any", messages=long, stream=True)
        except openai.BadRequestError as error:
            episode.log(code=error.code)
        second.messages.create(model="any", max_tokens=5, messages=long)

    scored = play(
        sampler(["ok"], max_context=50), task=task, row={"speaks": True}, failure_reward=-1
    )
    assert (scored.reward, scored.logged["code"]) == (-1, "context_length_exceeded")
    assert "anthropic.BadRequestError" in scored.logged["raised"]
    assert "prompt is too long" in scored.logged["raised"]
    assert (
        play(sampler([], max_context=50), task=task, row={"speaks": False}).failure.reason
        == "prompt_too_long"
    )


@pytest.mark.slow
def test_a_key_opens_only_its_own_episode_and_only_while_that_lasts():
    addresses = []

    async def task(episode, row):
        addresses.append((episode.base_url, episode.api_key))
        is_first = len(addresses) == 1
        await episode.chat("hi")
        while not is_first and len(episode.replies) < 5:  # until the first has ended
            await episode.chat("hi")
        (old_url, old_key), body = addresses[0], {"messages": HELLO}
        pairs = [] if is_first else [(old_url, old_key), (episode.base_url, old_key), addresses[1]]
        posts = [
            httpx.post(f"{url}/messages", json=body, headers={"x-api-key": key})
            for url, key in pairs
        ]
        episode.log(statuses=[post.status_code for post in posts])
        return 1

    episodes = play(sampler(lambda _: "a long enough reply"), 2, task=task)
    assert {episode.logged["statuses"] for episode in episodes} == {"[]", "[401, 401, 200]"}


@pytest.fixture(scope="module")
def url():
    with serving(sampler(lambda _: "Grüße, END of it", max_context=500)) as address:
        yield address


CLIENT = httpx.Client()  # shared, since making one takes longer than a request


def post(url, route, body, key="secret"):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return CLIENT.post(
        f"{url}/v1/{route}", content=content, headers={"authorization": f"Bearer {key}"}
    )


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        *[
            (route, b"{", 400, "Invalid JSON")
            for route in ("chat/completions", "responses", "messages")
        ],
        *[(route, b" " * (2**23 + 1), 413, "bytes") for route in ("chat/completions", "messages")],
        ("messages", b"[" * 10**5, 400, "Invalid JSON"),
        (
            "messages",
            b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
            400,
            "Invalid JSON",
        ),
        ("messages", {"messages": []}, 400, "messages"),
        ("messages", {"messages": IMAGE}, 400, "URL must start with"),
        (
            "messages",
            {"messages": HELLO, "tools": [{"type": "bash_1", "name": "bash"}]},
            400,
            "tools.0",
        ),
        ("chat/completions", {"messages": IMAGE}, 400, "URL must start with"),
        ("chat/completions", {"messages": HELLO, "n": 129}, 400, "n: "),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 21}, 400, "top_logprobs"),
        ("chat/completions", {"messages": HELLO, "functions": [{}]}, 400, "not supported"),
        ("responses", {"input": "hi", "tools": [{"type": "custom"}]}, 400, "whose name"),
        ("responses", {"input": "hi", "tools": [{"name": "add"}]}, 400, "needs a type"),
        ("responses", {"input": [{"type": "compaction"}]}, 400, "compaction"),
        ("responses", {"input": [{"type": "additional_tools", "tools": [1]}]}, 400, "incomplete"),
        (
            "responses",
            {"input": [{"type": "reasoning", "encrypted_content": "treadle:?"}]},
            400,
            "damaged",
        ),
        ("chat/completions", {"messages": HELLO, "max_tokens": 0}, 400, "max_tokens"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
        (
            "chat/completions",
            {"messages": HELLO, "response_format": {"type": "xml"}},
            400,
            "response_format",
        ),
        (
            "chat/completions",
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            400,
            "tool call",
        ),
        ("responses", {"input": "hi", "previous_response_id": "x"}, 400, "previous_response_id"),
        ("responses", {"input": [{"type": "function_call"}]}, 400, "function_call"),
        (
            "responses",
            {"input": "hi", "text": {"format": {"schema": {"type": 3}}}},
            400,
            "cannot be enforced",
        ),
        (
            "responses",
            {"input": "hi", "text": {"format": {"schema": {"$ref": "#"}}}},
            400,
            "cannot be enforced",
        ),
        ("responses", {"input": "hi", "temperature": 1e300}, 400, "temperature"),
        ("messages", {"messages": HELLO, "stop_sequences": ["x"] * 17}, 400, "stop_sequences"),
        ("responses", {"input": "x" * 600}, 400, "maximum context length"),
        ("rewards", {"id": "x", "reward": 1}, 404, "--learn"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_its_apis_error_and_the_next_is_served(url, route, body, status, words):
    response = post(url, route, body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert response.json().keys() == ({"type", "error"} if route == "messages" else {"error"})
    assert post(url, "responses", {"input": "hi", "unheard_of": 1}).json()["status"] == "completed"


def test_a_wrong_key_is_each_sdks_own_error(url):
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()
    with pytest.raises(anthropic.AuthenticationError) as caught:
        anthropic.Anthropic(base_url=url, api_key="wrong").messages.create(
            model="x", max_tokens=1, messages=HELLO
        )
    assert caught.value.body["error"]["type"] == "authentication_error"


def test_a_server_without_a_key_serves_no_web_page():
    with serving(sampler(lambda _: ""), key=None) as open_url:
        tries = [{}, {"origin": "http://example.test"}, {"host": "example.test"}]
        assert [httpx.get(f"{open_url}/v1/models", headers=own).status_code for own in tries] == [
            200,
            403,
            403,
        ]


def test_text_streams_as_it_comes_without_half_characters_or_stop_strings(url):
    client, request = (
        anthropic.Anthropic(base_url=url, api_key="secret"),
        {"model": "x", "messages": HELLO},
    )
    with client.messages.stream(**request, max_tokens=99, stop_sequences=["END"]) as stream:
        pieces, message = list(stream.text_stream), stream.get_final_message()
    assert len(pieces) > 3
    assert "".join(pieces) == "Grüße, "
    assert (message.stop_reason, message.stop_sequence, message.usage.output_tokens) == (
        "stop_sequence",
        "END",
        12,
    )
    assert message.usage.input_tokens == client.messages.count_tokens(**request).input_tokens == 9
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="secret").responses
    cut = responses.create(model="x", input="hi", max_output_tokens=2)
    assert (cut.status, cut.output_text) == ("incomplete", "Gr")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_not_sampled_for(stream):
    model, body = sampler(["x"]), {"input": "hi", "stream": stream}
    model.engine.step = list
    with serving(model) as address:
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(
                f"{address}/v1/responses", json=body, headers={"x-api-key": "secret"}, timeout=0.5
            )
        assert eventually(lambda: model.engine.contexts and not model.engine.busy, 20)


@pytest.mark.slow
def test_a_random_model_is_held_to_a_schema_or_a_call_and_forced_tokens_are_marked():
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["s", "xl"]}},
    }
    schema |= {"required": ["ok", "size"], "additionalProperties": False}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name in ("one", "two")
    ]
    source, model, kept = (
        tiny.model(vocab_size=264, max_position_embeddings=2048),
        scripted.sampler([]),
        [],
    )
    model.engine = tiny.engine(source)
    model.weights.hold([model.engine.version])
    with serving(
        model, sampling=Sampling(), keep=lambda _, episode: kept.append(episode.calls[0])
    ) as address:
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="secret")

        def reply(**options):
            return (
                client.chat.completions.create(model="x", messages=HELLO, **options)
                .choices[0]
                .message
            )

        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        jsonschema.validate(json.loads(reply(response_format=form).content), schema)
        for choice, names in [
            ("required", ["one", "two"]),
            ({"type": "function", "function": {"name": "two"}}, ["two"]),
        ]:
            (made,) = reply(tools=tools, tool_choice=choice).tool_calls
            jsonschema.validate(json.loads(made.function.arguments), schema)
            assert made.function.name in names
    for call in kept:
        # The grammar leaves no choice in a key's letters, but a free draw may hit one by chance.
        start = tiny.byte_tokenizer().decode(call.tokens).index("size")
        assert len(set(call.forced) & set(range(start, start + 4))) >= 2
    # Which tool to call is the model's choice, even where its first draw was no tool's name.
    call = kept[1]
    position = tiny.byte_tokenizer().decode(call.tokens).index('"name": "') + len('"name": "')
    assert position not in call.forced
    expected = tiny.stock_logprobs(source, call.context, call.tokens)[position].item()
    assert call.logprobs[position] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("limit", "value"), [("MAX_OPEN_REQUESTS", 2), ("MAX_OPEN_BYTES", 2500)])
def test_requests_beyond_the_room_for_them_are_told_to_come_again(limit, value, monkeypatch):
    monkeypatch.setattr(server, limit, value)
    body, asked = {"messages": [{"role": "user", "content": "x" * 1000}]}, queue.Queue()
    with closing(server.Gateway("127.0.0.1", 0)) as gateway, ThreadPoolExecutor() as pool:
        gateway.endpoints[""] = server.Endpoint(
            "secret", lambda *_: asked.put(future := Future()) or future
        )
        for _ in range(2):  # the room comes back
            waiting = [pool.submit(post, gateway.url, "chat/completions", body) for _ in range(2)]
            futures = [asked.get(timeout=30) for _ in waiting]
            refused, as_anthropic = (
                post(gateway.url, route, body) for route in ("chat/completions", "messages")
            )
            for future in futures:
                future.set_exception(BadRequest("enough"))
            assert (refused.status_code, refused.headers["x-should-retry"]) == (429, "true")
            anthropic.types.RateLimitError.model_validate(as_anthropic.json()["error"])
            assert [own.result().status_code for own in waiting] == [400, 400]
