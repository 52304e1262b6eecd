"""Checks of a model's tool format. The reference is what its chat template writes."""

import random
from dataclasses import replace

import jsonschema
import torch
import transformers

from treadle.errors import BadRequest
from treadle.lm.chat.grammars import Grammars
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.requests import Generation, Request, Sampling
from treadle.lm.model.loading import ModelFiles
from treadle.lm.rollout.replies import read_reply
from treadle.lm.settings import PromptSettings
from treadle.tasks.chat import ChatRequest, tool_schema

PARAMETERS = {
    "type": "object",
    "properties": {
        "note": {"type": "string", "maxLength": 60},
        "code": {"type": "string", "maxLength": 4},
        "count": {"type": "integer", "minimum": -9, "maximum": 99},
        "unit": {"enum": ["kg", "1"]},
        "urgent": {"type": "boolean"},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    },
    "required": ["code", "count"],
    "$defs": {"size": {"enum": [1.5, {"wide": "yes"}]}},
}
TOOLS = (tool_schema("send_parcel", "Sends.", PARAMETERS), tool_schema("wait", "Waits.", None))
# Text that looks like a number must stay text, and the indentation of code must stay.
ARGUMENTS = {
    "note": "  if a < b:\n    say(é, 日本)",
    "code": "1234",
    "count": -7,
    "unit": "1",
    "urgent": False,
    "sizes": [1.5, {"wide": "yes"}],
}
QUESTION = [{"role": "user", "content": "Send it."}]


def renderer_for(tokenizer):
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=99_999)
    config.eos_token_id = None
    files = ModelFiles(".", None, 0, config, tokenizer, frozenset())
    return Renderer(files._with_end_tokens(), PromptSettings())


def chat_with(messages, **options):
    return ChatRequest(messages, tools=TOOLS, continues=False, **options)


def reply_to(renderer, chat, tokens):
    """Return the reply of a model that says these tokens, and the prefixes for its later turns."""
    prompt = renderer.render(chat)
    generation = Generation(Request(prompt.tokens, len(tokens), "seed", Sampling()))
    generation.tokens = tokens
    generation.end_reason = "finished"
    return read_reply(renderer, chat, prompt, generation)


def written_by_the_template(renderer, calls, chat=None, **fields):
    message = {"role": "assistant", "content": "", "tool_calls": []} | fields
    for number, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": arguments}
        call = {"type": "function", "id": f"abcdefgh{number}", "function": function}
        message["tool_calls"].append(call)
    _, tokens = renderer.supervised_tokens(chat or chat_with(QUESTION), message)
    return tokens


def assert_read_back(renderer, calls, tokens):
    reply, _ = reply_to(renderer, chat_with(QUESTION), tokens)
    found = [(call.name, call.arguments) for call in reply.tool_calls]
    assert found == calls, f"{found} from {renderer.decode(tokens)!r}"
    thoughts = renderer.writer.thoughts
    rest = reply.text.replace(thoughts.opening, "").replace(thoughts.closing, "")
    assert not rest.strip(), f"{reply.text!r} is left of {renderer.decode(tokens)!r}"


def reads_a_call(renderer):
    calls = [("send_parcel", ARGUMENTS)]
    assert_read_back(renderer, calls, written_by_the_template(renderer, calls))


def reads_several_calls(renderer):
    calls = [("wait", {}), ("send_parcel", {"code": "", "count": 1})]
    try:
        tokens = written_by_the_template(renderer, calls)
    except BadRequest:
        return  # Llama 3 makes one call at a time.
    if "send_parcel" not in renderer.decode(tokens):
        calls = calls[:1]  # So does gpt-oss, whose template leaves out the others.
    assert_read_back(renderer, calls, tokens)


def shares_the_next_turn(renderer):
    # Many templates write empty thoughts in another way once a turn is over.
    thoughts = {"reasoning_content": "It is small."} if renderer.writer.thoughts.field else {}
    variables = {"enable_thinking": True, "thinking": True} if thoughts else {}
    chat = chat_with(QUESTION, template_kwargs=variables)
    tokens = written_by_the_template(renderer, [("send_parcel", ARGUMENTS)], chat, **thoughts)
    reply, earlier = reply_to(renderer, chat, tokens)
    assert reply.tool_calls, "no call was read"
    call = reply.tool_calls[0]
    result = {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": "Sent."}
    prompt = renderer.render(replace(chat, prompt=[*reply.messages, result]), earlier)
    sampled = renderer.render(chat).tokens + tokens
    assert prompt.tokens[: len(sampled)] == sampled, repr(prompt.text.rpartition("Send it.")[2])
    assert "Sent." in prompt.text


def random_reply(renderer, constraint, generator):
    """Draw tokens that the grammar allows, up to an end token."""
    tokens = []
    logits = torch.zeros(len(renderer.tokenizer))
    while not tokens or tokens[-1] not in renderer.end_tokens:
        allowed = constraint.narrowed(logits).isfinite().nonzero().flatten().tolist()
        assert allowed, f"nothing can follow {renderer.decode(tokens)!r}"
        tokens.append(generator.choice(allowed))
        constraint.take(tokens[-1])
        assert len(tokens) < 2000, f"no end: {renderer.decode(tokens)!r}"
    return tokens


def enforces_tool_choice(renderer):
    chat = chat_with(QUESTION, must_call=("send_parcel", "wait"))
    grammars = Grammars(renderer)
    names = set()
    for seed in range(6):
        tokens = random_reply(renderer, grammars.constraint(chat), random.Random(seed))
        reply, _ = reply_to(renderer, chat, tokens)
        assert len(reply.tool_calls) == 1, f"no call in {renderer.decode(tokens)!r}"
        (call,) = reply.tool_calls
        names.add(call.name)
        if call.name == "wait":
            assert call.arguments == {}
            continue
        is_valid = jsonschema.Draft202012Validator(PARAMETERS).is_valid(call.arguments)
        assert is_valid, f"{call.arguments} from {renderer.decode(tokens)!r}"
    assert "send_parcel" in names


CHECKS = (reads_a_call, reads_several_calls, shares_the_next_turn, enforces_tool_choice)
