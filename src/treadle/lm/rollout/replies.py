"""Reads a finished generation as a reply: its text, its tool calls and its thoughts."""

import hashlib
import json

from treadle.lm.chat.logprobs import token_logprobs
from treadle.lm.chat.rendering import RenderedPrompt, Renderer
from treadle.lm.engine.requests import Generation
from treadle.lm.templates.tool_formats import ParsedReply
from treadle.lm.templates.writing import is_prefilled
from treadle.tasks.chat import ChatRequest, Reply, ToolCall
from treadle.tasks.messages import Message, as_messages

# Mistral's templates insist on this many characters.
CALL_ID_LENGTH = 9


def read_reply(
    renderer: Renderer, chat: ChatRequest, prompt: RenderedPrompt, generation: Generation
) -> tuple[Reply, list[RenderedPrompt]]:
    """Return the reply, and the token sequences that a later call of the episode may go on from."""
    assert generation.end_reason
    end_reason = generation.end_reason
    tokens = generation.tokens
    stop = generation.request.stop

    plain = ParsedReply(renderer.reply_text(prompt.tokens, tokens, stop), [])
    parsed = plain
    if chat.tools:
        with_calls = renderer.read_calls(chat, prompt.tokens, tokens, stop)
        if _is_json_answer(chat, plain.text, with_calls):
            with_calls = plain
        if with_calls is None and end_reason != "truncated":
            end_reason = "bad_tool_call"
        if with_calls is not None and (with_calls.calls or with_calls.reasoning):
            parsed = with_calls

    tool_calls = _tool_calls(parsed, generation.request.seed)
    if chat.one_call:
        tool_calls = tool_calls[:1]
    stop_string = None
    if end_reason == "stop":
        stop_string = renderer.stop_string(prompt.tokens, tokens, stop)
    # The tokenizer's own parser takes the thoughts out of the text.
    has_thoughts_in_text = parsed is plain or not renderer.uses_parser
    thoughts = renderer.writer.thoughts

    message = assistant_message(parsed.text, tool_calls, parsed.reasoning)
    reply = Reply(
        parsed.text,
        conversation(chat, message),
        end_reason,
        tool_calls,
        id=chat.id,
        prompt_tokens=len(prompt.tokens),
        completion_tokens=len(tokens),
        stop_string=stop_string,
        starts_in_thoughts=has_thoughts_in_text and renderer.starts_in_thoughts(chat, prompt),
        thought_marks=(thoughts.opening, thoughts.closing),
        text_with_calls=plain.text if tool_calls else "",
    )
    if chat.top_logprobs is not None:
        reply.logprobs = token_logprobs(renderer, generation)
    return reply, renderer.continuations(chat, prompt, tokens, message)


def _is_json_answer(chat: ChatRequest, text: str, with_calls: ParsedReply | None) -> bool:
    """Say whether this is the JSON that a schema asks for. That may look like a call in places."""
    if chat.json_schema is None or chat.must_call:
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return with_calls is None or not any(call.name in chat.tool_names for call in with_calls.calls)


def _tool_calls(parsed: ParsedReply, seed: int | str) -> list[ToolCall]:
    """Give each call an id that follows from the seed, because some templates show it."""
    calls = []
    for number, (name, arguments) in enumerate(parsed.calls):
        digest = hashlib.sha256(f"{seed}/{number}".encode()).hexdigest()
        calls.append(ToolCall(digest[:CALL_ID_LENGTH], name, arguments))
    return calls


def assistant_message(text: str, calls: list[ToolCall], reasoning: str | None = None) -> Message:
    """Return a reply as a message of a conversation."""
    message: Message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [call.in_message() for call in calls]
    if reasoning:
        message["reasoning_content"] = reasoning
    return message


def conversation(chat: ChatRequest, reply: Message) -> list[Message]:
    """Return the chat's messages and the reply. One that was begun for the model is joined up."""
    *earlier, last = as_messages(chat.prompt)
    if is_prefilled(chat):
        joined = last | reply | {"content": last["content"] + reply["content"]}
        return [*earlier, joined]
    return [*earlier, last, reply]
