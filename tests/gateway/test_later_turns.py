"""Reasoning that goes there and back, and conversations that the gateway remembers."""

import clients
import openai
import pytest
import tiny
from scripted import as_sampled, is_one_row, one_episode, sampler, serving, trained

from treadle.gateway import responses_store

ADD = [{"type": "function", "name": "add", "parameters": clients.PARAMETERS}]
# The spaces show whether a later turn has the very tokens that were sampled.
THOUGHT_AND_CALL = "<think> hm, é </think><fn=add><arg=a> 1 </arg></fn>"
SCRIPT = [THOUGHT_AND_CALL, THOUGHT_AND_CALL.replace("<fn", "Again.<fn"), "<think>so</think>Two."]


def thinking_model(replies):
    """Its tokenizer takes the thoughts out of a reply, and its template shows them again."""
    tokenizer = tiny.byte_tokenizer(
        "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role[0] }}:"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}<fn={{ c.function.name }}>"
        "{% for k, v in c.function.arguments.items() %}<arg={{ k }}>{{ v }}</arg>{% endfor %}"
        "</fn>{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
    )
    calls = {
        "open_pattern": "<fn=(?P<name>[^>]+)>",
        "close": "</fn>",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</arg>"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": calls,
        "content": {"close": "</s>", "content": "text"},
    }
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<s>a:",
        "fields": fields,
    }
    return sampler(replies, tokenizer)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent", [clients.chat_completions, clients.responses, clients.messages])
def test_reasoning_reaches_the_client_and_its_next_turn_continues_the_same_tokens(agent, stream):
    with one_episode(thinking_model(SCRIPT)) as (address, episode):
        calls, text = agent(*address, stream)
    assert (len(calls), text) == (2, "Two.")
    assert is_one_row(episode.calls)
    assert trained(episode.calls) == as_sampled(episode.calls)
    assert episode.messages[2]["reasoning_content"] == "hm, é"


def test_reasoning_may_come_back_in_its_encrypted_content_alone():
    with one_episode(thinking_model(SCRIPT)) as (address, episode):
        responses = openai.OpenAI(**address._asdict()).responses
        request = {"model": "any", "tools": ADD, "include": ["reasoning.encrypted_content"]}
        thoughts, call = responses.create(input="Add.", **request).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "two"}
        kept = {"type": "reasoning", "summary": [], "encrypted_content": thoughts.encrypted_content}
        responses.create(input=[clients.ASKING, kept, call, result], **request)
    assert is_one_row(episode.calls)


def test_a_previous_response_stands_for_its_conversation_at_its_own_address_only():
    model = thinking_model(SCRIPT)
    with one_episode(model) as (address, episode), one_episode(model) as (other_address, _):
        client = openai.OpenAI(**address._asdict())
        request = {"model": "any", "tools": ADD, "instructions": "Be brief."}
        response = client.responses.create(input="Add.", **request)
        for _ in range(2):
            call_id = response.output[-1].call_id
            request["input"] = [{"type": "function_call_output", "call_id": call_id, "output": "2"}]
            request["previous_response_id"] = response.id
            with client.responses.stream(**request) as events:
                response = events.get_final_response()

        with pytest.raises(openai.BadRequestError) as caught:
            client.with_options(**other_address._asdict()).responses.create(**request)
    assert caught.value.code == "previous_response_not_found"
    assert response.output_text == "Two."
    assert is_one_row(episode.calls)
    assert model.engine.contexts[-1].count("Be brief.") == 1


def test_a_server_forgets_the_response_that_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(responses_store, "MAX_STORED_BYTES", 3000)
    model = sampler(lambda _: "ok")
    with serving(model) as url:
        responses = openai.OpenAI(base_url=f"{url}/v1", api_key="secret").responses

        def say(text, **request):
            return responses.create(model="any", input=text, **request).id

        def is_kept(response_id):
            try:
                say("more", previous_response_id=response_id, store=False)
            except openai.BadRequestError:
                return False
            return True

        first = say("a" * 1000, instructions="Be brief.")
        second = say("b" * 1000)
        unstored = say("c", store=False)
        assert is_kept(first)
        assert model.engine.contexts[-1] == f"<s>u:{'a' * 1000}</s><s>a:ok</s><s>u:more</s><s>a:"
        third = say("d" * 1000)
        assert list(map(is_kept, [first, second, unstored, third])) == [True, False, False, True]
