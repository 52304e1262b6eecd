"""Joins an episode's model calls into contexts: token sequences that a trainer can read whole."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.domains.language.rollouts.models import ModelIdentity
from treadle.lm.rollout.exchanges import EXCHANGE, Exchange
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Call
from treadle.tasks.data.episode_format import Context, ReplySpan, to_json_text
from treadle.tasks.messages import Message

# float32 has about this many digits.
LOGPROB_DIGITS = 7


def contexts_of(
    calls: Sequence[Call],
    prompt_settings: Mapping[str, PromptSettings],
    identities: Mapping[tuple[str, int], ModelIdentity],
    mask_secrets: Callable[[Any], Any],
) -> list[Context]:
    """Return the contexts in the order in which they began. Each call is in exactly one."""
    chains: list[list[int]] = []  # the indices of calls
    for index, call in enumerate(calls):
        for chain in reversed(chains):
            if _continues(call, calls[chain[-1]]):
                chain.append(index)
                break
        else:
            chains.append([index])

    contexts = []
    for chain in chains:
        last = calls[chain[-1]]
        identity = identities[last.policy, _version(last)]
        chained_calls = {index: calls[index] for index in chain}
        contexts.append(
            _context(chained_calls, prompt_settings[last.policy], identity, mask_secrets)
        )
    return contexts


def _version(call: Call) -> int:
    """Return the version that sampled a call. A provider's model is always at its first."""
    if not call.versions:
        return 0
    _, version = call.versions[0]
    return version


def _continues(call: Call, earlier: Call) -> bool:
    """Say whether the same model goes on from the very tokens and turns of an earlier call."""
    exchange: Exchange = call.extras[EXCHANGE]
    before: Exchange = earlier.extras[EXCHANGE]
    if _player(call) != _player(earlier) or exchange.chat.tools != before.chat.tools:
        return False
    earlier_messages = exchange.messages[: len(before.messages)]
    if len(earlier_messages) == len(exchange.messages):
        return False
    # A provider's call has no tokens to compare.
    if not call.context:
        return earlier_messages == before.messages
    # A client may spell the earlier messages otherwise, and still be given the same tokens.
    tokens = earlier.context + earlier.tokens
    has_same_turns = _speakers(earlier_messages) == _speakers(before.messages)
    return has_same_turns and call.context[: len(tokens)] == tokens


def _player(call: Call) -> tuple[str, str, int, float]:
    return call.role, call.policy, _version(call), call.temperature


def _speakers(messages: list[Message]) -> list[str]:
    return [message["role"] for message in messages]


def _context(
    calls: Mapping[int, Call],
    settings: PromptSettings,
    identity: ModelIdentity,
    mask_secrets: Callable[[Any], Any],
) -> Context:
    """Return the context of calls that each continue the one before. They are given by index."""
    last = calls[max(calls)]
    exchange: Exchange = last.extras[EXCHANGE]
    chat = exchange.chat
    messages = settings.with_system(chat.with_system(exchange.messages))
    added_messages = len(messages) - len(exchange.messages)
    text = [messages, list(chat.tools), settings.chat_template_kwargs | chat.template_kwargs]
    masked_text = mask_secrets(text)
    masked_messages, masked_tools, masked_variables = masked_text

    tokens = []
    # Tokens would still spell a secret that is masked in the text.
    if last.context and to_json_text(masked_text) == to_json_text(text):
        tokens = last.context + last.tokens
    mask = [0] * len(tokens)
    logprobs = [0.0] * len(tokens)
    replies = []
    for index, call in calls.items():
        start = len(call.context) if tokens else 0
        end = start + len(call.tokens) if tokens else 0
        for position, is_chosen in zip(range(start, end), call.chosen, strict=False):
            if is_chosen:
                mask[position] = 1
                logprobs[position] = round(call.logprobs[position - start], LOGPROB_DIGITS)
        own: Exchange = call.extras[EXCHANGE]
        message = added_messages + len(own.messages) - 1
        span = ReplySpan(
            call=index, message=message, start=start, end=end, end_reason=own.end_reason
        )
        replies.append(span)

    context = Context(
        role=last.role,
        policy=last.policy,
        frozen=last.is_frozen,
        model=identity.name,
        model_id=identity.model_id,
        tokenizer_id=identity.tokenizer_id,
        version=_version(last),
        temperature=last.temperature,
        messages=to_json_text(masked_messages),
        tools=to_json_text(masked_tools),
        chat_template_kwargs=to_json_text(masked_variables),
        images=to_json_text(last.images),
        tokens=tokens,
        mask=mask,
        logprobs=logprobs,
        replies=replies,
    )
    context.checksum = context.current_checksum()
    return context
