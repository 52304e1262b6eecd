"""Choices, log-probabilities and grammars from the real engine, against transformers' forward."""

import json

import jsonschema
import openai
import pytest
import scripted
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from treadle.lm.chat.grammars import Grammars
from treadle.lm.engine.requests import Sampling
from treadle.tasks.chat import ChatRequest, tool_schema

HELLO = [{"role": "user", "content": "hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["Ann", "<tool_call>"]}},
    "required": ["name"],
    "additionalProperties": False,
}
PARAMETERS = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
ADD = tool_schema("add", "Adds.", PARAMETERS)
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
# As in Llama 3's template, nothing marks a call.
BARE_CALLS = (
    "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}"
    '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": '
    "{{ c.function.arguments | tojson }}}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


@pytest.fixture(scope="module")
def source():
    return tiny.model(vocab_size=258, max_position_embeddings=2048)


def real_sampler(source, template=tiny.TEMPLATE):
    model = scripted.sampler([], tiny.byte_tokenizer(template))
    model.engine = tiny.engine(source)
    model.weights.hold([model.engine.version])
    return model


def reference(source, call, temperature=1.0, top_k=0):
    """The log-probabilities [reply's tokens, vocabulary] of one plain forward pass."""
    with torch.no_grad():
        logits = source(torch.tensor([call.context + call.tokens])).logits[0]
    logits = logits[len(call.context) - 1 : -1] / temperature
    if top_k:
        logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
    return logits.log_softmax(-1)


def assert_true_values(entries, call, expected, count):
    names = tiny.byte_tokenizer().convert_ids_to_tokens
    tokens = [token for token in call.tokens if token != tiny.END]
    assert len(entries) == len(tokens) > 0
    for entry, token, row in zip(entries, tokens, expected, strict=False):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        values, likeliest = row.topk(count)
        assert [own.logprob for own in entry.top_logprobs] == pytest.approx(
            values.tolist(), abs=1e-4
        )
        for own, name in zip(entry.top_logprobs, names(likeliest.tolist()), strict=True):
            # A byte-level tokenizer's name for a letter is that letter.
            assert own.token == name or not name.isascii()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("sampling", "count"),
    [(Sampling(0.7), 5), (Sampling(0), 5), (Sampling(1.3, top_k=3, candidates=3), 3)],
)
def test_each_choice_has_the_logprobs_that_it_was_sampled_with(source, sampling, count, stream):
    request = {
        "model": "x",
        "messages": HELLO,
        "max_tokens": 8,
        "logprobs": True,
        "top_logprobs": 5,
    }
    with scripted.one_episode(real_sampler(source), sampling) as (address, episode):
        client = openai.OpenAI(**address._asdict())
        if stream:
            request["stream_options"] = {"include_usage": True}
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in client.chat.completions.create(**request, n=3, stream=True):
                state.handle_chunk(chunk)
            completion = state.current_completion_snapshot
        else:
            completion = client.chat.completions.create(**request, n=3)
        response = client.responses.create(
            model="x", input="hi", max_output_tokens=8, top_logprobs=5, stream=stream
        )
        if stream:
            response = list(response)[-1].response

    *calls, last_call = episode.calls
    assert len({tuple(call.tokens) for call in calls}) == (3 if sampling.temperature else 1)
    assert completion.usage.prompt_tokens == len(calls[0].context)
    assert completion.usage.completion_tokens == sum(len(call.tokens) for call in calls)
    answers = [(own.message.content, own.logprobs.content) for own in completion.choices]
    answers.append((response.output_text, response.output[0].content[0].logprobs))
    for (text, entries), call in zip(answers, [*calls, last_call], strict=True):
        expected = reference(source, call, sampling.temperature or 1, sampling.top_k)
        assert_true_values(entries, call, expected, count)
        recorded = call.logprobs[: len(entries)]
        assert [entry.logprob for entry in entries] == pytest.approx(recorded, abs=1e-4)
        utf8 = bytes(byte for entry in entries for byte in entry.bytes)
        assert utf8.decode(errors="replace").replace("<s>", "") == text


def test_a_sentencepiece_token_keeps_its_space_and_a_part_of_a_character_its_byte():
    names = ["<s>", "</s>", "<unk>", "a", "▁a", "<0xC3>", "<0xA9>"]
    vocabulary = {name: token for token, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=tiny.TEMPLATE, bos_token="<s>", eos_token="</s>"
    )
    with scripted.one_episode(scripted.sampler([[4, 5, 6, 1]], tokenizer)) as (address, _):
        completion = openai.OpenAI(**address._asdict()).chat.completions.create(
            model="x", messages=HELLO, logprobs=True
        )
    entries = completion.choices[0].logprobs.content
    assert [bytes(entry.bytes) for entry in entries] == [b" a", b"\xc3", b"\xa9"]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, BARE_CALLS], ids=["marked", "bare"])
def test_beside_optional_tools_a_reply_is_a_call_or_fits_the_schema(source, template):
    # At this temperature, the random model begins a call about as often as the JSON.
    hot = Sampling(temperature=10)
    with scripted.one_episode(real_sampler(source, template), hot) as (address, episode):
        completion = openai.OpenAI(**address._asdict()).chat.completions.create(
            model="x", messages=HELLO, tools=[ADD], response_format=FORMAT, n=6, logprobs=True
        )
    kinds = set()
    for choice, call in zip(completion.choices, episode.calls, strict=True):
        kinds.add(choice.finish_reason)
        if choice.message.tool_calls:
            (made,) = choice.message.tool_calls
            assert made.function.name == "add"
            jsonschema.validate(json.loads(made.function.arguments), PARAMETERS)
        else:
            jsonschema.validate(json.loads(choice.message.content), SCHEMA)

        # The client is told what the model thought of a forced token, and the learner skips it.
        expected = reference(source, call, hot.temperature)
        assert_true_values(choice.logprobs.content, call, expected, count=0)
        assert call.forced
        for position, token in enumerate(call.tokens):
            if position not in call.forced:
                assert call.logprobs[position] == pytest.approx(
                    expected[position, token].item(), abs=1e-4
                )
    assert "stop" in kinds
    assert "tool_calls" in kinds or template == BARE_CALLS


@pytest.mark.parametrize(
    ("template", "text", "is_call"),
    [
        (tiny.TEMPLATE, scripted.call("add", a=1), True),
        (tiny.TEMPLATE, '{"name": "<tool_call>"}', False),
        (BARE_CALLS, '{"name": "add", "parameters": {"a": 1}}', True),
        (BARE_CALLS, '{"name": "Ann"}', False),
    ],
    ids=["marked call", "mark in the JSON", "bare call", "JSON like a call"],
)
def test_a_model_that_writes_a_call_or_the_json_is_neither_forced_nor_misread(
    template, text, is_call
):
    model = scripted.sampler([text], tiny.byte_tokenizer(template))
    chat = ChatRequest(HELLO, tools=(ADD,), json_schema=SCHEMA)
    constraint = Grammars(model.renderer).constraint(chat)
    assert not constraint.take(model.renderer.tokenizer.encode("x")[0])
    assert all(map(constraint.take, [*model.renderer.tokenizer.encode(text), tiny.END]))

    with scripted.one_episode(model) as (address, _):
        completion = openai.OpenAI(**address._asdict()).chat.completions.create(
            model="x", messages=HELLO, tools=[ADD], response_format=FORMAT
        )
    assert completion.choices[0].message.content == (None if is_call else text)
    assert bool(completion.choices[0].message.tool_calls) == is_call
